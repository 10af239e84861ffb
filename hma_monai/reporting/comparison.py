"""The report on compared backbones, and on the folds of a cross-validation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import pandas as pd

from ..metrics.estimates import FEW_CASES, MEAN, by_test_set, rows_of
from ..metrics.scores import METRICS
from .drawing import COLOURS, as_svg, house_style, panel, wrapped
from .metric_grids import difference_cell, labels_in, metric_table, value_cell
from .page import Block, Cell, Chart, Charts, Section, Table
from .wording import MAIN_METRICS, joined, result_name, signed

SHOWN = ("qwk", *MAIN_METRICS)
_READING = (
    "Each backbone has a head and a calibration of its own, and all are scored on the same cases. Δ is a backbone "
    "minus {baseline}, and its 95% interval resamples the same patients for both. It is bold where that interval "
    "excludes 0. One that holds 0 leaves the question open, and among many, one in twenty may miss 0 by chance. "
    "The verdict and all other sections describe {baseline}; comparison.csv has every metric."
)
_FOLDS = (
    "The patients were cut into {count} folds, whatever their split. Each fold was tested on a classifier that was "
    "tuned, fitted and calibrated without it, and that has its own thresholds. Every other figure on this page pools "
    "those predictions; where one threshold is shown, it is the folds' median. The intervals resample patients, and "
    "leave out the variation between training runs, so they may be somewhat narrow."
)


def short_names(backbones: Sequence[Sequence[str]]) -> list[str]:
    """A name for each backbone or ensemble: the end of its path. Folders above that can name people."""
    parts = [[PurePath(source).parts or (source,) for source in sources] for sources in backbones]
    for depth in range(1, 1 + max(len(path) for paths in parts for path in paths)):
        names = [" + ".join("/".join(path[-depth:]) for path in paths) for paths in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{name} ({number})" for number, name in enumerate(names, 1)]


def comparison_section(comparison: pd.DataFrame) -> Section:
    blocks: list[Block] = [*comparison_findings(comparison)]
    charts = []
    for key, caption, table in _by_label(comparison):
        names = [name for name in SHOWN if name in set(table["metric"])]
        header = [Cell(title) for name in names for title in (METRICS[name].heading, f"Δ {METRICS[name].title}")]
        rows = []
        for backbone, scores in table.groupby("backbone", sort=False):
            by_metric = {row["metric"]: row for row in scores.to_dict("records")}
            cells = [cell(by_metric[name]) for name in names for cell in (value_cell, _difference_cell)]
            rows.append([Cell(str(backbone)), *cells])
        folded = key["setting"] == "semi_supervised"
        blocks.append(Table(caption=caption, header=[Cell("Backbone"), *header], rows=rows, folded=folded))
        is_grade = "qwk" in names and table["label"].iloc[0] != MEAN
        charts += [] if folded else [_forest_plot(rows_of(table, metric="qwk" if is_grade else "auroc"), caption)]
    blocks += [Charts(charts, "Each backbone's score, with its own 95% interval.")] if charts else []
    return Section("Backbones compared", blocks and [_READING.format(baseline=comparison["baseline"].iloc[0]), *blocks])


@house_style()
def _forest_plot(scores: pd.DataFrame, title: str) -> Chart:
    """From a row for each backbone, all of one metric."""
    names = [wrapped(str(backbone), 3.1) for backbone in scores["backbone"]]
    lines, places = max(len(name.splitlines()) for name in names), range(len(names))
    figure, axes = panel(title, {}, (3.1, (0.3 + 0.16 * lines) * len(names)), (0.18, 0.5, 0.17, 0.05))
    axes.hlines(places, scores["ci_low"], scores["ci_high"], color=COLOURS[0])
    axes.plot(scores["value"], places, "o", color=COLOURS[0])
    for place, name in enumerate(names):
        axes.annotate(name, (0, place), (0, 6), xycoords=("axes fraction", "data"), textcoords="offset points")
    axes.spines["left"].set_visible(False)
    axes.locator_params("x", nbins=4)
    axes.set(xlabel=METRICS[scores["metric"].iloc[0]].title, yticks=[], ylim=(len(names) - 0.7, -0.7))
    return Chart(name=f"backbones {title}", svg=as_svg(figure), caption=f"The backbones on {title}")


def comparison_findings(comparison: pd.DataFrame) -> list[str]:
    """A sentence for each compared backbone and each test set that was fitted on all the labels."""
    findings = []
    for key, table in by_test_set(rows_of(comparison, metric="auroc")):
        if key["setting"] == "semi_supervised":
            continue
        table = table[table["label"] != MEAN].dropna(subset="difference")
        for backbone, rows in table.groupby("backbone", sort=False):
            clear = [
                f"{'higher' if row['difference'] > 0 else 'lower'} for {row['label']} ({signed(row['difference'])})"
                for row in rows.to_dict("records")
                if _is_clear(row)
            ]
            found = f"clearly {joined(clear)}" if clear else "not clearly different for any label"
            findings.append(
                f"On {result_name(key)}, against {rows['baseline'].iloc[0]}, the AUROC of {backbone} is {found}."
            )
    return findings


def _by_label(table: pd.DataFrame) -> Iterator[tuple[Mapping[str, Any], str, pd.DataFrame]]:
    """The key, caption and rows of each test set and label. With few labels to train on, only the mean."""
    for key, rows in by_test_set(table):
        labels = labels_in(rows)
        shown = labels if len(labels) == 1 else [MEAN] + labels * (key["setting"] != "semi_supervised")
        for label in shown:
            caption = f"{result_name(key)}: {'the mean over labels' if label == MEAN else label}"
            yield key, caption, rows_of(rows, label=label)


def _difference_cell(row: Mapping[Any, Any]) -> Cell:
    return replace(difference_cell(row), strong=_is_clear(row))


def _is_clear(row: Mapping[Any, Any]) -> bool:
    return row["difference_low"] > 0 or row["difference_high"] < 0


def fold_section(folds: pd.DataFrame, unit: str) -> Section:
    blocks: list[Block] = []
    for _, caption, table in _by_label(folds):
        shown = table[table["metric"].isin([*SHOWN, "sensitivity", "specificity"])]
        lines = [(Cell(str(fold)), rows) for fold, rows in shown.groupby("fold")]
        blocks.append(metric_table("Fold", lines, f"Each fold of {caption}", table["n_images"].min() < FEW_CASES, unit))
    return Section("Cross-validation", blocks and [_FOLDS.format(count=folds["fold"].nunique()), *blocks])
