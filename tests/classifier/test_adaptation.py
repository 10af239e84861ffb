"""Adapting to a simulated second site, whose features are shifted and tell the label in another way."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from hma_monai.classifier import adaptation
from hma_monai.classifier.adaptation import Site, adapt
from hma_monai.classifier.heads.base import Examples
from hma_monai.classifier.readout import ReadoutSettings, fit_readout
from hma_monai.classifier.units import UnitPooling, Units
from hma_monai.metrics.scores import auroc, nll
from hma_monai.reporting.adaptation import positives_to_settle, sensitivity_range

SETTINGS, WIDTH = ReadoutSettings(), 40


def cases(count, seed, elsewhere=True):
    rng = np.random.default_rng([seed, elsewhere])
    truth, features = rng.random((count, 2)) < 0.4, rng.normal(size=(count, WIDTH))
    features[:, :8] += 1.2 * truth[:, :1]
    features[:, 8:16] += 1.2 * truth[:, 1:]
    features += elsewhere * np.linspace(3, -3, WIDTH)
    return torch.tensor(features[:, None]).float(), torch.tensor(truth).float()


def site_of(features, targets, unlabelled=None):
    examples = Examples(targets, np.arange(len(targets)).astype(str), fold_count=3)
    if unlabelled is None:
        return Site([features], examples)
    return Site([features], examples, (), [unlabelled], np.char.add("u", np.arange(len(unlabelled)).astype(str)))


@pytest.fixture(scope="module")
def shipped():
    site = site_of(*cases(600, 0, elsewhere=False))
    return fit_readout(site.features, site.examples, SETTINGS)[0]


@pytest.fixture(scope="module")
def test_set():
    return cases(2000, 99)


def test_a_few_labels_restore_decisions_at_the_target_sensitivity(shipped, test_set):
    features, truth = test_set
    before, found = shipped.predict([features]), []
    assert before.abstained.all()
    for seed in range(10):
        after = adapt(shipped, site_of(*cases(40, seed)), SETTINGS).readout.predict([features])
        assert (nll(after.logits, truth) < 0.3 * nll(before.logits, truth)).all()
        assert (auroc(after.logits, truth) > 0.9).all()
        found.append([after.positive[(truth == 1) & ~after.abstained].float().mean(), after.novel.float().mean()])
    sensitivity, flagged = np.mean(found, 0)
    assert sensitivity == pytest.approx(0.9, abs=0.05) and flagged < 0.06


def test_a_label_with_too_few_labels_is_untouched_and_gets_no_decision_there(shipped, test_set):
    features, targets = cases(40, 0)
    targets[6:, 1] = torch.nan
    result = adapt(shipped, site_of(features, targets, cases(300, 1)[0]), SETTINGS)
    before, after = (readout.predict([test_set[0]]) for readout in (shipped, result.readout))
    assert result.adapted.tolist() == [True, False]
    assert torch.equal(after.logits[:, 1], before.logits[:, 1])
    assert after.abstained[:, 1].all() and after.abstained[:, 0].float().mean() < 0.1
    assert set(after.reasons[~after.novel, 1]) == {"this label was not adapted to such images"}

    features, targets = cases(40, 2)  # at a second try, the other label is labelled
    targets[:, 0] = torch.nan
    again = adapt(result.readout, site_of(features, targets), SETTINGS).readout
    assert again.predict([test_set[0]]).abstained.float().mean() < 0.1


def test_other_pictures_among_the_unlabelled_ones_do_not_become_usual(shipped):
    forms = cases(100, 3)[0] + 3
    result = adapt(shipped, site_of(*cases(40, 0), torch.cat([cases(200, 1)[0], forms])), SETTINGS)
    assert result.readout.predict([forms]).abstained.all()


def test_a_familiar_site_keeps_the_novelty_statistics_of_many_patients(shipped):
    novelty = adapt(shipped, site_of(*cases(40, 1, elsewhere=False)), SETTINGS).readout.novelty
    assert torch.equal(novelty.spread.mean, shipped.novelty.spread.mean) and novelty.limit == shipped.novelty.limit


def test_an_update_that_does_clearly_worse_is_not_shipped(shipped, monkeypatch):
    def retrain_badly(readout, features, examples, usual, honest=adaptation.retrain):
        result = honest(readout, features, examples, usual)
        result.readout.heads[0].linear.weight[0] *= -1 if examples.targets[:, 0].isfinite().any() else 1
        return result

    monkeypatch.setattr(adaptation, "retrain", retrain_badly)
    features, targets = cases(60, 1, elsewhere=False)
    shipped, studies = deepcopy(shipped), Units("study", np.arange(60).astype(str))
    shipped.poolings["study"] = UnitPooling(shipped.kinds)
    result = adapt(shipped, replace(site_of(features, targets), units=[studies]), SETTINGS)
    assert result.rejected[0]
    for units in (None, studies):
        before, after = (readout.predict([features], units=units).logits for readout in (shipped, result.readout))
        assert after[:, 0].tolist() == pytest.approx(before[:, 0].tolist())


def test_the_cross_validated_scores_of_shuffled_labels_show_nothing(shipped):
    features, targets = cases(120, 0)
    targets, logits = targets.roll(1, 0), torch.empty(120, 2)
    for rows, readout in adapt(shipped, site_of(features, targets), SETTINGS).folds:
        logits[rows] = readout([features[rows]])
    assert auroc(logits, targets).mean() < 0.6


@pytest.mark.parametrize("positives", [9, 29, positives_to_settle(0.9)])
def test_the_range_of_a_thresholds_sensitivity_against_a_simulation(positives):
    thresholds = np.quantile(np.random.default_rng(0).random((20_000, positives)), 0.1, axis=1, method="weibull")
    low, high = sensitivity_range(positives, 0.9)
    assert (low, high) == pytest.approx(np.quantile(1 - thresholds, [0.025, 0.975]), abs=0.006)
    assert (high - low < 0.101) == (positives > 100)
