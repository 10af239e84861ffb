"""All the tables of one data set, read together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...core.errors import InputError, did_you_mean
from ..names import listing
from ..policy import TablePolicy
from .layouts import OWN, Layout
from .reader import read_rows
from .refusal import refusal
from .roles import Plan, Titles, has_columns, key_titles, plan_reading, recognise, stated_roles
from .rows import Rows, concatenate
from .sources import Source, companions, main_tables, named
from .table import Column, Table, read_table
from .targets import doubts


@dataclass
class Part:
    source: Source
    plan: Plan
    rows: Rows


@dataclass
class Collection:
    layout: Layout = OWN
    tables: list[Part] = field(default_factory=list)
    """Those whose rows are the data set's. There are none if lists only divide a folder of images."""
    lists: list[Part] = field(default_factory=list)
    """Those that only say which images or patients are in their split."""
    joined: list[Part] = field(default_factory=list)
    """Those that say more about the images."""
    has_test_table: bool = False
    """Whether a table of test images lies beside the one that was asked for."""
    unless_patients_are_known: InputError | None = None
    """A column may name patients. That is no matter if DICOM headers do."""
    notes: list[str] = field(default_factory=list)

    @property
    def format(self) -> str:
        return self.layout.name if all(part.plan.explained for part in self.tables) else OWN.name


def read_collection(
    sources: Sequence[Source],
    chosen: Source | None,
    policy: TablePolicy,
    identifies: Callable[[Column], str],
    *,
    elsewhere: bool,
) -> Collection:
    """Read a folder's tables; or `chosen` alone, but with the split that it has among them.

    Args:
        identifies: which key a column's cells are among the data set's files, or "".
        elsewhere: `policy.columns` was written for another data set, so its titles may be absent.
    """
    columns = policy.columns or {}
    extra = [source for source in sources if source.path.name in columns.get("join", ())]
    sources = [source for source in sources if source not in extra]
    tables = _Tables(columns)
    main = chosen or _main_table(sources or extra, tables)
    others = companions(main, sources, recognise([tables[main]]))
    if chosen:  # the user may have named it because another table is in the way
        others = [each for each in others if each.is_list or tables.may_divide(main, each)]
    layout = recognise([tables[source] for source in (main, *others)])
    declared = [source for name in layout.joined for source in named(sources, [name])[:1]]

    def read(source: Source, stated: Titles) -> Part:
        table, its_layout = tables[source], layout
        is_bare = len(table.columns) == 1 or (source.is_list and not main.is_list and table.find("column 1"))
        if is_bare and source.split:  # a list of names, whatever its title
            stated, its_layout = {"image": [next(iter(table.columns))], "labels": [], "patient": []}, OWN
        plan = plan_reading(table, its_layout if has_columns(table, its_layout) else OWN, stated, identifies)
        if source in declared:  # its other columns are known not to matter
            plan.doubts.clear()
        rows = read_rows(plan, needs_patients=policy.needs_patients)
        rows.facts["table"] = np.full(len(rows), source.file, object)
        return Part(source, plan, rows)

    extra += declared
    found = Collection(layout, joined=[read(source, {**columns, "labels": []}) for source in extra])
    parts = [read(source, columns) for source in (main, *others)]
    for part in parts:
        (found.tables if part.source == chosen or _is_table(part, parts[0]) else found.lists).append(part)
    if elsewhere and policy.grade_threshold == 2:  # which every format 1 model states, whatever its table's coding
        policy = policy.model_copy(update={"grade_threshold": None})
    _check(found, policy, [] if elsewhere else _absent(columns, [*parts, *found.joined]))
    _name_splits(found, sources, alone=chosen is not None)
    used = [main, *others, *extra]
    if not chosen and (unread := [source.file for source in sources if source not in used]):
        found.notes.append(f"These tables are not read: {', '.join(unread[:10])}.")
    found.notes += _column_notes(found)
    return found


