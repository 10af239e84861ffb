"""Which labels are seen and which unseen, and which images may teach the method. No image is opened here."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import Field

from ..core.errors import InputError
from ..core.settings import Many
from ..data.datasets import load_manifest
from ..data.manifest import Manifest
from ..data.names import label_key, usual_name
from ..data.policy import TablePolicy
from ..workflows.datasets import DataSettings, require_labelled, require_unit
from .text import NO_FINDING, TextSettings, label_descriptions

USUAL_UNSEEN = ("Pneumonia", "Edema", "Emphysema", "Fibrosis")
FEWEST_FINDINGS = 2
_LIKE_A_TYPO = 0.8


class TaskSettings(TextSettings, DataSettings):
    modality: Literal["chest_xray"] = "chest_xray"
    """This bundle is for chest X-rays."""
    labels: Many[str] | None = Field(None, min_length=1)
    """The seen labels; by default all of the table's that are not unseen."""
    unseen_labels: Many[str] | None = Field(None, min_length=1)
    """The findings to score by their text alone, whether or not the table has them. By default those of Pneumonia,
    Edema, Emphysema and Fibrosis that it has, and that `labels` does not name."""
    no_finding: Literal["keep", "drop"] = "keep"
    """Whether to use images with none of the labels. The published benchmark drops them; a model for use must not."""


@dataclass(frozen=True, eq=False)
class Task:
    dataset: Manifest
    """Its labels are the seen ones, then the unseen."""
    unseen: tuple[str, ...]
    descriptions: dict[str, str]

    @property
    def seen(self) -> tuple[str, ...]:
        return self.dataset.labels[: -len(self.unseen)]

    @property
    def texts(self) -> dict[str, str]:
        """What the encoder reads for each label. A column title such as rib_fracture is read as words."""
        names = {name: usual_name(name.replace("_", " ")) for name in (*self.dataset.labels, NO_FINDING)}
        return names | self.descriptions


def load_task(settings: TaskSettings) -> Task:
    table = require_unit(load_manifest(settings.dataset_dir, settings.part(TablePolicy), settings.cache_dir), "image")
    require_labelled(table.split("train"), "training split")
    unseen = _unseen_labels(table, settings)
    taken = {label_key(name) for name in (*unseen, NO_FINDING)}
    seen = table.with_labels([name for name in settings.labels or table.labels if label_key(name) not in taken]).labels
    dataset = with_columns(table, (*seen, *unseen))
    targets = dataset.targets[teaching_rows(dataset, seen), : len(seen)]
    if (usable := ((targets == 1).any(0) & (targets == 0).any(0)).sum()) < FEWEST_FINDINGS:
        raise InputError(
            f"Unseen labels are placed among the seen ones, so at least {FEWEST_FINDINGS} seen labels need positive "
            f"and negative training images without an unseen label. {table.root} has {usable}. "
            "Choose more `labels`, or fewer `unseen_labels`."
        )
    return Task(dataset, unseen, label_descriptions(settings, (*dataset.labels, NO_FINDING)))


def with_columns(manifest: Manifest, labels: Sequence[str]) -> Manifest:
    """Exactly these labels. One that the table lacks is unknown for every image."""
    shared = manifest.with_labels(manifest.shared_labels(labels))
    targets = np.full((len(manifest), len(labels)), np.nan, np.float32)
    targets[:, [labels.index(name) for name in shared.labels]] = shared.targets
    return replace(manifest, labels=tuple(labels), targets=targets)


def teaching_rows(manifest: Manifest, seen: Sequence[str]) -> np.ndarray:
    """A mask of the training images that have a known value for a `seen` label, and none of the other labels."""
    is_seen = np.isin(manifest.labels, seen)
    labelled, unseen = np.isfinite(manifest.targets[:, is_seen]).any(1), (manifest.targets[:, ~is_seen] == 1).any(1)
    return (manifest.splits == "train") & labelled & ~unseen


def protocol_rows(manifest: Manifest, no_finding: str | None) -> np.ndarray:
    """A mask of the images that `no_finding` leaves in."""
    return (manifest.targets == 1).any(1) | (no_finding == "keep")


def _unseen_labels(table: Manifest, settings: TaskSettings) -> tuple[str, ...]:
    wanted_seen = {label_key(name) for name in settings.labels or ()}
    usual = [name for name in table.shared_labels(USUAL_UNSEEN) if label_key(name) not in wanted_seen]
    unseen = settings.unseen_labels or usual
    if not unseen:
        raise InputError(
            f"{table.root} has none of the usual unseen labels ({', '.join(USUAL_UNSEEN)}) to leave out. "
            "Name the findings to score by their text with --unseen_labels."
        )
    keys, ours = [label_key(name) for name in unseen], {label_key(label): label for label in table.labels}
    described = label_descriptions(settings, unseen)
    for name, key in zip(unseen, keys, strict=True):
        if key in ("", label_key(NO_FINDING)) or keys.count(key) > 1:
            raise InputError(f"`unseen_labels` cannot have '{name}' here: name each finding once, and only findings.")
        # Taken for a new finding, a mistyped label would leave the real one among the seen.
        near = difflib.get_close_matches(key, ours, 1, _LIKE_A_TYPO)
        if near and key not in ours and name not in described:
            raise InputError(
                f"{table.root} has no label '{name}'. Did you mean '{ours[near[0]]}'? "
                "If it is a different finding, give it a text in `descriptions`."
            )
    return tuple(name.strip() for name in unseen)
