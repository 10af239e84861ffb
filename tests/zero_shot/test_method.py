from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from hma_monai.zero_shot.baselines import (
    CEILING,
    OURS,
    PEER,
    SEEN_MEAN,
    SHUFFLED,
    TEXT_MEAN,
    ablations,
    baselines,
    ceiling,
)
from hma_monai.zero_shot.centroids import Dictionaries, DictionarySettings, aggregate
from hma_monai.zero_shot.disentangling import DisentanglingSettings, Parts, cosine_losses
from hma_monai.zero_shot.optimising import cosines, seeded
from hma_monai.zero_shot.peer import ranking_loss
from hma_monai.zero_shot.subspace import Subspace
from hma_monai.zero_shot.synthesis import critic_loss, label_sets, mixup
from hma_monai.zero_shot.trial import Sample


def unseen_auroc(world, repeats):
    return np.mean([roc_auc_score(world.test.manifest.targets[:, -3:], logits[:, -3:]) for logits in repeats])


def test_text_that_predicts_the_unseen_classes_recovers_them_and_shuffled_text_does_not(world, trial):
    methods = baselines(trial, world.test) | ceiling(trial, world.sample.select(np.arange(700)), world.test)
    scores = {name: unseen_auroc(world, repeats) for name, repeats in methods.items()}
    assert scores[OURS] > max(0.8, scores[CEILING] - 0.1)
    assert min(scores[PEER], scores[TEXT_MEAN]) > 0.75
    assert max(scores[SHUFFLED], scores[SEEN_MEAN]) < 0.62


def test_the_wgan_recovers_them_too(world, trial):
    unseen_head = trial.fit_unseen_head(world.vocabulary, synthesis="wgan")
    assert unseen_auroc(world, [world.test.unseen_logits(unseen_head.layer)]) > 0.8
    assert not torch.allclose(unseen_head.synthetic.points, trial.unseen_head.synthetic.points)


@pytest.mark.parametrize("change", ["features", "labels", "removal"])
def test_no_unseen_image_or_label_and_no_test_image_can_affect_training(world, change):
    manifest, features = world.sample.manifest, world.sample.features[0].clone()
    barred, targets = (manifest.targets[:, -3:] == 1).any(1) | (manifest.splits == "test"), manifest.targets.copy()
    if change == "features":
        features[barred] = torch.nan
    if change == "labels":
        targets[barred] = 1
        targets[~barred, -3:] = np.nan
    changed = Sample(replace(manifest, targets=targets), [features])
    first, second = (
        world.fit(epochs=2),
        world.fit(changed.select(~barred) if change == "removal" else changed, epochs=2),
    )
    for part in (lambda trial: trial.readout, lambda trial: trial.unseen_head.layer):
        torch.testing.assert_close(part(first).state_dict(), part(second).state_dict(), rtol=0, atol=0)


def test_swapping_the_specific_part_changes_what_a_probe_reads(trial):
    """Were the specific parts constants that the decoder ignores, the probe would still read the donor's class."""
    learner = trial.learner
    parts = learner.disentangled(DisentanglingSettings())
    single = (learner.members.sum(1) == 1).nonzero()[:, 0]
    classes = learner.members[single].argmax(1).numpy()
    probe = LogisticRegression(C=0.1).fit(learner.points[single], classes)
    other = single.roll(1)
    differ = classes != np.roll(classes, 1)
    read = probe.predict(parts.decode(single, parts.specific[other]))[differ]
    honest = probe.score(learner.points[single], classes)
    assert (read == np.roll(classes, 1)[differ]).mean() > 0.8 * honest
    assert (read == classes[differ]).mean() < 0.15
    # The agnostic part still holds the rest of the image.
    assert F.mse_loss(parts.decode(single, parts.specific[single]), learner.points[single]) < 0.05


def test_each_of_the_six_losses_has_an_effect(world):
    trial = world.fit(epochs=3)
    ours, without = world.test.unseen_logits(trial.unseen_head.layer), ablations(trial, world.test)
    assert len(without) == 8
    for name, (logits,) in without.items():
        assert np.abs(logits[:, -3:] - ours).max() > 1e-3, name


