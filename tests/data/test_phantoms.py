import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from hma_monai.data.datasets import load_manifest
from hma_monai.data.phantoms import write_phantoms
from hma_monai.transforms.preprocessing import Preprocessing, prepare

FIVE = ["Cardiomegaly", "Edema", "Consolidation", "Atelectasis", "Pleural Effusion"]


def small(manifest, modality):
    images = [prepare(path, Preprocessing(modality=modality), 16)[0] for path in manifest.paths()]
    return np.stack(images) / 255


def test_the_five_findings_can_be_learned_from_16_pixels(chest_phantoms):
    manifest = load_manifest(chest_phantoms).with_labels(FIVE)
    assert (manifest.format, len(manifest.split("test")), set(manifest.groups)) == ("nih", 72, {"sex", "age", "view"})
    pixels, train = small(manifest, "chest_xray").reshape(len(manifest), -1), manifest.splits == "train"
    for truth in manifest.targets.T:
        scores = LogisticRegression().fit(pixels[train], truth[train]).decision_function(pixels[~train])
        assert roc_auc_score(truth[~train], scores) > 0.9


def test_referable_eyes_have_more_lesions(fundus_phantoms):
    manifest = load_manifest(fundus_phantoms)
    unevenness = small(manifest, "fundus")[:, 1, 4:12, 4:12].std(axis=(1, 2))
    assert roc_auc_score(manifest.targets[:, 0], unevenness) > 0.85


@pytest.mark.parametrize("modality", ["chest_xray", "fundus"])
def test_sites_differ_and_seeds_repeat(tmp_path, modality):
    def written(name, **options):
        manifest = load_manifest(write_phantoms(tmp_path / name, modality, images=6, size=48, **options))
        return manifest, small(manifest, modality)

    (home, pixels), (elsewhere, shifted) = written("home"), written("elsewhere", site="elsewhere")
    assert np.array_equal(pixels, written("again")[1]) and not np.array_equal(pixels, written("other", seed=1)[1])
    assert set(home.patients).isdisjoint(elsewhere.patients) and len(elsewhere.for_scoring()) == 6
    assert np.abs(pixels.mean(axis=0) - shifted.mean(axis=0)).mean() > 0.03
