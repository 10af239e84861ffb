"""The report on labels with classes: each class against the rest, and the confusion matrix."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ..data.class_labels import split_name
from ..metrics.estimates import Scoring, rows_of
from ..metrics.predictions import ClassLabel, Predictions
from .drawing import as_svg, house_style, panel, text_width, wrapped
from .metric_grids import metric_table
from .page import Block, Cell, Chart, Charts, Section, Table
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
        for (truth, called), n in np.ndenumerate(_confusion(result, label))
    )


def class_section(results: Sequence[Predictions], classes: pd.DataFrame) -> Section:
    blocks: list[Block] = []
    charts = []
    for result in results:
        for label in result.classes:
            name, rows = f"{label.name} on {result_name(result.key)}", rows_of(classes, **result.key)
            lines = [(Cell(output), rows_of(rows, label=output)) for output in label.outputs]
            counts = _confusion(result, label)
            charts.append(_confusion_chart(counts, label, result_name(result.key)))
            blocks += [
                _confusion_matrix(counts, _names(label), f"Confusion matrix of {name}", result.unit),
                metric_table("Class", lines, f"Each class of {name}, against the rest", unit=result.unit),
            ]
    figures = Charts(charts, "The confusion matrices. A cell's shade is its share of the row.")
    return Section("Grades and classes", [_READING, *blocks, figures] if blocks else [])


def _confusion(result: Predictions, label: ClassLabel) -> np.ndarray:
    """(true class, called class): the cases that got a decision."""
    return result.decided.class_cases(label.name).confusion[..., 0].astype(int)


@house_style()
def _confusion_chart(counts: np.ndarray, label: ClassLabel, test_set: str) -> Chart:
    names, title = [wrapped(name, 1.5) for name in _names(label)], f"{label.name} on {test_set}"
    side, room = max(2.6, 0.45 * len(names)), max(map(text_width, names))
    is_upright = room > side / len(names)
    figure, axes = panel(title, {}, (side, side), (room + 0.55, 0.5 + room * is_upright, 0.17, 0.12))
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    edges = np.arange(len(names) + 1) - 0.5
    axes.pcolormesh(edges, edges, shares, cmap="Blues", vmin=0, vmax=1)
    for (truth, called), n in np.ndenumerate(counts):
        colour = "white" if shares[truth, called] > 0.55 else "black"
        axes.text(called, truth, f"{n:,}", ha="center", va="center", color=colour)
    axes.set_xticks(range(len(names)), names, rotation=90 * is_upright)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Called", ylabel="Truth", ylim=edges[[-1, 0]])
    return Chart(name=f"confusion {label.name} {test_set}", svg=as_svg(figure), caption=f"Confusion matrix of {title}")


def _confusion_matrix(matrix: np.ndarray, names: Sequence[str], caption: str, unit: str) -> Table:
    rows = []
    for truth, counts in enumerate(matrix):
        cells = [
            Cell(f"{n:,}", percent(n / counts.sum()) if n else "", strong=called == truth, faint=not n)
            for called, n in enumerate(counts)
        ]
        rows.append([Cell(names[truth]), *cells, Cell(f"{counts.sum():,}")])
    return Table(
        caption=caption,
        header=[Cell("Truth"), *(Cell(f"Called {name}") for name in names), Cell("All")],
        rows=rows,
        note=f"Numbers of {plural(unit)} that got a decision, above their share of the row.",
    )


def _names(label: ClassLabel) -> list[str]:
    return [split_name(output)[1] for output in label.outputs]
