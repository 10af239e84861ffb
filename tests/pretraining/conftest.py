import json

import pytest
import torch

from hma_monai import run_bundle

TINY = dict(
    width=24, depth=2, heads=4, patch_size=8, image_size=32, local_size=16, local_views=2, prototypes=64,
    head_hidden=32, head_bottleneck=16, epochs=3, batch_size=32, learning_rate=0.01, teacher_momentum=0.9,
    drop_path=0.3, mask_probability=0.9, monitor_images=64, device="cpu",
)  # fmt: skip


class Run:
    """What a pretraining run left in its folder."""

    def __init__(self, folder):
        self.folder = folder

    @property
    def checkpoint(self):
        return torch.load(self.folder / "checkpoint.pt", weights_only=True)

    @property
    def weights(self):
        return torch.load(self.folder / "models" / "model.pt", weights_only=True)

    @property
    def log(self):
        return [json.loads(line) for line in (self.folder / "log.jsonl").read_text().splitlines()]

    def assert_equals(self, other, tolerance=0.0):
        for part in ("student", "teacher", "centre"):
            ours, theirs = self.checkpoint[part], other.checkpoint[part]
            if tolerance and part != "centre":  # the keys' bias has no true gradient, and Adam magnifies its rounding
                ours, theirs = ({k: v for k, v in state.items() if "qkv.bias" not in k} for state in (ours, theirs))
            torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
        for ours, theirs in zip(self.log, other.log, strict=True):
            assert ours.keys() == theirs.keys()
            for key in ours.keys() - {"images_per_second", "data_wait_share"}:
                assert ours[key] == pytest.approx(theirs[key], abs=20 * tolerance, rel=0), key


@pytest.fixture(scope="session")
def run_type():
    return Run


@pytest.fixture(scope="session")
def tiny_keys(chest_phantoms):
    return TINY | {"dataset_dir": str(chest_phantoms)}


@pytest.fixture(scope="session")
def pretrain(tiny_keys, tmp_path_factory):
    def run(folder=None, overlays=(), **keys):
        folder = folder or tmp_path_factory.mktemp("pretraining")
        run_bundle("hma_dino_pretraining", ["train", *overlays], **tiny_keys | keys, output_dir=folder)
        return Run(folder)

    return run


@pytest.fixture(scope="session")
def reference(pretrain):
    """An uninterrupted run in one process. Tests must not change it."""
    return pretrain()


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")
