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
REFERABLE = "referable"
PHANTOM_MARKER = ".phantoms"
PHANTOM_NOTICE = "The images are synthetic phantoms: these figures say nothing about patients."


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


def listing(lines: Sequence[str], most: int = 20) -> str:
    """Indented lines for a message, each after a line break, with a count of those beyond `most`."""
    more = [f"… and {len(lines) - most:,} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in [*lines[:most], *more])
