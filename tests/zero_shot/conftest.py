from pathlib import Path

import numpy as np
import pytest
import torch

from hma_monai import run_bundle
from hma_monai.data.manifest import Manifest
from hma_monai.zero_shot.text import NO_FINDING, Vocabulary
from hma_monai.zero_shot.trial import Sample, Trial, TrialSettings


class World:
    """Generated features in which a finding's effect is a linear function of its text embedding."""

    seen, unseen = tuple(f"seen {n}" for n in range(10)), ("new 0", "new 1", "new 2")

    def __init__(self, images=1100, width=24):
        rng, labels = np.random.default_rng(0), self.seen + self.unseen
        texts = rng.normal(size=(len(labels) + 1, 5))
        texts[-1] = 0
        texts[:-1] -= texts[:-1].mean(0)
        texts[:-1] /= np.linalg.norm(texts[:-1], axis=1, keepdims=True)
        effects = 3 * texts[:-1] @ np.linalg.qr(rng.normal(size=(width, 5))).Q.T
        targets = (rng.random((images, len(labels))) < 0.1).astype(np.float32)
        features = targets @ effects + rng.normal(size=(images, width)) + 5
        names = np.arange(images).astype(str)
        manifest = Manifest(
            root=Path("world"),
            format="generated",
            images=names,
            patients=names,
            splits=np.where(np.arange(images) < 700, "train", "test"),
            labels=labels,
            targets=targets,
        )
        self.sample = Sample(manifest, [torch.tensor(features).float()[:, None]])
        self.test = self.sample.select(manifest.splits == "test")
        self.vocabulary = Vocabulary.of([*labels, NO_FINDING], torch.tensor(texts).float() + 7)

    def fit(self, sample=None, unseen=unseen, seed=0, **keys):
        return Trial(sample or self.sample, unseen, self.vocabulary, TrialSettings(**keys), seed)


@pytest.fixture(scope="session")
def world():
    return World()


@pytest.fixture(scope="session")
def trial(world):
    return world.fit()


@pytest.fixture(scope="session")
def quick(tiny_backbone, tiny_encoder):
    """The keys that make a fit take a fraction of a second."""
    models = dict(backbone=str(tiny_backbone(attention="softmax")), text_encoder=tiny_encoder())
    return models | dict(epochs=10, components=16, bootstrap_resamples=20, report=False)


@pytest.fixture(scope="session")
def run(chest_phantoms, quick, tmp_path_factory):
    """Runs a config of the bundle on the phantoms, and returns its output_dir."""

    def run(config, **keys):
        fits = config != "inference" and "model" not in keys
        keys = (
            dict(dataset_dir=chest_phantoms, output_dir=tmp_path_factory.mktemp(config))
            | (quick if fits else {})
            | keys
        )
        run_bundle("chest_xray_zero_shot", config, **keys)
        return keys["output_dir"]

    return run
