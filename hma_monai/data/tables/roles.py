"""What each column of a table is: as the user says, as its layout declares, by its usual title, or by its cells."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from ..names import CHEXPERT_LABELS, GRADE, NIH_LABELS, SPLIT_WORDS, label_key, plain, usual_name
from . import cells
from .layouts import LAYOUTS, OWN, Layout, Roles
from .table import Column, Table

USUAL = {
    "image": (
        "image", "image path", "image file", "file path", "file name", "file", "path", "image name", "image id",
        "image index", "id_code", "dicom id",
    ),
    "patient": ("patient", "patient id", "subject", "subject id"),
    "study": ("accession number", "accession", "accession no", "study instance uid", "study uid", "study id", "study"),
    "split": ("split", "subset", "partition"),
    GRADE: (GRADE,),
    "sex": ("sex", "gender", "patient sex", "patient gender"),
    "age": ("age", "patient age", "age (years)", "age years"),
    "view": ("view", "view position", "AP/PA", "Frontal/Lateral"),
    "laterality": ("laterality", "eye", "image laterality"),
}  # fmt: skip
KEYS = ("image", "study", "patient")
"""What a row may stand for. It is the first of these that the table has."""
ROLES = (*USUAL, "labels", "findings", "classes", "reader", "ignore", "join")
"""The keys of `columns`. Any other key is a label's name."""
Titles = Mapping[str, Sequence[str]]

_ROW_COUNTER = re.compile(r"id|#|no|nr|row|index|unnamed:\d+")
_CLASS_TITLE = re.compile(r"(class|classname|label|category|diagnosis|finding|findinglabel)(e?s)?")
_GRADE_TITLE = re.compile(r"grad|level|^dr|dr$|icdr|retinop|diagnos|sever|stage|stadium|^label$|^class$|^column")
_SPLIT_FLAG = re.compile(r"(is|in)?(train|training|val|validation|test|testing|holdout)(set)?")
_PATIENT_TITLE = re.compile(r"patient|subject|person|participant|mrn|^case|^(p|pat|pt)?id$")
_ID_TITLE = re.compile(r"(id|no|nr|num|number|nummer|name)$")
_PROSE_TITLE = re.compile(r"note|comment|remark|report|finding|impression|diagnos|description|date|time")
_DATE_OR_MEASUREMENT = re.compile(r"\d{1,4}([-./])\d{1,2}\1\d{1,4}([ T].*)?|[-+]?\d{1,3}([.,]\d+)?([eE][-+]\d+)?|")
# A column of sites, devices or readers has few values, each on many rows.
_FEWEST_PATIENTS, _MOST_IMAGES_EACH = 5, 10
MOST_CLASSES = 40


@dataclass
class Plan:
    """How a table is to be read."""

    table: Table
    layout: Layout
    roles: dict[str, list[Column]] = field(default_factory=dict)
    """Also "ignore", and "technical" for the columns that are passed over in silence."""
    labels: dict[str, Column] = field(default_factory=dict)
    doubts: list[tuple[str, Column, str]] = field(default_factory=list)
    """The roles that are only guessed, each with its column and the reason. The user must confirm them."""
    problems: list[str] = field(default_factory=list)
    unreadable: list[Column] = field(default_factory=list)
    """The columns of labels that have a wrong cell."""
    explained: bool = True
    """Whether the layout accounts for every column."""
    taken: set[str] = field(default_factory=set)

    @property
    def key(self) -> str | None:
        return next((role for role in KEYS if role in self.roles), None)

    def free(self) -> list[Column]:
        return [column for column in self.table.columns.values() if column.title not in self.taken]

    def give(self, role: str, column: Column) -> None:
        """`role` may also be a label's name."""
        self.taken.add(column.title)
        if role in (*ROLES, "technical") and role != "labels":
            self.roles.setdefault(role, []).append(column)
        elif (
            self.labels.setdefault(name := usual_name(column.title if role == "labels" else role), column) is not column
        ):
            self.problems.append(f"{self.table.path} has two columns for the label '{name}'. Remove or rename one.")

    def guess(self, role: str, column: Column, reason: str) -> None:
        self.give(role, column)
        self.doubts.append((role, column, reason))


