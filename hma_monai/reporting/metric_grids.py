"""Metric rows, laid out for a reader: a column per metric, and each value above its interval."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..metrics.estimates import FEW_CASES, MEAN
from ..metrics.scores import METRICS
from .page import Cell, Table
from .wording import interval, labels_covered, number, plural, signed, signed_interval

_FEW = "†"
_CALLED_AT = {"accuracy": "at 0.5"}


def labels_in(rows: pd.DataFrame) -> list[str]:
    """In order, and without their mean."""
    return [label for label in rows["label"].unique() if label != MEAN]


def metric_table(
    corner: str,
    lines: Iterable[tuple[Cell, pd.DataFrame]],
    caption: str = "",
    folded: bool = False,
    unit: str = "image",
) -> Table:
    """Each line is a heading and the rows, one per metric, of one label or summary in one test set."""
    records = [(name, {row["metric"]: row for row in rows.to_dict("records")}) for name, rows in lines if len(rows)]
    names = [name for name in METRICS if any(name in scores for _, scores in records)]
    called_at = {} if any(row["n_classes"] for _, scores in records for row in scores.values()) else _CALLED_AT
    body = []
    for heading, scores in records:
        values = [value_cell(scores[name], heading.strong) if name in scores else Cell("") for name in names]
        body.append([heading, size_cell(next(iter(scores.values()))), *values])
    return Table(
        caption=caption,
        header=[
            Cell(corner),
            Cell(plural(unit).capitalize()),
            *(Cell(METRICS[name].heading, called_at.get(name, "")) for name in names),
        ],
        rows=body,
        note=few_note([row[1] for row in body], unit),
        folded=folded,
    )


def value_cell(row: Mapping[str, Any], strong: bool = False) -> Cell:
    """A value and its interval. A mean that covers only some of the labels says so."""
    detail = f"{interval(row)}\n{labels_covered(row)}".strip()
    undefined = bool(np.isnan(row["value"]))
    return Cell(
        number(row["value"]), detail, strong=strong and not undefined, faint=undefined, alert=row.get("fails", False)
    )


def difference_cell(row: Mapping[Any, Any], column: str = "difference") -> Cell:
    """A paired difference and its interval, from `column` and its `_low` and `_high`; empty if there is none."""
    if np.isnan(row[column]):
        return Cell("")
    return Cell(signed(row[column]), signed_interval(row[f"{column}_low"], row[f"{column}_high"]))


def size_cell(row: Mapping[str, Any]) -> Cell:
    one_label = row["n_labels"] + row["n_undefined"] == 1
    detail = f"{row['n_classes']} classes" if row["n_classes"] else f"{row['n_positive']:,} positive"
    mark = f" {_FEW}" if row["n_rarest"] < FEW_CASES else ""
    return Cell(f"{row['n_images']:,}{mark}", detail if one_label else "")


def few_note(sizes: Iterable[Cell], unit: str) -> str:
    """What the mark in a `size_cell` means, if any of `sizes` has it."""
    note = (
        f"{_FEW} A label has a class with fewer than {FEW_CASES} {plural(unit)}, so intervals may be too "
        "narrow. A score that rests on one case has none."
    )
    return note if any(cell.text.endswith(_FEW) for cell in sizes) else ""


def label_table(
    metrics: pd.DataFrame,
    summaries: Sequence[str],
    caption: str,
    folded: bool = False,
    unit: str = "image",
    details: Mapping[str, str] | None = None,
) -> Table:
    """One test set, with a line per label and then its `summaries`. A single label needs none."""
    lines = [
        (Cell(str(name), (details or {}).get(str(name), ""), strong=name in summaries), rows)
        for name, rows in metrics.groupby("label", sort=False)
    ]
    labels = [line for line in lines if not line[0].strong]
    return metric_table("Label", labels if len(labels) == 1 else lines, caption, folded, unit)
