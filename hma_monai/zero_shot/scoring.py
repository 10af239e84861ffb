"""Seen, unseen and harmonic scores, precision, recall and F1 at k, and paired differences between methods."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from pydantic import PositiveInt

from ..classifier.results import cases_of
from ..core.settings import Many
from ..data.manifest import Manifest
from ..metrics.bootstrap import Estimate, bootstrap, harmonic_mean_of, mean_of
from ..metrics.estimates import MEAN, Scoring, Summary, interval_columns
from ..metrics.predictions import Predictions
from ..metrics.settings import MetricSettings
from .baselines import OURS, Methods

SEEN, UNSEEN, HARMONIC = "seen", "unseen", "harmonic"


class ScoreSettings(MetricSettings):
    top_k: Many[PositiveInt] = (2, 3)
    """The numbers of labels that each image is given, for precision, recall and F1."""


def zero_shot_scoring(seen: Sequence[str], unseen: Sequence[str], settings: MetricSettings) -> Scoring:
    harmonic = Summary(HARMONIC, combine=lambda rows: harmonic_mean_of(rows[SEEN], rows[UNSEEN]))
    summaries = Summary(MEAN), Summary(SEEN, tuple(seen)), Summary(UNSEEN, tuple(unseen)), harmonic
    return Scoring(settings, ("auroc", "auprc"), summaries)


def result_of(manifest: Manifest, logits: np.ndarray) -> Predictions:
    name, labels, truth = manifest.name, manifest.labels, manifest.targets
    return Predictions(
        dataset=name, root=manifest.root, labels=labels, truth=truth, logits=logits, **cases_of(manifest)
    )


def at_k(result: Predictions, k: int, settings: MetricSettings) -> dict[str, Estimate]:
    """Micro precision, recall and F1 when each image is given its k best labels, of those whose truth is known.

    Over all pairs of an image and a label, recall is the sensitivity of the calls for the truth, and precision
    that of the truth for the calls.
    """
    assert result.truth is not None
    known = ~np.isnan(result.truth)
    ranked = known & ~np.isnan(result.logits)
    places = np.argsort(np.where(ranked, -result.logits, np.inf), 1, kind="stable").argsort(1)
    pairs = np.stack([result.truth, np.where(known, ranked & (places < k), np.nan)], -1).reshape(-1, 2)
    patients = result.patient_numbers.repeat(len(result.labels))
    flat = Predictions(labels=("precision", "recall"), images=patients, logits=pairs - 0.5, truth=pairs[:, ::-1])
    scores = bootstrap(flat, ["sensitivity"], settings)["sensitivity"]
    scores["f1"] = harmonic_mean_of(scores["precision"], scores["recall"])
    return {f"{name}_at_{k}": estimate for name, estimate in scores.items()}


def method_table(methods: Methods, like: Predictions, scoring: Scoring, top_k: Sequence[int] = ()) -> pd.DataFrame:
    """Each method's metrics on the images of `like`, with our paired `lead` over it. Repeats are averaged."""
    rows = []
    for method, repeats in methods.items():
        results = [replace(like, logits=logits) for logits in repeats]
        scored = scoring.rows(like, [scoring.estimates(result) for result in results], method=method)
        overall = next(row for row in scored if row["label"] == MEAN)
        for k in (k for k in dict.fromkeys(top_k) if k < overall["n_labels"]):  # with all labels given, none is ranked
            each = [at_k(result, k, scoring.settings) for result in results]
            for name in each[0]:
                estimate = mean_of([repeat[name] for repeat in each])
                scored.append(overall | {"metric": name, "estimate": estimate} | interval_columns(estimate))
        rows += scored
    ours = {(row["label"], row["metric"]): row["estimate"] for row in rows if row["method"] == OURS}
    for row in rows:
        if row["method"] != OURS and (row["label"], row["metric"]) in ours:
            lead = ours[row["label"], row["metric"]] - row["estimate"]
            row.update(zip(("lead", "lead_low", "lead_high"), (lead.value, *lead.interval()), strict=True))
    return pd.DataFrame(rows)
