from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit, softmax
from sklearn import metrics as sk

from hma_monai.metrics.bootstrap import bootstrap
from hma_monai.metrics.comparison import comparison_table
from hma_monai.metrics.estimates import Scoring, rows_of
from hma_monai.metrics.predictions import ClassLabel, Predictions
from hma_monai.metrics.scores import METRICS, ece
from hma_monai.metrics.settings import MetricSettings

OUTPUTS = tuple(f"grade={grade}" for grade in range(4))
SETTINGS = MetricSettings(bootstrap_resamples=200)
ORACLES = {
    "qwk": lambda y, p, w: sk.cohen_kappa_score(y, p.argmax(1), labels=range(4), weights="quadratic", sample_weight=w),
    "auroc": lambda y, p, w: sk.roc_auc_score(y, p, multi_class="ovr", sample_weight=w),
    "auprc": lambda y, p, w: sk.average_precision_score(np.eye(4)[y], p, sample_weight=w),
    "accuracy": lambda y, p, w: sk.accuracy_score(y, p.argmax(1), sample_weight=w),
    "nll": lambda y, p, w: sk.log_loss(y, p, sample_weight=w),
    "brier": lambda y, p, w: sk.brier_score_loss(y, p, sample_weight=w),
    "ece": lambda y, p, w: ece(logit(p.repeat(w, 0)), np.eye(4)[y].repeat(w, 0)).mean(),
}


def graded(seed=0, strength=1.5, images=80, ordinal=True):
    rng = np.random.default_rng(seed)
    truth = np.eye(4)[np.arange(images) % 4]
    return Predictions(
        labels=OUTPUTS,
        classes=(ClassLabel("grade", OUTPUTS, ordinal),),
        images=np.arange(images).astype(str),
        patients=np.arange(images) // 2,
        logits=logit(softmax(strength * truth + rng.normal(size=truth.shape), 1)),
        truth=truth,
    )


@given(st.integers(0, 1000))
def test_the_metrics_of_a_resample_match_scikit_learn(seed):
    result = graded(seed)
    counts = np.random.default_rng(seed).integers(1, 4, size=(40, 1))
    cases = replace(result.class_cases("grade"), counts=counts.astype(float))
    y, p, weights = result.truth.argmax(1), result.probabilities, counts[result.patients, 0]
    found = {name: METRICS[name].version_for(result.classes[0]).formula(cases).item() for name in ORACLES}
    assert found == pytest.approx({name: oracle(y, p, weights) for name, oracle in ORACLES.items()})
    np.testing.assert_array_equal(cases.confusion[..., 0], sk.confusion_matrix(y, p.argmax(1), sample_weight=weights))


def test_a_missing_grade_leaves_the_macro_mean_and_keeps_the_distances():
    result = graded()
    result = result.select(result.truth[:, 1] == 0)
    found, y, p = bootstrap(result, ["auroc", "qwk"], SETTINGS), result.truth.argmax(1), result.probabilities
    assert found["auroc"]["grade"].value == pytest.approx(
        np.mean([sk.roc_auc_score(y == k, p[:, k]) for k in (0, 2, 3)])
    )
    assert found["qwk"]["grade"].value == pytest.approx(ORACLES["qwk"](y, p, None))


def test_only_a_grade_has_kappa_and_its_interval_can_be_negative():
    rows = {row["metric"]: row for row in Scoring(SETTINGS).rows(graded(strength=-2)) if row["label"] == "grade"}
    assert rows.keys() == {*ORACLES, "abstained"} and rows["qwk"]["ci_low"] < rows["qwk"]["value"] < 0
    assert {row["metric"] for row in Scoring(SETTINGS).rows(graded(ordinal=False))} == {*ORACLES, "abstained"} - {"qwk"}


def test_differences_are_paired_over_the_cases_that_all_backbones_scored():
    base, better = graded(), graded(strength=1.8).select(np.arange(79, 9, -1))
    table = comparison_table({"base": [base], "same": [base], "better": [better]}, Scoring(SETTINGS))
    first, same, gain = rows_of(table, label="grade", metric="nll").to_dict("records")
    common = base.select(np.arange(10, 80))
    losses = [ORACLES["nll"](one.truth.argmax(1), one.probabilities, None) for one in (common, better)]
    assert first["n_images"] == 70 and np.isnan(first["difference"]) and gain["baseline"] == "base"
    assert same["difference"] == same["difference_low"] == same["difference_high"] == 0
    assert gain["difference"] == pytest.approx(losses[1] - losses[0]) and gain["difference_high"] < 0
    assert gain["ci_high"] > first["ci_low"]  # separate intervals would not have told them apart
