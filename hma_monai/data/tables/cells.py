"""What a cell's text means. Each function is given to `Column.parse`, which adds file and row to its errors."""

import ast
import math
import re
import unicodedata

from ..names import SPLIT_WORDS, plain, usual_name

MINUS_ONE = -1.0
"""Uncertain, as CheXpert writes it; but some tables write negatives so."""
UNCERTAIN = -2.0
IGNORED = -3.0
"""Left out of losses and metrics under every policy."""
_YES = "yes y true pos positive present x ✓ ✔ ja j wahr positiv oui vrai si sí sì sim"
_NO = "no n false neg negative absent nein nee nej falsch negativ non faux não"
_LABEL_WORDS = (
    dict.fromkeys(_YES.split(), 1.0)
    | dict.fromkeys(_NO.split(), 0.0)
    | dict.fromkeys(("uncertain", "unsure", "equivocal", "unklar", "fraglich"), UNCERTAIN)
    | {"cannot tell": IGNORED, "": math.nan}
)
_SPLIT_WORDS = SPLIT_WORDS | {"public": "valid", "private": "test"}
_SEX_WORDS = dict.fromkeys(("f", "female", "w", "weiblich"), "female") | dict.fromkeys(
    ("m", "male", "männlich"), "male"
)
_SIDE_WORDS = dict.fromkeys(("l", "left", "os", "le", "links"), "left") | dict.fromkeys(
    ("r", "right", "od", "re", "rechts"), "right"
)
_ROUNDED_BY_SPREADSHEET = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
_NO_VALUE = re.compile(r"#?n/a|nan?|null|none|unknown|[-?]|#[a-z/0]+[!?]", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"0*(\d+)([.,]0)?")


def number(text: str) -> float:
    """NaN if `text` is not a number. Decimal commas, typographic minus signs and NumPy's 1.0e+00 are numbers."""
    text = text.replace(",", ".").replace("−", "-")
    return float(text) if re.fullmatch(r"[-+]?\d+(\.\d*)?([eE][-+]\d+)?", text) else math.nan


def is_label(text: str) -> bool:
    return text.lower() in _LABEL_WORDS or number(text) in (0, 1, MINUS_ONE)


def label(text: str) -> float:
    """1, 0, `MINUS_ONE`, `UNCERTAIN`, `IGNORED`, or NaN for a blank."""
    if text.startswith("="):
        raise ValueError("is a formula without a result. Open the table in a spreadsheet, and save it again")
    if not is_label(text):
        raise ValueError("is not a label. Use 1 or 0, yes or no, -1 for uncertain, or leave it empty")
    return _LABEL_WORDS.get(text.lower(), number(text))


def grade(text: str) -> float:
    if text and number(text) not in range(5):
        raise ValueError("is not a grade from 0 to 4. Leave the cell empty for an image without a grade")
    return number(text)


def findings(text: str) -> frozenset[str] | None:
    """From a list with | or ; between its items, or a Python list. None if the image was not labelled."""
    if text.lower() != "none" and _NO_VALUE.fullmatch(text):
        return None
    try:
        items = map(str, ast.literal_eval(text)) if text.startswith("[") else re.split("[|;]", text)
        return frozenset(usual_name(item) for item in items if item.strip())
    except (SyntaxError, ValueError, TypeError):
        raise ValueError("is not a list of findings. Put | between them") from None


def class_name(text: str) -> str:
    if _NO_VALUE.fullmatch(text) and text.lower() != "none":
        return ""
    return id_key(text) if _WHOLE_NUMBER.fullmatch(text) else " ".join(text.split())


def split(text: str) -> str:
    if plain(text) not in _SPLIT_WORDS:
        raise ValueError("is not a split. Use train, valid or test")
    return _SPLIT_WORDS[plain(text)]


def identifier(text: str) -> str:
    if not text:
        raise ValueError("names nothing. Fill it in, or remove the row")
    if "+" in text and _ROUNDED_BY_SPREADSHEET.fullmatch(text):
        raise ValueError(
            "is an id that a spreadsheet has turned into a number, losing digits. "
            "Go back to the original table, and import this column as text"
        )
    return text


def image(text: str) -> str:
    return identifier(text.replace("\\", "/").removeprefix("./"))


def patient(text: str) -> str:
    if _NO_VALUE.fullmatch(text):
        raise ValueError("is not a patient's id. Fill it in, or remove the row: its patient may be in another split")
    return identifier(text)


def study(text: str) -> str:
    return identifier(text) if text and not _NO_VALUE.fullmatch(text) else ""


def id_key(name: str) -> str:
    """Equal for all spellings of one id: P7 and p7, or 007, 7 and 7.0."""
    name = unicodedata.normalize("NFKC", name)
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(name)) else name.casefold()


def sex(text: str) -> str:
    """Female, male, or whatever else the table says."""
    return _SEX_WORDS.get(plain(text)) or _other_group(text)


def age_band(text: str) -> str:
    """From years, or from DICOM's 058Y, 018M, 003W and 001D. NIH lists a few patients as over 400 years old."""
    unit = {"Y": 1, "M": 12, "W": 52, "D": 365}.get(text[-1:].upper())
    years = number(text[:-1].strip()) / unit if unit else number(text)
    if not 0 <= years <= 120:
        return ""
    return ("0-19", "20-39", "40-59", "60-79", "80+")[min(int(years // 20), 4)]


def view(text: str) -> str:
    """AP, PA, lateral, or whatever else the table says."""
    word = plain(text)
    if word in ("l", "ll", "rl", "lat") or "lateral" in word:
        return "lateral"
    return word[:2].upper() if word in ("ap", "pa", "aphorizontal") else _other_group(text)


def laterality(text: str) -> str:
    """Left, right, or whatever else the table says."""
    return _SIDE_WORDS.get(plain(text)) or _other_group(text)


def _other_group(text: str) -> str:
    """An export's NA or NULL is a blank, not a subgroup to be scored."""
    return text.lower() if text and not _NO_VALUE.fullmatch(text) else ""


GROUPS = {"sex": sex, "age": age_band, "view": view, "laterality": laterality}
"""The subgroups that scores are broken down by. Each function gives "" for a value that is not known."""
