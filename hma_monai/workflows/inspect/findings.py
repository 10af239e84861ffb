"""A data set's counts and problems, as plain values."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...data.copies import file_signatures, find_copies
from ...data.datasets import Survey
from ...data.identical_files import identical_files
from ...data.images.signature import is_blank
from ...data.manifest import SPLITS, Manifest


@dataclass(frozen=True)
class Problem:
    kind: str
    """One of "missing", "unreadable", "blank" and "duplicate"."""
    image: str
    detail: str


def counts(manifest: Manifest) -> dict[str, Any]:
    """Positives are named as in predictions.csv, and counted in the unit that the labels hold for."""
    splits = {name: part for name in SPLITS if len(part := manifest.split(name))}
    classes = {name: sorted(set(values.tolist()) - {""}) for name, values in manifest.classes.items()}
    return {
        "format": manifest.format,
        **_size(manifest),
        "unit": manifest.label_unit,
        "splits": {name: _size(part) | _labels(part, classes) for name, part in splits.items()},
    }


def _size(manifest: Manifest) -> dict[str, Any]:
    """None for what is not known."""
    return {
        "images": len(manifest),
        "studies": len(set(manifest.studies.tolist())) if (manifest.studies != "").all() else None,
        "patients": len(set(manifest.patients.tolist())) if manifest.knows_patients else None,
    }


def _labels(part: Manifest, classes: dict[str, list[str]]) -> dict[str, dict[str, int]]:
    if part.label_unit == "patient":
        part = part.select(np.unique(part.patients, return_index=True)[1])
    positives = dict(zip(part.labels, (part.targets == 1).sum(axis=0).tolist(), strict=True))
    ignored = dict(zip(part.labels, np.isnan(part.targets).sum(axis=0).tolist(), strict=True))
    for label, names in classes.items():
        positives |= {f"{label}={name}": int((part.classes[label] == name).sum()) for name in names}
        ignored |= dict.fromkeys((f"{label}={name}" for name in names), int((part.classes[label] == "").sum()))
    return {"positives": positives, "ignored": ignored}


def notes(manifest: Manifest) -> list[str]:
    """What we decided for the user."""
    lines = []
    if not manifest.defines_test and len(manifest.split("test")):
        drawn = "patients" if manifest.knows_patients else "images"
        lines.append(f"The data set names no test {drawn}, so about a fifth were drawn, by split_seed.")
    training = manifest.split("train").targets
    has_both = (training == 0).any(0) & (training == 1).any(0)
    constant = [label for label, both in zip(manifest.labels, has_both, strict=True) if not both]
    if len(training) and constant:
        lines.append(f"These labels lack positive or negative training images: {', '.join(constant)}.")
    return [*manifest.notes, *lines]


def problems(found: Survey, *, decode: bool) -> list[Problem]:
    """Without decoding, only copies with the same bytes are found."""
    present = found.manifest.excluding(found.missing)
    images = present.images.tolist()
    listed = [Problem("missing", image, reason) for image, reason in found.missing.items()]
    if not decode:
        return listed + _duplicates(present, _identical(present))
    signatures, reasons = file_signatures(present.paths())
    listed += [Problem("unreadable", images[row], reason) for row, reason in reasons.items()]
    blank = [row for row in np.flatnonzero(is_blank(signatures)) if row not in reasons]
    listed += [Problem("blank", images[row], "it is all one colour") for row in blank]
    return listed + _duplicates(present, _alike(present, signatures))


def _identical(manifest: Manifest) -> Iterator[tuple[int, int]]:
    """Pairs of rows in different splits: a copy, and its original in an earlier split."""
    row_of = {image: row for row, image in enumerate(manifest.images.tolist())}
    for files in identical_files(manifest.root, row_of if len(set(manifest.splits.tolist())) > 1 else ()):
        first, *others = sorted((row_of[file] for file in files), key=lambda row: SPLITS.index(manifest.splits[row]))
        yield from ((row, first) for row in others if manifest.splits[row] != manifest.splits[first])


def _alike(manifest: Manifest, signatures: np.ndarray) -> Iterator[tuple[int, int]]:
    """As `_identical`, but for the same picture in any format or size."""
    for place in range(1, len(SPLITS)):
        later = np.flatnonzero(manifest.splits == SPLITS[place])
        earlier = np.flatnonzero(np.isin(manifest.splits, SPLITS[:place]))
        if len(later) and len(earlier):
            originals = find_copies(signatures[later], signatures[earlier])
            yield from zip(later[originals >= 0], earlier[originals[originals >= 0]], strict=True)


def _duplicates(manifest: Manifest, pairs: Iterable[tuple[int, int]]) -> list[Problem]:
    images, splits = manifest.images.tolist(), manifest.splits.tolist()
    return [
        Problem("duplicate", images[copy], f"it is in {splits[copy]}, and a copy of {images[first]} in {splits[first]}")
        for copy, first in pairs
    ]
