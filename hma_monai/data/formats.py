"""The label tables that we know. To add one, write a function from `Table` to `Rows` and list it in `FORMATS`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..core.errors import InputError, did_you_mean
from . import cells
from .folders import stem
from .names import CHEXPERT_LABELS, NIH_LABELS, label_key, plain, usual_name
from .rows import GRADE, Rows
from .tables import Column, Table

NIH_LISTS = {"train": "train_val_list.txt", "test": "test_list.txt"}
_IMAGE = ("image", "image id", "image name", "image path", "image file", "file name", "file path", "file", "path")
_PATIENT = ("patient", "patient id", "subject", "subject id")
_SPLIT = ("split", "subset", "partition")
_GROUPS = {
    "sex": (cells.sex, ("sex", "gender", "patient sex", "patient gender")),
    "age": (cells.age_band, ("age", "patient age")),
    "view": (cells.view, ("view", "view position", "AP/PA", "Frontal/Lateral")),
}
_CHEXPERT_PATH = re.compile(r"(?:[^/]*/)*?((?:[^/]+/)?patient\d+/study\d+/.+)", re.IGNORECASE)
_LIKE_A_PATIENT = re.compile(r"patient|subject|person|participant|mrn|^case|^(p|pat|pt)?id$")


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    image_titles: tuple[str, ...]
    """What the image column may be called."""
    resembles: Callable[[Table], object] = bool
    """Tells this format from a later one whose image column has the same title."""
    read: Callable[[Table], Rows]
    tables: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each split, the names (without extension) that its table may have, the preferred one first."""
    image_folders: tuple[str, ...] = ()
    """Where to take an image from if several folders have a file of its name."""

    def fits(self, table: Table) -> bool:
        return bool(table.find(*self.image_titles) and self.resembles(table))


def _groups(table: Table) -> dict[str, np.ndarray]:
    columns = {name: (table.find(*titles), meaning) for name, (meaning, titles) in _GROUPS.items()}
    groups = {name: column.parse(meaning) for name, (column, meaning) in columns.items() if column}
    if side := table.find("Frontal/Lateral"):
        groups["view"][side.parse(cells.view) == "lateral"] = "lateral"
    return groups


def _chexpert(table: Table) -> Rows:
    def image(text: str) -> str:
        """Without the data set's own folder, which users rename."""
        if match := _CHEXPERT_PATH.match(cells.image(text)):
            return match[1]
        raise ValueError("names no patient, as train/patient00001/study1/view1_frontal.jpg does")

    rows = _own(table, image)
    rows.patients = np.array([name.lower().rpartition("/study")[0].rpartition("/")[2] for name in rows.images], object)
    if "view" not in rows.groups:  # the test table tells only by its file names
        views = ["lateral" if "lateral" in name.lower() else cells.UNKNOWN for name in rows.images]
        rows.groups["view"] = np.array(views, object)
    return rows


def _has_chexpert_paths(table: Table) -> bool:
    paths = table.require("Path").texts[:10]
    return not table.find(*_PATIENT) and any(_CHEXPERT_PATH.match(path.replace("\\", "/")) for path in paths)


def _nih(table: Table) -> Rows:
    bits = {label_key(name): 1 << place for place, name in enumerate(NIH_LABELS)} | {label_key("No Finding"): 0}

    def findings(text: str) -> int:
        for name in text.split("|"):
            if label_key(name) not in bits:
                raise ValueError(f"is not a list of NIH's findings.{did_you_mean(name, NIH_LABELS)}".rstrip("."))
        return sum({bits[label_key(name)] for name in text.split("|")})

    images = table.require("Image Index").parse(cells.image)
    found = table.require("Finding Labels").parse(findings, int)
    return Rows(
        images=images,
        patients=table.require("Patient ID").parse(lambda text: cells.patient_key(cells.patient(text))),
        splits=_nih_splits(table),
        labels={name: (found & bits[label_key(name)] > 0).astype(np.float32) for name in NIH_LABELS},
        groups=_groups(table),
    )


def _nih_splits(table: Table) -> np.ndarray | None:
    """From the two lists beside the table. If only one is there, the other split is all the rest."""
    paths = {split: table.path.with_name(name) for split, name in NIH_LISTS.items()}
    lists = {split: _listed(path) for split, path in paths.items() if path.exists()}

    def split(text: str) -> str:
        name = _bare(text)
        found = [split for split, listed in lists.items() if name in listed] or list(paths.keys() - lists.keys())
        if len(found) != 1:
            raise ValueError(f"must be in exactly one of {' and '.join(NIH_LISTS.values())}, but is in {len(found)}")
        return found[0]

    return table.require("Image Index").parse(split) if lists else None


