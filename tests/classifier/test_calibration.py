import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hma_monai.classifier.calibration import Calibration, CalibrationSettings, lower_limit


def draw(rng, images, offset=-1.5):
    logits = rng.normal(offset, 2, (images, 1))
    return torch.tensor(logits).float(), torch.tensor(rng.random(logits.shape) < 1 / (1 + np.exp(-logits))).float()


def fitted(logits, truth, **settings):
    calibration = Calibration(logits.shape[1])
    calibration.fit(logits, truth, CalibrationSettings(**settings))
    return calibration


@pytest.mark.parametrize(("temperature", "shift"), [(2.5, 0), (0.4, 0), (1, 1.2), (3, -0.7)])
def test_a_known_temperature_and_shift_are_recovered(temperature, shift):
    logits, truth = draw(np.random.default_rng(0), 20_000)
    calibration = fitted((logits - shift) * temperature, truth)
    assert calibration.temperature.item() == pytest.approx(temperature, rel=0.04)
    assert calibration.shift.item() == pytest.approx(shift, abs=0.07)


@given(st.lists(st.tuples(st.floats(-60, 60, width=32), st.booleans()), min_size=1, max_size=30))
def test_calibration_is_finite_and_never_reverses_the_order(cases):
    logits, truth = torch.tensor(cases).T[:, :, None]
    calibration = fitted(logits, truth)
    assert 0 < calibration.temperature < math.inf and calibration(logits).isfinite().all()
    assert calibration.prediction_sets(calibration(logits)).any(2).all()


def test_it_can_be_switched_off_and_still_gives_thresholds():
    logits, truth = draw(np.random.default_rng(0), 1000)
    calibration = fitted(3 * logits, truth, calibrate=False)
    assert torch.equal(calibration(logits), logits)
    assert (3 * logits >= calibration.threshold)[truth == 1].float().mean() == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(("coverage", "sensitivity"), [(0.9, 0.8), (0.8, 0.95)])
def test_sets_and_thresholds_reach_their_nominal_rates_in_each_class(coverage, sensitivity):
    rng, rates = np.random.default_rng(0), []
    for _ in range(100):
        logits, truth = draw(rng, 300)
        calibration = fitted(2 * logits + 1, truth, coverage=coverage, sensitivity=sensitivity)
        logits, truth = draw(rng, 1000)
        calibrated, positive = calibration(2 * logits + 1)[:, 0], truth[:, 0] == 1
        sets, called = calibration.prediction_sets(calibrated[:, None])[:, 0], calibrated >= calibration.threshold
        rates.append([part.float().mean() for part in (sets[~positive, 0], sets[positive, 1], called[positive])])
    excess = np.mean(rates, 0) - [coverage, coverage, sensitivity]
    assert (excess > -0.01).all() and (excess < 0.05).all()


def test_the_conformal_limit_by_hand():
    assert lower_limit(np.arange(1.0, 20), 0.9) == 2  # a 20th score falls below the 2nd of 19 twice in 20 times
    assert lower_limit(np.arange(1.0, 10), 0.9) == 1
    assert lower_limit(np.arange(1.0, 9), 0.9) == -math.inf


def test_a_label_without_held_out_logits_is_left_alone_and_rules_nothing_out():
    logits, truth = draw(np.random.default_rng(0), 200)
    calibration = fitted(torch.cat([3 * logits, logits * torch.nan], 1), truth.repeat(1, 2))
    assert calibration.fitted.tolist() == [True, False]
    assert torch.equal(calibration.scaled(logits.repeat(1, 2))[:, 1:], logits)
    assert calibration.prediction_sets(logits.repeat(1, 2))[:, 1].all()


@pytest.mark.parametrize(("positives", "threshold"), [(8, 0.04), (150, 0.5)])
def test_without_held_out_logits_the_threshold_is_the_prevalence_or_a_half(positives, threshold):
    truth = (torch.arange(200) < positives).float()[:, None]
    assert fitted(truth * torch.nan, truth).threshold.sigmoid().item() == pytest.approx(threshold)


def test_such_a_label_keeps_its_threshold_when_the_others_move():
    logits, truth = draw(np.random.default_rng(0), 200)
    calibration = fitted(torch.cat([logits, logits * torch.nan], 1), truth.repeat(1, 2))
    before = calibration.threshold.clone()
    calibration.set_sensitivity(0.5)
    assert (calibration.threshold > before).tolist() == [True, False] and calibration.threshold[1] == before[1]


def test_the_target_sensitivity_is_reached_with_too_few_positives_to_count_it():
    """As in the fifth that fine-tuning holds back. The lowest of three scores would catch three in four."""
    rng, rates = np.random.default_rng(0), []
    truth = (torch.arange(300) < 3).float()[:, None]
    for _ in range(60):  # binormal scores at an AUROC of 0.8, as true logits
        calibration = fitted(torch.tensor(rng.normal(np.log(1 / 99) + 1.44 * (truth - 0.5), 1.2)).float(), truth)
        new = torch.tensor(rng.normal(np.log(1 / 99) + np.array([-0.72, 0.72]), 1.2, (500, 2))).float()
        rates.append((calibration(new.reshape(-1, 1)) >= calibration.threshold).view(-1, 2).float().mean(0))
    false_alarms, sensitivity = np.mean(rates, 0)
    assert 0.87 < sensitivity < 0.95 and false_alarms < 0.7


def test_the_bounds_are_those_of_the_rule_of_succession():
    truth = torch.tensor([0.0] * 48 + [1.0] * 18)[:, None]
    calibration = fitted(40 * truth - 20, truth)
    lowest, highest = calibration(torch.tensor([[-1e6], [1e6]])).sigmoid().flatten().tolist()
    assert (lowest, highest) == pytest.approx((1 / 50, 19 / 20), abs=1e-5)
    modest = torch.linspace(-1, 1, 9)[:, None]
    assert torch.equal(calibration(modest), calibration.scaled(modest))
    assert torch.equal(fitted(40 * truth - 20, truth, calibrate=False)(modest * 50), modest * 50)


@given(st.integers(0, 2**16), st.integers(4, 3000))
def test_the_bounds_keep_the_order_of_extreme_logits(seed, cases):
    logits, truth = draw(np.random.default_rng(seed), cases)
    calibration = fitted(logits * torch.nan, truth)
    assert (calibration(torch.linspace(-80, 80, 641)[:, None]).diff(dim=0) > 0).all()


@pytest.mark.parametrize("sensitivity", [0.001, 0.5, 0.8, 0.95, 0.975, 0.999])
def test_another_sensitivity_is_what_a_new_fit_gives(sensitivity):
    held_out = draw(np.random.default_rng(0), 500)
    calibration = fitted(*held_out)
    calibration.set_sensitivity(sensitivity)
    assert calibration.threshold == fitted(*held_out, sensitivity=sensitivity).threshold
