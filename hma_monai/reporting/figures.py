"""The figures of an evaluation. Each stands alone, with its title, legend and scores."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..metrics.cases import Cases
from ..metrics.curves import reliability_curve, roc_curve, wilson_interval
from ..metrics.estimates import MEAN, rows_of
from ..metrics.predictions import Predictions
from ..metrics.scores import METRICS, sensitivity, specificity
from .drawing import COLOURS, GUIDE, as_svg, house_style, panel
from .page import Chart, Charts
from .wording import labels_covered, percent, plural, result_name, with_interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FEWEST_BINS, _MOST_BINS, _CASES_PER_BIN = 3, 10, 5
_Curves = list[tuple[Predictions, Cases, str]]


@house_style()
def roc_charts(
    results: Sequence[Predictions], metrics: pd.DataFrame, titles: Mapping[str, str] | None = None
) -> Charts:
    """`metrics` has the rows of `results`. A label's figure is titled with its name, unless `titles` has another."""
    charts = []
    for label, figure, axes, curves in _label_panels(results, metrics, "auroc", titles or {}):
        for result, cases, colour in curves:
            axes.plot(*roc_curve(cases), color=colour)
            if result.thresholds is not None:
                decided = result.decided.cases(label)
                with np.errstate(invalid="ignore"):
                    point = 1 - specificity.formula(decided), sensitivity.formula(decided)
                axes.plot(*point, "o", color=colour, markeredgecolor="white", markersize=7, clip_on=False)
        axes.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), xlabel="1 − specificity", ylabel="Sensitivity")
        charts.append(Chart(name=f"roc {label}", svg=as_svg(figure), caption=f"ROC curve of {label}"))
    caption = "ROC curves, with AUROC and its 95% interval. The diagonal is guessing."
    if any(result.thresholds is not None for result in results):
        caption += (
            " A dot marks the operating threshold, chosen on training patients, among the cases that got a decision."
        )
    if any(result.classes for result in results):
        caption += " A class has no threshold: its dot marks how it is called."
    return Charts(charts, caption)