def _listed(path: Path) -> set[str]:
    try:
        return set(map(_bare, path.read_text("utf-8-sig").split()))
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}.") from error


def _bare(image: str) -> str:
    return stem(image.replace("\\", "/").rpartition("/")[2].lower())


def _eyepacs(table: Table) -> Rows:
    def patient(text: str) -> str:
        if match := re.match(r"(\d+)_(left|right)", _bare(text)):
            return match[1]
        raise ValueError("is not an EyePACS id such as 10_left. In a table of your own, call `level` `grade`")

    usage = table.find("Usage", *_SPLIT)
    return Rows(
        images=table.require("image").parse(cells.image),
        patients=table.require("image").parse(patient),
        splits=usage.parse(cells.split) if usage else None,
        labels={GRADE: table.require("level").parse(cells.grade, np.float32)},
    )


def _aptos(table: Table) -> Rows:
    def image(text: str) -> str:
        """A spreadsheet drops the leading zeros of an id that is all digits."""
        return text.zfill(12) if text.isdigit() else cells.image(text)

    split = table.find(*_SPLIT)
    return Rows(
        images=table.require("id_code").parse(image),
        splits=split.parse(cells.split) if split else None,
        labels={GRADE: table.require("diagnosis").parse(cells.grade, np.float32)},
    )


def _own(table: Table, image_name: Callable[[str], str] = cells.image) -> Rows:
    image, patient, split, grade = table.require(*_IMAGE), table.find(*_PATIENT), table.find(*_SPLIT), table.find(GRADE)
    described = {plain(title) for _, titles in _GROUPS.values() for title in titles}
    labels = {GRADE: grade.parse(cells.grade, np.float32)} if grade else {}
    unused = []
    for key, column in table.columns.items():
        if any(column is known for known in (image, patient, split, grade)) or key in described:
            continue
        if not _holds_labels(column) or key in ("id", "#", "no", "row", "index"):
            _check_unused(column, has_patient=bool(patient), has_split=bool(split))
            unused.append(column.title)
        elif (name := usual_name(column.title)) in labels:
            raise InputError(f"{table.path} has two columns for the label '{name}'. Remove or rename one.")
        else:
            labels[name] = column.parse(cells.label, np.float32)
    return Rows(
        images=image.parse(image_name),
        patients=patient.parse(cells.patient) if patient and any(patient.texts) else None,
        splits=split.parse(cells.split) if split and any(split.texts) else None,
        labels=labels,
        groups=_groups(table),
        unused_columns=unused,
    )


def _holds_labels(column: Column) -> bool:
    """Notes and dates have no cell that reads as a label. In any other column, such a cell is a mistake to report."""
    if column.title.startswith("#"):
        return False
    known = usual_name(column.title) in (*CHEXPERT_LABELS, *NIH_LABELS)
    return known or any(text and cells.is_label(text) for text in column.texts)


def _check_unused(column: Column, *, has_patient: bool, has_split: bool) -> None:
    """To overlook the patients or the split would put test patients into training."""
    if column.title.startswith("#") or not any(column.texts):
        return
    if not has_patient and _LIKE_A_PATIENT.search(plain(column.title)) and len(column.texts) < len(column.rows):
        role = "patient"
    elif not has_split and any(plain(text) in ("train", "training", "test", "testing") for text in column.texts):
        role = "split"
    else:
        return
    raise InputError(
        f"{column.path}: the column '{column.title}' seems to give each image's {role}. "
        f"If it does, call it '{role}'. If not, call it '#{column.title}'."
    )


OWN = Format(name="own", image_titles=_IMAGE, read=_own, tables={"train": ("labels",)})
FORMATS = (
    Format(
        name="chexpert",
        image_titles=("Path",),
        resembles=_has_chexpert_paths,
        read=_chexpert,
        tables={"train": ("train", "train_cheXbert"), "valid": ("valid",), "test": ("test_labels", "test")},
    ),
    Format(
        name="nih",
        image_titles=("Image Index",),
        read=_nih,
        tables={"train": ("Data_Entry_2017_v2020", "Data_Entry_2017", "sample_labels")},
        image_folders=("images",),
    ),
    Format(
        name="eyepacs",
        image_titles=("image",),
        resembles=lambda table: table.find("level") and not table.find(GRADE, *_PATIENT),
        read=_eyepacs,
        tables={"train": ("trainLabels",), "test": ("retinopathy_solution",)},
        image_folders=("train", "test"),
    ),
    Format(
        name="aptos",
        image_titles=("id_code",),
        read=_aptos,
        tables={"train": ("train",)},
        image_folders=("train_images",),
    ),
    OWN,
)
