"""A run's private records of which images it used. They name files and patients, so no bundle holds them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path

import pandas as pd

from ..core.distributed import on_main_rank
from ..core.files import write_csv
from ..core.runs import SKIPPED, SPLITS
from .manifest import Manifest


class LeftOut(StrEnum):
    """Why an image that can be read is not used."""

    BLANK = "it is blank"
    COPY = "it is a copy of a training image"
    TRAINING_PATIENT = "its patient has a training image"
    PRETRAINED_ON = "the backbone was pretrained on it"
    LATERAL = "it is a lateral view, and the model is for frontal ones"


_HEADINGS: dict[str, str] = {
    LeftOut.BLANK: "Blank images, which were not trained on",
    LeftOut.COPY: "Test images that are copies of training images, and so not scored",
    LeftOut.TRAINING_PATIENT: "Copies of training images and other images of training patients, not scored",
    LeftOut.PRETRAINED_ON: "Images that the backbone was pretrained on, and so not scored",
    LeftOut.LATERAL: "Lateral views that were not pooled with their frontal ones",
}


def write_splits(folder: Path, dataset: Manifest, skipped: Mapping[str, str]) -> None:
    """Each image's patient and split, then those left out, with the split "skipped". Every rank must call this."""
    used, left_out = dataset.excluding(skipped), list({**dataset.skipped, **skipped})
    table = pd.DataFrame(
        {"image": used.images, "patient": used.patients if used.knows_patients else "", "split": used.splits}
    )
    if left_out:
        table = pd.concat([table, pd.DataFrame({"image": left_out, "patient": "", "split": "skipped"})])
    on_main_rank(lambda: write_csv(folder / SPLITS, table))


def write_skipped(folder: Path, manifests: Sequence[Manifest]) -> list[str]:
    """List any images that were left out, and return notes on those and on leaks. Every rank must call this."""
    rows = [(manifest.name, *entry) for manifest in manifests for entry in reasons_left_out(manifest).items()]
    table = pd.DataFrame(rows, columns=["dataset", "image", "reason"])
    on_main_rank(lambda: write_csv(folder / SKIPPED, table) if rows else (folder / SKIPPED).unlink(missing_ok=True))
    named = len(manifests) > 1
    return [
        f"{f'{manifest.name}: ' if named else ''}{note}"
        for manifest in manifests
        for note in (
            *(f"{count} They are listed in {SKIPPED}." for count in left_out_notes(manifest)),
            *manifest.scoring_notes,
        )
    ]


def reasons_left_out(manifest: Manifest) -> dict[str, str]:
    return manifest.skipped | {file: f"{kind} are passed over" for file, kind in manifest.passed_over.items()}


def left_out_notes(manifest: Manifest) -> list[str]:
    """Counts by reason, which name no file."""
    counts = Counter(
        _HEADINGS.get(reason, "Unreadable images that were left out") for reason in manifest.skipped.values()
    )
    return [f"{heading}: {count:,}." for heading, count in counts.items()]
