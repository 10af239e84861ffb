"""Metrics with their intervals, as tables with a row per label and metric."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import InputError
from .bootstrap import Estimate, bootstrap, mean_of
from .predictions import Predictions
from .scores import METRICS
from .settings import MetricSettings

KEY = ["setting", "dataset", "label_fraction"]
MEAN = "mean"
DIFFERENCE = ("difference", "difference_low", "difference_high")
FEW_CASES = 10
"""Below this many cases of a class, a score is mostly noise and is marked as such."""


@dataclass(frozen=True)
class Summary:
    """A row that sums up several labels."""

    name: str
    labels: tuple[str, ...] | None = None
    """The labels that it covers; all by default."""
    combine: Callable[[Mapping[str, Estimate]], Estimate] | None = None
    """From the estimates of the labels and of earlier summaries, by name. The default is the mean of its labels."""


@dataclass(frozen=True)
class Scoring:
    """Which rows a table has."""

    settings: MetricSettings
    metrics: tuple[str, ...] = field(default_factory=lambda: tuple(METRICS))
    summaries: tuple[Summary, ...] = (Summary(MEAN),)

    def estimates(self, result: Predictions) -> dict[str, dict[str, Estimate]]:
        """`[metric][label]`, of the metrics that this result has the outputs for."""
        names = [name for name in self.metrics if result.conformal_sets is not None or not METRICS[name].needs_sets]
        return bootstrap(result, names, self.settings)

    def rows(
        self, result: Predictions, repeats: Sequence[dict[str, dict[str, Estimate]]] = (), **columns: Any
    ) -> list[dict[str, Any]]:
        """The rows of `result`; or, given the `estimates` of its repeats, of their average."""
        if taken := [summary.name for summary in self.summaries if summary.name in result.label_columns]:
            raise InputError(f"A label cannot be called '{taken[0]}': the tables use that name. Rename its column.")
        repeats = repeats or [self.estimates(result)]
        covers = {label: [label] for label in result.label_columns} | {
            summary.name: [label for label in result.label_columns if summary.labels is None or label in summary.labels]
            for summary in self.summaries
        }
        count = cache(lambda name, of_calls: _count(result.decided if of_calls else result, covers[name]))
        rows = []
        for metric in dict.fromkeys(metric for repeat in repeats for metric in repeat):
            scored = [repeat[metric] for repeat in repeats if metric in repeat]
            estimates = {label: mean_of([repeat[label] for repeat in scored]) for label in scored[0]}
            has = {name: [label for label in labels if label in estimates] for name, labels in covers.items()}
            for summary in self.summaries:
                if covered := [estimates[label] for label in has[summary.name]]:
                    estimates[summary.name] = summary.combine(estimates) if summary.combine else mean_of(covered)
            for name, estimate in estimates.items():
                defined = [label for label in has[name] if estimates[label].defined]
                support = {
                    "n_labels": len(defined),
                    "n_undefined": len(has[name]) - len(defined),
                    "n_repeats": sum(any(repeat[label].defined for label in defined) for repeat in scored),
                }
                versions = [METRICS[metric].version_for(result.class_label(label)) for label in has[name]]
                counts = count(name, all(version and version.of_calls for version in versions))
                named = result.key | columns | {"label": name, "metric": metric}
                rows.append(named | interval_columns(estimate, metric) | counts | support | {"estimate": estimate})
        return rows


def interval_columns(estimate: Estimate, metric: str = "") -> dict[str, float]:
    floor = -1.0 if metric == "qwk" else 0.0  # no other metric is negative
    low, high = estimate.interval()
    return {"value": estimate.value, "ci_low": max(low, floor), "ci_high": high}


def difference_columns(row: Mapping[str, Any], baseline: Mapping[str, Any] | None) -> dict[str, float]:
    """A row's paired difference from the `baseline` row, with its interval; NaN without one."""
    values = (np.nan, np.nan, np.nan)
    if baseline is not None:
        difference = row["estimate"] - baseline["estimate"]
        values = (difference.value, *difference.interval())
    return dict(zip(DIFFERENCE, values, strict=True))


def _count(result: Predictions, labels: Sequence[str]) -> dict[str, Any]:
    """Images and patients with a truth for any of `labels`, images positive for any, and those of the rarest class."""
    assert result.truth is not None
    truth = result.truth[:, [column for label in labels for column in result.label_columns[label]]]
    known, classes = ~np.isnan(truth).all(1), {label: result.class_sizes(label) for label in labels}
    return {
        "n_images": int(known.sum()),
        "n_patients": len(np.unique(result.patient_numbers[known])) if result.knows_patients else np.nan,
        "n_positive": int((truth == 1).any(1).sum()),
        "n_rarest": int(min(sizes.min() for sizes in classes.values())),
        "n_classes": max(len(sizes) * bool(result.class_label(label)) for label, sizes in classes.items()),
        "unit": result.unit,
    }


def group_repeats(results: Iterable[Predictions]) -> list[list[Predictions]]:
    """The results that share a setting, data set and fraction, each by rising `repeat`."""
    groups: dict[tuple[Any, ...], list[Predictions]] = {}
    for result in results:
        group = groups.setdefault(tuple(result.key.values()), [])
        if any(other.repeat == result.repeat for other in group):
            raise InputError(f"Two test sets are both called '{result.dataset}'. Give their folders different names.")
        if group and not (result.labels == group[0].labels and np.array_equal(result.images, group[0].images)):
            raise ValueError(f"The repeats of {result.key} must have the same images and labels.")
        group.append(result)
    return [sorted(group, key=lambda result: result.repeat) for group in groups.values()]


def metric_tables(results: Sequence[Predictions], scoring: Scoring) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The metrics with repeats averaged, and those of the single repeats. The column `estimate` holds the resamples."""
    averaged, single = [], []
    for group in group_repeats(results):
        repeats = [scoring.estimates(result) for result in group]
        averaged += scoring.rows(group[0], repeats)
        if len(group) > 1:
            for result, estimates in zip(group, repeats, strict=True):
                single += scoring.rows(result, [estimates], repeat=result.repeat)
    return pd.DataFrame(averaged), pd.DataFrame(single)


def rows_of(table: pd.DataFrame, **values: Any) -> pd.DataFrame:
    """The rows that have these values. An empty table need not have the columns."""
    return table[np.all([table[name] == value for name, value in values.items()], axis=0)] if len(table) else table


def by_test_set(table: pd.DataFrame) -> list[tuple[dict[str, Any], pd.DataFrame]]:
    """Each setting, data set and fraction with its rows, in the table's order."""
    groups = table.groupby(KEY, sort=False) if len(table) else ()
    return [(dict(zip(KEY, key, strict=True)), rows) for key, rows in groups]
