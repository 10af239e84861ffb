"""Retraining a head on a few new labels, without losing what it learned from many.

The head's training images are not at hand, and a head fitted to fifty new labels alone would be far worse than it.
So the new labels fit a correction to its last layer, under a prior that is as wide as the head's own doubt.
"""

from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..evaluation.calibration import Calibration
from ..evaluation.heads.base import Examples, Head, blank_linear, cross_entropy
from ..evaluation.heads.linear import LinearHead
from ..evaluation.heads.logistic import LogisticSolver
from ..evaluation.heads.sngp import SngpHead
from ..evaluation.readout import Features, Readout
from ..evaluation.uncertainty import logit_of_mean

WIDENINGS = (1, 4, 16, 64)
"""Multiples of the head's doubt to try. At another hospital it is more wrong than it knows."""
_EVIDENCE_PER_WIDENING = 1.0  # nats, summed over the held-out images


class Retrained(NamedTuple):
    readout: Readout
    changed: Tensor
    """(labels,): whether the label's output is new."""
    nll_before: Tensor
    """(labels,): of the shipped head on the new labels; NaN for a label without any."""
    nll_after: Tensor
    """(labels,): the same for the new head, each patient scored by a fit without them."""


@torch.no_grad()
def retrain(shipped: Readout, features: Features, examples: Examples) -> Retrained:
    """A corrected copy of `shipped`. A label is changed only if that predicts held-out patients' labels better.

    Calibration, thresholds and prediction sets are kept. The correction is fitted on the calibrated scale, so it keeps
    probabilities honest however the images were chosen; a sensitivity measured on the hardest images would mean little.
    """
    readout, targets = deepcopy(shipped), examples.targets
    members = zip(readout.heads, readout.members(features), strict=True)
    corrections = [_Correction(head, member[:, 0], examples, readout.calibration) for head, member in members]
    held_out = readout.calibration(logit_of_mean(torch.stack([each.held_out for each in corrections], -1)))
    losses = cross_entropy(held_out, targets.expand_as(held_out)).sum(1)  # (1 + widenings, labels)
    handicaps = _EVIDENCE_PER_WIDENING * (torch.arange(len(losses)) - 1).clamp(min=0)
    both_classes = (targets == 0).any(0) & (targets == 1).any(0)
    choice = (losses + handicaps[:, None]).argmin(0) * (shipped.learned | both_classes)
    for correction in corrections:
        correction.apply(choice)
    readout.learned |= choice > 0
    counts = targets.isfinite().sum(0)
    return Retrained(readout, choice > 0, losses[0] / counts, losses.gather(0, choice[None])[0] / counts)


class _PriorSolver(LogisticSolver):
    def ridge(self, penalty: Tensor) -> Tensor:
        """The intercept may move as far as all other weights together. A free one would chase three positive labels."""
        ridge = super().ridge(penalty)
        ridge[:, -1] = penalty / (ridge.shape[1] - 1)
        return ridge


class _Correction:
    """The candidates for one head: no change, then one for each widening.

    The SNGP and heteroscedastic heads damp their last layer's output, and so take a correction a little more gently.

    Attributes:
        weights: (candidates, labels, width + 1), fitted on all examples, in calibrated logits.
        held_out: (candidates, images, labels), the corrected head's raw logits.
    """

    def __init__(self, head: Head, features: Tensor, examples: Examples, calibration: Calibration) -> None:
        self.head, self.temperature = head, calibration.temperature
        inputs = head.random_features(features) if isinstance(head, SngpHead) else features
        self.solver = _PriorSolver(inputs)
        logits, variance = head(features)
        doubt = (variance.mean(0) / self.temperature**2).clamp(min=1e-3)
        probability = calibration(logits).sigmoid()
        self.curvature = (probability * (1 - probability) * examples.targets.isfinite()).sum(0)

        # A problem for each fold and label. The last fold is empty, which gives the fit on all examples.
        folds = examples.fold_count + 1
        left_out = torch.arange(folds)[:, None, None] == examples.folds  # (folds, 1, images)
        problems = examples.targets.T.where(~left_out, torch.nan).flatten(0, 1)
        offset = calibration(logits).T.repeat(folds, 1)
        weights = torch.zeros(len(problems), inputs.shape[1] + 1)
        fitted, held_out = [weights[: len(doubt)]], [logits]
        for widening in WIDENINGS:
            penalty = (inputs.shape[1] / (widening * doubt)).repeat(folds)
            weights, corrected = self.solver.solve(weights, problems, penalty, offset=offset)
            change = ((corrected - offset).unflatten(0, (folds, -1)) * left_out).sum(0).T
            fitted.append(weights[-len(doubt) :])
            held_out.append(logits + change * self.temperature)
        self.weights, self.held_out = torch.stack(fitted), torch.stack(held_out)

    def apply(self, choice: Tensor) -> None:
        """Add each label's chosen candidate to the head."""
        layer = self.head.linear
        assert isinstance(layer, nn.Linear)
        change = blank_linear(layer.in_features, layer.out_features)
        self.solver.write(self.weights[choice, torch.arange(len(choice))] * self.temperature[:, None], change)
        layer.weight += change.weight
        layer.bias += change.bias
        if isinstance(self.head, LinearHead):
            self.head.curvature += self.curvature * (choice > 0)  # more labels leave less doubt