class _Tables(dict[Source, Table]):
    """Reads each table once."""

    def __init__(self, columns: Titles) -> None:
        self.titles = key_titles(columns)

    def __missing__(self, source: Source) -> Table:
        self[source] = read_table(source.path, *self.titles)
        return self[source]

    def may_divide(self, chosen: Source, other: Source) -> bool:
        """Whether `other` bears on the split of `chosen`: it holds out rows under titles that `chosen` has too."""
        if other.split == "train" and chosen.split:
            return False
        try:
            return len(self[other].columns) == 1 or not self[other].columns.keys().isdisjoint(self[chosen].columns)
        except InputError:
            return False

    def only_one(self, candidates: Sequence[Source]) -> Source:
        """One table saved in two forms is one table. Any other choice is the user's."""
        first, *others = candidates
        if all(other.stem == first.stem and _content(self[other]) == _content(self[first]) for other in others):
            return first
        raise InputError(
            f"It is unclear which of these tables in {first.root} holds the labels, as they differ:"
            f"{listing([source.file for source in candidates])}\n"
            "Give that file's path in place of the folder's, or keep all rows in one labels.csv with a `split` column."
        )


def _main_table(sources: Sequence[Source], tables: _Tables) -> Source:
    """A train.csv of names alone only divides the table beside it."""
    main = tables.only_one(main_tables(sources))
    whole = [source for source in sources if not source.split and not source.is_submission]
    return tables.only_one(whole) if whole and main.split and len(tables[main].columns) == 1 else main


def _is_table(part: Part, main: Part) -> bool:
    """Whether its rows are the data set's. Without labels, it only divides them, unless no table has any."""
    if part.rows.is_labelled or not part.source.split:
        return True
    return not part.source.is_list and bool(main.source.split) and not main.rows.is_labelled


def _content(table: Table) -> dict[str, tuple[list[str], bytes]]:
    return {title: (column.texts, column.codes.tobytes()) for title, column in table.columns.items()}


def _absent(columns: Titles, parts: Sequence[Part]) -> list[str]:
    """What `columns` names and no table has."""
    entries = [entry for part in parts for entry in stated_roles(part.plan.table, columns)]
    there = {title for _, title, column in entries if column} | {part.source.path.name for part in parts}
    known = [column.title for part in parts for column in part.plan.table.columns.values()]
    return [
        f"`columns` names '{title}' for {role}, but there is no such {'table' if role == 'join' else 'column'}."
        + did_you_mean(title, known)
        for role, titles in columns.items()
        for title in titles
        if title not in there
    ]


def _check(found: Collection, policy: TablePolicy, further: list[str]) -> None:
    plans = [part.plan for part in (*found.tables, *found.lists, *found.joined)]
    if found.tables:
        labels = [Rows(facts={}, numbers=part.rows.numbers, labels=part.rows.labels) for part in found.tables]
        further += doubts(concatenate(labels), found.layout, policy)
    guesses = [(plan, role) for plan in plans for role, _, _ in plan.doubts]
    if not guesses and not further and not any(plan.problems for plan in plans):
        return
    error = refusal(plans, policy.columns or {}, further)
    if (
        further
        or any(plan.problems for plan in plans)
        or any(role != "patient" or role == plan.key for plan, role in guesses)
    ):
        raise error
    found.unless_patients_are_known = error
    for part in (*found.tables, *found.joined):
        if part.plan.doubts:
            part.plan.roles.setdefault("ignore", []).extend(part.plan.roles.pop("patient"))
            del part.rows.facts["patient"]


def _name_splits(found: Collection, sources: Sequence[Source], *, alone: bool) -> None:
    """Give each table's rows the split in its name. The name of a data set's only table says nothing."""
    if not found.tables:
        return
    main, *others = found.tables
    beside_training = main.source.split != "train" and any(source.split == "train" for source in sources)
    is_declared = any(named([main.source], found.layout.tables.get(split, ())) for split in ("valid", "test"))
    if others or (main.source.split and (beside_training or is_declared)):
        for part in found.tables:
            part.rows.fill("split", np.full(len(part.rows), part.source.split, object))
    if others and not main.source.split:  # it may list the others' images too
        found.lists += others
    if alone:
        found.has_test_table = any(part.source.split == "test" for part in others)
        del found.tables[1:]


def _column_notes(found: Collection) -> list[str]:
    notes = []
    titles = [column.title for part in found.tables for column in part.plan.roles.get("ignore", [])]
    if titles:
        notes.append(
            f"These columns are not read: {', '.join(dict.fromkeys(titles))}. A label's column holds 1 and 0, or yes "
            "and no; the key `columns` gives other roles."
        )
    labels = [part.rows.labels.keys() for part in found.tables]
    if partial := sorted({name for names in labels for name in names if not all(name in each for each in labels)}):
        notes.append(
            f"Only some of the tables have these labels, which are unknown in the others: {', '.join(partial)}."
        )
    return notes
