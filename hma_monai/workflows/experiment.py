"""Fitting on one backbone and scoring the result: on a test split, or in outer folds of all patients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..classifier.backbones import Backbones
from ..classifier.fine_tuning import TrainingComponents
from ..classifier.heat_maps import with_heat_maps
from ..classifier.image_set import ImageSet, load_images
from ..classifier.learner import Fit
from ..classifier.model import Model
from ..classifier.readout import Readout
from ..core.distributed import say
from ..core.errors import InputError
from ..data.manifest import Manifest
from ..data.records import LeftOut
from ..data.splits import patient_folds, patient_subset
from ..metrics.predictions import Predictions, pool_folds
from ..reporting.notes import fit_notes, label_notes
from ..reporting.wording import note_opening
from .leakage import load_splits, require_scorable, without_seen
from .train import TrainingSettings, learner_for


class _Fold(NamedTuple):
    training_rows: np.ndarray
    test: ImageSet


def in_folds(dataset: Manifest, folds: int, seed: int) -> Manifest:
    """With the splits "fold 0", "fold 1" and so on in place of its own."""
    if (patients := len(np.unique(dataset.patients))) < folds:
        raise InputError(f"{dataset.root} has {patients} patients, too few for {folds} folds. Lower --cross_validate.")
    return replace(dataset, splits=np.char.add("fold ", patient_folds(dataset.patients, folds, seed).astype(str)))


class Experiment:
    """All that is tuned or calibrated is so within `Learner.fit`, which never gets a patient that it is tested on."""

    def __init__(
        self,
        dataset: Manifest,
        others: Sequence[Manifest],
        backbones: Backbones,
        settings: TrainingSettings,
        components: TrainingComponents,
        cross_validate: bool = False,
    ) -> None:
        """To `cross_validate`, `dataset` must be `in_folds`. `others` are from elsewhere."""
        self.settings, self.cross_validate, self.preprocessing = settings, cross_validate, backbones.preprocessing
        self.notes: list[str] = []
        whole = replace(dataset, splits=np.full(len(dataset), "train")) if cross_validate else dataset
        self.images = load_splits(whole, backbones, settings)
        training = self.images.split("train")
        keys = backbones.preprocessing, backbones.image_size, settings.cache_dir, settings.skip_unreadable
        self.elsewhere = [without_seen(load_images(other, *keys), training.seen(), backbones.seen) for other in others]
        if cross_validate:
            self.images = require_scorable(training.leave_out(training.are_in(backbones.seen), LeftOut.PRETRAINED_ON))
            self.folds = self._outer_folds(dataset, training)
        else:
            self.folds = [_Fold(np.arange(len(training.manifest)), require_scorable(self.images.split("test")))]
        self.learner = learner_for(backbones, training, settings, components)

    def with_all_labels(self, setting: str = "id") -> list[Predictions]:
        """At home, then elsewhere. Under cross-validation, the other sites are scored by a fit on all patients."""
        learner, parts, models = self.learner, [], []
        for number, fold in enumerate(self.folds):
            if self.cross_validate:
                say(f"Testing fold {number}; the last is {len(self.folds) - 1}.")
            fit = learner.fit(fold.training_rows if self.cross_validate else None, self.settings.seed)
            self.notes += fit_notes(fit, learner.training.manifest.select(fold.training_rows))
            parts.append(learner.score(fit, fold.test, setting=setting))
            models.append(self._model(fit))
        if self.cross_validate and self.elsewhere:
            fit = learner.fit(seed=self.settings.seed)
        away = [with_heat_maps(learner.score(fit, other, setting="ood"), self._model(fit)) for other in self.elsewhere]
        return [with_heat_maps(self._pooled(parts), *models), *away]

    def with_fewer_labels(self, fraction: float, repeats: int) -> list[Predictions]:
        """Within a repeat the subsets are nested, so a smaller fraction differs only by having fewer patients."""
        training, results = self.learner.training.manifest, []
        readouts: list[Readout] = []
        for repeat in range(repeats):
            seed, parts = self.settings.seed * repeats + repeat, []
            key: dict[str, Any] = {"setting": "semi_supervised", "label_fraction": fraction, "repeat": repeat}
            for rows, test in self.folds:
                fit = self.learner.fit(rows[patient_subset(training.select(rows), fraction, seed)], seed)
                readouts.append(fit.classifier.readout)
                parts.append(self.learner.score(fit, test, **key))
            results.append(self._pooled(parts))
        self.notes += label_notes(readouts, training.labels, f"{note_opening(results[0].key)}, for")
        return results

    def _model(self, fit: Fit) -> Model:
        return Model(classifier=fit.classifier, labels=self.images.manifest.labels, preprocessing=self.preprocessing)

    def _pooled(self, parts: Sequence[Predictions]) -> Predictions:
        return pool_folds(parts) if self.cross_validate else parts[0]

    def _outer_folds(self, dataset: Manifest, training: ImageSet) -> list[_Fold]:
        """A copy of a test image under another patient's id leaves the fit, so that each patient is still tested."""
        folds, copies = [], np.zeros(len(training.manifest), bool)
        for name in sorted(set(dataset.splits.tolist()), key=lambda name: (len(name), name)):
            patients = dataset.patients[dataset.splits == name]
            test = self.images.select(np.isin(self.images.manifest.patients, patients))
            if not len(test.manifest):
                raise InputError(f"No image of {name} of {dataset.root} is left to score. Lower --cross_validate.")
            rows = np.flatnonzero(~np.isin(training.manifest.patients, patients))
            copied = training.select(rows).are_in(test.seen())
            copies[rows[copied]] = True
            folds.append(_Fold(rows[~copied], test))
        if copies.any():
            self.notes.append(f"Images not trained on for a fold that holds a copy of them: {copies.sum():,}.")
        return folds
