"""What a path such as `12_visit2_OD.jpg` says of its patient, eye and view."""

import re
from collections import Counter

from .folders import stem

MOST_IMAGES_OF_A_STUDY, MOST_IMAGES_OF_A_NAME = 8, 50
_PATIENT_IN_PATH = re.compile(
    r"""(?<![a-z\d])(
        person\d+_(?:bacteria|virus)  # Kermany counts the two groups apart
        | (?:normal2-)?im-\d{4}(?=-\d{4}) | (?:bacteria|virus|normal)-\d+(?=-\d{4})
        | (?:patient|person|subject|pat)[_\ -]?\d+(?![a-z\d]) | p\d+(?=/(?!p\d))
        | \d{8}(?=_\d{3}$)(?<=0\d{7})  # NIH, and not a date
    )""",
    re.VERBOSE,
)
_SIDES, _VIEWS = "left|right|links|rechts|od|os|le|re|l|r", "frontal|lateral|lat|ll|pa|ap"
_SIDE_OR_VIEW = re.compile(
    rf"(?:^|[_ ./-]|(?<=\d)(?=[a-z]+\d?$))(?:(?P<side>{_SIDES})(?:[_ -]?eye)?"
    rf"|(?P<view>{_VIEWS}))\d{{0,2}}(?=$|[_ ./(-])"
)
_VISIT = re.compile(
    r"""[_\ ./-](?: (?:v|t|visit|day|week|month|year|session|exam|study|fu)[_\ -]?\d{1,3}
        | baseline | follow[_\ -]?up\d* | (?:19|20)\d\d[_.-]?(?:0\d|1[0-2])[_.-]?[0-3]\d )(?=$|[_\ ./-])""",
    re.VERBOSE,
)


def in_file_names(paths: list[str]) -> list[tuple[str, str, str]]:
    """The patient, side and view that each path shows."""
    found = []
    for path in (stem(path.lower()) for path in paths):
        start = path.rfind("/", 0, max(0, path.rfind("/"))) + 1
        name = path.rfind("/") + 1
        match = _SIDE_OR_VIEW.search(path, max(0, name - 1)) or _SIDE_OR_VIEW.search(path, max(0, start - 1))
        side, view = (match["side"] or "", match["view"] or "") if match else ("", "")
        if known := _PATIENT_IN_PATH.search(path):
            short = long = known[1]
        elif match:
            # What comes before the side names the patient, as in 12_left_2. If that is no id, all but the side does.
            before, after = (
                _without_visits(part) for part in (path[name : match.start()], path[max(name, match.end()) :])
            )
            long = (before + after).strip("_ .-") or _without_visits(path[:name].rstrip("/"))
            short = before or long
        else:
            short = long = ""
        found.append((short, long, side, view))
    counts = Counter(short for short, *_ in found)
    # A word, as in smith_left_2, must be far rarer than one that only says what the files are, as in scan_left_2.
    most_of_a_word = min(MOST_IMAGES_OF_A_STUDY, len(paths) // 4)
    limits = {short: MOST_IMAGES_OF_A_NAME if re.search(r"\d", short) else most_of_a_word for short in counts}
    return [(short if counts[short] <= limits[short] else long, side, view) for short, long, side, view in found]


def _without_visits(name: str) -> str:
    """A visit or a date may be all that tells images apart, and is then kept."""
    return rest if re.search(r"[a-z\d]", rest := _VISIT.sub("", name)) else name