@house_style()
def reliability_charts(results: Sequence[Predictions], metrics: pd.DataFrame) -> Charts:
    charts = []
    for label, figure, axes, curves in _label_panels(results, metrics, "ece", {}):
        highest = 0.0
        for _, cases, colour in curves:
            bins = int(np.clip(np.bincount(cases.truth).min() // _CASES_PER_BIN, _FEWEST_BINS, _MOST_BINS))
            predicted, observed, sizes = reliability_curve(cases, bins)
            low, high = wilson_interval(observed, sizes)
            axes.vlines(predicted, low, high, color=colour, alpha=0.4, linewidth=1.2)
            axes.plot(predicted, observed, "o-", color=colour, clip_on=False)
            highest = max(highest, predicted.max(), high.max())
        _probability_axes(axes, min(1.05 * highest, 1))
        charts.append(Chart(name=f"reliability {label}", svg=as_svg(figure), caption=f"Reliability diagram of {label}"))
    caption = (
        "Reliability diagrams, in bins of equal size. On the diagonal, probabilities can be taken at face value; below "
        "it they are too high. Bars are Wilson's 95% intervals, which take the cases for independent. The axes end "
        "where the bars do."
    )
    return Charts(charts, caption)


def _probability_axes(axes: "Axes", end: float) -> None:
    """Most of a rare finding's probabilities are tiny, and a square-root scale spreads them out."""
    axes.set(xlim=(0, end), ylim=(0, end), xlabel="Predicted probability", ylabel="Observed share of positives")
    if end < 0.6:
        ticks = [0.0]
        for tick in (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5):
            if tick <= end and np.sqrt(tick) - np.sqrt(ticks[-1]) > 0.17 * np.sqrt(end):
                ticks.append(tick)
        for set_scale, axis in ((axes.set_xscale, axes.xaxis), (axes.set_yscale, axes.yaxis)):
            set_scale("function", functions=(lambda p: np.sqrt(np.maximum(p, 0)), np.square))
            axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
            axis.set_label_text(f"{axis.get_label_text()} (√ scale)")


def _coloured(results: Sequence[Predictions]) -> Iterator[tuple[Predictions, str]]:
    """A test set has the same colour in every figure."""
    return zip(results, cycle(COLOURS))


def _label_panels(
    results: Sequence[Predictions], metrics: pd.DataFrame, metric: str, titles: Mapping[str, str]
) -> Iterator[tuple[str, "Figure", "Axes", _Curves]]:
    """A square for each label that has both classes in a test set, with `metric` in its legend, and what to draw."""
    for label in dict.fromkeys(label for result in results for label in result.labels):
        curves, legend = [], {}
        for result, colour in _coloured(results):
            if label in result.labels and len(np.unique((cases := result.cases(label)).truth)) == 2:
                curves.append((result, cases, colour))
                (row,) = rows_of(metrics, **result.key, label=label, metric=metric).to_dict("records")
                score = f"{METRICS[metric].title} {with_interval(row)}".replace(" ", "\N{NO-BREAK SPACE}")
                legend[f"{result_name(result.key)}: {score}"] = {"color": colour}
        if curves:
            figure, axes = panel(titles.get(label, label), legend)
            axes.plot([0, 1], [0, 1], **GUIDE)
            yield label, figure, axes, curves


@house_style()
def referral_charts(results: Sequence[Predictions], referral: pd.DataFrame, unit: str) -> Charts:
    legend: dict[str, dict[str, Any]] = {result_name(one.key): {"color": colour} for one, colour in _coloured(results)}
    if (referral["uncertainty"] == "model").any():
        legend["referred by model uncertainty"] = {"color": "grey", "linestyle": "--"}
    charts = []
    for name in referral["metric"].unique():
        title = f"{METRICS[name].title} after referral"
        figure, axes = panel(title, legend)
        for result, colour in _coloured(results):
            for kind, rows in rows_of(referral, **result.key, label=MEAN, metric=name).groupby("uncertainty"):
                # Once a label has lost a class, the mean is of other labels, and the curve would jump.
                rows = rows[rows["n_labels"] == rows["n_labels"].iloc[0]]
                if kind == "total":
                    _trend(axes, 100 * rows["referred"], rows, colour)
                else:
                    axes.plot(100 * rows["referred"], rows["value"], "--", color=colour, linewidth=1)
        axes.set(xlabel=f"{plural(unit).capitalize()} referred (%)", ylabel=METRICS[name].title)
        charts.append(Chart(name=f"referral {name}", svg=as_svg(figure), caption=title))
    caption = (
        f"Referral curves{_of_means(referral)}, with 95% intervals. A curve ends early if the remaining {plural(unit)} "
        "of a label are all of one class."
    )
    return Charts(charts, caption)


@house_style()
def efficiency_charts(metrics: pd.DataFrame, repeats: pd.DataFrame, names: Sequence[str]) -> Charts:
    """From the rows of one test set at several label fractions."""
    charts = []
    for name in names:
        title = f"{METRICS[name].title} with fewer labels"
        figure, axes = panel(title, {})
        rows = rows_of(metrics, label=MEAN, metric=name).sort_values("label_fraction")
        _trend(axes, np.log10(rows["label_fraction"]), rows, COLOURS[0])
        if len(single := rows_of(repeats, label=MEAN, metric=name)):
            axes.plot(np.log10(single["label_fraction"]), single["value"], "x", color="#566070", zorder=1)
        ticks = [f"{percent(row['label_fraction'])}{'*' * bool(labels_covered(row))}" for _, row in rows.iterrows()]
        axes.set_xticks(np.log10(rows["label_fraction"]), ticks)
        axes.set(xlabel="Training labels used", ylabel=METRICS[name].title)
        charts.append(Chart(name=f"label_efficiency {name}", svg=as_svg(figure), caption=title))
    caption = f"Label efficiency{_of_means(metrics)}, with 95% intervals."
    if len(repeats):
        caption += " A cross is one repeat, with its own draw of patients, over the labels that it could fit."
    if any(labels_covered(row) for _, row in metrics.iterrows() if row["metric"] in names):
        caption += " * This mean leaves out labels that were undefined, so it is not comparable with the others."
    return Charts(charts, caption)


def _of_means(rows: pd.DataFrame) -> str:
    return ", as means over labels" if rows["n_labels"].max() > 1 else ""


def _trend(axes: "Axes", x: Any, rows: pd.DataFrame, colour: str) -> None:
    axes.plot(x, rows["value"], "o-", color=colour)
    axes.fill_between(x, rows["ci_low"], rows["ci_high"], color=colour, alpha=0.13, linewidth=0)
    axes.locator_params("y", nbins=5)