def test_a_fit_follows_its_seed_and_leaves_the_global_generator_alone(world):
    state = torch.get_rng_state()
    first, second = (world.fit(seed=seed, epochs=1).unseen_head.layer.weight for seed in (0, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(first, second)


def test_unseen_outputs_are_on_the_scale_of_the_seen(trial):
    seen, unseen = trial.training.logits(trial.readout), trial.training.unseen_logits(trial.unseen_head.layer)
    np.testing.assert_allclose(unseen.mean(0), seen.mean(), atol=1e-3)
    np.testing.assert_allclose(unseen.std(0), seen.std(0).mean(), atol=1e-3)


def test_the_probes_share_is_the_seen_logits_weighted_by_text(world, trial):
    def scores(share):
        return world.test.unseen_logits(trial.fit_unseen_head(world.vocabulary, probe_share=share).layer)[:, 0]

    weighted = trial.training.logits(trial.readout) @ softmax(trial.similarities[0].numpy() / 0.1)
    nearest = LinearRegression().fit(trial.training.features[0][:, 0], weighted)
    assert np.corrcoef(scores(1), nearest.predict(world.test.features[0][:, 0]))[0, 1] > 0.99999
    assert np.corrcoef(scores(0.5), scores(0) + scores(1))[0, 1] > 0.99999


def test_rounding_the_features_hardly_moves_their_points():
    """Axes of equal variance are the worst case: any rounding turns them anywhere within their span."""
    with seeded(0):
        sources, mixing = (torch.linalg.qr(torch.randn(rows, 8)).Q for rows in (300, 40))
    features, points = sources @ mixing.T, []
    for version in (features, features.bfloat16().float()):
        with seeded(0):
            points.append(Subspace(version, 8)(version))
    torch.testing.assert_close(*points, atol=0.05, rtol=0)


def test_cosine_losses_equal_the_sums_over_pairs():
    with seeded(0):
        agnostic, specific = torch.randn(2, 9, 4)
    classes = torch.tensor([0, 0, 0, 0, 1, 1, 3, 3, 3])  # class 2 is missing from this batch

    def mean_cosine(values, pairs):
        return np.mean([cosines(values[classes == k], values[classes == other]).mean() for k, other in pairs])

    same, different = [(k, k) for k in (0, 1, 3)], list(permutations((0, 1, 3), 2))
    expected = [
        1 - mean_cosine(specific, same) + mean_cosine(specific, different),
        1 - mean_cosine(agnostic, different),
        F.cosine_similarity(agnostic, specific).square().mean(),
    ]
    np.testing.assert_allclose(cosine_losses(Parts(agnostic, specific, torch.arange(9), classes)), expected, atol=1e-6)


def test_graph_aggregation_is_the_mean_of_ten_neighbours():
    points = np.random.default_rng(0).normal(size=(40, 6)).astype(np.float32)
    nearest = NearestNeighbors(n_neighbors=10, metric="cosine").fit(points).kneighbors(points)[1]
    np.testing.assert_allclose(aggregate(torch.tensor(points)), points[nearest].mean(1), atol=1e-6)


def test_refinement_finds_the_centroid_that_has_the_cosines_of_the_text():
    with seeded(0):
        true = F.normalize(torch.randn(8, 4))
    text = cosines(true, true)

    def error(**weights):
        found = Dictionaries(true[:7], text, DictionarySettings(**weights)).all_centroids(findings=7)
        return (F.normalize(found) - true)[7].norm()

    assert error(dict_text_weight=1) < min(0.15, error(dict_text_weight=0) / 2)


def test_a_text_that_resembles_no_finding_is_still_placed_between_the_findings():
    text = torch.eye(4)
    text[3, 2] = text[2, 3] = 0.9  # the classes: two findings, No Finding, and the unseen one
    found = Dictionaries(torch.eye(3), text, DictionarySettings(dict_text_weight=0)).all_centroids(findings=2)
    torch.testing.assert_close(found[3], torch.tensor([0.5, 0.5, 0]), atol=0.01, rtol=0)


def test_an_unseen_output_is_not_trained_against_the_other_unseen_labels(world, trial):
    settings = trial.settings.model_copy(update={"dict_text_weight": 0})  # so the centroid is the same in both
    heads = (trial.learner.fit(world.vocabulary, unseen, settings) for unseen in (world.unseen[:1], world.unseen))
    first, second = (world.test.unseen_logits(head.layer)[:, 0] for head in heads)
    assert np.corrcoef(first, second)[0, 1] > 0.97


@given(st.integers(0, 99), st.integers(1, 4))
def test_every_donor_is_a_positive_and_a_negative_of_each_unseen_class(seed, unseen):
    with seeded(seed):
        findings = torch.rand(12, 3) < 0.4
        members = torch.cat([findings, ~findings.any(1, keepdim=True)], 1).float()
        sets, donors = label_sets(members, 3, unseen)
        weights = mixup(sets, torch.eye(4 + unseen))
    for column in sets[:, 4:].T:
        assert set(donors[column == 1].tolist()) == set(donors[column == 0].tolist()) == set(range(12))
    assert not (sets[:, 3] * sets[:, 4:].sum(1)).any()  # nothing is both healthy and ill
    assert torch.equal(weights > 0, sets > 0)
    torch.testing.assert_close(weights.sum(1), torch.ones(len(sets)))


def test_the_critic_loss_by_hand():
    critic = torch.nn.Linear(3, 1, bias=False)
    critic.weight.data = torch.tensor([[3.0, 4.0, 9.0]])  # a slope of 5 in the part; the condition's does not count
    loss = critic_loss(critic, torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 1.0]]), torch.ones(1, 1))
    assert loss.item() == pytest.approx(4 - 3 + 10 * (5 - 1) ** 2)


def test_the_ranking_loss_by_hand():
    loss = ranking_loss(torch.tensor([[0.9, 0.2, 0.1, 0.6]]), torch.tensor([[1.0, 1, 0, 0]]))
    assert loss.item() == pytest.approx((0 + 0.2 + 0.4 + 0.9) / 4)
