"""Which images of a data set a trained classifier may be scored on."""

from pathlib import Path

import numpy as np

from ..data.manifest import Manifest
from .images import ImageSet, load_images
from .model import Model
from .tables import DataSettings, require_labelled
from .training import TRAINING_KEYS


def unseen_images(dataset: Manifest, model: Model, folder: Path, settings: DataSettings, notes: list[str]) -> ImageSet:
    """The test split, or all of a new data set that defines none; but never a patient whom the model was trained on.

    The model knows its own data set by a fingerprint, wherever that has moved. Once the table has changed, it knows
    the files that it was trained on from the record in its `folder`, which a packed copy lacks.
    """
    own = dataset.split("train").fingerprint() == model.training_fingerprint
    manifest = require_labelled(dataset.split("test") if own else dataset.for_scoring(), "scored part")
    size = model.classifier.image_size
    images = load_images(manifest, model.preprocessing, size, settings.cache_dir, settings.skip_unreadable)
    trained_on = np.load(folder / TRAINING_KEYS) if (folder / TRAINING_KEYS).exists() else []
    patients = images.manifest.patients
    seen = np.isin(patients, patients[np.isin(images.pixels.keys, trained_on)])
    if seen.any():
        notes.append(f"{seen.sum():,} images of {dataset.name} are of training patients, and were not scored.")
        images = images.select(~seen)
        require_labelled(images.manifest, "part that the model was not trained on")
    return images
