"""Retraining a head on a few new labels, without losing what it learned from many.

The head's training images are not at hand, and a head fitted to fifty new labels alone would be far worse than it.
So the new labels update its last layer by Bayes' rule: far where it was unsure, and hardly where it was sure.
"""

import math
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .calibration import Calibration
from .heads.base import Examples, Head, cross_entropy
from .heads.linear import LinearHead
from .heads.logistic import LogisticSolver, principal_axes
from .kinds import has_both_classes
from .pca import PATIENTS_PER_STATISTIC
from .priors import Prior, prior_of
from .readout import Features, Readout
from .uncertainty import logit_of_mean

WIDENINGS = (0.5, 2, 8, 32, 128, 512)
"""Multiples of the prior's variance. All but the first are for a head that is more wrong than it knows."""
EVIDENCE = 2.0
"""Each step away from the usual widening, and also making no change, must gain this many nats on held-out patients."""


class Retrained(NamedTuple):
    readout: Readout
    changed: Tensor
    """(labels,): whether the label's output is new."""
    nll_before: Tensor
    """(labels,): of the shipped head on the new labels; NaN for a label without any."""
    nll_after: Tensor
    """(labels,): the same for the new head, each patient scored by a fit without them."""
    held_out: Tensor
    """(images, labels): the raw logits of those fits."""
    inherited: Tensor
    """(2, labels): how many of the shipped calibration's cases still count. A prior n times as wide is worth 1/n."""


@torch.no_grad()
def retrain(shipped: Readout, features: Features, examples: Examples, usual: float = WIDENINGS[0]) -> Retrained:
    """An updated copy of `shipped`. A label is left alone if the update does clearly worse on held-out patients.

    Calibration, thresholds and prediction sets are kept. The update is fitted on the calibrated scale, which is right
    however the images were chosen; but a sensitivity that was measured on the hardest images would mean little.
    With images that were drawn at random, `adaptation.adapt` goes on from here.

    Args:
        usual: the one of `WIDENINGS` that is taken unless held-out patients speak for another.
    """
    readout, targets = deepcopy(shipped), examples.targets
    members = zip(readout.heads, readout.members(features), strict=True)
    updates = [_Update(head, member[:, 0], examples, readout.calibration) for head, member in members]
    held_out = logit_of_mean(torch.stack([update.held_out for update in updates], -1))
    calibrated = readout.calibration.scaled(held_out)
    losses = cross_entropy(calibrated, targets.expand_as(calibrated)).sum(1)  # (candidates, labels)
    handicaps = EVIDENCE * (torch.arange(len(losses)) - 1 - WIDENINGS.index(usual)).abs()
    handicaps[0] = EVIDENCE
    counts = targets.isfinite().sum(0)
    choice = (losses + handicaps[:, None]).argmin(0) * (has_both_classes(targets) | (shipped.learned & (counts > 0)))
    for update in updates:
        update.apply(choice)
    readout.learned |= choice > 0
    support, labels = shipped.calibration.support, torch.arange(len(choice))
    support = support.where(support.isfinite(), 1 / updates[0].prior.intercept_variance)  # no more than either class
    return Retrained(
        readout,
        changed=choice > 0,
        nll_before=losses[0] / counts,
        nll_after=losses[choice, labels] / counts,
        held_out=held_out[choice, :, labels].T,
        inherited=support / torch.tensor((1, *WIDENINGS)).clamp(min=1)[choice],
    )


class _Update:
    """The candidates for one head: no change, then one for each widening.

    A heteroscedastic head's noise is taken as fixed, so it takes an update a little more gently than is fitted.

    Attributes:
        weights: (candidates, labels, width + 1), fitted on all examples, for the prior's whitened inputs.
        held_out: (candidates, images, labels), the updated head's raw logits.
    """

    def __init__(self, head: Head, features: Tensor, examples: Examples, calibration: Calibration) -> None:
        self.head, self.prior, logits = head, prior_of(head, features), head(features)[0]
        calibrated, known = calibration.scaled(logits), examples.targets.isfinite()
        self.curvature = (calibrated.sigmoid() * (-calibrated).sigmoid() * known).sum(0)
        self.weights = torch.zeros(1 + len(WIDENINGS), logits.shape[1], self.prior.inputs.shape[1] + 1)
        self.held_out = logits.repeat(len(self.weights), 1, 1)
        # A problem for each fold. The last fold is empty, which gives the fit on all examples.
        left_out = torch.arange(examples.fold_count + 1)[:, None] == examples.folds
        for label, temperature in enumerate(calibration.temperature):
            # The change in weights is a mixture of the images' features, and the model may be shared.
            anonymous = examples.count_patients(known[:, label]) >= PATIENTS_PER_STATISTIC
            solver = _Solver(self.prior, label, intercept_only=not anonymous)
            targets, offset = examples.targets[:, label].where(~left_out, torch.nan), calibrated[:, label]
            weights, best = torch.zeros(len(targets), self.weights.shape[2]), math.inf
            for candidate, widening in enumerate(WIDENINGS, 1):
                penalty = (temperature**2 / widening).expand(len(targets))
                weights, updated = solver.solve(weights, targets, penalty, offset=offset)
                held_out = (updated * left_out).sum(0)
                self.weights[candidate, label] = weights[-1] * temperature
                self.held_out[candidate, :, label] += (held_out - offset) * temperature
                loss = float(cross_entropy(held_out, targets[-1]).sum())
                if loss > (best := min(best, loss)) + EVIDENCE:
                    break  # past its best, and wider priors take the longest to solve

    def apply(self, choice: Tensor) -> None:
        """Add each label's chosen candidate to the head."""
        layer = self.head.linear
        assert isinstance(layer, nn.Linear)
        for label, candidate in enumerate(choice):
            weight, bias = self.prior.as_layer(self.weights[candidate, label], label)
            layer.weight[label] += weight
            layer.bias[label] += bias
        if isinstance(self.head, LinearHead):
            self.head.curvature += self.curvature * (choice > 0)  # more labels leave less doubt


class _Solver(LogisticSolver):
    """Its inputs are not standardised, and its intercept has a prior: a free one would chase three labels."""

    def __init__(self, prior: Prior, label: int, intercept_only: bool) -> None:
        self.inputs = torch.cat([prior.whitened(label) * prior.gain * (not intercept_only), prior.gain], 1)
        self._variances, self._axes = principal_axes(self.inputs[:, :-1])
        self.intercept_variance = prior.intercept_variance[label]

    def ridge(self, penalty: Tensor) -> Tensor:
        ridge = super().ridge(penalty)
        ridge[:, -1] = penalty / self.intercept_variance
        return ridge
