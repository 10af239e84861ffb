import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn import metrics as sklearn

from hma_monai.metrics import scores
from hma_monai.metrics.cases import Cases
from hma_monai.metrics.curves import reliability_curve, roc_curve, wilson_interval


def plain_ece(truth, p, sample_weight):
    bins = np.minimum((p * 15).astype(int), 14)
    return sum(abs((sample_weight * (truth - p))[bins == index].sum()) for index in range(15)) / sample_weight.sum()


ORACLES = {
    "auroc": sklearn.roc_auc_score,
    "auprc": sklearn.average_precision_score,
    "accuracy": lambda truth, p, **weights: sklearn.accuracy_score(truth, p >= 0.5, **weights),
    "sensitivity": lambda truth, p, **weights: sklearn.recall_score(truth, p >= 0.3, **weights),
    "specificity": lambda truth, p, **weights: sklearn.recall_score(truth, p >= 0.3, pos_label=0, **weights),
    "ece": plain_ece,
    "observed_expected": lambda truth, p, sample_weight: truth @ sample_weight / (p @ sample_weight),
    "nll": sklearn.log_loss,
    "brier": sklearn.brier_score_loss,
}


def column(*values):
    return np.array(values, dtype=float)[:, None]


@pytest.mark.parametrize("name", ORACLES)
@given(seed=st.integers(0, 10**6), images=st.integers(2, 60), decimals=st.sampled_from([0, 1, 8]))
def test_each_resample_matches_the_oracle_with_sample_weights(name, seed, images, decimals):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, images).round(decimals)  # rounding makes ties
    truth = np.append([0, 1], rng.integers(2, size=images - 2))
    patients = np.append([0, 0], rng.integers(8, size=images - 2))
    counts = np.column_stack([np.ones(8), np.append(2, rng.integers(4, size=7))])
    cases = Cases.of(logits, truth, patients, calls=expit(logits) >= 0.3)
    found = scores.METRICS[name].formula(Cases(**vars(cases) | {"counts": counts}))
    expected = [ORACLES[name](truth, expit(logits), sample_weight=weights[patients]) for weights in counts.T]
    np.testing.assert_allclose(found, expected, atol=1e-10)


def test_a_hand_worked_case():
    logits, truth = logit(column(0.1, 0.42, 0.45, 0.9)), column(0, 1, 0, 1)
    expected = {
        "auroc": 3 / 4,
        "auprc": (1 + 2 / 3) / 2,
        "accuracy": 3 / 4,
        "sensitivity": 1 / 2,
        "specificity": 1,
        "ece": (0.1 + abs(1 - 0.42 - 0.45) + 0.1) / 4,
        "nll": -np.log(0.9 * 0.42 * 0.55 * 0.9) / 4,
        "brier": (0.01 + 0.58**2 + 0.45**2 + 0.01) / 4,
    }
    assert {name: scores.METRICS[name](logits, truth).item() for name in expected} == pytest.approx(expected)


def test_conformal_scores_by_hand():
    sets = np.array([[True, False], [True, True], [True, False], [False, False]])
    cases = Cases.of(np.array([3.0, 2, 1, 0]), np.array([0, 1, 1, 0]), sets=sets)
    assert scores.coverage.formula(cases) == [0.5]
    assert (scores.coverage_positive.formula(cases), scores.coverage_negative.formula(cases)) == ([0.5], [0.5])
    assert scores.set_size.formula(cases) == [1.0]


@pytest.mark.parametrize(("name", "call"), [("ppv", 1), ("npv", 0)])
@given(seed=st.integers(0, 10**6), images=st.integers(1, 30))
def test_predictive_values_match_scikit_learn(name, call, seed, images):
    rng = np.random.default_rng(seed)
    logits, truth = rng.normal(size=images), rng.integers(2, size=images)
    expected = sklearn.precision_score(truth, logits >= 0, pos_label=call, zero_division=np.nan)
    np.testing.assert_allclose(scores.METRICS[name](logits[:, None], truth[:, None]), [expected])


def test_wilsons_interval_matches_scipy():
    from scipy.stats import binomtest

    expected = [binomtest(hits, 20).proportion_ci(method="wilson") for hits in (0, 3, 20)]
    np.testing.assert_allclose(np.transpose(wilson_interval(np.array([0, 3, 20]) / 20, 20)), expected, atol=1e-4)


def test_saturated_probabilities_do_not_tie():
    logits, truth = column(50, 60, 800, 900).astype(np.float32), column(0, 0, 1, 1)
    assert len(set(expit(logits).ravel())) == 1
    assert scores.auroc(logits, truth) == scores.auprc(logits, truth) == [1]
    assert scores.nll(logits, truth) == pytest.approx([110 / 4])


def test_a_bin_holds_its_lower_edge_and_the_last_holds_one():
    edges = np.arange(16) / 15
    assert scores.calibration_bins(edges).tolist() == [*range(15), 14]
    assert scores.calibration_bins(np.nextafter(edges[1:], 0)).tolist() == list(range(15))
    # In a bin of its own, the wrong 1.0 would add to the error of the right 0.95, not offset it.
    assert scores.ece(column(logit(0.95), 800), column(1, 0)) == pytest.approx([(1 - 0.05) / 2])
    assert scores.ece(column(-800, 800), column(0, 1)) == [0]


def test_ece_is_of_the_positive_class_not_the_top_label():
    # Both groups are called with confidence 0.7 and are right 70% of the time on average: top-label ECE is 0.
    logits = logit(column(*[0.3] * 10, *[0.7] * 10))
    assert scores.ece(logits, column(*[1] * 5, *[0] * 5, *[1] * 9, 0)) == pytest.approx([0.2])


def test_ignored_truth_is_left_out_label_by_label():
    logits = np.array([[0.0, 0], [1, 1], [2, 2]])
    assert scores.auroc(logits, [[0, np.nan], [1, 1], [np.nan, 0]]).tolist() == [1, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("logits", "truth", "undefined"),
    [
        ((0, 1), (0, 0), {"auroc", "auprc", "sensitivity"}),
        ((0, 1), (1, 1), {"auroc", "auprc", "specificity"}),
        ((0, 1), (np.nan, np.nan), set(ORACLES)),
        ((np.nan, np.nan), (0, 1), set(ORACLES)),
    ],
)
def test_what_is_undefined_is_nan(logits, truth, undefined):
    assert {name for name in ORACLES if np.isnan(scores.METRICS[name](column(*logits), column(*truth)))} == undefined


def test_every_metric_states_its_definition():
    assert all(metric.definition.endswith(".") for metric in scores.METRICS.values())
    assert "15 bins" in scores.ece.definition


def test_curves_match_scikit_learn():
    from sklearn.calibration import calibration_curve

    rng = np.random.default_rng(0)
    logits, truth = rng.normal(size=200).round(1), rng.integers(2, size=200)
    cases = Cases.of(logits, truth)
    np.testing.assert_allclose(roc_curve(cases), sklearn.roc_curve(truth, logits, drop_intermediate=False)[:2])
    predicted, observed, images = reliability_curve(cases, 7)
    np.testing.assert_allclose(
        (observed, predicted), calibration_curve(truth, expit(logits), n_bins=7, strategy="quantile")
    )
    assert images.sum() == 200
