import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score

from hma_monai import InputError
from hma_monai.metrics.predictions import Predictions, Provenance
from hma_monai.metrics.settings import MetricSettings
from hma_monai.zero_shot.baselines import OURS, SHUFFLED
from hma_monai.zero_shot.realism import nearest_images, realism_table
from hma_monai.zero_shot.results import Outcome, write_results
from hma_monai.zero_shot.rotation import rotate
from hma_monai.zero_shot.scoring import ScoreSettings, at_k, method_table, result_of, zero_shot_scoring
from hma_monai.zero_shot.task import teaching_rows
from hma_monai.zero_shot.trial import Sample
from hma_monai.zero_shot.verdict import verdict

FEW = MetricSettings(bootstrap_resamples=40)


def result(logits, truth):
    logits, truth = np.array(logits, float), np.array(truth, float)
    return Predictions(
        labels=tuple("abcde"[: truth.shape[1]]), images=np.arange(len(truth)), logits=logits, truth=truth
    )


@given(st.integers(0, 999), st.integers(1, 4))
def test_scores_at_k_equal_scikit_learns(seed, k):
    rng = np.random.default_rng(seed)
    logits, truth = rng.normal(size=(30, 5)), rng.random((30, 5)) < 0.3
    expected = precision_recall_fscore_support(truth, logits >= np.sort(logits)[:, [-k]], average="micro")[:3]
    assert [estimate.value for estimate in at_k(result(logits, truth), k, FEW).values()] == pytest.approx(expected)


def test_an_unknown_label_takes_no_place_and_an_unfitted_one_is_missed():
    scores = at_k(result([[9, 2, 1], [np.nan, 2, 1]], [[np.nan, 1, 0], [1, 1, 1]]), 1, FEW)
    assert (scores["precision_at_1"].value, scores["recall_at_1"].value) == (1, 0.5)


def test_summaries_leads_and_the_verdict(world):
    truth = world.test.manifest.targets
    noise = np.random.default_rng(0).normal(size=truth.shape)
    ours = noise + truth * np.repeat([2, 1], [10, 3])
    methods = {OURS: [ours], "worse": [noise, -noise], "same": [ours], "better": [noise + 4 * truth]}
    scoring = zero_shot_scoring(world.seen, world.unseen, FEW)
    table = method_table(methods, result_of(world.test.manifest, ours), scoring, top_k=(2, 13))
    rows = table.set_index(["method", "metric", "label"])
    seen, unseen = (roc_auc_score(truth[:, part], ours[:, part]) for part in (slice(10), slice(10, 13)))
    found = [rows.loc[(OURS, "auroc", name), "value"] for name in ("seen", "unseen", "harmonic")]
    assert found == pytest.approx([seen, unseen, 2 * seen * unseen / (seen + unseen)])
    assert rows.loc[("worse", "auroc", "unseen"), "lead"] == pytest.approx(unseen - 0.5)
    assert set(table["metric"]) == {"auroc", "auprc", "precision_at_2", "recall_at_2", "f1_at_2"}
    assert verdict(table, world.unseen).endswith(
        f"Ahead of: worse (0.500). Not distinguishable from: same ({unseen:.3f}). "
        f"Behind: better ({rows.loc[('better', 'auroc', 'unseen'), 'value']:.3f})."
    )


def test_each_finding_is_judged_against_the_controls_and_an_untested_one_gets_no_figure(world, tmp_path):
    manifest = world.test.manifest
    truth = np.where(np.arange(13) < 9, np.nan, manifest.targets)  # as at a site that labels few findings
    noise = np.random.default_rng(0).normal(size=truth.shape)
    ours, shuffled = (noise + manifest.targets * np.append(np.ones(10), gaps) for gaps in ([3, 3, 0], [0, 3, 0]))
    outcome = Outcome(
        test=replace(manifest, targets=truth),
        unseen=world.unseen,
        methods={OURS: [ours], SHUFFLED: [shuffled]},
        ablations={},
        provenance=Provenance(title="Zero-shot"),
    )
    text = write_results(tmp_path, outcome, ScoreSettings(bootstrap_resamples=100, mistakes=0))[1]
    useful, no_better, at_chance = world.unseen
    assert text.startswith(f"Zero-shot scores are of no shown use for {no_better} and {at_chance}:")
    assert f"For {useful} the zero-shot scores beat guessing and every control." in text
    marks = pd.read_csv(tmp_path / "predictions.csv").groupby("label")["verdict"].first().dropna()
    assert dict(marks) == {useful: "beats every control", no_better: "beats no control", at_chance: "beats no control"}
    page = (tmp_path / "report.html").read_text()
    answers = dict(re.findall(r"<h4>([^<]*) \(unseen\).*?</strong>(.*?)</p>", page, re.DOTALL))
    assert "which beats no control" in answers[no_better]
    assert "compatible with guessing and beats no control" in answers[at_chance]
    assert f"Ahead of: {SHUFFLED}" in answers[useful]
    assert f"{useful} <small>unseen</small>" in page
    assert "in distribution" not in page
    assert len(list((tmp_path / "figures").iterdir())) == 4


def test_a_stand_in_is_never_taught_and_is_scored_on_other_patients(world):
    training = world.sample.select(teaching_rows(world.sample.manifest, world.seen)).with_labels(world.seen[:4])
    rounds = []

    def compare(fitted, held_out):
        taught, (label,) = fitted
        assert not taught.with_labels([label]).manifest.targets.any()
        assert not set(taught.manifest.patients) & set(held_out.manifest.patients)
        rounds.append(label)
        return {OURS: [held_out.with_labels([label]).manifest.targets]}

    table = rotate(training, lambda *given: given, compare, FEW, seed=0)
    assert rounds == list(world.seen[:4])
    assert table["value"].tolist() == [1] * 5
    assert table["n_positive"].tolist()[:4] == training.manifest.targets.sum(0).tolist()
    with pytest.raises(InputError, match="more seen labels"):
        rotate(training.with_labels(world.seen[:2]), None, None, FEW, seed=0)


def test_the_forest_tells_unreal_features_and_only_those(world, trial):
    assert realism_table(trial, world.test, FEW)["value"].iloc[[0, 2]].between(0.35, 0.65).all()
    shifted = Sample(world.test.manifest, [world.test.features[0] + 3])
    assert realism_table(trial, shifted, FEW)["value"].iloc[1] > 0.95


def test_the_nearest_real_images_tend_to_have_the_unseen_label(world, trial):
    nearest = nearest_images(trial, world.sample)
    assert nearest["cosine"].max() < 0.9  # none is the donor
    assert np.mean([row.label in row.real_labels for row in nearest.itertuples()]) > 0.15  # against 0.1 by chance
