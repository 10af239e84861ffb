"""Which images of a data set a model may be trained on, and scored on."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..classifier.backbones import Backbones
from ..classifier.image_set import ImageSet, load_images
from ..classifier.model import Model
from ..classifier.rounding import settle_precision
from ..core.distributed import on_main_rank, select_device
from ..core.errors import InputError
from ..data.leakage import PRETRAINED_ON, TRAINED_ON, SeenImages
from ..data.manifest import Manifest
from ..data.records import LeftOut
from .datasets import DataSettings, require_labelled

RECORDS = (TRAINED_ON, PRETRAINED_ON)
_SAME_IDS = (
    "Patients whose short id also occurs among the training patients: {count:,}. They are scored, as ids of different "
    "sites coincide. If they are the same people, that flatters the scores: remove them from the table."
)
_NO_RECORD = (
    "A backbone is packed or from an earlier release, and has no record of its pretraining images' content. Any that "
    f"are scored here flatter it. To leave them out, copy its run's {PRETRAINED_ON} into its folder."
)


def load_splits(dataset: Manifest, backbones: Backbones, settings: DataSettings) -> ImageSet:
    """The training and test images together, so that all unreadable ones are found before any work starts.

    Blank training images are left out, and so is each test image that the head or a backbone would have seen.
    The encoders' precision is settled on the training images.
    """
    used = dataset.select(dataset.splits != "valid")
    images = load_images(
        used, backbones.preprocessing, backbones.image_size, settings.cache_dir, settings.skip_unreadable
    )
    images = images.leave_out(images.pixels.blank & (images.manifest.splits == "train"), LeftOut.BLANK)
    require_labelled(images.manifest.split("train"), "training split")
    training, device = images.split("train").pixels, select_device(settings.device)
    settle_precision(backbones.encoders, training, backbones.precision, device, settings.cache_dir)
    for seen, reason in ((images.split("train").seen(), LeftOut.COPY), (backbones.seen, LeftOut.PRETRAINED_ON)):
        is_test = images.manifest.splits == "test"
        is_test[is_test] = images.select(is_test).are_in(seen)
        images = images.leave_out(is_test, reason)
    if backbones.lack_a_record:
        images = replace(images, manifest=replace(images.manifest, scoring_notes=(_NO_RECORD,)))
    return images


def write_records(folder: Path, trained_on: SeenImages, pretrained_on: SeenImages) -> None:
    """Every rank must call this."""
    on_main_rank(lambda: trained_on.write(folder / TRAINED_ON))
    if pretrained_on:
        on_main_rank(lambda: pretrained_on.write(folder / PRETRAINED_ON))


def is_own(dataset: Manifest, model: Model) -> bool:
    """Whether this is the data set that the model was trained on, wherever that has moved."""
    return dataset.split("train").fingerprint() == model.training_fingerprint


def unseen_images(dataset: Manifest, model: Model, folder: Path, settings: DataSettings) -> ImageSet:
    """The test split, or all of a new data set that defines none; but no image that the model has learned from.

    It knows those from the records in its `folder`. A packed copy has none, and knows only its own data set.
    """

    def load(manifest: Manifest) -> ImageSet:
        size = model.classifier.image_size
        return load_images(manifest, model.preprocessing, size, settings.cache_dir, settings.skip_unreadable)

    trained_on, pretrained_on = (SeenImages.read([folder], name) for name in RECORDS)
    if not is_own(dataset, model):
        return without_seen(load(require_labelled(dataset.for_scoring(), "scored part")), trained_on, pretrained_on)
    images = load(require_labelled(dataset.split("test"), "scored part"))
    if not len(trained_on.signatures):
        trained_on |= load(dataset.split("train")).seen()
    images = images.leave_out(images.are_in(trained_on), LeftOut.COPY)
    return without_seen(images, SeenImages(), pretrained_on)


def without_seen(images: ImageSet, trained_on: SeenImages, pretrained_on: SeenImages) -> ImageSet:
    """For another data set: a patient is left out who has a training image, or a training patient's record number."""
    patients = images.manifest.patients
    images = images.leave_out(np.isin(patients, patients[images.are_in(trained_on)]), LeftOut.TRAINING_PATIENT)
    same, perhaps = trained_on.share_an_id(images.manifest)
    if count := len(np.unique(images.manifest.patients[perhaps])):
        note = _SAME_IDS.format(count=count)
        images = replace(images, manifest=replace(images.manifest, scoring_notes=(note,)))
    images = images.leave_out(same, LeftOut.TRAINING_PATIENT)
    return require_scorable(images.leave_out(images.are_in(pretrained_on), LeftOut.PRETRAINED_ON))


def require_scorable(images: ImageSet) -> ImageSet:
    if not np.isfinite(images.manifest.targets).any():
        raise InputError(
            f"No labelled image of {images.manifest.root} is left to score: all are of training patients, or were "
            "pretrained on. Give other data to score, or pretrain on the data set with its label table."
        )
    return images
