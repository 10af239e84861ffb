"""Fitting a trained readout to another site, from a few labelled images that were drawn at random there."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .calibration import CalibrationSettings
from .heads.base import Examples, cross_entropy
from .kinds import Ordinal
from .novelty import EarlierSite, Novelty
from .pca import PATIENTS_PER_STATISTIC
from .readout import Features, Readout, side_by_side
from .units import Units
from .updating import EVIDENCE, WIDENINGS, retrain

FEWEST_PATIENTS = 5
"""In each class. A threshold under five positives still catches five in six."""
_FAMILIAR = 0.05
"""A site with no more novel images than this keeps the model's statistics, which rest on far more patients."""
_WIDENING_ABROAD = 8
"""At any other site the head is likely to be more wrong than it knows, and a few labels could not prove that."""


@dataclass(frozen=True)
class Site:
    features: Features
    """Of the labelled images."""
    examples: Examples
    units: Sequence[Units] = ()
    """Those beside the image that are to be calibrated."""
    unlabelled: Features = ()
    unlabelled_patients: np.ndarray = field(default_factory=lambda: np.empty(0, str))

    def without(self, rows: Tensor) -> Self:
        """Without the labelled images where this mask is true, and their patients' unlabelled ones."""
        kept, examples = (~rows).numpy(), self.examples
        others = ~np.isin(self.unlabelled_patients, examples.patients[~kept])
        return replace(
            self,
            features=[member[~rows] for member in self.features],
            examples=replace(examples, targets=examples.targets[kept], patients=examples.patients[kept]),
            units=[Units(units.unit, units.ids[kept]) for units in self.units],
            unlabelled=[member[torch.from_numpy(others)] for member in self.unlabelled],
            unlabelled_patients=self.unlabelled_patients[others],
        )


class Adapted(NamedTuple):
    readout: Readout
    """Fitted on all the labels."""
    folds: list[tuple[Tensor, Readout]]
    """The mask of each fold's images, and a readout that was adapted without their patients."""
    adapted: Tensor
    """(problems,): those that had enough labels. The others are as they were."""
    rejected: Tensor
    """(problems,): those among them that keep their probabilities, since the update did clearly worse."""


def adaptable(examples: Examples) -> Tensor:
    """(problems,): whether their label has enough patients of both classes, where it needs a threshold."""
    ample, kinds = examples.patients_in_rarer_class >= FEWEST_PATIENTS, examples.kinds
    for part, own in zip(kinds.parts, ample.split([part.problems for part in kinds.parts]), strict=True):
        if isinstance(part, Ordinal) and part.positive_from:
            own &= own[part.positive_from - 1].clone()
    return kinds.for_problems(ample) & (examples.count_patients() >= PATIENTS_PER_STATISTIC)


@torch.no_grad()
def adapt(shipped: Readout, site: Site, settings: CalibrationSettings) -> Adapted:
    """Try the whole adaptation on held-out patients, drop what does harm there, and then fit on all."""
    examples, kinds = site.examples, shipped.kinds
    adapted = adaptable(examples)
    site = replace(site, examples=replace(examples, targets=examples.targets.where(adapted, torch.nan)))

    def cross_validate(frozen: Tensor) -> list[tuple[Tensor, Readout]]:
        masks = (examples.folds == fold for fold in examples.folds.unique())
        return [(rows, _fit(shipped, site.without(rows), settings, frozen)) for rows in masks]

    def loss(readout: Readout, rows: Tensor) -> Tensor:
        logits = kinds.problem_logits(readout([member[rows] for member in site.features]))
        return cross_entropy(logits, site.examples.targets[rows]).sum(0)

    folds = cross_validate(torch.zeros_like(adapted))
    harm = torch.stack([loss(readout, rows) - loss(shipped, rows) for rows, readout in folds]).sum(0)
    rejected = (kinds.summed_by_label(harm) > EVIDENCE) & kinds.for_problems(shipped.learned)
    if rejected.any():
        folds = cross_validate(rejected)
    return Adapted(_fit(shipped, site, settings, rejected), folds, adapted, rejected)


def _fit(shipped: Readout, site: Site, settings: CalibrationSettings, frozen: Tensor) -> Readout:
    """The `frozen` problems keep their probabilities, and get only new thresholds and sets."""
    targets = site.examples.targets
    features = torch.cat([side_by_side(part) for part in (site.features, site.unlabelled) if part])
    is_familiar = bool((shipped.novelty(features) <= 1).float().mean() >= 1 - _FAMILIAR)
    free = replace(site.examples, targets=targets.where(~frozen, torch.nan))
    result = retrain(shipped, site.features, free, WIDENINGS[0] if is_familiar else _WIDENING_ABROAD)
    readout = result.readout
    readout.calibration.fit(result.held_out, targets, settings, result.inherited, frozen)
    held_out = readout.kinds.problem_logits(readout.kinds.output_logits(readout.calibration(result.held_out)))
    units = {units.unit: units for units in site.units}
    for unit in list(readout.poolings):
        if unit in units:
            readout.poolings[unit].fit(held_out, targets, units[unit], settings, result.inherited, frozen)
        else:
            del readout.poolings[unit]
    novelty = readout.novelty if is_familiar else _novelty_at(site, features, readout.novelty)
    _replace_novelty(readout, novelty, targets.isfinite().any(0))
    return readout


def _replace_novelty(readout: Readout, novelty: Novelty, adapted: Tensor) -> None:
    """The `adapted` problems go by this `novelty` alone. The others decide only where they did before."""
    sites, left = list(readout.earlier_sites), ~readout.kinds.for_outputs(adapted)
    if novelty is not readout.novelty:
        sites.append(EarlierSite(readout.novelty, readout.labels))
        sites[-1].outputs |= readout.novelty.limit.isfinite()
        readout.novelty = novelty
    for earlier in sites:
        earlier.outputs &= left
        left &= ~earlier.outputs
    readout.keep_earlier_sites([earlier for earlier in sites if earlier.outputs.any()])


def _novelty_at(site: Site, features: Tensor, earlier: Novelty) -> Novelty:
    """Unlabelled images count only if they are like the labelled ones: an export may hold forms and other organs."""
    patients = np.concatenate([site.examples.patients, site.unlabelled_patients])

    def moved_to(rows: Tensor) -> Novelty:
        novelty = deepcopy(earlier)
        novelty.move_to(
            features[rows], replace(site.examples, targets=features[rows, :0], patients=patients[rows.numpy()])
        )
        return novelty

    is_labelled = torch.arange(len(features)) < len(site.examples.patients)
    return moved_to(is_labelled | (moved_to(is_labelled)(features) <= 1))
