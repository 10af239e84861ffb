"""Classifiers whose evidence is known: they look for a bright square."""

import numpy as np
import pytest
import torch
from PIL import Image

from hma_monai.classifier.heads.base import Examples
from hma_monai.classifier.model import Model
from hma_monai.classifier.network import Classifier
from hma_monai.classifier.readout import ReadoutSettings, fit_readout
from hma_monai.transforms.pipeline import Pipeline


@pytest.fixture(scope="session")
def fitted():
    """Makes a model on these encoders for 'spot', which half of some dim images have, and for a label of noise."""

    def make(*encoders, kinds=None, targets=None, labels=("spot", "noise"), **settings):
        generator, size = torch.Generator().manual_seed(0), max(each.network.image_size for each in encoders)
        images, side = 0.2 + 0.1 * torch.rand(48, 1, size, size, generator=generator), size // 4
        for image in images[::2]:
            row, column = torch.randint(size - side, (2,), generator=generator)
            image[:, row : row + side, column : column + side] = 1
        if targets is None:
            targets = torch.stack([torch.arange(48) % 2 == 0, torch.arange(48) % 4 < 2], 1).float()
        with torch.no_grad():
            features = [encoder.eval()(images, with_passes=False) for encoder in encoders]
        examples = Examples(targets, np.arange(48).astype(str), 2, label_kinds=kinds)
        keys = {} if settings.get("head") in ("knn", "sgd") else {"penalty": 10}
        readout, _ = fit_readout(features, examples, ReadoutSettings(**keys | settings))
        readout.novelty.limit.fill_(torch.inf)
        return Model(classifier=Classifier(encoders, readout), labels=labels, preprocessing=Pipeline())

    return make


@pytest.fixture
def spotted(tmp_path):
    """Writes a picture of 96 × 64 with a bright square about this row and column, and returns its path."""

    def write(row=16, column=72, name="spot.png"):
        pixels = np.random.default_rng(0).integers(51, 77, (64, 96), dtype=np.uint8)
        if row:
            pixels[row - 8 : row + 8, column - 12 : column + 12] = 255
        Image.fromarray(pixels).save(tmp_path / name)
        return tmp_path / name

    return write
