"""Names that mean the same however they are spelled: of columns, and of labels across data sets."""

import re
import unicodedata
from collections.abc import Sequence

CHEXPERT_LABELS = (
    "No Finding", "Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Lung Lesion", "Edema",
    "Consolidation", "Pneumonia", "Atelectasis", "Pneumothorax", "Pleural Effusion", "Pleural Other", "Fracture",
    "Support Devices",
)  # fmt: skip
NIH_LABELS = (
    "Atelectasis", "Cardiomegaly", "Pleural Effusion", "Infiltration", "Mass", "Nodule", "Pneumonia", "Pneumothorax",
    "Consolidation", "Edema", "Emphysema", "Fibrosis", "Pleural Thickening", "Hernia",
)  # fmt: skip
"""In the order of ChestMNIST's columns."""
REFERABLE, GRADE, CLASS = "referable", "grade", "class"
PHANTOM_MARKER = ".phantoms"
PHANTOM_NOTICE = "The images are synthetic phantoms: these figures say nothing about patients."
DEVELOPMENT = "development"
"""The validation split beside a training split, and otherwise the training split."""
SPLIT_WORDS = (
    dict.fromkeys(("train", "training", "trainval"), "train")
    | dict.fromkeys(("valid", "val", "validation", "validate", "tune", "tuning"), "valid")
    | dict.fromkeys(("test", "testing", "holdout", "heldout"), "test")
    | dict.fromkeys(("dev", "development"), DEVELOPMENT)
)
_SPLIT_NAMES = SPLIT_WORDS | {"hold": "test", "held": "test"}
_FILLERS = ("set", "split", "data", "images", "image", "imgs", "img", "out", "png", "jpg", "jpeg", "dicom", "resized")
FOR_EXAMPLE = " For example, "
"""In a note, what follows this may name files and patients. A report leaves it out."""


def composed(text: str) -> str:
    """With each accented letter as one character. A Mac may write it as two, which look the same."""
    return unicodedata.normalize("NFC", text)


def plain(name: str) -> str:
    """`name` without case, spaces or separators: "Patient ID" and "patient_id" are both "patientid"."""
    return re.sub(r"[\s_/.\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())


_USUAL = {plain(name): name for name in (*CHEXPERT_LABELS, *NIH_LABELS, REFERABLE)}
_USUAL |= {"effusion": "Pleural Effusion", "oedema": "Edema"}


def usual_name(label: str) -> str:
    """The public data sets' name for `label` if they have one, else the user's own."""
    return _USUAL.get(plain(label), " ".join(label.split()))


def label_key(label: str) -> str:
    """Equal for all spellings of one label."""
    return plain(usual_name(label))


def means_healthy(name: str) -> bool:
    """Whether a class or finding stands for the absence of all others."""
    return plain(name) in ("normal", "normals", "healthy", "negative", "neg", "control", "nofinding", "nofindings")


def split_in_name(name: str, *, alone: bool) -> str:
    """The split that a folder's or table's name gives, or "".

    Args:
        alone: the name must say no more than that, as "b. Testing Set" does and "stress test" does not.
    """
    words = re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower())
    words = [re.sub("(?<=.)(set|data|images|labels|list)$", "", word) for word in words]
    if alone and any(word not in _SPLIT_NAMES and word not in _FILLERS and len(word) > 1 for word in words):
        return ""
    splits = {_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES}
    if splits == {"train", "valid"}:
        return "train"
    return splits.pop() if len(splits) == 1 else ""


def listing(lines: Sequence[str], most: int = 20) -> str:
    """Indented lines for a message, each after a line break, with a count of those beyond `most`."""
    more = [f"… and {len(lines) - most:,} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in [*lines[:most], *more])
