"""Kinds of label. Each turns its targets into binary problems, which any head solves, and their logits back.

An *output* is a row of `predictions.csv`: a binary label, or one class of a label. Its logit is that of its
probability against all else. Tensors have the outputs, or the problems, on their last axis.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .uncertainty import normal_samples, split_class_uncertainty, split_uncertainty

_LEAST_GAP = 0.05  # between two cumulative logits, so that no grade is ever impossible
_CERTAIN = 1e4


def has_both_classes(targets: Tensor) -> Tensor:
    """For each column of 0, 1 and NaN."""
    return (targets == 0).any(0) & (targets == 1).any(0)


@dataclass(frozen=True)
class Binary:
    """`count` labels of 0 and 1, each its own problem."""

    name: ClassVar[str] = "binary"
    count: int

    @property
    def problems(self) -> int:
        return self.count

    @property
    def outputs(self) -> int:
        return self.count

    def problem_targets(self, targets: Tensor) -> Tensor:
        return targets

    def output_targets(self, targets: Tensor) -> Tensor:
        return targets

    def problem_logits(self, logits: Tensor) -> Tensor:
        return logits

    def output_logits(self, logits: Tensor) -> Tensor:
        return logits

    def by_label(self, flags: Tensor, width: int) -> Tensor:
        """From a flag for each problem, `width` flags that say whether any problem of their label has it."""
        return flags

    def samples(self, logits: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """`normal_samples` of the problems' logits. They move together, as nested problems err alike."""
        return normal_samples(logits, variance)

    def decide(self, logits: Tensor, positive: Tensor, sets: Tensor) -> tuple[Tensor, Tensor]:
        """The calls and the prediction sets, given those that each output would make alone."""
        return positive, sets

    def uncertainty(self, logits: Tensor, samples: Tensor, weights: Tensor) -> Tensor:
        """(3, images, outputs): total, data and model uncertainty."""
        return torch.stack(split_uncertainty(logits, samples, weights))


