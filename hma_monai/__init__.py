"""MONAI bundles for calibrated chest X-ray and fundus classifiers.

Stored bundles name their components as ``hma_monai.NAME``, so the names below are part of the stored format:
their modules may move, the names may not. They load on first use, because importing MONAI takes seconds.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "InputError": "core.errors",
    "run_bundle": "core.bundles",
    "bundle_settings": "core.overrides",
    "read_image": "data.images.reader",
    "list_images": "data.datasets",
    "build_preprocessing": "transforms.pipeline",
    "ReadImaged": "transforms.dictionary",
    "Preprocessd": "transforms.dictionary",
    "MultiCropd": "transforms.multicrop",
    "MultiCropInferer": "pretraining.dino",
    "load_backbone": "networks.weights",
    "build_backbone": "networks.build",
    "EmbeddingSettings": "workflows.embed",
    "Embedder": "workflows.embed",
    "build_classifier": "classifier.network",
    "load_model": "classifier.storage",
    "draw_heat_map": "classifier.heat_maps",
    "PredictionSettings": "workflows.predict",
    "Predictor": "workflows.predict",
    "build_zero_shot": "zero_shot.model",
    "load_zero_shot": "zero_shot.model",
    "ZeroShotPredictor": "zero_shot.inference",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