def key_titles(columns: Titles) -> list[list[str]]:
    """The titles by which a header is found: those that name images, and then those of the other keys."""
    declared = [layout.columns.get("image", ()) for layout in LAYOUTS]
    images = [title for titles in declared for each in _listed(titles) for title in each.split("|")]
    stated = [title for role, titles in columns.items() for title in (titles if role in ROLES else [role, *titles])]
    return [[*USUAL["image"], *columns.get("image", ())], [*images, *USUAL["study"], *USUAL["patient"], *stated]]


def recognise(tables: Sequence[Table]) -> Layout:
    """The layout of the first of a data set's tables. Any of them may hold the evidence."""
    for layout in LAYOUTS:
        fitting = (table for table in tables if has_columns(table, layout))
        if has_columns(tables[0], layout) and any(_has_evidence(table, layout) for table in fitting):
            return layout
    return OWN


def has_columns(table: Table, layout: Layout) -> bool:
    return all(_matching(table, title) for titles in layout.columns.values() for title in _listed(titles))


def _has_evidence(table: Table, layout: Layout) -> bool:
    if layout.names and "image" in layout.columns:
        names = _matching(table, _listed(layout.columns["image"])[0])[0].texts
        fitting = [
            bool(re.search(layout.names, name.replace("\\", "/"), re.IGNORECASE))
            for name in names[:: 1 + len(names) // 50]
        ]
        if not (all if layout.label_in_name else any)(fitting):
            return False
    return all((column := table.find(title)) and test(column) for title, test in layout.evidence.items())


def _listed(titles: str | tuple[str, ...]) -> tuple[str, ...]:
    return (titles,) if isinstance(titles, str) else titles


def _matching(table: Table, title: str) -> list[Column]:
    for pattern in map(plain, title.split("|")):
        if found := [column for key, column in table.columns.items() if key == pattern or fnmatchcase(key, pattern)]:
            return found
    return []


def stated_roles(table: Table, columns: Titles) -> Iterator[tuple[str, str, Column | None]]:
    """Each entry of `columns` as a role, a title and that title's column. A title may also come before its role."""
    for role, titles in columns.items():
        for title in titles if role != "join" else ():
            if role not in ROLES and table.find(role) and (title in (*ROLES, "label") or not table.find(title)):
                yield "labels" if title == "label" else title, title, table.find(role)
            else:
                yield "labels" if role == "label" else role, title, table.find(title)


def plan_reading(table: Table, layout: Layout, columns: Titles, identifies: Callable[[Column], str]) -> Plan:
    """Give every column a role.

    Args:
        identifies: which of `KEYS` a column's cells are among the data set's files, or "".
    """
    plan = Plan(table, layout)
    for role, _, column in stated_roles(table, columns):
        if column:
            plan.give(role, column)
    settled = {role for role, titles in columns.items() if not titles or role in plan.roles} - {"ignore"}
    lists_labels = "labels" in columns and (not columns["labels"] or any(map(table.find, columns["labels"])))
    _give_declared(plan, layout.columns, settled)
    _give_declared(plan, {**layout.optional, "technical": layout.technical}, settled)
    _give_usual(plan, settled)
    if not plan.key or (plan.key != "image" and not layout.names):
        _guess_key(plan, identifies)
    for column in plan.free():
        role, doubt = _role_by_cells(column, plan, settled)
        if lists_labels and role in ("labels", "findings", "classes", GRADE):
            role, doubt = "ignore", ""
        plan.explained &= role in ("split", "technical") or (role == "labels" and layout.open_labels)
        plan.guess(role, column, doubt) if doubt else plan.give(role, column)
    order = [column.title for column in table.columns.values()]
    plan.labels = dict(sorted(plan.labels.items(), key=lambda label: order.index(label[1].title)))
    return plan


def _give_declared(plan: Plan, roles: Roles, settled: set[str]) -> None:
    for role, titles in roles.items():
        for title in _listed(titles) if role not in settled else ():
            for column in _matching(plan.table, title):
                if column.title not in plan.taken:
                    plan.give(role, column)


def _give_usual(plan: Plan, settled: set[str]) -> None:
    """Of several titles for one role, the first counts; but CheXpert needs two columns for the view."""
    for role, titles in USUAL.items():
        for column in map(plan.table.find, titles):
            if not column or column.title in plan.taken:
                continue
            if role == "study" and len(column.rows) > 2 * _MOST_IMAGES_EACH * len(column.texts):
                continue  # the name of a trial
            if role in (*KEYS, "split") and not any(column.texts):
                plan.give("technical", column)
            elif role in settled or (role in plan.roles and role != "view"):
                plan.give("ignore", column)
            else:
                plan.give(role, column)


def _guess_key(plan: Plan, identifies: Callable[[Column], str]) -> None:
    """Look among the files for what the rows stand for, or for something finer than the study or patient."""
    finer = KEYS[: KEYS.index(plan.key)] if plan.key else KEYS
    candidates = sorted(
        plan.free(), key=lambda column: (bool(_ROW_COUNTER.fullmatch(plain(column.title))), -len(column.texts))
    )
    for column in candidates:
        # Numbered files fit a label's cells too, and a row counter's.
        if all(map(cells.is_label, column.texts)) or (plan.key and _ROW_COUNTER.fullmatch(plain(column.title))):
            continue
        if (role := identifies(column)) in finer:
            others = {text for other in plan.roles.get(role, []) for text in other.texts if text}
            is_other_eye = role == "image" and others.isdisjoint(column.texts) and not column.share(str.isdigit)
            if role not in plan.roles or is_other_eye:
                plan.guess(role, column, f"seems to name each row's {role}")
    if not plan.key:
        plan.problems.append("No column names the images, their studies or their patients.")
        for column in candidates[:1]:
            plan.guess("image", column, "may name each row's image")


def _role_by_cells(column: Column, plan: Plan, settled: set[str]) -> tuple[str, str]:
    """The role of a column whose title we do not know, and the doubt about it, if there is one."""
    title, filled = plain(column.title), [text for text in column.texts if text]

    def lacks(role: str) -> bool:
        return role not in plan.roles and role not in settled

    if column.title.startswith("#"):
        return "ignore", ""
    if lacks("split") and _SPLIT_FLAG.fullmatch(title) and all(map(cells.is_label, filled)):
        return "ignore", "may mark a split. If so, replace it with a column `split` of train and test"
    is_known = usual_name(column.title) in (*CHEXPERT_LABELS, *NIH_LABELS)
    if all(map(cells.is_label, filled)) and not _ROW_COUNTER.fullmatch(title):
        return "labels" if filled or is_known else "ignore", ""
    if lacks("split") and any(SPLIT_WORDS.get(plain(text)) in ("train", "test") for text in filled):
        if all(plain(text) in SPLIT_WORDS for text in filled):
            return "split", ""
        if len(filled) <= MOST_CLASSES:
            return "split", "seems to give each image's split"
    if lacks("patient") and _may_name_patients(column):
        return "patient", "seems to give each image's patient"
    if _ROW_COUNTER.fullmatch(title):
        return "technical" if column.share(str.isdigit) == 1 else "ignore", ""
    if all(cells.number(text) in range(6) for text in filled) and not is_known:
        if lacks(GRADE) and _GRADE_TITLE.search(title):
            return GRADE, "seems to hold retinopathy grades. If they are other classes, give it the role `classes`"
        if column.share(cells.is_label) < 0.9:
            return "ignore", ""
    if is_known or column.share(cells.is_label) >= 0.5:
        return "labels", ""  # its other cells are mistakes, which are reported
    if _CLASS_TITLE.fullmatch(title):
        if lacks("findings") and any("|" in text or text.startswith("[") for text in filled):
            return "findings", ""
        if len(filled) <= MOST_CLASSES:
            return "findings" if lacks("findings") and _combines_findings(filled) else "classes", ""
    return "ignore", ""


def _combines_findings(texts: list[str]) -> bool:
    """Whether some cell lists several of the others, or of the public data sets' labels, as "Edema, Mass" does."""
    known = set(map(label_key, (*texts, *CHEXPERT_LABELS, *NIH_LABELS)))
    return any(len(known & set(map(label_key, re.split("[,;]", text)))) > 1 for text in texts)


def _may_name_patients(column: Column) -> bool:
    """Whether its values repeat, and its title or its content is like an id's. If none repeats, nothing can leak."""
    title, values, rows = plain(column.title), len(column.texts), len(column.rows)
    if values == rows or all(map(cells.is_label, column.texts)):
        return False
    if _PATIENT_TITLE.search(title):
        return True
    if values < max(_FEWEST_PATIENTS, rows / _MOST_IMAGES_EACH):
        return False
    if _ID_TITLE.search(title):
        return True
    is_id = np.array([not _DATE_OR_MEASUREMENT.fullmatch(text) for text in column.texts])
    return bool(is_id[column.codes].mean() > 0.9) and not _PROSE_TITLE.search(title)
