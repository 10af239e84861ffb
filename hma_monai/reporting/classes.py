"""The report on labels with classes: each class against the rest, and the confusion matrix."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ..data.class_labels import split_name
from ..metrics.estimates import Scoring, rows_of
from ..metrics.predictions import ClassLabel, Predictions
from .metric_grids import metric_table
from .page import Block, Cell, Section, Table
from .wording import percent, plural, result_name

_CLASS_METRICS = ("auroc", "sensitivity", "specificity", "ppv", "ece", "coverage_positive")
_READING = (
    "For a label with classes, AUROC, AUPRC and ECE are means over its classes, each against the rest. Accuracy, NLL, "
    "Brier and the prediction sets are those of the label as a whole. One class is called: the likeliest, or for a "
    "grade the expected grade, rounded. A class's sensitivity, specificity and PPV are those of that call."
)


def class_table(results: Sequence[Predictions], scoring: Scoring) -> pd.DataFrame:
    """`classes.csv`: the metrics of each class, as a binary label."""
    scoring, rows = replace(scoring, metrics=_CLASS_METRICS, summaries=()), []
    for result in results:
        if outputs := {output for label in result.classes for output in label.outputs}:
            rows += [row for row in scoring.rows(replace(result, classes=())) if row["label"] in outputs]
    return pd.DataFrame(rows)


def confusion_table(results: Sequence[Predictions]) -> pd.DataFrame:
    """`confusion.csv`: the number of cases of each true and called class."""
    return pd.DataFrame(
        result.key | {"label": label.name, "truth": _names(label)[truth], "called": _names(label)[called], "n": int(n)}
        for result in results
        for label in result.classes
        for (truth, called), n in np.ndenumerate(result.decided.class_cases(label.name).confusion[..., 0])
    )


def class_section(results: Sequence[Predictions], classes: pd.DataFrame) -> Section:
    blocks: list[Block] = []
    for result in results:
        for label in result.classes:
            name, rows = f"{label.name} on {result_name(result.key)}", rows_of(classes, **result.key)
            lines = [(Cell(output), rows_of(rows, label=output)) for output in label.outputs]
            blocks += [
                _confusion_matrix(result, label, f"Confusion matrix of {name}"),
                metric_table("Class", lines, f"Each class of {name}, against the rest", unit=result.unit),
            ]
    return Section("Grades and classes", [_READING, *blocks] if blocks else [])


def _confusion_matrix(result: Predictions, label: ClassLabel, caption: str) -> Table:
    names, rows = _names(label), []
    for truth, counts in enumerate(result.decided.class_cases(label.name).confusion[..., 0].astype(int)):
        cells = [
            Cell(f"{n:,}", percent(n / counts.sum()) if n else "", strong=called == truth, faint=not n)
            for called, n in enumerate(counts)
        ]
        rows.append([Cell(names[truth]), *cells, Cell(f"{counts.sum():,}")])
    return Table(
        caption=caption,
        header=[Cell("Truth"), *(Cell(f"Called {name}") for name in names), Cell("All")],
        rows=rows,
        note=f"Numbers of {plural(result.unit)} that got a decision, above their share of the row.",
    )


def _names(label: ClassLabel) -> list[str]:
    return [split_name(output)[1] for output in label.outputs]
