"""Closer looks at one test set: by subgroup, after referring uncertain cases, and as a detector of other sites."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr, ndtri

from .bootstrap import TAIL, bootstrap
from .estimates import DIFFERENCE, FEW_CASES, MEAN, Scoring, Summary, difference_columns, interval_columns
from .predictions import Predictions
from .settings import MetricSettings

REFERRED_PERCENTS = (0, 10, 20, 30, 40, 50)
REFERRAL_METRICS = ("auroc", "accuracy", "nll")
GAP_METRICS = ("auroc", "sensitivity", "specificity")
"""Those that do not move with how common a finding is, and so can be compared between subgroups."""
_SMALLEST_GAP = 0.05
UNKNOWN = "unknown"


def subgroup_table(results: Sequence[Predictions], scoring: Scoring) -> pd.DataFrame:
    """The metrics within each value of sex, age and so on. A grouping with a single value says nothing new."""
    tables = []
    for result in results:
        groups = {group: values for group, values in result.groups.items() if len(np.unique(values)) > 1}
        if rows := [row for group, values in groups.items() for row in _subgroup_rows(result, group, values, scoring)]:
            tables.append(_with_clear_gaps(pd.DataFrame(rows)))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def _subgroup_rows(result: Predictions, group: str, values: np.ndarray, scoring: Scoring) -> list[dict[str, Any]]:
    """Each subgroup's rows, with their differences from the largest known subgroup.

    The others' truth is hidden rather than dropped, so all share their resamples: a patient can be in several.
    """
    assert result.truth is not None
    known = np.setdiff1d(values, [UNKNOWN]).tolist()
    names = known + [UNKNOWN] * (UNKNOWN in values)
    parts = {name: replace(result, truth=np.where((values == name)[:, None], result.truth, np.nan)) for name in names}
    scorable = {
        name: {label for label in result.label_columns if _has_enough_cases(part, label)}
        for name, part in parts.items()
    }
    # A mean of other labels in each subgroup, or of a label with one case in some, would show gaps that are not there.
    shared = tuple(set.intersection(*[scorable[name] for name in known if scorable[name]] or [set()]))
    rows = []
    for name, part in parts.items():
        mean = Summary(MEAN, shared if scorable[name].issuperset(shared) else ())
        rows += replace(scoring, summaries=(mean,)).rows(part, group=group, subgroup=name)
    reference = max(known, key=lambda name: (values == name).sum())
    theirs = {(row["label"], row["metric"]): row for row in rows if row["subgroup"] == reference}
    for row in rows:
        other = None if row["subgroup"] == reference else theirs.get((row["label"], row["metric"]))
        comparable = other is not None and min(_cases_behind(row), _cases_behind(other)) >= FEW_CASES
        row |= {"reference": reference, "comparable": comparable} | difference_columns(row, other)
    return rows


def _has_enough_cases(result: Predictions, label: str) -> bool:
    fitted = not np.isnan(result.logits[:, result.label_columns[label]]).all()
    return fitted and bool(result.class_sizes(label).min() >= FEW_CASES)


def _cases_behind(row: Mapping[str, Any]) -> int:
    one_class = {"sensitivity": row["n_positive"], "specificity": row["n_images"] - row["n_positive"]}
    return int(one_class.get(row["metric"], row["n_rarest"]))


def _with_clear_gaps(table: pd.DataFrame) -> pd.DataFrame:
    """`clear_gap`: a difference in one of `GAP_METRICS` that outlasts Bonferroni's correction for all that were tested.

    Too few resamples lie that far out, so the interval is stretched as a normal one would be.
    """
    tested = table["comparable"] & table["metric"].isin(GAP_METRICS) & (table["label"] != MEAN)
    difference, low, high = (table[name] for name in DIFFERENCE)
    margin = np.where(difference > 0, difference - low, high - difference)
    stretch = ndtri(TAIL / max(tested.sum(), 1)) / ndtri(TAIL)
    clear = tested & (difference.abs() > stretch * margin) & (difference.abs() >= _SMALLEST_GAP)
    return table.drop(columns="comparable").assign(clear_gap=clear.astype(int))


def referral_table(results: Sequence[Predictions], scoring: Scoring) -> pd.DataFrame:
    """The metrics of what is left when each label's most uncertain images go to a human."""
    scoring = replace(scoring, metrics=REFERRAL_METRICS)
    rows = []
    for result in results:
        assert result.truth is not None
        known = ~np.isnan(result.truth)
        for name, uncertainty in _uncertainties(result).items():
            # Entropy falls as |logit| rises, and the logit still orders images whose entropy has rounded to zero.
            order = np.lexsort((np.abs(result.logits), -uncertainty, ~known), axis=0)
            place = order.argsort(0)
            for percent in REFERRED_PERCENTS:
                kept = np.where(place >= known.sum(0) * percent // 100, result.truth, np.nan)
                rows += scoring.rows(replace(result, truth=kept), uncertainty=name, referred=percent / 100)
    return pd.DataFrame(rows)


def _uncertainties(result: Predictions) -> dict[str, np.ndarray]:
    """(images, labels) of each kind by which images can be ranked."""
    total, p = result.total_uncertainty, result.probabilities
    kinds = {"total": entr(p) + entr(1 - p) if total is None else total}
    if result.model_uncertainty is not None and (result.model_uncertainty > 0).any():
        kinds["model"] = result.model_uncertainty
    return kinds


def detection_table(results: Sequence[Predictions], settings: MetricSettings) -> pd.DataFrame:
    """The share of each set that is flagged as novel, and the AUROC of telling other sites' images from our own."""
    home = next((result for result in results if result.setting == "id"), None)
    rows = []
    for result in results:
        if result.novel is not None and result.setting in ("id", "ood"):
            # The share flagged is the sensitivity of the flag, were every image novel.
            flags = {"novelty": np.where(result.novel, 1.0, -1.0)}
            found = _detect(flags, np.ones(len(result.novel)), result.patient_numbers, "sensitivity", settings)
            rows += [result.key | row | {"metric": "flagged"} for row in found]
        if home is not None and result.setting == "ood":
            shared = [label for label in result.labels if label in home.labels]
            ours, theirs = _detectors(home, shared), _detectors(result, shared)
            scores = {name: np.concatenate([ours[name], theirs[name]]) for name in ours if name in theirs}
            foreign = np.repeat([0.0, 1.0], [len(home.images), len(result.images)])
            patients = np.concatenate([home.patient_numbers, len(home.images) + result.patient_numbers])
            if scores:
                rows += [result.key | row for row in _detect(scores, foreign, patients, "auroc", settings)]
    return pd.DataFrame(rows)


def _detectors(result: Predictions, labels: Sequence[str]) -> dict[str, np.ndarray]:
    """(images,) of each score that might tell sites apart. Uncertainty is averaged over the fitted `labels`."""
    scores = {} if result.novelty is None else {"novelty": result.novelty}
    columns = np.isin(result.labels, labels) & ~np.isnan(result.logits).all(0)
    if columns.any():
        scores |= {f"{name}_uncertainty": values[:, columns].mean(1) for name, values in _uncertainties(result).items()}
    return scores


def _detect(
    scores: dict[str, np.ndarray], truth: np.ndarray, patients: np.ndarray, metric: str, settings: MetricSettings
) -> list[dict[str, Any]]:
    """A row for each score, rated as if it were a label's logit."""
    logits = np.column_stack(list(scores.values()))
    task = Predictions(labels=tuple(scores), images=patients, logits=logits, truth=np.tile(truth[:, None], len(scores)))
    return [
        {"score": name, "metric": metric} | interval_columns(estimate) | {"n_images": len(truth)}
        for name, estimate in bootstrap(task, [metric], settings)[metric].items()
    ]
