"""How heads, encoders and sources of uncertainty compare. `keys` are the classifier's, such as --modality fundus."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hma_monai.classifier.backbones import load_backbones
from hma_monai.classifier.features import extract_features
from hma_monai.classifier.heads.base import Examples
from hma_monai.classifier.heads.registry import HEADS
from hma_monai.classifier.image_set import ImageSet, load_images
from hma_monai.classifier.learner import Learner
from hma_monai.classifier.output import ClassifierOutput
from hma_monai.classifier.passes import SampledEncoder
from hma_monai.classifier.readout import fit_readout
from hma_monai.classifier.rounding import settle_precision
from hma_monai.core.distributed import select_device
from hma_monai.data.datasets import load_manifest
from hma_monai.metrics.scores import auroc, ece, nll
from hma_monai.networks.vit import VisionTransformer
from hma_monai.networks.weights import load_backbone
from hma_monai.workflows.datasets import load_labelled
from hma_monai.workflows.leakage import load_splits
from hma_monai.workflows.train import TrainingSettings, backbones_for

from .cases import training_settings
from .measuring import cpu_clock, timed


def heads(dataset_dir: str, ood_dir: str | None = None, **keys: Any) -> None:
    """Each frozen head: out of fold on the training patients, which is what to choose by, and on the test split."""
    rows = {}
    for head in (name for name in HEADS if name != "fine_tune"):
        learner, scored = _prepare(training_settings(dataset_dir, head=head, **keys), ood_dir)
        fit, seconds = timed(learner.fit, cpu_clock)
        rows[head] = {"out of fold": _scores(fit.held_out, learner.training)}
        rows[head] |= {
            name: _scores(learner.predict(fit.classifier, part).logits, part) for name, part in scored.items()
        }
        rows[head]["seconds"] = f"{seconds:.1f}"
    print("AUROC / ECE / NLL", pd.DataFrame(rows).T.to_string(), sep="\n")


def encoders(dataset_dir: str, *candidates: str, seeds: int = 3, **keys: Any) -> None:
    """Encoders given as NAME:SIZE, with each pooling: out of fold on the training patients. No test image is opened."""
    rows = {}
    for name, _, size in (candidate.rpartition(":") for candidate in candidates):
        settings = training_settings(dataset_dir, backbone=name, image_size=size, pooling="mean_max", **keys)
        backbones, training = backbones_for(settings.backbone, settings), load_labelled(settings).split("train")
        images = load_images(training, backbones.preprocessing, backbones.image_size, settings.cache_dir)
        settle_precision(backbones.encoders, images.pixels, settings.precision, select_device(), settings.cache_dir)
        (features,) = extract_features(backbones.encoders, images.pixels, select_device(), settings.cache_dir, False)
        standard = load_backbone(name).network.feature_width  # `mean_max` begins with the standard features
        for pooling, width in (("standard", standard), ("mean_max", None)):
            folds = (Examples(torch.tensor(training.targets), training.patients, seed=seed) for seed in range(seeds))
            logits = [fit_readout([features[..., :width]], examples, settings)[1].numpy() for examples in folds]
            scores = {score.title: [score(each, training.targets) for each in logits] for score in (auroc, nll)}
            rows[name, size, pooling] = {metric: np.mean(values) for metric, values in scores.items()}
    print(pd.DataFrame(rows).T.round(4).to_string())


def uncertainty(dataset_dir: str, second_backbone: str | None = None, passes: int = 4, **keys: Any) -> None:
    """How well each source's model uncertainty finds the test split's errors.

    Masks, dropout and Gumbel noise are all put into the one backbone, under the one probe, so that only the source
    differs. A backbone that was pretrained with its noise may do better.
    """
    settings = training_settings(dataset_dir, sample_masks=False, **keys)
    learner, scored = _prepare(settings)
    classifier, test = learner.fit().classifier, scored["test"]
    network = classifier.encoders[0].network
    (plain,) = extract_features(classifier.encoders, test.pixels, learner.device, settings.cache_dir)
    probe = classifier.readout.predict([plain])
    rows = {"entropy of the probability": _finds_errors(probe, probe.total_uncertainty, test)}
    predictions = {"the probe's posterior": probe}

    assert isinstance(network, VisionTransformer), "only our own ViT has the attention variants"
    shape = network.architecture
    variants: dict[str, tuple[dict[str, Any], int]] = {
        "+ head masks": ({}, shape.heads),
        "+ MC dropout": ({"attention": "mc_dropout"}, passes),
        "+ Gumbel": ({"attention": "gumbel", "gumbel_temperature": (shape.width / shape.heads) ** 0.5}, passes),
    }
    for name, (changes, count) in variants.items():
        noisy = VisionTransformer(shape.model_copy(update=changes))
        noisy.load_state_dict(network.state_dict())
        (sampled,) = extract_features([SampledEncoder(noisy, count)], test.pixels, learner.device, settings.cache_dir)
        predictions[name] = classifier.readout.predict([torch.cat([plain, sampled[:, 1:]], 1)])
    others: dict[str, dict[str, Any]] = {"SNGP's posterior": {"head": "sngp"}}
    for ensemble in ("probabilities", "features") if second_backbone else ():
        others[f"ensemble of {ensemble}"] = {"backbone": (settings.backbone[0], second_backbone), "ensemble": ensemble}
    for name, changes in others.items():
        learner, _ = _prepare(settings.model_copy(update=changes))
        predictions[name] = learner.predict(learner.fit().classifier, test)
    rows |= {name: _finds_errors(found, found.model_uncertainty, test) for name, found in predictions.items()}
    print(pd.DataFrame(rows).T.to_string())


def _prepare(settings: TrainingSettings, ood_dir: str | None = None) -> tuple[Learner, dict[str, ImageSet]]:
    """A learner, and the sets to score it on."""
    backbones, dataset = load_backbones(settings.backbone, settings, settings.ensemble, 0), load_labelled(settings)
    images = load_splits(dataset, backbones, settings)
    learner = Learner(backbones.encoders, images.split("train"), settings, select_device(), settings.cache_dir)
    scored = {"test": images.split("test")}
    if ood_dir:
        other = load_manifest(ood_dir).with_labels(dataset.labels).for_scoring()
        scored["elsewhere"] = load_images(other, backbones.preprocessing, backbones.image_size, settings.cache_dir)
    return learner, scored


def _scores(logits: Tensor, images: ImageSet) -> str:
    known = logits.isfinite().numpy()
    truth = np.where(known, images.manifest.targets, np.nan)
    return " / ".join(f"{np.nanmean(score(logits.nan_to_num().numpy(), truth)):.3f}" for score in (auroc, ece, nll))


def _finds_errors(prediction: ClassifierOutput, uncertainty: Tensor, images: ImageSet) -> dict[str, str]:
    truth = images.manifest.targets
    wrong = np.where(np.isnan(truth), np.nan, (prediction.logits.numpy() > 0) != truth)
    return {
        "AUROC / ECE / NLL": _scores(prediction.logits, images),
        "mean, in nats": f"{uncertainty.mean():.3f}",
        "AUROC for errors": f"{np.nanmean(auroc(uncertainty.numpy(), wrong)):.3f}",
    }
