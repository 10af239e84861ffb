"""A run's private records of which images it used. They name files and patients, so no bundle holds them."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ..core.distributed import on_main_rank
from ..core.files import replacing, write_csv
from ..core.runs import SKIPPED, SPLITS
from .manifest import Manifest

PRETRAINED_ON = "pretraining_files.npy"


def write_splits(folder: Path, dataset: Manifest, unreadable: Mapping[str, str]) -> None:
    """Each image's patient and split, then those left out, with the split "skipped". Every rank must call this."""
    used, left_out = dataset.excluding(unreadable), list({**dataset.skipped, **unreadable})
    table = pd.DataFrame({"image": used.images, "patient": used.patients, "split": used.splits})
    if left_out:
        table = pd.concat([table, pd.DataFrame({"image": left_out, "patient": "", "split": "skipped"})])
    on_main_rank(lambda: write_csv(folder / SPLITS, table))


def write_skipped(folder: Path, manifests: Sequence[Manifest]) -> list[str]:
    """List any images that were left out, and return a note about them. Every rank must call this."""
    rows = [(manifest.name, *entry) for manifest in manifests for entry in manifest.skipped.items()]
    if not rows:
        return []
    on_main_rank(lambda: write_csv(folder / SKIPPED, pd.DataFrame(rows, columns=["dataset", "image", "reason"])))
    return [f"Unreadable images that were left out: {len(rows):,}. They are listed in {SKIPPED}."]


def write_pretrained_on(folder: Path, images: Manifest, init_weights: str | None) -> None:
    """Record `images`, and those that `init_weights` was pretrained on. Every rank must call this."""

    def write() -> None:
        with replacing(folder / PRETRAINED_ON) as partial:
            np.save(partial, np.union1d(_path_hashes(images), _pretrained_on([init_weights] if init_weights else [])))

    on_main_rank(write)


def pretraining_notes(backbones: Sequence[str], scored: Sequence[Manifest], name: str | None = None) -> list[str]:
    """A note for each of `scored` that has files which one of `backbones` was pretrained on, as far as it recorded.

    Args:
        name: in place of the folder's, for a note that goes into a bundle.
    """
    recorded = _pretrained_on(backbones)
    return [
        f"{seen:,} of the {len(images):,} scored images of {name or images.name} were pretrained on, without their "
        "labels. Scores on new patients may be lower. To measure those, pretrain on the data set with its label table."
        for images in scored
        if len(recorded) and (seen := np.isin(_path_hashes(images), recorded).sum())
    ]


def _pretrained_on(backbones: Sequence[str]) -> np.ndarray:
    """A backbone may be named by its run's folder, its `checkpoint.pt` or its `models/model.pt`."""
    paths = [Path(name).expanduser().absolute() for name in backbones]
    files = [folder / PRETRAINED_ON for path in paths for folder in (path.parents[:2] if path.is_file() else [path])]
    return np.concatenate([np.empty(0, "<u8"), *(np.load(file) for file in files if file.is_file())])


def _path_hashes(images: Manifest) -> np.ndarray:
    paths = (os.fsencode(os.path.normpath(path)) for path in images.paths())
    return np.frombuffer(b"".join(hashlib.blake2b(path, digest_size=8).digest() for path in paths), "<u8")
