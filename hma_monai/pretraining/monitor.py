"""Knowing early whether a run learns: k-NN AUROC and feature rank on training images, and collapse alarms."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch import Tensor

from ..core.distributed import say
from ..data.splits import patient_folds
from ..metrics.scores import auroc
from ..networks.batches import map_images
from ..networks.knn import knn_probabilities
from ..networks.precision import computing_in
from .base import Pretrainer
from .batches import Stream
from .loss import entropy

ALARMS = {
    "uniform_collapse": "the teacher spreads every image alike over many prototypes. Try a lower "
    "learning_rate or teacher_temperature, or the small_data recipe",
    "single_prototype_collapse": "the teacher gives every image the same prototype. Try a lower learning_rate or "
    "centre_momentum, or a higher teacher_temperature",
}
_FOLDS = 5
_LEAST_INFORMATION = 0.02  # nats; healthy short runs on chest X-rays have 0.1 or more


class MonitorHandler:
    def attach(self, trainer: Pretrainer) -> None:
        self.trainer = trainer
        trainer.add_event_handler(Events.STARTED, self._at_start)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)

    def _at_start(self) -> None:
        if self.trainer.progress.step == 0:
            self.trainer.progress.at_start = self._measure()

    def _after_epoch(self) -> None:
        trainer = self.trainer
        record = trainer.progress.epochs[-1]
        trainer.add_to_record(self._measure())
        record["alarms"] = trainer.alarms(record)
        for name in record["alarms"]:
            say(f"ALARM {name} in epoch {record['epoch']}: {ALARMS[name]}.")

    def _measure(self) -> dict[str, float]:
        settings, dataset, backbone = self.trainer.settings, self.trainer.dataset, self.trainer.backbone.eval()
        if not settings.monitor_images:
            return {}
        rows = np.sort(Stream.MONITOR.rng(settings.seed).permutation(len(dataset))[: settings.monitor_images])

        def embed(images: Tensor) -> Tensor:
            return backbone(F.interpolate(images, settings.image_size, mode="bilinear", antialias=True))

        device = self.trainer.state.device
        run = computing_in(self.trainer.execution.precision, device, embed)
        features = map_images(run, dataset.pixels.select(rows), device, "Monitoring")
        sample = dataset.manifest.select(rows)
        score = knn_auroc(features, sample.targets, sample.patients)
        return {"feature_rank": effective_rank(features)} | ({} if score is None else {"knn_auroc": score})


def collapse_alarms(record: Mapping[str, Any], prototypes: int) -> list[str]:
    """DINO's two kinds of collapse. In both the teacher's output no longer depends on the image."""
    if record["batch_entropy"] - record["teacher_entropy"] > _LEAST_INFORMATION:
        return []
    return ["uniform_collapse" if record["teacher_entropy"] > math.log(prototypes) / 2 else "single_prototype_collapse"]


def effective_rank(features: Tensor) -> float:
    """exp(entropy of the singular values) of the centred features: about how many directions they use."""
    values = torch.linalg.svdvals(features - features.mean(0))
    return float(entropy(F.normalize(values, p=1, dim=0)).exp())


def knn_auroc(features: Tensor, targets: np.ndarray, patients: np.ndarray) -> float | None:
    """Mean AUROC over the labels that have both classes. Neighbours come from other folds of patients."""
    if not targets.shape[1] or len(np.unique(patients)) < _FOLDS:
        return None
    folds, truth = patient_folds(patients, _FOLDS, 0), torch.tensor(targets)
    scores = torch.empty_like(truth)
    for fold in np.unique(folds):
        held_out = torch.from_numpy(folds == fold)
        scores[held_out] = knn_probabilities(features[held_out], features[~held_out], truth[~held_out])
    per_label = auroc(scores.nan_to_num().numpy(), targets)
    return float(np.nanmean(per_label)) if np.isfinite(per_label).any() else None
