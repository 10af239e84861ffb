"""The classifier bundles' `inference`: predictions for a folder of images, or for one."""

from typing import ClassVar

import pandas as pd

from ..core import stored
from ..core.distributed import on_main_rank, say, select_device
from ..core.errors import InputError
from ..core.runs import claiming_output
from ..core.settings import RunSettings, UserPath
from ..data.manifest import Manifest
from ..networks.weights import weights_hash
from ..reporting.predictions import write_predictions
from .features import extract_features
from .images import SKIPPED, load_images, write_skipped
from .model import load_model
from .results import unscored

PREDICTIONS = "predictions.csv"


class PredictionSettings(RunSettings):
    incidental: ClassVar[frozenset[str]] = RunSettings.incidental | {"bundle_root", "model"}

    bundle_root: UserPath
    """The bundle; by default the one that holds the config."""
    model: UserPath | None = None
    """A training run's `output_dir`, in place of the bundle's own weights."""
    skip_unreadable: bool = False
    """Leave out images that cannot be read, and list them in `skipped.csv`."""


class Predictor:
    def __init__(self, settings: PredictionSettings, dataset: Manifest) -> None:
        self.settings, self.dataset = settings, dataset

    def run(self) -> pd.DataFrame:
        """Write `predictions.csv`, and return its content."""
        settings, device = self.settings, select_device(self.settings.device)
        if settings.model is None and not (settings.bundle_root / stored.WEIGHTS).exists():
            raise InputError(f"{settings.bundle_root} has no weights. Add --model with a training run's output_dir.")
        model = load_model(settings.model or settings.bundle_root)
        classifier = model.classifier.to(device)
        inputs = {"images": self.dataset.fingerprint(), "weights": weights_hash(classifier.state_dict())}
        with claiming_output(settings, "prediction", inputs, [PREDICTIONS, SKIPPED]):
            images = load_images(
                self.dataset, model.preprocessing, classifier.image_size, settings.cache_dir, settings.skip_unreadable
            )
            features = extract_features(classifier.encoders, images.pixels, device, settings.cache_dir)
            prediction = classifier.readout.predict(features)
            result = unscored(prediction, classifier.readout, model.labels, images.manifest.images)
            notes = [*model.notes, *write_skipped(settings.output_dir, [images.manifest])]
            table = on_main_rank(lambda: write_predictions(settings.output_dir / PREDICTIONS, result))
        if unusual := int(prediction.novel.sum()):
            notes.append(f"Unlike the training images, so not to be trusted: {unusual:,} (see the column 'novel').")
        say("\n".join([*notes, f"Predictions for {len(result.images):,} images: {settings.output_dir / PREDICTIONS}"]))
        return table
