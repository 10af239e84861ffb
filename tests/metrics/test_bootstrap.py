import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binom, binomtest
from sklearn.metrics import roc_auc_score

from hma_monai.metrics import bootstrap as module
from hma_monai.metrics.bootstrap import Estimate, bootstrap, harmonic_mean_of, mean_of
from hma_monai.metrics.scores import METRICS, calibration_bins
from hma_monai.metrics.settings import MetricSettings

QUICK = MetricSettings(bootstrap_resamples=199)
TRIALS = 300  # the standard error of a coverage of 0.95 is then 0.013


def coverage(intervals, truth):
    low, high = np.array(intervals).T
    return np.mean((low <= truth) & (truth <= high))


def true_ece(population, slope):
    predicted = expit(population.logits[:, 0])
    gaps = np.bincount(calibration_bins(predicted), expit(population.logits[:, 0] / slope) - predicted)
    return np.abs(gaps).sum() / len(predicted)


def test_resamples_are_those_of_a_plain_loop_over_patients(simulate):
    patients = np.random.default_rng(1).integers(25, size=80)
    result = replace(simulate(80), patients=patients)
    ids, rng, expected = np.unique(patients), np.random.default_rng(0), []
    for _ in range(20):
        rows = np.concatenate([np.flatnonzero(patients == one) for one in ids[rng.integers(len(ids), size=len(ids))]])
        expected.append(roc_auc_score(result.truth[rows, 0], result.logits[rows, 0]))
    found = bootstrap(result, ["auroc"], MetricSettings(bootstrap_resamples=20))["auroc"]["a"]
    np.testing.assert_allclose(found.draws, [expected, expected])


def test_intervals_reach_nominal_coverage_when_a_patients_images_are_alike(simulate):
    names = ["auroc", "auprc", "accuracy", "sensitivity", "specificity", "nll", "brier"]
    population = simulate(400_000, seed=TRIALS)
    trials = [bootstrap(simulate(200, visits=3, seed=seed), names, QUICK) for seed in range(TRIALS)]
    for name in names:
        truth = METRICS[name](population.logits, population.truth)
        assert 0.915 < coverage([trial[name]["a"].interval() for trial in trials], truth) < 0.985, name


def test_the_interval_of_a_high_sensitivity_holds_with_few_positives(simulate):
    def interval(hits):
        logits = np.where(np.arange(200) < hits, 1, -1) * np.random.default_rng(hits).random(200)
        result = simulate(200, logits=logits[:, None], truth=1.0 * (np.arange(200) < 30)[:, None])
        return bootstrap(result, ["sensitivity"], MetricSettings())["sensitivity"]["a"].interval()

    low, high = np.array([interval(hits) for hits in range(31)]).T
    assert (low[30], high[30]) == pytest.approx(binomtest(30, 30).proportion_ci(), abs=0.02)
    for truth in (0.5, 0.8, 0.9, 0.95, 0.99):
        assert binom.pmf(np.arange(31), 30, truth)[(low <= truth) & (truth <= high)].sum() > 0.93


def test_resampling_images_instead_of_patients_gives_too_little_coverage(simulate):
    population = simulate(400_000, seed=TRIALS)
    samples = (replace(simulate(100, visits=3, seed=seed), patients=None) for seed in range(100))
    intervals = [bootstrap(sample, ["auroc"], QUICK)["auroc"]["a"].interval() for sample in samples]
    assert coverage(intervals, METRICS["auroc"](population.logits, population.truth)) < 0.85


@pytest.mark.parametrize("slope", [1, 1.3, 3], ids=["calibrated", "a little off", "far off"])
def test_the_ece_interval_covers_the_true_ece_despite_the_bias(simulate, slope):
    truth = true_ece(simulate(400_000, slope=slope), slope)
    trials = [bootstrap(simulate(400, slope=slope, seed=seed), ["ece"], QUICK)["ece"]["a"] for seed in range(TRIALS)]
    intervals = [trial.interval() for trial in trials]
    assert np.mean([trial.value for trial in trials]) > truth
    assert coverage(intervals, truth) > 0.93
    assert coverage(intervals, np.array([trial.value for trial in trials])) == 1
    if slope == 3:
        assert coverage(intervals, 0) < 0.05


def test_the_result_depends_neither_on_row_order_nor_on_how_much_is_done_at_once(simulate, monkeypatch):
    result = simulate(51, visits=2)
    whole = bootstrap(result, ["auroc", "ece"], QUICK)
    monkeypatch.setattr(module, "_COUNTS_AT_ONCE", 7 * 102)
    parts = bootstrap(result.select(np.random.default_rng(0).permutation(102)), ["auroc", "ece"], QUICK)
    for name in whole:
        np.testing.assert_allclose(parts[name]["a"].draws, whole[name]["a"].draws, atol=1e-12)


def test_one_patient_gives_a_value_but_no_interval(simulate):
    estimate = bootstrap(replace(simulate(20), patients=np.zeros(20)), ["nll"], QUICK)["nll"]["a"]
    assert estimate.defined and np.isnan(estimate.interval()).all()


def test_memory_does_not_grow_with_images_times_resamples(simulate):
    result = simulate(40_000)
    tracemalloc.start()
    bootstrap(result, ["auroc"], MetricSettings())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40_000 * 1000 * 8 / 2


def test_a_paired_difference_is_sharper_than_either_score(simulate):
    first = simulate(300)
    second = replace(first, logits=first.logits + np.random.default_rng(1).normal(0, 0.2, (300, 1)))
    ours, theirs = (bootstrap(result, ["auroc"], QUICK)["auroc"]["a"] for result in (first, second))
    assert np.ptp((ours - theirs).interval()) < np.ptp(ours.interval()) / 3
    assert (ours - ours).interval() == (0, 0)


def test_means_leave_out_the_undefined_and_hold_a_missing_resample_at_its_value():
    def estimate(value, *draws):
        return Estimate(value, np.array([draws, draws]))

    common, rare, undefined = estimate(0.8, 0.7, 0.9), estimate(0.4, np.nan, 0.3), estimate(np.nan, np.nan, np.nan)
    mean = mean_of([common, undefined, rare])
    assert [mean.value, *mean.draws[0]] == pytest.approx([0.6, 0.55, 0.6])
    assert np.isnan(mean_of([undefined, undefined]).interval()).all()
    harmonic = harmonic_mean_of(common, rare)
    assert [harmonic.value, *harmonic.interval()] == pytest.approx([0.64 / 1.2, 0.45, 0.45])
