"""Everything between a backbone's features and a prediction: heads, calibration, uncertainty and novelty."""

from collections.abc import Iterator, Sequence
from typing import Literal, cast

import torch
from pydantic import field_validator
from torch import Tensor, nn

from .calibration import Calibration, CalibrationSettings
from .heads.base import Examples, Head, HeadSettings, cross_entropy
from .heads.registry import HEADS
from .kinds import LabelKinds, has_both_classes
from .novelty import EarlierSite, Novelty
from .output import NOT_ADAPTED, ClassifierOutput
from .uncertainty import logit_of_mean
from .units import UnitPooling, Units

Ensemble = Literal["probabilities", "features"]
Features = Sequence[Tensor]
"""For each backbone, (images, 1 + passes, width), as `SampledEncoder` gives them."""
_IMAGES_AT_ONCE = 1024


class ReadoutSettings(HeadSettings, CalibrationSettings):
    ensemble: Ensemble = "probabilities"
    """With several backbones: average the `probabilities` of a head on each, or their `features` before one head."""

    @field_validator("head")
    @classmethod
    def _check_head(cls, head: str) -> str:
        if head not in HEADS:
            raise ValueError(f"it must be one of {', '.join(HEADS)}")
        return head


class Readout(nn.Module):
    learned: Tensor
    """(problems,): whether the training images had both classes. If not, the logit is a constant."""

    def __init__(
        self,
        widths: Sequence[int],
        labels: int | LabelKinds,
        head: str,
        ensemble: Ensemble,
        units: Sequence[str] = (),
        earlier_sites: int = 0,
    ) -> None:
        """`units` are those beside the image for which it is calibrated."""
        super().__init__()
        self.kinds = kinds = LabelKinds.of(labels)
        self.labels, self.head, self.ensemble = kinds.outputs, head, ensemble
        heads = [HEADS[head](width, kinds.problems) for width in (widths[:1] if ensemble == "features" else widths)]
        self.heads = cast(Sequence[Head], nn.ModuleList(heads))
        self.calibration = Calibration(kinds)
        self.poolings = cast(dict[str, UnitPooling], nn.ModuleDict({unit: UnitPooling(kinds) for unit in units}))
        self.novelty = Novelty(sum(widths))
        self.keep_earlier_sites([EarlierSite(Novelty(sum(widths)), kinds.outputs) for _ in range(earlier_sites)])
        self.register_buffer("learned", torch.zeros(kinds.problems, dtype=torch.bool))

    def keep_earlier_sites(self, sites: Sequence[EarlierSite]) -> None:
        self.earlier_sites = cast(Sequence[EarlierSite], nn.ModuleList(sites))

    @property
    def learned_outputs(self) -> Tensor:
        """(outputs,): those that mean anything."""
        return self.kinds.for_outputs(self.learned)

    def calibration_for(self, unit: str) -> Calibration:
        return self.calibration if unit == "image" else self.poolings[unit].calibration

    def calibrations(self) -> list[Calibration]:
        return [self.calibration, *(pooling.calibration for pooling in self.poolings.values())]

    def fit_heads(self, features: Features, examples: Examples, settings: HeadSettings) -> list[Tensor]:
        """Fit each head on all examples, and return its out-of-fold logits."""
        members = zip(self.heads, self.members(features), strict=True)
        return [head.fit(member[:, 0], examples, settings) for head, member in members]

    def fit_calibration_and_novelty(
        self, features: Features, examples: Examples, held_out: Sequence[Tensor], settings: CalibrationSettings
    ) -> Tensor:
        """Fit calibration and novelty, given each head's held-out logits. Return those combined and calibrated."""
        self.learned.copy_(has_both_classes(examples.targets))
        combined = _average(held_out)
        self.calibration = Calibration(self.kinds).to(combined.device)  # a probe's is void once it is fine-tuned
        self.calibration.fit(combined, examples.targets, settings)
        self.novelty.fit(side_by_side(features), examples)
        return self.kinds.output_logits(self.calibration(combined))

    def fit_pooling(self, held_out: Tensor, targets: Tensor, units: Units, settings: CalibrationSettings) -> None:
        """Calibrate for studies or patients too, given the images' calibrated held-out logits."""
        pooling = self.poolings[units.unit] = UnitPooling(self.kinds)
        pooling.fit(self.kinds.problem_logits(held_out), targets.cpu(), units, settings)
        pooling.to(self.learned.device)

    def forward(self, features: Features) -> Tensor:
        """(images, outputs): the calibrated logits."""
        members = zip(self.heads, self.members(features), strict=True)
        return self.kinds.output_logits(self.calibration(_average([head(member[:, 0])[0] for head, member in members])))

    def pool(self, logits: Tensor, units: Units | None) -> Tensor:
        """The images' calibrated logits to those of their `units`."""
        if units is None:
            return logits
        problems = self.kinds.problem_logits(logits.to(self.learned.device))
        return self.kinds.output_logits(self.poolings[units.unit](problems, units)).to(logits.device)

    @torch.no_grad()
    def predict(self, features: Features, logits: Tensor | None = None, units: Units | None = None) -> ClassifierOutput:
        """The full prediction for each image or unit, on the CPU, from features on any device.

        Any `logits` of the images take the place of its own. A unit is as novel as its most novel image.
        """
        device = self.learned.device
        parts = [(self(part), self._novelty(part), *self._distributions(part)) for part in in_batches(features, device)]
        own, novelty, means, variances = map(torch.cat, zip(*parts, strict=True))
        logits, calibration = self.pool(own if logits is None else logits.to(device), units), self.calibration
        if units is not None:
            calibration, novelty = self.calibration_for(units.unit), units.reduce(novelty, "amax")
            means = self.poolings[units.unit](means, units)
            variances = units.reduce(variances, "mean") / calibration.temperature**2  # one head errs alike on all
        pieces = (tensor.split(_IMAGES_AT_ONCE) for tensor in (logits, means, variances))
        passes = [max(member.shape[1] - 1, 1) for member in features[: len(self.heads)]]
        uncertainty = torch.cat([self._uncertainty(passes, *piece) for piece in zip(*pieces, strict=True)], 1)
        output = ClassifierOutput.of(logits, calibration, uncertainty, novelty[:, 0])
        return output.abstaining((novelty[:, 1:] > 1).cpu() & ~output.abstained, NOT_ADAPTED)

    @torch.no_grad()
    def loss(self, features: Features, targets: Tensor) -> float:
        """The mean cross-entropy over the known `targets` of the problems."""
        logits = torch.cat([self(part).cpu() for part in in_batches(features, self.learned.device)])
        return float(cross_entropy(self.kinds.problem_logits(logits), targets.cpu()).sum() / targets.isfinite().sum())

    def _novelty(self, features: Features) -> Tensor:
        """(images, 1 + outputs): at its own site, then at any earlier one that an output still belongs to."""
        joined = side_by_side(features)
        earlier = sum((site(joined) for site in self.earlier_sites), joined.new_zeros(len(joined), self.labels))
        return torch.cat([self.novelty(joined)[:, None], earlier], 1)

    def _distributions(self, features: Features) -> tuple[Tensor, Tensor]:
        """Calibrated logits and their variances for every member and pass: two of (images, passes, problems)."""
        members = zip(self.heads, self.members(features), strict=True)
        outputs = [head(sampled) for head, member in members for sampled in member.unbind(1)[1:] or member.unbind(1)]
        logits, variances = (torch.stack(part, 1) for part in zip(*outputs, strict=True))
        return self.calibration(logits), variances / self.calibration.temperature**2

    def _uncertainty(self, passes: Sequence[int], logits: Tensor, means: Tensor, variances: Tensor) -> Tensor:
        """(3, cases, outputs), over members × passes × the head's variance. Each member weighs the same."""
        shares = [1 / count / len(passes) for count in passes for _ in range(count)]
        samples, weights = zip(*map(self.kinds.samples, means.unbind(1), variances.unbind(1)), strict=True)
        return self.kinds.uncertainty(logits, torch.cat(samples, 2), torch.cat(list(map(torch.mul, weights, shares))))

    def members(self, features: Features) -> Features:
        """What each head reads."""
        return [torch.stack(list(features)).mean(0)] if self.ensemble == "features" else features


def fit_readout(features: Features, examples: Examples, settings: ReadoutSettings) -> tuple[Readout, Tensor]:
    """A readout for frozen backbones, and the examples' calibrated out-of-fold logits. It works on their device."""
    device = examples.targets.device
    features = [member[:, :1].to(device) for member in features]
    widths = [member.shape[2] for member in features]
    readout = Readout(widths, examples.kinds, settings.head, settings.ensemble).to(device)
    held_out = readout.fit_calibration_and_novelty(
        features, examples, readout.fit_heads(features, examples, settings), settings
    )
    return readout.cpu().eval(), held_out.cpu()


def in_batches(features: Features, device: torch.device) -> Iterator[Features]:
    for part in zip(*(member.split(_IMAGES_AT_ONCE) for member in features), strict=True):
        yield [member.to(device) for member in part]


def _average(logits: Sequence[Tensor]) -> Tensor:
    return logit_of_mean(torch.stack(list(logits), -1)) if len(logits) > 1 else logits[0]


def side_by_side(features: Features) -> Tensor:
    """(images, all widths): every backbone's features, without the sampled passes."""
    return torch.cat([member[:, 0] for member in features], 1) if len(features) > 1 else features[0][:, 0]
