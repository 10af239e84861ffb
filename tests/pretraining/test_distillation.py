import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from hma_monai import InputError, load_backbone, run_bundle
from hma_monai.classifier.pca import standardisation
from hma_monai.networks.state_dicts import weights_hash
from hma_monai.workflows.distill import principal_components, ridge_weights


@pytest.fixture(scope="module")
def distill(run_type, chest_phantoms, tiny_backbone, tmp_path_factory):
    usual = {
        "dataset_dir": str(chest_phantoms),
        "teacher": str(tiny_backbone(seed=1, attention="softmax", width=48, image_size=48)),
        "init_weights": str(tiny_backbone(attention="softmax")),
    }
    usual |= dict(
        image_size=32,
        epochs=3,
        learning_rate=0.02,
        teacher_components=8,
        early_scale=1,
        monitor_images=64,
        device="cpu",
    )

    def run(folder=None, **keys):
        folder = folder or tmp_path_factory.mktemp("distilled")
        run_bundle("hma_dino_pretraining", ["train", "distill"], **usual | keys, output_dir=folder)
        return run_type(folder)

    return run


@pytest.fixture(scope="module")
def distilled(distill):
    return distill()


def test_the_student_learns_with_head_masks_and_is_a_backbone(distilled):
    log = distilled.log
    assert log[-1]["loss"] < 0.8 * log[0]["loss"] and sum(log[0]["masks_per_head"]) and "knn_auroc" in log[0]
    for source in (distilled.folder, distilled.folder / "checkpoint.pt"):
        backbone = load_backbone(source)
        assert backbone.network.architecture.attention == "hma" and backbone.sha256 == weights_hash(distilled.weights)
    card = (distilled.folder / "docs" / "README.md").read_text()
    assert "A distilled backbone" in card and "width 48" in card and "prototypes" not in card


def test_it_resumes_bit_for_bit_with_the_teachers_features_from_the_cache(distill, distilled, tmp_path, monkeypatch):
    monkeypatch.setattr("hma_monai.classifier.features.map_images", None)
    distill(tmp_path, max_steps=7)
    assert weights_hash(distill(tmp_path).weights) == weights_hash(distilled.weights)


def test_another_teacher_is_another_run(distill, distilled, tiny_backbone):
    with pytest.raises(InputError, match="a different run"):
        distill(distilled.folder, teacher=str(tiny_backbone(seed=2)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"prototypes": 8}, "belongs to DINO"), ({"init_weights": None, "depth": 1}, "would keep random weights")],
)
def test_keys_that_make_no_sense_are_refused(distill, keys, message):
    with pytest.raises(InputError, match=message):
        distill(**keys)


def test_the_targets_and_the_first_layer_against_scikit_learn():
    rng = np.random.default_rng(0)
    features = torch.tensor(rng.normal(size=(200, 12)) * 0.6 ** np.arange(12) @ rng.normal(size=(12, 12)) + 3).float()
    mean, scale = standardisation(features)
    standard, targets = ((features - mean) / scale).numpy(), principal_components(features, 4)
    expected = PCA(4).fit_transform(standard)
    np.testing.assert_allclose(targets.abs(), np.abs(expected) / expected.std(), atol=1e-3)
    np.testing.assert_allclose(ridge_weights(features, targets), Ridge(12).fit(standard, targets).coef_, atol=1e-4)
    with pytest.raises(InputError, match="the same features"):
        principal_components(torch.ones(9, 5), 4)
