"""What a data set holds, whatever form it came in."""

import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pandas as pd

from ..core.errors import InputError, did_you_mean
from ..core.files import fingerprint
from .names import label_key, listing

SPLITS = ("train", "valid", "test")
IDS = ("patient", "study", "accession")


def first_known(first: np.ndarray | None, second: np.ndarray | None, unknown: str = "") -> np.ndarray:
    """For each row, the first of the two texts that is known. Either column may be absent."""
    columns = [column for column in (first, second) if column is not None] or [np.empty(0, str)]
    return np.where(columns[0] == unknown, columns[-1], columns[0])


@dataclass(frozen=True, kw_only=True, eq=False)
class Manifest:
    """A row per image, held in arrays so that its memory is not copied piecemeal by worker processes."""

    root: Path
    """The data set's folder."""
    format: str
    images: np.ndarray
    """Paths relative to `root`."""
    patients: np.ndarray
    """The images that a split keeps together. Where patients are unknown, an image or a study stands for one."""
    knows_patients: bool = True
    """Whether every image's patient is known. If not, `patients` must not be counted or shown as patients."""
    studies: np.ndarray = field(default_factory=lambda: np.empty(0, str))
    """Unique across patients; "" where unknown."""
    ids: dict[str, np.ndarray] = field(default_factory=dict)
    """To show beside a prediction: those of "patient", "study" and "accession" that any image has; "" where unknown."""
    splits: np.ndarray
    labels: tuple[str, ...]
    targets: np.ndarray
    """float32 (images, labels): 0, 1, or NaN for a label that is ignored or unknown."""
    classes: dict[str, np.ndarray] = field(default_factory=dict)
    """The labels with several classes, such as "grade" and "class": each image's class by name, or ""."""
    label_unit: Literal["image", "patient"] = "image"
    """What a label holds for. A patient's label is repeated for each image, though only one eye may show it."""
    groups: dict[str, np.ndarray] = field(default_factory=dict)
    """Those of "sex", "age" (a band), "view" and "laterality" that are given; "unknown" where a row lacks one."""
    defines_test: bool = False
    """Whether the test split is the data set's own, rather than absent or made by us."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The images left out under `skip_unreadable`, each with the reason."""
    passed_over: dict[str, str] = field(default_factory=dict)
    """Of a plain list of files, those that are not images, each with what such files are called."""
    notes: tuple[str, ...] = ()
    """How the data set was read. Every command says this; it may name files, so no shared bundle holds it."""
    scoring_notes: tuple[str, ...] = ()
    """Leaks that could not be ruled out."""

    def __post_init__(self) -> None:
        if not len(self.studies):
            object.__setattr__(self, "studies", np.full(len(self.images), ""))

    @property
    def name(self) -> str:
        return self.root.name

    def __len__(self) -> int:
        return len(self.images)

    def paths(self) -> list[str]:
        """Where each image is. As text, because making this many `Path`s takes seconds."""
        root = os.fspath(self.root)
        return [os.path.join(root, image) for image in self.images.tolist()]  # noqa: PTH118

    def select(self, rows: np.ndarray | Sequence[int] | slice) -> Self:
        """The given rows, or those where a mask is true."""
        return replace(
            self,
            images=self.images[rows],
            patients=self.patients[rows],
            studies=self.studies[rows],
            ids={name: values[rows] for name, values in self.ids.items()},
            splits=self.splits[rows],
            targets=self.targets[rows],
            classes={name: values[rows] for name, values in self.classes.items()},
            groups={name: values[rows] for name, values in self.groups.items()},
        )

    def excluding(self, images: Collection[str]) -> Self:
        return self.select(~pd.Index(self.images, dtype=object).isin(list(images)))

    def split(self, name: str) -> Self:
        """The images of one of `SPLITS`, which may be none."""
        return self.select(self.splits == name)

    def for_scoring(self) -> Self:
        """What is scored when this set comes from elsewhere: its test split, or all of it if it defines none."""
        return self.split("test") if self.defines_test else self

    def shared_labels(self, names: Sequence[str]) -> tuple[str, ...]:
        """Those of `names` that this data set has, under any spelling."""
        ours = {label_key(label) for label in self.labels}
        return tuple(name for name in names if label_key(name) in ours)

    def with_labels(self, names: Sequence[str]) -> Self:
        """Only the labels `names`, in that order and spelling."""
        if names and not (self.labels or self.classes):
            raise InputError(
                f"{self.root} has no labels. It needs a labels.csv with a 0/1 or yes/no column per label, or `grade`. "
                + " ".join(self.notes)
            )
        column_of = {label_key(label): column for column, label in enumerate(self.labels)}
        offered = [*(label for label in self.labels if label.partition("=")[0] not in self.classes), *self.classes]
        columns: list[int] = []
        for name in names:
            if name in self.classes:
                raise InputError(
                    f"The label '{name}' of {self.root} has classes, which only a classifier takes. For a label per "
                    f"""class, give its column the role `findings`: --columns '{{"findings": "{name}"}}'."""
                )
            if (column := column_of.get(label_key(name))) is None:
                raise InputError(
                    f"{self.root} has no label '{name}'.{did_you_mean(name, offered)} "
                    f"Choose `labels` from: {', '.join(offered)}. A column of class names needs the role `classes` "
                    "in `columns`."
                )
            if column in columns:
                raise InputError(f"`labels` names '{self.labels[column]}' twice. Give each label once.")
            columns.append(column)
        return replace(self, labels=tuple(names), targets=self.targets[:, columns])

    def without(self, unreadable: Mapping[str, str], *, allowed: bool) -> Self:
        """Leave out the `unreadable` images (each with its reason) if the user allows it, or else list them."""
        if not unreadable:
            return self
        rest = self.excluding(unreadable)
        if not allowed or not len(rest):
            lines = [f"{image}: {reason}" for image, reason in unreadable.items()]
            remedy = "Replace them, or add --skip_unreadable true to leave them out" if len(rest) else "Replace them"
            raise InputError(
                f"{len(lines):,} of {len(self):,} images in {self.root} cannot be read:{listing(lines, 100)}\n"
                f"{remedy}. `hma-monai inspect --json` lists every problem."
            )
        return replace(rest, skipped=self.skipped | dict(unreadable))

    def with_ids(self, ids: Mapping[str, np.ndarray]) -> Self:
        """With `ids` wherever its own are unknown."""
        merged = {name: first_known(self.ids.get(name), ids.get(name)) for name in IDS}
        return replace(self, ids={name: values for name, values in merged.items() if (values != "").any()})

    def fingerprint(self) -> str:
        """Changes with the images' names, patients, splits or targets, but not when the folder moves."""
        digest = hashlib.sha256(np.nan_to_num(self.targets, nan=-1).tobytes())
        patients = self.images if self.format == "folder" else self.patients  # a plain folder is not split by them
        for column in (self.images, patients, self.splits):
            digest.update("\0".join(column.tolist()).encode())
        return fingerprint(self.labels, digest.hexdigest())
