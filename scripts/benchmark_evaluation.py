"""The speed of the probe beside its peer, and how heads, encoders and uncertainty sources compare.

python scripts/benchmark_evaluation.py probe [--images 223414] [--peer_labels 5]
python scripts/benchmark_evaluation.py heads DATASET_DIR [--modality fundus] [--ood_dir DIR]
python scripts/benchmark_evaluation.py encoders DATASET_DIR NAME:SIZE... [--modality fundus]
python scripts/benchmark_evaluation.py uncertainty DATASET_DIR [--modality fundus] [--second_backbone NAME]
"""

import resource
import time
from collections.abc import Callable
from typing import Any, TypeVar

import fire
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hma_monai.classifier.backbones import load_backbones
from hma_monai.classifier.features import extract_features
from hma_monai.classifier.heads.base import Examples
from hma_monai.classifier.heads.probe import PENALTIES, Probe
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

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result and the seconds it took. With one thread that is CPU time, which other programs do not disturb."""
    clock = time.process_time if torch.get_num_threads() == 1 and not torch.cuda.is_available() else time.perf_counter
    start = clock()
    return work(), clock() - start


def synthetic_features(images: int, width: int, labels: int) -> tuple[Tensor, Tensor]:
    """Features whose variances fall off as a ViT's do, and labels of CheXpert's prevalence and difficulty."""
    torch.manual_seed(0)
    sizes = torch.arange(1, width + 1) ** -0.7
    mixing = sizes[:, None] * torch.linalg.qr(torch.randn(width, width))[0]
    weights = torch.randn(width, labels) * sizes[:, None] ** 0.7
    features, logits = torch.empty(images, width), torch.empty(images, labels)
    for rows in torch.arange(images).split(4096):
        causes = torch.randn(len(rows), width)
        features[rows], logits[rows] = causes @ mixing, 1.3 * causes @ (weights / weights.norm(dim=0))
    return features, (logits + torch.linspace(-2.5, -0.3, labels)).sigmoid().bernoulli()


def probe(images: int = 223_414, width: int = 1536, labels: int = 5, peer_labels: int | None = None) -> None:
    """Our penalty search and final fit, beside scikit-learn's `LogisticRegressionCV` on the same folds.

    Args:
        peer_labels: scikit-learn fits one label after another, so time only this many and scale up.
    """
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.model_selection import PredefinedSplit

    features, targets = synthetic_features(images, width, labels)
    examples = Examples(targets, np.arange(images) // 3)
    ours, seconds = timed(lambda: Probe(features, examples))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"ours: {seconds:.1f} s, {peak:.1f} GB at the peak, penalties {ours.penalty.round().tolist()}", flush=True)
    count = labels if peer_labels is None else peer_labels
    # The peer is spared the standardisation, and the penalties far below the best, which are the slowest to fit.
    inputs, folds = ours.solver.inputs[:, :-1].contiguous().numpy(), PredefinedSplit(examples.folds.numpy())
    total = 0.0
    for label in range(count):
        grid = [1 / (share * width) for share in PENALTIES if share * width > ours.penalty[label] / 4]
        peer = LogisticRegressionCV(
            Cs=grid, cv=folds, scoring="neg_log_loss", max_iter=1000, l1_ratios=[0], use_legacy_attributes=False
        )
        total += timed(lambda: peer.fit(inputs, targets[:, label].numpy()))[1]  # noqa: B023
        theirs, mine = peer.predict_proba(inputs)[:, 1], (ours.solver.inputs @ ours.weights[label]).sigmoid().numpy()
        print(f"label {label}: the probabilities differ by {np.abs(theirs - mine).mean():.4f} on average", flush=True)
    if count:
        total *= labels / count
        print(f"scikit-learn: {total:.1f} s (from {count} of {labels} labels), {total / seconds:.1f} times ours")


def heads(dataset_dir: str, modality: str = "chest_xray", ood_dir: str | None = None, **keys: Any) -> None:
    """Each frozen head: out of fold on the training patients, which is what to choose by, and on the test split."""
    rows = {}
    for head in (name for name in HEADS if name != "fine_tune"):
        learner, scored = _prepare(_settings(dataset_dir, modality, head=head, **keys), ood_dir)
        fit, seconds = timed(learner.fit)
        rows[head] = {"out of fold": _scores(fit.held_out, learner.training)}
        rows[head] |= {
            name: _scores(learner.predict(fit.classifier, part).logits, part) for name, part in scored.items()
        }
        rows[head]["seconds"] = f"{seconds:.1f}"
    print("AUROC / ECE / NLL", pd.DataFrame(rows).T.to_string(), sep="\n")


def encoders(dataset_dir: str, *candidates: str, modality: str = "chest_xray", seeds: int = 3, **keys: Any) -> None:
    """Encoders given as NAME:SIZE, with each pooling: out of fold on the training patients. No test image is opened."""
    rows = {}
    for name, _, size in (candidate.rpartition(":") for candidate in candidates):
        settings = _settings(dataset_dir, modality, backbone=name, image_size=size, pooling="mean_max", **keys)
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


def uncertainty(
    dataset_dir: str, modality: str = "chest_xray", second_backbone: str | None = None, passes: int = 4, **keys: Any
) -> None:
    """How well each source's model uncertainty finds the test split's errors.

    Masks, dropout and Gumbel noise are all put into the one backbone, under the one probe, so that only the source
    differs. A backbone that was pretrained with its noise may do better.
    """
    settings = _settings(dataset_dir, modality, sample_masks=False, **keys)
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


def _settings(dataset_dir: str, modality: str, **keys: Any) -> TrainingSettings:
    return TrainingSettings.parse({"dataset_dir": dataset_dir, "output_dir": ".", "modality": modality} | keys)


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


if __name__ == "__main__":
    fire.Fire({"probe": probe, "heads": heads, "encoders": encoders, "uncertainty": uncertainty})
