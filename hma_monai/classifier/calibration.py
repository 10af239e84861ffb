"""Temperature, bounds, operating threshold and conformal limits for each label, all fitted on held-out logits."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor, nn

from ..core.errors import InputError
from ..core.settings import Settings
from .kinds import LabelKinds, has_both_classes

# Normal priors on ln(temperature) and on the shift, which hold a label with few positives near "no change".
_PRIOR_PRECISION = np.array([4.0, 1.0])
_UNBENT = 7 / 8
"""Up to this share of its bound, a logit is left as it is."""
_STEPS = 1000  # of the sensitivities for which a threshold is kept
_FEWEST_TO_EXTRAPOLATE = 40
"""With fewer held-out cases in all, their probabilities say no more about a threshold than their few positives do."""


class CalibrationSettings(Settings):
    calibrate: bool = True
    """Fit a temperature and a shift for each label, on out-of-fold predictions."""
    sensitivity: float = Field(0.9, gt=0, lt=1)
    """The share of positive cases that each label's operating threshold should catch."""
    coverage: float = Field(0.9, gt=0, lt=1)
    """The share of prediction sets that should hold the truth, within each class of a label alike."""


class Calibration(nn.Module):
    """Unfitted, it changes no logit, puts the threshold at a probability of 0.5, and rules out no answer.

    Temperatures, shifts and bounds belong to the binary problems; thresholds and limits to the outputs made of them.
    """

    temperature: Tensor
    shift: Tensor
    support: Tensor
    """(2, problems): the negative and the positive cases that it rests on."""
    threshold: Tensor
    thresholds: Tensor
    """(outputs, steps): the threshold for each sensitivity from 0 on."""
    lowest_positive: Tensor
    highest_negative: Tensor
    fitted: Tensor

    def __init__(self, labels: int | LabelKinds) -> None:
        super().__init__()
        self.kinds, self.is_bounded = LabelKinds.of(labels), False
        problems, outputs = self.kinds.problems, self.kinds.outputs
        self.register_buffer("temperature", torch.ones(problems))
        self.register_buffer("shift", torch.zeros(problems))
        self.register_buffer("support", torch.full((2, problems), torch.inf), persistent=False)
        # These four are calibrated logits.
        self.register_buffer("threshold", torch.zeros(outputs))
        self.register_buffer("thresholds", torch.full((outputs, _STEPS), torch.nan), persistent=False)
        self.register_buffer("lowest_positive", torch.full((outputs,), -torch.inf))
        self.register_buffer("highest_negative", torch.full((outputs,), torch.inf))
        self.register_buffer("fitted", torch.zeros(problems, dtype=torch.bool))

    def keep_bounds(self) -> None:
        """Put `support` and `thresholds` in the state dict. A bundle that is not `bounded` has neither."""
        self.is_bounded = True
        for name in ("support", "thresholds"):
            self.register_buffer(name, getattr(self, name))

    def fit(
        self,
        held_out: Tensor,
        targets: Tensor,
        settings: CalibrationSettings,
        inherited: Tensor | float = 0.0,
        frozen: Tensor | None = None,
    ) -> None:
        """Both are (cases, problems), with NaN for unknown. A problem with no target stays as it is.

        Args:
            inherited: the `support` that an earlier fit still lends.
            frozen: (problems,): those that keep their probabilities, and get only new thresholds and sets.
        """
        self.keep_bounds()
        free = targets if frozen is None else targets.where(~frozen, torch.nan)
        for problem, logits, truth in _with_both_classes(self.scaled(held_out), free):
            temperature, shift = fit_temperature(logits, truth) if settings.calibrate else (1.0, 0.0)
            self.temperature[problem] *= temperature
            self.shift[problem], self.fitted[problem] = self.shift[problem] / temperature + shift, True
        if settings.calibrate:
            counted = targets.where(held_out.isfinite() | held_out.isnan().all(0), torch.nan)
            counts = torch.stack([(counted == truth).sum(0) for truth in (0, 1)]) + inherited
            self.support.copy_(counts.where(free.isfinite().any(0), self.support))
        outputs = self.kinds.output_targets(targets)
        # Where nothing was held out, the prevalence is the threshold. At 0.5, a rare finding would never be called.
        prevalence = self.kinds.output_logits(self._bounded(targets.nanmean(0).logit(1e-6).clamp(max=0)))
        self.threshold.copy_(prevalence.where(has_both_classes(outputs), self.threshold))
        self._fit_decisions(held_out, outputs, settings)

    def _fit_decisions(self, held_out: Tensor, targets: Tensor, settings: CalibrationSettings) -> None:
        """The thresholds and the sets, from the problems' raw logits and the outputs' targets."""
        calibrated, unbounded = (self.kinds.output_logits(step(held_out)) for step in (self, self.scaled))
        chances = {output: expit(logits) for output, logits, _ in _with_both_classes(unbounded, targets)}
        anew = targets.isfinite().any(0)
        self.lowest_positive[anew], self.highest_negative[anew] = -torch.inf, torch.inf
        for output, logits, truth in _with_both_classes(calibrated, targets):
            positives, negatives = logits[truth == 1], logits[truth == 0]
            missed = 1 - np.append(np.arange(_STEPS) / _STEPS, settings.sensitivity)
            thresholds = torch.from_numpy(_thresholds(missed, positives, logits, chances[output])).float()
            self.thresholds[output], self.threshold[output] = thresholds[:-1], thresholds[-1]
            self.lowest_positive[output] = lower_limit(positives, settings.coverage)
            self.highest_negative[output] = -lower_limit(-negatives, settings.coverage)

    def set_sensitivity(self, sensitivity: float) -> None:
        """Move the thresholds to where `fit` would have put them for this target, rounded up to three decimals."""
        found = self.thresholds[:, min(math.ceil(sensitivity * _STEPS - 1e-6), _STEPS - 1)]
        was_fitted = self.kinds.for_outputs(self.fitted) & ~self.kinds.is_class.to(found.device)
        if found.isnan().all() or (found.isnan() & was_fitted).any():
            raise InputError(
                "This model keeps no threshold for another sensitivity: it had too few labels, or is from an earlier "
                "release. Give --sensitivity to train.json, or to adapt.json with labelled images."
            )
        self.threshold.copy_(self.threshold.where(found.isnan(), found))

    def scaled(self, logits: Tensor) -> Tensor:
        """(…, problems): with the temperature and the shift, but not yet within the bounds."""
        return logits / self.temperature + self.shift

    def forward(self, logits: Tensor) -> Tensor:
        """(…, problems), raw to calibrated."""
        return self._bounded(self.scaled(logits))

    def _bounded(self, logits: Tensor) -> Tensor:
        """No surer than the `support` allows.

        After P positive cases and no exception, the rule of succession gives (P + 1) / (P + 2), and no probability may
        claim more; likewise towards 0. Logits approach those bounds as slowly as a hyperbola, which keeps their order
        in float32 where a sigmoid or a clamp would make ties.
        """
        low, high = self.support.clamp(min=1).log1p()
        below, above = (-_UNBENT * low - logits).clamp(min=0), (logits - _UNBENT * high).clamp(min=0)
        unbent = logits.maximum(-_UNBENT * low).minimum(_UNBENT * high)
        return unbent + _bent(above, (1 - _UNBENT) * high) - _bent(below, (1 - _UNBENT) * low)

    def decide(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """From the outputs' calibrated logits: whether each is called, and the prediction sets."""
        return self.kinds.decide(logits, logits >= self.threshold, self.prediction_sets(logits))

    def prediction_sets(self, logits: Tensor) -> Tensor:
        """(images, outputs, 2): whether "negative" and "positive" remain possible, given calibrated logits.

        Where both would be ruled out, the likelier answer is kept.
        """
        negative, positive = logits <= self.highest_negative, logits >= self.lowest_positive
        empty = ~(negative | positive)
        return torch.stack([negative | (empty & (logits < 0)), positive | (empty & (logits >= 0))], -1)


def _bent(excess: Tensor, room: Tensor) -> Tensor:
    return excess / (1 + excess / room)


def _with_both_classes(logits: Tensor, targets: Tensor) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each such column's number, with its logits and truth where both are known."""
    for column, (scores, truth) in enumerate(zip(logits.T.cpu().numpy(), targets.T.cpu().numpy(), strict=True)):
        known = np.isfinite(scores + truth)
        if len(np.unique(truth[known])) == 2:
            yield column, scores[known].astype(np.float64), truth[known]


def fit_temperature(logits: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """The T > 0 and b for which logits / T + b best predicts the truth. The order of the images never changes."""
    centre = logits.mean()
    centred = logits - centre

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        stretched = centred * np.exp(-parameters[0])
        calibrated = stretched + centre + parameters[1]
        error = expit(calibrated) - truth
        value = (np.logaddexp(0, calibrated) - truth * calibrated).sum() + _PRIOR_PRECISION @ parameters**2 / 2
        return value, np.array([-error @ stretched, error.sum()]) + _PRIOR_PRECISION * parameters

    log_temperature, offset = minimize(loss, np.zeros(2), jac=True, bounds=[(-5, 5), (None, None)]).x
    temperature = math.exp(log_temperature)
    return temperature, float(centre + offset - centre / temperature)


def _thresholds(shares: np.ndarray, positives: np.ndarray, logits: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """The thresholds that miss these `shares` of new positive cases, from the calibrated `logits` of all cases.

    The k-th lowest of n `positives` misses k / (n + 1), Weibull's plotting position. So they cannot tell what misses
    less than 1 / (n + 1). There, every case counts by its chance of being positive, which the bounds would overstate.
    """
    counted = np.quantile(positives, shares, method="weibull")
    if len(logits) < _FEWEST_TO_EXTRAPOLATE:
        return counted
    expected = np.quantile(logits, shares, method="inverted_cdf", weights=chances + 1e-12)
    return np.where(shares * (len(positives) + 1) < 1 - 1e-9, np.minimum(counted, expected), counted)


def lower_limit(scores: np.ndarray, share: float) -> float:
    """The highest value that a new score of the same kind reaches with probability `share`; −∞ if they are too few."""
    rank = math.floor((1 - share) * (len(scores) + 1) + 1e-9)
    return float(np.sort(scores)[min(rank, len(scores)) - 1]) if rank else -math.inf
