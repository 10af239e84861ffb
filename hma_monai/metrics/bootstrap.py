"""95% intervals from resampling patients, since one patient's images are not independent evidence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .cases import Cases
from .classes import ClassCases
from .predictions import Predictions
from .scores import METRICS, Metric
from .settings import MetricSettings

TAIL = 0.025
_COUNTS_AT_ONCE = 2**22  # images × resamples: this bounds the memory, whatever the size of the test set


@dataclass(frozen=True, eq=False)
class Estimate:
    """A score and its resamples. Estimates from the same patients and seed can be averaged and subtracted."""

    value: float
    """NaN if undefined."""
    draws: np.ndarray
    """(2, resamples): the interval runs from a low percentile of row 0 to a high one of row 1.

    The rows are equal unless the metric has `limits`. A resample in which it is undefined holds NaN.
    """

    @property
    def defined(self) -> bool:
        return not np.isnan(self.value)

    def interval(self) -> tuple[float, float]:
        low, high = np.sort(self.draws[:, ~np.isnan(self.draws[0])])
        if not self.defined or not len(low):
            return np.nan, np.nan
        # The k-th of n draws estimates the k/(n + 1) quantile; rounding outwards keeps the coverage.
        outside = max(int(TAIL * (len(low) + 1)) - 1, 0)
        return float(low[outside]), float(high[-1 - outside])

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The paired difference."""
        return Estimate(self.value - other.value, self.draws - other.draws[::-1])


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """The mean of those that are defined, resample by resample.

    Where a resample misses all of a rare label's positives, that label keeps its measured value. Leaving it out
    would make this a mean of other labels.
    """
    defined = [estimate for estimate in estimates if estimate.defined]
    if len(defined) < 2:
        return (defined or estimates)[0]
    values = np.array([estimate.value for estimate in defined])
    draws = np.stack([estimate.draws for estimate in defined])
    missing = np.isnan(draws)
    mean = np.where(missing, values[:, None, None], draws).mean(0)
    return Estimate(float(values.mean()), np.where(missing.all(0), np.nan, mean))


def harmonic_mean_of(first: Estimate, second: Estimate) -> Estimate:
    """2ab / (a + b), resample by resample."""
    with np.errstate(divide="ignore"):
        value = 2 / (1 / np.float64(first.value) + 1 / np.float64(second.value))
        return Estimate(float(value), 2 / (1 / first.draws + 1 / second.draws))


def bootstrap(result: Predictions, names: Sequence[str], settings: MetricSettings) -> dict[str, dict[str, Estimate]]:
    """Those of the named metrics that each label has, as `[metric][label]`."""
    groups = list(_cases_and_metrics(result, names))
    parts: list[list[np.ndarray]] = [[] for _ in groups]  # a part is (metrics, 3, 1 + its resamples)
    with np.errstate(invalid="ignore"):
        for counts in _patient_counts(result.patient_numbers, settings):
            for (_, cases, metrics), found in zip(groups, parts, strict=True):
                resampled = replace(cases, counts=counts)
                found.append(np.array([_scores(metric, resampled) for metric in metrics.values()]))
    estimates: dict[str, dict[str, Estimate]] = {name: {} for name in names}
    for (label, cases, metrics), found in zip(groups, parts, strict=True):
        resting = _rest_on_one_patient(cases, list(metrics.values()))
        for row, name in enumerate(metrics):
            draws = np.concatenate([part[row, 1:, 1:] for part in found], axis=1)
            estimates[name][label] = Estimate(float(found[0][row, 0, 0]), np.where(resting[row], np.nan, draws))
    return {name: by_label for name, by_label in estimates.items() if by_label}


def _cases_and_metrics(result: Predictions, names: Sequence[str]) -> Iterator[tuple[str, Any, dict[str, Metric]]]:
    """For each label, its metrics of all cases, and those of the cases that got a decision."""
    for label in result.label_columns:
        kind = result.class_label(label)
        versions = {name: metric for name in names if (metric := METRICS[name].version_for(kind))}
        for of_calls, scored in ((False, result), (True, result.decided)):
            if metrics := {name: metric for name, metric in versions.items() if metric.of_calls == of_calls}:
                yield label, scored.class_cases(label) if kind else scored.cases(label), metrics


def _rest_on_one_patient(cases: Cases | ClassCases, metrics: Sequence[Metric]) -> np.ndarray:
    """Which metrics need a class that only one patient has. No resample varies it, which would look like certainty."""
    resting = np.zeros(len(metrics), bool)
    for answer in np.unique(cases.truth):
        if len(patients := np.unique(cases.patients[cases.truth == answer])) == 1:
            counts = np.ones_like(cases.counts)
            counts[patients] = 0
            with np.errstate(invalid="ignore"):
                resting |= np.isnan([metric.formula(replace(cases, counts=counts))[0] for metric in metrics])
    return resting


def _scores(metric: Metric, cases: Cases) -> np.ndarray:
    """(3, resamples): the metric, and the two rows of `Estimate.draws`."""
    scores = metric.formula(cases)
    return np.array([scores, *((scores, scores) if metric.limits is None else metric.limits(cases))])


def _patient_counts(patients: np.ndarray, settings: MetricSettings) -> Iterator[np.ndarray]:
    """`Cases.counts`, for as many resamples at a time as fit."""
    rng = np.random.default_rng(settings.bootstrap_seed)
    population = patients.max(initial=0) + 1
    at_once = max(_COUNTS_AT_ONCE // max(len(patients), 1), 1)
    for start in range(0, settings.bootstrap_resamples, at_once):
        counts = np.ones((1 + min(at_once, settings.bootstrap_resamples - start), population), np.int32)
        for row, drawn in enumerate(rng.integers(population, size=counts[1:].shape, dtype=np.int32), 1):
            counts[row] = np.bincount(drawn, minlength=population)
        yield counts.T.astype(np.float64, order="C")
