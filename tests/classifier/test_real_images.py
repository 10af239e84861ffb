import numpy as np
import torch

from hma_monai.classifier.backbones import BackboneSettings, load_backbones
from hma_monai.classifier.image_set import load_images
from hma_monai.classifier.learner import FitSettings, Learner
from hma_monai.data.datasets import list_images, load_manifest


def test_a_chest_model_flags_fundus_photographs_and_not_other_chests(real_data, released_backbone, tmp_path):
    backbones = load_backbones([released_backbone], BackboneSettings(), "probabilities", 0)

    def some(manifest, count):
        rows = np.linspace(0, len(manifest) - 1, count).astype(int)
        return load_images(manifest.select(rows), backbones.preprocessing, 224, tmp_path)

    nih = load_manifest(real_data / "nih").with_labels(["Pleural Effusion"])
    learner = Learner(backbones.encoders, some(nih.split("train"), 30), FitSettings(), torch.device("cpu"), tmp_path)
    classifier = learner.fit().classifier
    assert learner.predict(classifier, some(list_images(real_data / "idrid"), 4)).novel.all()
    chest = some(nih.split("test"), 2).pixels[np.arange(2)] / 255
    assert classifier.predict(torch.cat([1 - chest, chest.rot90(1, (2, 3)), 0 * chest[:1]])).abstained.all()
    assert learner.predict(classifier, some(nih.split("test"), 6)).novel.sum() <= 1
