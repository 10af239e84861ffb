"""The labels of a folder without a table: from the names of its files, or from a folder for each class."""

import re

import numpy as np

from .folders import split_of_folder
from .names import CLASS, composed, means_healthy, plain, usual_name
from .tables.layouts import LAYOUTS, Layout
from .tables.reader import read_names
from .tables.roles import MOST_CLASSES, Titles
from .tables.rows import Rows, firsts, mapped

FOLDER = Layout(name="folder", columns={})
CLASS_FOLDERS = Layout(name="class_folders", columns={})
_NOT_A_CLASS = re.compile(r"images?|imgs?|data|dicoms?|pngs?|jpe?gs?|left|right|od|os|pa|ap|frontal|lateral")
_NUMBERED_CLASS = re.compile(r"(class|grade|level|stage|dr|r)?\d")


def label_folder(rows: Rows, columns: Titles, notes: list[str]) -> Layout:
    """Add to `rows` the labels that their paths give, and say what kind of folder it is.

    To `columns`, the class folders are a column called "class".
    """
    for layout in LAYOUTS:
        if layout.label_in_name and all(re.search(layout.names, file, re.IGNORECASE) for file in rows["image"]):
            read_names(rows, layout)
            return layout
    classes = _class_folders(rows)
    if classes is None or CLASS in columns.get("ignore", ()):
        return FOLDER
    names = sorted(set(classes))
    healthy = [name for name in names if means_healthy(name) or any(_negates(name, other) for other in names)]
    if (len(names) == 2 and len(healthy) == 1) or CLASS in columns.get("findings", ()):
        rows.labels |= {usual_name(name): (classes == name).astype(np.float32) for name in names if name not in healthy}
    else:
        rows.classes[CLASS] = classes
    notes.append(f"The folders {', '.join(names)} are taken for classes.")
    return CLASS_FOLDERS


def _negates(name: str, other: str) -> bool:
    return plain(name) in (f"{prefix}{plain(other)}" for prefix in ("no", "non", "not"))


def _class_folders(rows: Rows) -> np.ndarray | None:
    """Each image's class: the first folder, other than a split's, in which the images differ."""
    below = mapped(_without_splits, np.array([file.rpartition("/")[0] for file in rows["image"].tolist()], object))
    while True:
        classes = mapped(lambda folder: composed(folder.partition("/")[0]), below)
        keys = mapped(plain, classes)
        names = set(keys)
        if "" in names:
            return None
        if len(names) > 1:
            return classes[firsts(keys)] if _are_classes(names) and not _are_patients(rows, keys) else None
        below = mapped(lambda folder: folder.partition("/")[2], below)


def _without_splits(folder: str) -> str:
    return "/".join(part for part in folder.split("/") if not split_of_folder(part))


def _are_classes(names: set[str]) -> bool:
    """Folders that differ only in a number are batches or patients, unless they count from grade 0."""
    if len(names) > MOST_CLASSES or any(map(_NOT_A_CLASS.fullmatch, names)):
        return False
    if all(map(_NUMBERED_CLASS.fullmatch, names)):
        return any(name.endswith("0") or len(name) > 2 for name in names)
    words = {re.sub(r"\d+", "", name) for name in names}
    return len(words) == len(names) and "" not in words and not any(re.search(r"\d{3}", name) for name in names)


def _are_patients(rows: Rows, folders: np.ndarray) -> bool:
    """Whether the headers give each folder one patient, as in a PACS export."""
    patients = rows["header patient"]
    return bool((patients != "").all() and (patients == patients[firsts(folders)]).all()) and not any(
        map(means_healthy, set(folders))
    )
