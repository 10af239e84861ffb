"""Fitting classifiers on a training set, or on parts of it, from one extraction of features."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor

from ..core.devices import fitting_device
from ..core.distributed import on_main_rank
from ..engines.trainer import run_as_one_step
from ..metrics.predictions import Predictions
from .features import extract_features, uncached_features
from .fine_tuning import EndToEnd, FineTuner, FineTuningSettings, TrainingComponents
from .heads.base import Examples
from .heads.linear import LinearHead
from .image_set import ImageSet
from .kinds import LabelKinds
from .network import Classifier
from .output import ClassifierOutput
from .passes import SampledEncoder
from .readout import ReadoutSettings, fit_readout
from .results import scored
from .task import Task
from .units import Units, known_units

_HEADS_THAT_READ = {
    "penalty": ("fine_tune", "sngp", "heteroscedastic", "sngp_heteroscedastic", "linear"),
    **dict.fromkeys(("epochs", "batch_size", "learning_rate"), ("sgd", "fine_tune")),
    **dict.fromkeys(("layer_decay", "weight_decay", "patience", "crop_area", "micro_batch_size"), ("fine_tune",)),
}
_BUILT_IN = {"knn"}.union(*_HEADS_THAT_READ.values())  # a head that is added may read any key


class FitSettings(FineTuningSettings, ReadoutSettings):
    """Everything that decides how a classifier is fitted, given its backbones and images."""

    @model_validator(mode="after")
    def _check_head_keys(self) -> Self:
        if self.head == "fine_tune" and self.ensemble == "features":
            raise ValueError("Each backbone is fine-tuned with its own head, so 'ensemble' must be 'probabilities'.")
        for key in self.differing(*_HEADS_THAT_READ) if self.head in _BUILT_IN else ():
            if self.head not in (heads := _HEADS_THAT_READ[key]):
                raise ValueError(f"'{key}' does nothing with the head {self.head}. Add --head {heads[-1]}.")
        return self


@dataclass(frozen=True)
class Fit:
    classifier: Classifier
    held_out: Tensor
    """(images, outputs): calibrated logits from heads that had not seen the patient; NaN where there are none."""
    best_epochs: tuple[int, ...] = ()
    """For each fine-tuned backbone, the epoch that early stopping kept."""


class Learner:
    """Every rank must make the same calls. They share the backbone's work, and the main rank fits the heads."""

    def __init__(
        self,
        encoders: Sequence[SampledEncoder],
        training: ImageSet,
        settings: FitSettings,
        device: torch.device,
        cache_dir: Path,
        components: TrainingComponents | None = None,
        task: Task | None = None,
    ) -> None:
        """By default the `task` is binary labels for each image."""
        self.task = task or Task(LabelKinds.of(len(training.manifest.labels)))
        self.encoders, self.training, self.settings = encoders, training, settings
        self.device, self.components = device, components or TrainingComponents()
        self._features = extract_features(encoders, training.pixels, device, cache_dir, with_passes=False)
        self._scored_features = cache(lambda images: extract_features(encoders, images.pixels, device, cache_dir))

    def fit(self, rows: np.ndarray | None = None, seed: int = 0) -> Fit:
        """Fit on these rows of the training set, by default all.

        A fit on all is also calibrated for each other unit that has several images, which a stored model then offers.
        """
        fit, chosen = self._fit_images(rows, seed), slice(None) if rows is None else rows
        manifest, targets = self.training.manifest.select(chosen), self._examples(chosen, seed).targets
        for unit, ids in known_units(manifest).items():
            if unit == self.task.unit or (rows is None and len(np.unique(ids)) < len(ids)):
                fit.classifier.readout.fit_pooling(fit.held_out, targets, Units(unit, ids), self.settings)
        return fit

    def _fit_images(self, rows: np.ndarray | None, seed: int) -> Fit:
        if self.settings.head == "fine_tune":
            return self._fine_tune(np.arange(len(self.training.manifest)) if rows is None else rows, seed)
        chosen = slice(None) if rows is None else rows

        def measure(fit: Fit) -> dict[str, float]:
            features = [member[chosen] for member in self._features]
            return {"loss": fit.classifier.readout.loss(features, self._examples(chosen, seed).targets)}

        return run_as_one_step(lambda: self._fit_frozen(chosen, seed), measure, self.components.handlers, self.device)

    def predict(self, classifier: Classifier, images: ImageSet, units: Units | None = None) -> ClassifierOutput:
        """With a classifier from `fit`."""
        if self.settings.head == "fine_tune":
            features = uncached_features(classifier.encoders, images.pixels, self.device)
        else:
            features = self._scored_features(images)
        return classifier.readout.predict(features, units=units)

    def score(self, fit: Fit, images: ImageSet, **key: Any) -> Predictions:
        """The predictions for the task's unit, beside their truth. `key` names the result."""
        units, labels = Units.of(images.manifest, self.task.unit), self.training.manifest.labels
        prediction = self.predict(fit.classifier, images, units)
        return scored(prediction, fit.classifier.readout, labels, images.manifest, units, **key)

    def _examples(self, rows: np.ndarray | slice, seed: int) -> Examples:
        manifest = self.training.manifest
        targets = self.task.kinds.problem_targets(
            torch.tensor(manifest.targets[rows], device=fitting_device(self.device))
        )
        return Examples(targets, manifest.patients[rows], self.settings.folds, seed, self.task.kinds)

    def _fit_frozen(self, rows: np.ndarray | slice, seed: int) -> Fit:
        features, examples = [member[rows] for member in self._features], self._examples(rows, seed)
        readout, held_out = on_main_rank(lambda: fit_readout(features, examples, self.settings))
        return Fit(Classifier(self.encoders, readout.to(self.device)), held_out)

    def _fine_tune(self, rows: np.ndarray, seed: int) -> Fit:
        """Start from the tuned probe: a random head's first gradients would undo what the backbone has learned."""
        examples, pixels = self._examples(rows, seed), self.training.pixels.select(rows)
        held_back = (examples.folds == 0) & examples.enough.any()
        mask = held_back.cpu().numpy()
        classifier = deepcopy(self._fit_frozen(rows[~mask], seed).classifier)
        readout, best_epochs = classifier.readout, []
        heads = [head for head in readout.heads if isinstance(head, LinearHead)]
        for encoder, head in zip(classifier.encoders, heads, strict=True):
            network = EndToEnd(encoder, head.linear)
            tuner = FineTuner(network, pixels, examples.targets, mask, self.settings, self.components)
            tuner.run(seed)
            best_epochs.append(tuner.best_epoch if mask.any() else self.settings.epochs)

        features = uncached_features(classifier.encoders, pixels, self.device, with_passes=False)
        features, held_out = [member.to(self.device) for member in features], []
        for head, member in zip(heads, features, strict=True):
            head.fit_variance(member[:, 0], examples)
            held_out.append(head.linear(member[:, 0]).where(held_back[:, None] & examples.enough, torch.nan))
        calibrated = readout.fit_calibration_and_novelty(features, examples, held_out, self.settings)
        return Fit(classifier, calibrated.cpu(), tuple(best_epochs))
