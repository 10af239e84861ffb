"""The patients, studies and views of images that are to be predicted, as far as anything tells them."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ..core.errors import InputError
from .datasets import listed, survey
from .inventory import MASKS, Inventory
from .manifest import Manifest, first_known
from .policy import TablePolicy
from .tables.sources import tables_near


class _AnyRows(TablePolicy):
    needs_patients = False


def unidentified(names: Sequence[str]) -> Manifest:
    """Images of which nothing is known but their names."""
    images = np.array(names, str)
    return Manifest(
        root=Path(),
        format="folder",
        images=images,
        patients=images,
        knows_patients=False,
        splits=np.full(len(images), "test"),
        labels=(),
        targets=np.empty((len(images), 0), np.float32),
    )


def identified_files(files: Sequence[str]) -> Manifest:
    """The files as they are given, with what their DICOM headers or their names say, but for DICOM's other objects."""
    paths = [Path(file).absolute() for file in files]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    names = [path.relative_to(root).as_posix() for path in paths]
    inventory, found = Inventory(root, None, list(dict.fromkeys(names))), unidentified(names)
    found = _with_facts(found, listed(inventory)) if len(inventory.images) else found
    kinds = (inventory.passed_over.get(name, MASKS) for name in names)
    others = {file: kind for file, kind in zip(files, kinds, strict=True) if kind != MASKS}  # a mask was asked for
    return _by_shown_patients(replace(found, images=np.array(files, str), passed_over=others).excluding(others))


def with_table_facts(images: Manifest, policy: TablePolicy, cache_dir: Path | None = None) -> Manifest:
    """With the ids and views that a table in their folder gives. It is not needed, so a faulty one is only noted."""
    if tables_near(images.root):
        try:
            lenient = _AnyRows.parse(policy.model_dump(exclude={"frontal_only"}))
            images = _with_facts(images, survey(images.root, lenient, cache_dir, elsewhere=True).manifest)
        except InputError as error:
            note = f"No patient, study or view is taken from the table there. {error}"
            images = replace(images, notes=(*images.notes, note))
    return _by_shown_patients(images)


def _with_facts(images: Manifest, source: Manifest) -> Manifest:
    """What `source` says of an image comes first. An image that neither knows gets the id ""."""
    rows = pd.Index(source.images, dtype=object).get_indexer(images.images)

    def of_source(values: np.ndarray, unknown: str = "") -> np.ndarray:
        return np.append(values, unknown)[rows]

    groups = {
        name: first_known(of_source(values, "unknown"), images.groups.get(name), "unknown")
        for name, values in source.groups.items()
    }
    images = replace(
        images,
        studies=first_known(of_source(source.studies), images.studies),
        groups=images.groups | groups,
        ids={name: of_source(values) for name, values in source.ids.items()},
    ).with_ids(images.ids)
    if not source.knows_patients or (rows < 0).all():
        return images
    ours = images.patients if images.knows_patients else None
    return replace(images, patients=first_known(of_source(source.patients), ours), knows_patients=True)


def _by_shown_patients(images: Manifest) -> Manifest:
    """A split keeps together all who may be one person. A prediction pools only those who have one id."""
    if not images.knows_patients or "patient" not in images.ids:
        return images
    return replace(images, patients=np.where(images.patients == "", "", images.ids["patient"]))
