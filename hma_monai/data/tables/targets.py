"""From labels as they are written to targets: lists of findings, several readers, blanks, doubts and grades."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ...core.errors import InputError
from ..names import CHEXPERT_LABELS, GRADE, NIH_LABELS, REFERABLE, label_key, means_healthy, usual_name
from ..policy import TablePolicy
from .cells import IGNORED, MINUS_ONE, UNCERTAIN
from .layouts import Layout
from .rows import Rows

_VALUES = {"ones": 1.0, "zeros": 0.0, "ignore": np.nan}
_ENOUGH_GRADES = 20
"""Among this many eyes, some are all but sure to be healthy."""


def doubts(rows: Rows, layout: Layout, policy: TablePolicy) -> Iterator[str]:
    """The codes that could mean two things, each with the key that settles it."""
    minus = {name: values for name, values in rows.labels.items() if (values == MINUS_ONE).any()}
    # Beside a column of 1, 0 and −1, one that is mostly blank is read the same way.
    has_three_codes = any((values == 0).any() for values in minus.values())
    signed = [
        f"'{name}'"
        for name, values in minus.items()
        if not (values == 0).any() and not (has_three_codes and np.isnan(values).mean() > 0.5)
    ]
    if signed and not policy.uncertain and not layout.blank_is_negative:
        yield (
            f"There is −1 but no 0 in {', '.join(signed)}, so −1 may mean negative or uncertain. Add --uncertain zeros "
            "if it means negative, or --uncertain ignore if it means uncertain."
        )
    grades = rows.labels.get(GRADE, np.empty(0))
    is_settled = policy.grade_threshold or policy.healthy_grade is not None
    if not is_settled and np.isfinite(grades).sum() >= _ENOUGH_GRADES and np.nanmin(grades) == 1:
        yield (
            f"The grades run from 1 to {np.nanmax(grades):g}, with no 0, so 1 may mean no retinopathy and 2 mild. "
            "If so, add --healthy_grade 1. If 1 is mild and no eye is healthy, add --healthy_grade 0. "
            "(A grade_threshold settles it too, but then holds for every table that the model is scored on.)"
        )


def count_grades_from_zero(rows: Rows, policy: TablePolicy, notes: list[str]) -> None:
    grades = rows.labels.get(GRADE)
    if grades is not None and policy.healthy_grade == 1 and not (grades == 0).any():
        rows.labels[GRADE] = grades - 1
        notes.append("This table has no grade 0, so with healthy_grade 1 its grades are lowered by one.")


def spread_findings(rows: Rows, layout: Layout, notes: list[str]) -> set[str]:
    """Make a label of each name in the lists of findings, unless it has a column of its own. Returns those made."""
    if rows.findings is None:
        return set()
    codes, lists = pd.factorize(rows.findings, use_na_sentinel=False)
    lists = _split_at_commas([each if isinstance(each, frozenset) else None for each in lists])
    spellings = sorted({name for each in lists for name in each or ()})
    healthy = [name for name in spellings if means_healthy(name) or name.lower() == "none"]
    names = {label_key(name): name for name in reversed(spellings) if name not in healthy}
    names = {label_key(name): name for name in layout.vocabulary or sorted(names.values())}
    place_of = {key: place for place, key in enumerate(names)}
    places = {name: place_of[label_key(name)] for name in spellings if name not in healthy}
    table = np.zeros((len(names), len(lists)), np.float32)
    for code, each in enumerate(lists):
        if each is None:
            table[:, code] = IGNORED
        elif not each and healthy:  # where healthy images are called so, an empty list is not yet filled in
            table[:, code] = np.nan
        table[[places[name] for name in each or () if name in places], code] = 1
    columns = {label_key(name): name for name in rows.labels}
    if overruled := [name for key, name in names.items() if key in columns]:
        notes.append(f"For {', '.join(overruled)}, the column of that name is read, and not the list of findings.")
    made = {columns.get(key, name): table[place_of[key]][codes] for key, name in names.items()}
    rows.labels, rows.findings = made | rows.labels, None
    return made.keys() - columns.values()


def _split_at_commas(lists: list[frozenset[str] | None]) -> list[frozenset[str] | None]:
    """A comma separates findings in "Edema, Mass", but not in "opacity, left", if neither part is known on its own."""
    names = {name for each in lists for name in each or ()}
    known = set(map(label_key, (*names, *CHEXPERT_LABELS, *NIH_LABELS)))
    parts = {name: [usual_name(part) for part in name.split(",") if part.strip()] for name in names}
    parts |= {name: [name] for name in names if known.isdisjoint(map(label_key, parts[name]))}
    return [each and frozenset(part for name in each for part in parts[name]) for each in lists]


def combine_rows(rows: Rows, names: set[str], image: np.ndarray, notes: list[str]) -> None:
    """Give all rows of an image the same values for the labels `names`: any of a reader's rows, and most readers."""
    reader = pd.factorize(rows["reader"])[0]
    for name in names:
        values = pd.Series(np.where(rows.labels[name] >= 0, rows.labels[name], np.nan))
        votes = values.groupby([image, reader]).max().groupby(level=0).mean().reindex(image).to_numpy()
        undecided = pd.Series(rows.labels[name]).groupby(image).transform("max").to_numpy()
        rows.labels[name] = np.where(np.isnan(votes), undecided, votes >= 0.5).astype(np.float32)
    if "reader" in rows.facts:
        notes.append(
            "Readers are combined by majority: a finding is positive if at least half of an image's readers marked it."
        )
    else:
        notes.append("Some images have several rows. A finding is positive if any of them names it.")


