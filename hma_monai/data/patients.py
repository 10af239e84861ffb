"""Whose each image is, by its table, its DICOM header and its name; and so which images no split may part."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from .folders import identical_files, stem
from .names import FOR_EXAMPLE
from .tables import cells
from .tables.rows import Rows, firsts, mapped

_PLACEHOLDER = re.compile(r"anon(ym[a-z]*)?|unknown|none|n/?a|null|patient|(no|patient)? ?id|removed|[x*?_ -]+", re.I)
_MOST_IMAGES_OF_A_STUDY, _MOST_IMAGES_OF_A_NAME = 8, 50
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


def add_headers(rows: Rows, headers: pd.DataFrame) -> None:
    """The table's subgroups come first. Ids are kept beside the table's, which may spell them otherwise."""
    said = {name: column.to_numpy(object) for name, column in headers.items() if (column.to_numpy(object) != "").any()}
    for role, meaning in cells.GROUPS.items():
        if role in said:
            rows.fill(role, mapped(meaning, said[role]))
    for role, name in [("header patient", "patient"), ("header study", "study"), ("accession", "accession")]:
        if name in said:
            rows.fill(role, said[name])


def drop_constant_ids(rows: Rows) -> None:
    """Anonymisers give every file one id. Only the few images of a single study may really share theirs."""
    images = (
        rows.take(firsts(rows["image"]) == np.arange(len(rows)))
        if "header patient" in rows.facts or "header study" in rows.facts
        else None
    )
    if images is None:
        return
    is_one_study = (
        len(images) <= _MOST_IMAGES_OF_A_STUDY and len(set(images["header study"])) == 1 and images["header study"][0]
    )
    for role in {"header patient", "header study", "accession"} & rows.facts.keys():
        counts = Counter(filter(None, images[role].tolist()))
        constant = [
            name
            for name, count in counts.items()
            if _PLACEHOLDER.fullmatch(name)
            or (len(counts) == 1 and count > max(1, len(images) / 2) and not is_one_study)
            or count > max(_MOST_IMAGES_OF_A_NAME, len(images) / 2)
        ]
        rows.facts[role] = np.where(pd.Index(rows[role], dtype=object).isin(constant), "", rows[role])


def add_patients(rows: Rows, notes: list[str], *, infer: bool) -> None:
    """Fill in patients and studies from the headers and, failing those, from names such as 12_left.jpg."""
    rows.fill("study", rows["header study"])
    rows.fill("study", rows["accession"])
    if not infer:
        rows.facts.pop("header patient", None)
        return
    if ((rows["patient"] == "") & (rows["header patient"] != "")).any():
        rows.fill("patient", rows["header patient"])
        rows.patients_are_inferred = True
        notes.append("Patients are taken from the DICOM headers.")
    if (unknown := np.flatnonzero(rows["patient"] == "")).size:
        found = np.full((len(rows), 3), "", object)
        found[unknown] = _in_names([stem(file.lower()) for file in rows["image"][unknown].tolist()])
        patients, sides, views = found.T
        rows.fill("view", mapped(cells.view, views))
        rows.fill("laterality", mapped(cells.laterality, sides))
        named = np.flatnonzero(patients != "")
        if len(set(patients[named])) < len(set(rows["image"][named])):  # or the names show no patient twice
            rows.fill("patient", patients)
            rows.patients_are_inferred = True
            example = f"{rows['image'][named[0]]} is of patient {patients[named[0]]}"
            notes.append(f"Patients are taken from the file names.{FOR_EXAMPLE}{example}.")


def sides(rows: Rows) -> np.ndarray:
    """Each image's laterality, by its header or else its name."""
    named = [cells.laterality(side) for _, side, _ in _in_names([stem(file.lower()) for file in rows["image"]])]
    return np.where(rows["laterality"] == "", np.array(named, object), rows["laterality"])


def _in_names(paths: list[str]) -> list[tuple[str, str, str]]:
    """The patient, side and view that each path shows."""
    found = []
    for path in paths:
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
    most_of_a_word = min(_MOST_IMAGES_OF_A_STUDY, len(paths) // 4)
    limits = {short: _MOST_IMAGES_OF_A_NAME if re.search(r"\d", short) else most_of_a_word for short in counts}
    return [(short if counts[short] <= limits[short] else long, side, view) for short, long, side, view in found]


def _without_visits(name: str) -> str:
    """A visit or a date may be all that tells images apart, and is then kept."""
    return rest if re.search(r"[a-z\d]", rest := _VISIT.sub("", name)) else name


def known_patients(rows: Rows, patients: np.ndarray) -> np.ndarray:
    """`patients`, with "" for a stand-in. A header's id is as it stands there: to a PACS, 007 and 7 are two people."""
    named = rows["patient"]
    return np.where((named == "") | (named == rows["header patient"]), named, patients)


def header_ids(rows: Rows) -> dict[str, np.ndarray]:
    """All that the headers state but placeholders. An id that every file has is worth showing, if not trusting."""
    roles = {"patient": "header patient", "study": "header study", "accession": "accession"}
    return {
        name: mapped(lambda text: "" if _PLACEHOLDER.fullmatch(text) else text, rows[role])
        for name, role in roles.items()
        if role in rows.facts
    }


def unique_studies(rows: Rows, patients: np.ndarray) -> np.ndarray:
    """Where patients' studies are each numbered from 1, the patient becomes part of the id."""
    studies = rows["study"]
    known = (studies != "") & (rows["patient"] != "")
    if (patients[known] != patients[known][firsts(studies[known])]).any():
        return np.where(known, patients + "/" + studies, studies)
    return studies


def keep_together(rows: Rows, root: Path, *, for_made_split: bool) -> np.ndarray:
    """For each image, the patient whose split it shares.

    An image of an unknown patient stands for one, with the rest of its study. For a made split that includes copies of
    its file, and its name is the table's without extension, so that a converted copy of the data set is split alike.
    """
    unknown = rows["patient"] == ""
    names = rows["patient"].copy()
    names[unknown] = (
        [stem(name.lower()) for name in rows["name"][unknown]] if for_made_split else rows["image"][unknown]
    )
    links = [mapped(cells.id_key, names) if for_made_split else np.where(unknown, names, mapped(cells.id_key, names))]
    if "header patient" in rows.facts:
        links.append(rows["header patient"])
    if unknown.any():
        links += [mapped(cells.id_key, rows[role]) for role in ("study", "header study") if role in rows.facts]
        if for_made_split:
            files = rows["image"][unknown].tolist()
            first = {copy: copies[0] for copies in identical_files(root, files) for copy in copies}
            links += [mapped(lambda file: first.get(file, ""), rows["image"])] if first else []
    names = names[firsts(links[0])]
    if len(links) == 1:
        return names
    order = np.lexsort([names.astype(str), unknown])  # so that the order of the rows does not choose the name
    chosen = np.empty(len(rows), int)
    chosen[order] = order[firsts(_components(links)[order])]
    return names[chosen]


def _components(links: list[np.ndarray]) -> np.ndarray:
    """A number for each row, equal for the rows that any chain of shared ids joins."""
    from scipy.sparse import coo_array  # slow to import, and most data sets have one source of patients
    from scipy.sparse.csgraph import connected_components

    rows = np.arange(len(links[0]))
    ends = np.concatenate([np.where(ids == "", rows, firsts(ids)) for ids in links])
    graph = coo_array((np.ones(len(ends), bool), (np.tile(rows, len(links)), ends)), shape=(len(rows), len(rows)))
    return connected_components(graph, directed=False)[1]
