"""The one reader of label tables: from the roles of a table's columns to its rows."""

import itertools
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...core.errors import InputError
from ..names import GRADE
from . import cells
from .layouts import Layout
from .roles import Plan
from .rows import Rows, mapped
from .table import Column

_MEANINGS: dict[str, Callable[[str], Any]] = {
    "image": cells.image,
    "patient": cells.patient,
    "study": cells.study,
    "split": cells.split,
    "reader": str,
    **cells.GROUPS,
}


def read_rows(plan: Plan, *, needs_patients: bool) -> Rows:
    """A row for each of the table's, or for each image in it. The first wrong cell of each column joins `problems`."""
    layout, table = plan.layout, plan.table

    def parsed(columns: list[Column], name: str, usual: Callable[[str], Any], kind: Any = object) -> list[np.ndarray]:
        found = []
        for column in columns:
            try:
                found.append(column.parse(layout.meanings.get(name, usual), kind))
            except InputError as error:
                plan.problems.append(str(error))
                if name not in _MEANINGS:
                    plan.unreadable.append(column)
        return found

    meanings = _MEANINGS | ({"study": cells.identifier} if plan.key == "study" else {})
    if not needs_patients and plan.key != "patient":
        meanings["patient"] = cells.study  # an id that may be absent
    if len(plan.roles.get("image", ())) > 1:  # a patient may lack one eye's photograph
        meanings["image"] = lambda text: text and cells.image(text)
    facts = {role: parsed(plan.roles.get(role, []), role, meaning) for role, meaning in meanings.items()}
    images = facts.pop("image")
    rows = Rows(facts={role: _merged(role, values) for role, values in facts.items() if values}, numbers=table.rows)
    if grades := parsed(plan.roles.get(GRADE, []), GRADE, partial(_grade, layout), np.float32):
        rows.labels[GRADE] = np.fmax.reduce(grades)
        if (differing := np.fmin.reduce(grades) < rows.labels[GRADE]).any():
            plan.problems.append(f"{table.path}, row {table.rows[differing.argmax()]} has two grades. Keep one.")
    for name, column in plan.labels.items():
        for values in parsed([column], name, cells.label, np.float32):
            rows.labels[name] = values
        _check_crosses(plan, column)
    for column in plan.roles.get("classes", []):
        for values in parsed([column], "classes", cells.class_name):
            rows.classes[column.title] = values
    for lists in parsed(plan.roles.get("findings", []), "findings", cells.findings):
        pairs = zip(lists, lists if rows.findings is None else rows.findings, strict=True)
        rows.findings = np.array([one | other if one and other else one or other for one, other in pairs], object)
    if not images:
        return rows
    if len(images) > 1:
        rows = rows.take(np.arange(len(rows)).repeat(len(images)))
    rows.facts["image"] = rows.facts["name"] = np.stack(images, axis=1).ravel()
    if len(images) > 1:
        rows.fill("patient", mapped(f"{table.path.stem} row {{}}".format, rows.numbers))
        rows = rows.take(rows["image"] != "")
    if layout.names and len(unfit := read_names(rows, layout)):
        plan.problems.append(
            f"{table.path}, row {rows.numbers[unfit[0]]}: '{rows['image'][unfit[0]]}' is not named as the other images "
            f"of this {layout.name} table are, whose names give their patients."
        )
    return rows


def read_names(rows: Rows, layout: Layout) -> np.ndarray:
    """Add what the layout's pattern finds in the images' names. Returns the rows that it does not fit."""
    pattern = re.compile(layout.names, re.IGNORECASE)
    nothing = ("",) * pattern.groups
    matches = map(pattern.search, rows["image"].tolist())
    groups = itertools.chain.from_iterable(match.groups("") if match else nothing for match in matches)
    found = np.fromiter(groups, object, len(rows) * pattern.groups).reshape(len(rows), pattern.groups)
    for role, group in pattern.groupindex.items():
        values = found[:, group - 1]
        if role == "image":
            rows.facts["image"] = rows.facts["name"] = np.where(values == "", rows["image"], values)
        elif role == "label":
            rows.labels[layout.label_in_name] = mapped(cells.label, values).astype(np.float32)
        else:
            rows.fill(role, mapped(cells.GROUPS.get(role, str.lower), values))
    return np.flatnonzero(~found.astype(bool).any(axis=1))


def _grade(layout: Layout, text: str) -> float:
    return cells.number(text) if cells.number(text) == layout.ungradable else cells.grade(text)


def _merged(role: str, columns: list[np.ndarray]) -> np.ndarray:
    """Several columns for an id are its parts, such as a site and a number. Otherwise the first filled one counts."""
    merged = columns[0]
    for values in columns[1:]:
        if role in ("patient", "study"):
            merged = np.where((merged == "") | (values == ""), "", merged + "/" + values)
        else:
            merged = np.where((merged == "") | (values == "lateral"), values, merged)
    return merged


def _check_crosses(plan: Plan, column: Column) -> None:
    """A cross is a yes beside blanks, and a no beside ticks."""
    texts = {text.lower() for text in column.texts}
    if "x" in texts and texts & {"✓", "✔"}:
        plan.problems.append(f"{column.path}: '{column.title}' has both crosses and ticks. Write 1 and 0.")
