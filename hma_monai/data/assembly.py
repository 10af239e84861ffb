"""From rows to a manifest: one row for each image, one split for each patient, and targets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ..core.errors import InputError
from .folders import stem
from .manifest import Manifest
from .names import GRADE, listing
from .patients import known_patients, split_groups, unique_studies
from .policy import TablePolicy
from .splits import hashed_splits
from .tables.cells import GROUPS, id_key
from .tables.layouts import Layout
from .tables.rows import Rows, firsts, mapped
from .tables.targets import classes_of, combine_rows, count_grades_from_zero, spread_findings, targets_of


def join(rows: Rows, other: Rows, key: str) -> None:
    """Fill in what `rows` lack from another table, whose rows are for an image, a study or a patient (the `key`)."""

    def ids(each: Rows) -> np.ndarray:
        return mapped(lambda name: id_key(stem(name.rpartition("/")[2].lower()) if key == "image" else name), each[key])

    theirs = ids(other)
    first = firsts(theirs)
    places = pd.Index(theirs[first == np.arange(len(first))], dtype=object).get_indexer(ids(rows))
    if (places < 0).all():
        raise InputError(f"{other['table'][0]} cannot be joined: it names no {key} of the label table.")
    for role in {"patient", "study", "split", *GROUPS} & other.facts.keys():
        if role in ("patient", "split") and (clash := other[role] != other[role][first]).any():
            row = int(clash.argmax())
            raise InputError(
                f"{other.place(first[row])} and {other.place(row)} are of one {key}, but differ in '{role}'."
            )
        rows.fill(role, np.append(other[role][np.unique(first)], "")[places])


def build_manifest(rows: Rows, root: Path, layout: Layout, policy: TablePolicy, notes: Sequence[str]) -> Manifest:
    """Check `rows` against each other, and apply `policy`. Where they have no splits, these are made."""
    notes = list(notes)
    count_grades_from_zero(rows, policy, notes)
    if GRADE in rows.labels and (ungradable := rows.labels[GRADE] == layout.ungradable).any():
        notes.append(f"Images of grade {layout.ungradable} are ungradable, and are left out ({ungradable.sum():,}).")
        rows = rows.take(~ungradable)
    rows = _one_row_each(rows, root, layout, notes)
    is_given = "split" in rows.facts
    patients = split_groups(rows, root, is_hashed=not is_given)
    if is_given:
        _check_patients(rows, root, patients)
    splits = rows["split"] if is_given else hashed_splits(mapped(id_key, patients), policy.split_seed)
    targets = targets_of(rows, layout, policy, notes)
    if policy.frontal_only and (rows["view"] == "").all():
        notes.append("frontal_only leaves nothing out: no table, header or file name gives the images' views.")
    elif policy.frontal_only and (laterals := (rows["view"] == "lateral").sum()):
        notes.append(f"Lateral views that frontal_only leaves out: {laterals:,}.")
    studies = unique_studies(rows, patients)
    manifest = Manifest(
        root=root,
        format=layout.name,
        images=rows["image"].astype(str),
        patients=patients.astype(str),
        knows_patients=bool((rows["patient"] != "").all()),
        studies=studies.astype(str),
        splits=splits.astype(str),
        labels=tuple(targets),
        targets=np.stack(list(targets.values()), axis=1) if targets else np.empty((len(rows), 0), np.float32),
        classes=classes_of(rows),
        groups={
            name: np.where(rows[name] == "", "unknown", rows[name]).astype(str) for name in GROUPS if name in rows.facts
        },
        defines_test=is_given and bool((splits == "test").any()),
        notes=tuple(notes),
    ).with_ids({"patient": known_patients(rows, patients), "study": studies, "accession": rows["accession"]})
    return manifest.select(rows["view"] != "lateral") if policy.frontal_only else manifest


def _one_row_each(rows: Rows, root: Path, layout: Layout, notes: list[str]) -> Rows:
    """An image's rows must agree, unless each gives one finding or one reader's labels."""
    first = firsts(rows["image"])
    repeats = np.flatnonzero(first != np.arange(len(first)))
    listed = spread_findings(rows, layout, notes)
    if "reader" in rows.facts:
        combine_rows(rows, rows.labels.keys() - {GRADE}, first, notes)
    elif len(repeats) and listed and not layout.vocabulary:
        combine_rows(rows, listed, first, notes)
    if not len(repeats):
        return rows
    lines = []
    facts = {"patient": mapped(id_key, rows["patient"]), "split": rows["split"]}
    for name, values in [*facts.items(), *rows.labels.items(), *rows.classes.items()]:
        now, before = values[repeats], values[first[repeats]]
        lines += [
            f"{rows['image'][row]}: {rows.place(first[row])} and {rows.place(row)} differ in '{name}'"
            for row in repeats[(now != before) & ~(pd.isna(now) & pd.isna(before))]
        ]
    if lines:
        raise InputError(f"Some images in {root} have conflicting rows:{listing(lines)}\nKeep one row for each.")
    return rows.take(np.unique(first))


def _check_patients(rows: Rows, root: Path, patients: np.ndarray) -> None:
    first, splits = firsts(patients), rows["split"]
    strays = {first[row]: row for row in np.flatnonzero(splits != splits[first])[::-1]}
    if not strays:
        return
    named, in_headers, studies = rows["patient"], rows["header patient"], rows["study"]

    def who(one: int, other: int) -> str:
        if in_headers[one] and in_headers[one] == in_headers[other]:
            return f"patient {in_headers[one]} of the DICOM headers"
        return f"patient {named[one]}" if named[one] else f"study {studies[one]}"

    lines = [
        f"{who(one, other)} is in {splits[one]} ({rows.place(one)}) and in {splits[other]} ({rows.place(other)})"
        for one, other in sorted(strays.items())
    ]
    way_out = """ If the headers or file names do not give patients, add --columns '{"patient": []}'."""
    raise InputError(
        f"Some patients in {root} are in two splits, which would bias every score optimistically:{listing(lines)}\n"
        "Give all of a patient's images one split, or remove the splits to have them made by patient."
        + (way_out if rows.patients_are_inferred else "")
    )
