"""A data set's labels with its features, for the benchmarks that fit many heads."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hma_monai.classifier.backbones import load_backbones
from hma_monai.classifier.features import extract_features
from hma_monai.classifier.heads.base import Examples
from hma_monai.classifier.image_set import load_images
from hma_monai.classifier.readout import Readout, ReadoutSettings, fit_readout
from hma_monai.classifier.rounding import settle_precision
from hma_monai.core.distributed import select_device
from hma_monai.data.manifest import Manifest
from hma_monai.workflows.train import TrainingSettings


class Cases(NamedTuple):
    manifest: Manifest
    features: Tensor

    def select(self, rows: np.ndarray) -> "Cases":
        return Cases(self.manifest.select(rows), self.features[rows])

    def examples(self) -> Examples:
        return Examples(torch.tensor(self.manifest.targets), self.manifest.patients)

    def fit(self) -> Readout:
        return fit_readout([self.features], self.examples(), ReadoutSettings())[0]


def load_cases(manifest: Manifest, settings: TrainingSettings) -> Cases:
    backbones = load_backbones(settings.backbone, settings, "probabilities", 0)
    images = load_images(manifest, backbones.preprocessing, backbones.image_size, settings.cache_dir)
    device = select_device(settings.device)
    settle_precision(backbones.encoders, images.pixels, settings.precision, device, settings.cache_dir)
    return Cases(manifest, extract_features(backbones.encoders, images.pixels, device, settings.cache_dir)[0])


def training_settings(dataset_dir: str, **keys: Any) -> TrainingSettings:
    return TrainingSettings.parse({"dataset_dir": dataset_dir, "output_dir": "."} | keys)
