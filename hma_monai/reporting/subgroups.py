"""The report's section on subgroups: each label by sex, age and view, with the differences."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..metrics.breakdowns import GAP_METRICS
from ..metrics.estimates import FEW_CASES, MEAN, by_test_set, rows_of
from ..metrics.scores import METRICS
from .metric_grids import difference_cell, few_note, labels_in, size_cell, value_cell
from .page import Block, Cell, Section, Table
from .wording import counted, plural, result_name

_SHOWN = (*GAP_METRICS, "qwk")


def subgroup_section(subgroups: pd.DataFrame, unit: str) -> Section:
    """A label's table is open if it has a clear gap."""
    blocks: list[Block] = []
    for key, table in by_test_set(subgroups):
        table = table[table["metric"].isin(_SHOWN)]
        labels = labels_in(table)
        for label in labels:
            rows = rows_of(table, label=label)
            folded = len(labels) > 1 and not rows["clear_gap"].any()
            blocks.append(_table(rows, f"{label} on {result_name(key)}", unit, folded))
        if len(labels) > 1 and len(means := rows_of(table, label=MEAN)):
            note = (
                f"A mean covers only the labels with {FEW_CASES} positive and {FEW_CASES} negative {plural(unit)} in "
                "every subgroup that it is compared with. A subgroup with too few has no mean."
            )
            blocks.append(replace(_table(means, f"Means on {result_name(key)}", unit, folded=True), note=note))
    text = (
        "Δ is a subgroup minus the largest of its kind, with a 95% interval. Among this many, one in twenty misses 0 "
        "by chance, so a difference is marked only if it holds after Bonferroni's correction. An unmarked one is "
        "no proof of equality. subgroups.csv also has the metrics that move with how common a finding is."
    )
    return Section("Subgroups", [text, *blocks] if blocks else [])


def _table(rows: pd.DataFrame, caption: str, unit: str, folded: bool) -> Table:
    names = [name for name in _SHOWN if name in set(rows["metric"])]
    body = []
    for (group, value), part in rows.groupby(["group", "subgroup"], sort=False):
        scores = {row["metric"]: row for row in part.to_dict("records")}
        first = scores[names[0]]
        heading = Cell(f"{group}: {value}", counted(first["n_labels"], "label") if first["label"] == MEAN else "")
        cells = [_cells(scores[name]) if name in scores else (Cell(""), Cell("")) for name in names]
        body.append([heading, size_cell(first), *(cell for pair in cells for cell in pair)])
    titles = [title for name in names for title in (METRICS[name].heading, f"Δ {METRICS[name].title}")]
    header = [Cell(title) for title in ("Subgroup", plural(unit).capitalize(), *titles)]
    return Table(
        caption=caption, header=header, rows=body, note=few_note([row[1] for row in body], unit), folded=folded
    )


def _cells(row: Mapping[str, Any]) -> tuple[Cell, Cell]:
    if np.isnan(row["difference"]):
        return value_cell(row), Cell("reference" * (row["subgroup"] == row["reference"]), faint=True)
    cell = difference_cell(row)
    return value_cell(row), replace(cell, faint=not cell.detail, alert=bool(row["clear_gap"]))
