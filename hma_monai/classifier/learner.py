"""Fitting classifiers on a training set, or on parts of it, from one extraction of features."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor, nn

from ..core.devices import fitting_device
from ..core.distributed import on_main_rank
from ..core.files import fingerprint
from ..engines.trainer import run_as_one_step
from ..metrics.predictions import Predictions
from ..networks.state_dicts import weights_hash
from ..pretraining.supervised import LinearOnEncoder, Supervision, standardised_layer
from .auxiliary import AuxiliaryTargets
from .features import extract_features, uncached_features
from .fine_tuning import FineTuner, FineTuningRecipe, FineTuningSettings, HeldBack, TrainingComponents
from .heads.base import Examples, blank_linear, cross_entropy
from .heads.linear import LinearHead
from .heads.probe import Probe
from .image_set import ImageSet
from .kinds import LabelKinds
from .network import Classifier
from .novelty import USUAL_SHARE
from .output import ClassifierOutput
from .passes import SampledEncoder
from .readout import Readout, ReadoutSettings, fit_readout, side_by_side
from .results import scored
from .task import Task
from .units import Units, units_to_calibrate

_HEADS_THAT_READ = {
    "penalty": ("fine_tune", "sngp", "heteroscedastic", "sngp_heteroscedastic", "linear"),
    **dict.fromkeys(("epochs", "batch_size", "learning_rate"), ("sgd", "fine_tune")),
    **dict.fromkeys((*FineTuningRecipe.model_fields, "micro_batch_size"), ("fine_tune",)),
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
        auxiliary: AuxiliaryTargets | None = None,
    ) -> None:
        """By default the `task` is binary labels for each image."""
        self.task = task or Task(LabelKinds.of(len(training.manifest.labels)))
        self.encoders, self.training, self.settings, self.auxiliary = encoders, training, settings, auxiliary
        self.device, self.components = device, components or TrainingComponents()
        self._features = extract_features(encoders, training.pixels, device, cache_dir, with_passes=False)
        self._scored_features = cache(lambda images: extract_features(encoders, images.pixels, device, cache_dir))

    def fit(self, rows: np.ndarray | None = None, seed: int = 0) -> Fit:
        """Fit on these rows of the training set, by default all. Only a fit on all is calibrated for other units."""
        chosen = slice(None) if rows is None else rows
        fit = self._fit_images(chosen, seed)
        manifest, targets = self.training.manifest.select(chosen), self._examples(chosen, seed).targets
        for units in units_to_calibrate(manifest, self.task.unit):
            if rows is None or units.unit == self.task.unit:
                fit.classifier.readout.fit_pooling(fit.held_out, targets, units, self.settings)
        return fit

    def _fit_images(self, rows: np.ndarray | slice, seed: int) -> Fit:
        if self.settings.head == "fine_tune":
            return self._fine_tune(np.arange(len(self.training.manifest))[rows], seed)

        def measure(fit: Fit) -> dict[str, float]:
            features = [member[rows] for member in self._features]
            return {"loss": fit.classifier.readout.loss(features, self._examples(rows, seed).targets)}

        return run_as_one_step(lambda: self._fit_frozen(rows, seed), measure, self.components.handlers, self.device)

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
        manifest, kinds = self.training.manifest, self.task.kinds
        targets = kinds.problem_targets(torch.tensor(manifest.targets[rows], device=fitting_device(self.device)))
        return Examples(targets, manifest.patients[rows], self.settings.folds, seed, kinds)

    def _fit_frozen(self, rows: np.ndarray | slice, seed: int) -> Fit:
        features, examples = [member[rows] for member in self._features], self._examples(rows, seed)
        readout, held_out = on_main_rank(lambda: fit_readout(features, examples, self.settings))
        return Fit(Classifier(self.encoders, readout.to(self.device)), held_out)

    def _fine_tune(self, rows: np.ndarray, seed: int) -> Fit:
        """A first fit holds one fold back, and learns from it what the probe learns from all its folds.

        That is how long to train, the calibration, and how much more novel an unseen patient is than a seen one. The
        second fit repeats the first on all patients, and takes those over.
        """
        examples = self._examples(rows, seed)
        held_back = (examples.folds == 0) & examples.enough.any()
        mask, novelty_gap, best_epochs = held_back.cpu().numpy(), 1.0, None
        held_out = [torch.full_like(examples.targets, torch.nan) for _ in self.encoders]
        if mask.any():
            classifier, features, best_epochs = self._tune(rows, mask, seed)
            if not any(best_epochs):
                return replace(self._fit_frozen(rows, seed), best_epochs=best_epochs)
            known = held_back[:, None] & examples.enough
            members = zip(classifier.readout.heads, features, strict=True)
            held_out = [head(member[:, 0])[0].where(known, torch.nan) for head, member in members]
            novelty_gap = _novelty_gap(classifier.readout, features, held_back, self._examples(rows[~mask], seed))
        if self.settings.refit or not mask.any():
            classifier, features, best_epochs = self._tune(rows, np.zeros_like(mask), seed, best_epochs)
        calibrated = classifier.readout.fit_calibration_and_novelty(features, examples, held_out, self.settings)
        classifier.readout.novelty.limit.mul_(novelty_gap)
        return Fit(classifier, calibrated.cpu(), best_epochs or ())

    def _tune(
        self, rows: np.ndarray, held_back: np.ndarray, seed: int, last_epochs: Sequence[int] | None = None
    ) -> tuple[Classifier, list[Tensor], tuple[int, ...]]:
        """A classifier that has learned from `rows` but those `held_back`, its features of all, and the epochs kept.

        It starts from the tuned probe: a random head's first gradients would undo what the backbone has learned.
        """
        seen, pixels, settings = rows[~held_back], self.training.pixels, self.settings
        examples, classifier = self._examples(seen, seed), deepcopy(self._fit_frozen(seen, seed).classifier)
        others = self._auxiliary_examples(seen, seed)
        targets = torch.cat([examples.targets, others.targets], 1)
        unseen = HeldBack(pixels.select(rows[held_back]), self._examples(rows[held_back], seed).targets)
        identity = fingerprint(self.training.manifest.select(rows).fingerprint(), weights_hash({"all": targets}))
        features, best_epochs = [], []
        for number, (encoder, head) in enumerate(zip(classifier.encoders, classifier.readout.heads, strict=True)):
            assert isinstance(head, LinearHead)
            frozen = self._features[number][seen, 0].to(self.device)
            layers = [head.linear, *on_main_rank(partial(_probe_layers, frozen, others, settings))]
            start = zip(*(standardised_layer(layer.to(self.device), frozen) for layer in layers), strict=True)
            network = LinearOnEncoder(encoder.network, *map(torch.cat, start))
            supervision = Supervision(
                pixels=pixels.select(seen),
                targets=targets,
                loss=cross_entropy,
                masked=settings.masked(encoder.network),
                augmentation=self.components.augmentation,
                inferer=self.components.inferer,
            )
            tuner = FineTuner(
                encoder,
                network,
                supervision,
                settings,
                seed=seed,
                held_back=unseen if held_back.any() else None,
                last_epoch=last_epochs[number] if last_epochs else None,
                folder=self.components.next_folder("held_back" if held_back.any() else "all"),
                identity=identity,
                handlers=self.components.handlers,
            )
            tuner.run()
            member = uncached_features([encoder], pixels.select(rows), self.device, with_passes=False)[0]
            features.append(member.to(self.device))
            network.write(head.linear, features[-1][~held_back, 0])
            head.fit_variance(features[-1][~held_back, 0], examples)
            best_epochs.append(tuner.best_epoch)
        return classifier, features, tuple(best_epochs)

    def _auxiliary_examples(self, rows: np.ndarray, seed: int) -> Examples:
        """Without the problems that have too few patients: a constant is all that they could teach."""
        targets = self.auxiliary.targets[rows] if self.auxiliary else torch.empty(len(rows), 0)
        examples = Examples(targets.to(self.device), self.training.manifest.patients[rows], self.settings.folds, seed)
        return replace(examples, targets=examples.targets[:, examples.enough]) if self.auxiliary else examples


def _probe_layers(features: Tensor, examples: Examples, settings: FitSettings) -> list[nn.Linear]:
    """The probe's layer for `examples`, on the CPU, if they have any labels."""
    if not (labels := examples.targets.shape[1]):
        return []
    probe, layer = Probe(features, examples, settings.penalty), blank_linear(features.shape[1], labels)
    probe.solver.write(probe.weights, layer.to(features.device))
    return [layer.cpu()]


def _novelty_gap(readout: Readout, features: Sequence[Tensor], held_back: Tensor, seen: Examples) -> float:
    """How far the limit of novelty must rise, because the encoder has fitted the images that it is taken from."""
    novelty, together = deepcopy(readout.novelty), side_by_side(features)
    novelty.fit(together[~held_back], seen)
    return float(novelty(together[held_back]).nan_to_num(1).quantile(USUAL_SHARE, interpolation="higher").clamp(min=1))
