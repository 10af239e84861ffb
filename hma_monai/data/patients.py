"""Whose each image is, by its table, its DICOM header and its name; and so which images no split may part."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from .file_names import MOST_IMAGES_OF_A_NAME, MOST_IMAGES_OF_A_STUDY, in_file_names
from .folders import stem
from .identical_files import identical_files
from .names import FOR_EXAMPLE
from .tables import cells
from .tables.rows import Rows, firsts, mapped

_PLACEHOLDER = re.compile(r"anon(ym[a-z]*)?|unknown|none|n/?a|null|patient|(no|patient)? ?id|removed|[x*?_ -]+", re.I)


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
    if "header patient" not in rows.facts and "header study" not in rows.facts:
        return
    images = rows.take(np.unique(firsts(rows["image"])))
    is_one_study = (
        len(images) <= MOST_IMAGES_OF_A_STUDY and len(set(images["header study"])) == 1 and images["header study"][0]
    )
    for role in {"header patient", "header study", "accession"} & rows.facts.keys():
        counts = Counter(filter(None, images[role].tolist()))
        constant = [
            name
            for name, count in counts.items()
            if _PLACEHOLDER.fullmatch(name)
            or (len(counts) == 1 and count > max(1, len(images) / 2) and not is_one_study)
            or count > max(MOST_IMAGES_OF_A_NAME, len(images) / 2)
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
        found[unknown] = in_file_names(rows["image"][unknown].tolist())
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
    named = [cells.laterality(side) for _, side, _ in in_file_names(rows["image"].tolist())]
    return np.where(rows["laterality"] == "", np.array(named, object), rows["laterality"])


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


def split_groups(rows: Rows, root: Path, *, is_hashed: bool) -> np.ndarray:
    """For each image, the patient whose split it shares.

    An image of an unknown patient stands for one, with the rest of its study. In a hash-based split that includes
    copies of its file, and its name is the table's without extension, so that a converted data set is split alike.
    """
    unknown = rows["patient"] == ""
    names = rows["patient"].copy()
    names[unknown] = [stem(name.lower()) for name in rows["name"][unknown]] if is_hashed else rows["image"][unknown]
    links = [mapped(cells.id_key, names) if is_hashed else np.where(unknown, names, mapped(cells.id_key, names))]
    if "header patient" in rows.facts:
        links.append(rows["header patient"])
    if unknown.any():
        links += [mapped(cells.id_key, rows[role]) for role in ("study", "header study") if role in rows.facts]
        if is_hashed:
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