def targets_of(rows: Rows, layout: Layout, policy: TablePolicy, notes: list[str]) -> dict[str, np.ndarray]:
    """For each label 1, 0, or NaN where it is left out of losses and metrics."""
    uncertain = policy.uncertain or ("ones" if layout.blank_is_negative else "ignore")
    targets, unsure = {}, 0
    blanks: dict[str, dict[str, int]] = {"zeros": {}, "ignore": {}}
    for name, values in rows.labels.items():
        if name == GRADE:
            continue
        is_uncertain, is_blank = (values == MINUS_ONE) | (values == UNCERTAIN), np.isnan(values)
        decided = np.where(is_uncertain, _VALUES[uncertain], np.where(values == IGNORED, np.nan, values))
        has_negatives = (values == 0).any() or (uncertain == "zeros" and (values == MINUS_ONE).any())
        marks_only = (values == 1).any() and not has_negatives
        blank = policy.blank or ("zeros" if layout.blank_is_negative or marks_only else "ignore")
        targets[name] = np.where(is_blank, _VALUES[blank], decided).astype(np.float32)
        unsure += int(is_uncertain.sum())
        if is_blank.any():
            blanks[blank][name] = int(is_blank.sum())
    if not policy.blank:
        for choice, meaning, other in [
            ("zeros", "count as negative", "If they are not yet labelled, add --blank ignore"),
            ("ignore", "count as unlabelled", "If they are negative, add --blank zeros"),
        ]:
            if counts := blanks[choice]:
                where = f" in {', '.join(counts)}" if len(counts) < min(len(targets), 6) else ""
                notes.append(f"Empty label cells{where} ({sum(counts.values()):,}) {meaning}. {other}.")
    if unsure and not policy.uncertain:
        meaning = "positive" if uncertain == "ones" else "unlabelled"
        notes.append(f"Uncertain label cells ({unsure:,}) count as {meaning}. The key `uncertain` changes that.")
    if GRADE in rows.labels:
        targets[REFERABLE] = _referable(rows, policy.referable_from)
    return targets


def _referable(rows: Rows, threshold: int) -> np.ndarray:
    grades = rows.labels[GRADE]
    referable = np.where(np.isnan(grades), np.nan, grades >= threshold).astype(np.float32)
    if (clash := np.abs(rows.labels.get(REFERABLE, referable) - referable) > 0).any():
        raise InputError(
            f"{rows.place(int(clash.argmax()))}: '{REFERABLE}' disagrees with the grade at grade_threshold "
            f"{threshold}. Remove one of the two columns."
        )
    return referable


def classes_of(rows: Rows) -> dict[str, np.ndarray]:
    """Each class under its first spelling, and the grade as a class."""
    found = {}
    for name, values in rows.classes.items():
        codes, spellings = pd.factorize(values)
        first = {text.casefold(): text for text in reversed(spellings)}
        found[name] = np.array([first[text.casefold()] for text in spellings], str)[codes]
    if GRADE in rows.labels:
        found[GRADE] = np.array([*"01234", ""])[np.nan_to_num(rows.labels[GRADE], nan=5).astype(int)]
    return found