@dataclass(frozen=True)
class Nominal(Binary):
    """One label with `count` classes: each against the rest, and their probabilities scaled to sum to 1."""

    name: ClassVar[str] = "nominal"

    def output_targets(self, targets: Tensor) -> Tensor:
        """A study or patient whose images are of several classes has none."""
        return targets.where(targets.sum(-1, keepdim=True) == 1, torch.nan)

    def output_logits(self, logits: Tensor) -> Tensor:
        weights = -F.softplus(-logits)
        others = torch.stack([weights.roll(step, -1) for step in range(1, self.count)], -1)
        return weights - others.logsumexp(-1)

    def by_label(self, flags: Tensor, width: int) -> Tensor:
        return flags.any().expand(width)

    def samples(self, logits: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """What the likeliest class gains the others lose. Moving together, they would cancel."""
        samples, weights = normal_samples(logits, variance)
        return samples.where(self._call(logits)[..., None], samples.flip(-1)), weights

    def decide(self, logits: Tensor, positive: Tensor, sets: Tensor) -> tuple[Tensor, Tensor]:
        """One class is called, and is always in the set. A class can be "negative" if the set holds another."""
        called = self._call(logits[:, : self.count])
        members = self._complete(sets[:, : self.count, 1] | called)
        ours = torch.stack([members.sum(1, keepdim=True) > members, members], -1)
        return torch.cat([called, positive[:, self.count :]], 1), torch.cat([ours, sets[:, self.count :]], 1)

    def uncertainty(self, logits: Tensor, samples: Tensor, weights: Tensor) -> Tensor:
        """Every class has that of the whole label."""
        parts = super().uncertainty(logits, samples, weights)
        whole = split_class_uncertainty(logits[:, : self.count], samples[:, : self.count], weights)
        parts[..., : self.count] = torch.stack(whole)[..., None]
        return parts

    def _call(self, logits: Tensor) -> Tensor:
        return F.one_hot(logits.argmax(-1), self.count).bool()

    def _complete(self, members: Tensor) -> Tensor:
        return members


@dataclass(frozen=True)
class Ordinal(Nominal):
    """One label with `count` grades, solved as "at least this grade" for each but the lowest.

    Sorting those logits makes them monotone, and a grade's probability is the
    step between two of them.
    """

    name: ClassVar[str] = "ordinal"
    positive_from: int | None = None
    """Adds a binary output after the grades: whether the grade is the one at this place, or higher."""

    @property
    def problems(self) -> int:
        return self.count - 1

    @property
    def outputs(self) -> int:
        return self.count + bool(self.positive_from)

    def problem_targets(self, targets: Tensor) -> Tensor:
        return 1 - targets[..., : self.problems].cumsum(-1)

    def output_targets(self, targets: Tensor) -> Tensor:
        steps = F.pad(targets, (1, 0), value=1) - F.pad(targets, (0, 1), value=0)
        return self._with_binary(steps, targets)

    def problem_logits(self, logits: Tensor) -> Tensor:
        shares = -F.softplus(-logits[..., : self.count])
        return shares.flip(-1).logcumsumexp(-1).flip(-1)[..., 1:] - shares.logcumsumexp(-1)[..., :-1]

    def output_logits(self, logits: Tensor) -> Tensor:
        ordered = logits.sort(-1, descending=True)[0]
        missing = (_LEAST_GAP - (ordered[..., :-1] - ordered[..., 1:])).clamp(min=0)
        ordered = ordered - F.pad(missing.cumsum(-1), (1, 0))
        upper, lower = F.pad(ordered, (1, 0), value=_CERTAIN), F.pad(ordered, (0, 1), value=-_CERTAIN)
        # ln(σ(upper) − σ(lower)) and ln(σ(−upper) + σ(lower)), which stay exact where a sigmoid would round.
        inside = (1 - (lower - upper).exp()).log() - F.softplus(-upper) - F.softplus(lower)
        outside = torch.stack([-F.softplus(upper), -F.softplus(-lower)], -1).logsumexp(-1)
        return self._with_binary(inside - outside, ordered)

    def samples(self, logits: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        return normal_samples(logits, variance)

    def _call(self, logits: Tensor) -> Tensor:
        """The expected grade, rounded: it has the least squared error, which is what kappa weighs."""
        grades = torch.arange(self.count, device=logits.device)
        return (logits.sigmoid() * grades).sum(-1, keepdim=True).round() == grades

    def _complete(self, members: Tensor) -> Tensor:
        """A range of grades, without gaps."""
        return (members.cumsum(1) > 0) & (members.flip(1).cumsum(1).flip(1) > 0)

    def _with_binary(self, grades: Tensor, problems: Tensor) -> Tensor:
        place = self.positive_from
        return torch.cat([grades, problems[..., place - 1 : place]], -1) if place else grades


_KINDS = {kind.name: kind for kind in (Binary, Nominal, Ordinal)}


@dataclass(frozen=True)
class LabelKinds:
    """All of a classifier's labels, side by side. Its methods are those of its parts."""

    parts: tuple[Binary, ...]

    @classmethod
    def of(cls, labels: "int | LabelKinds") -> "LabelKinds":
        """A number stands for so many binary labels."""
        return cls((Binary(labels),)) if isinstance(labels, int) else labels

    @classmethod
    def parse(cls, definition: Sequence[Mapping[str, Any]]) -> Self:
        return cls(tuple(_KINDS[part["kind"]](**{k: v for k, v in part.items() if k != "kind"}) for part in definition))

    def definition(self) -> list[dict[str, Any]]:
        return [{"kind": part.name, **asdict(part)} for part in self.parts]

    @property
    def problems(self) -> int:
        return sum(part.problems for part in self.parts)

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    @property
    def is_class(self) -> Tensor:
        """(outputs,): those that are one of a label's classes, and so have no threshold."""
        places = {place for _, places in self.with_classes() for place in places}
        return torch.tensor([output in places for output in range(self.outputs)])

    def with_classes(self) -> Iterator[tuple[Nominal, range]]:
        """Each label that has classes, and their places among the outputs."""
        start = 0
        for part in self.parts:
            if isinstance(part, Nominal):
                yield part, range(start, start + part.count)
            start += part.outputs

    def problem_targets(self, targets: Tensor) -> Tensor:
        return torch.cat([part.problem_targets(own) for part, own in self._outputs(targets)], -1)

    def output_targets(self, targets: Tensor) -> Tensor:
        return torch.cat([part.output_targets(own) for part, own in self._problems(targets)], -1)

    def problem_logits(self, logits: Tensor) -> Tensor:
        return torch.cat([part.problem_logits(own) for part, own in self._outputs(logits)], -1)

    def output_logits(self, logits: Tensor) -> Tensor:
        return torch.cat([part.output_logits(own) for part, own in self._problems(logits)], -1)

    def for_problems(self, flags: Tensor) -> Tensor:
        """(problems,): whether any problem of the same label has the flag."""
        return torch.cat([part.by_label(own, part.problems) for part, own in self._problems(flags)])

    def for_outputs(self, flags: Tensor) -> Tensor:
        """(outputs,): the same."""
        return torch.cat([part.by_label(own, part.outputs) for part, own in self._problems(flags)])

    def summed_by_label(self, values: Tensor) -> Tensor:
        """(problems,): the sum of the `values` of all problems of the same label."""
        together = torch.stack([self.for_problems(one) for one in torch.eye(self.problems, dtype=torch.bool)])
        return values @ together.to(values)

    def samples(self, logits: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Sampled logits (images, outputs, samples) and their weights, from the problems' normal distributions."""
        drawn = [part.samples(*own) for part, *own in self._problems(logits, variance)]
        return self.output_logits(torch.cat([samples for samples, _ in drawn], 1).mT).mT, drawn[0][1]

    def decide(self, logits: Tensor, positive: Tensor, sets: Tensor) -> tuple[Tensor, Tensor]:
        calls, final = zip(*(part.decide(*own) for part, *own in self._outputs(logits, positive, sets)), strict=True)
        return torch.cat(calls, 1), torch.cat(final, 1)

    def uncertainty(self, logits: Tensor, samples: Tensor, weights: Tensor) -> Tensor:
        return torch.cat(
            [part.uncertainty(own, drawn, weights) for part, own, drawn in self._outputs(logits, samples)], 2
        )

    def _problems(self, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
        return self._split(tensors, lambda part: part.problems)

    def _outputs(self, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
        return self._split(tensors, lambda part: part.outputs)

    def _split(self, tensors: Sequence[Tensor], width: Callable[[Binary], int]) -> Iterator[tuple[Any, ...]]:
        """Each part with its share of each tensor, along what is the last axis of the first."""
        widths, axis = list(map(width, self.parts)), tensors[0].ndim - 1
        return zip(self.parts, *(tensor.split(widths, axis) for tensor in tensors), strict=True)
