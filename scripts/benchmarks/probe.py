"""The speed of the linear probe beside scikit-learn's, on synthetic features."""

import numpy as np
import torch
from torch import Tensor

from hma_monai.classifier.heads.base import Examples
from hma_monai.classifier.heads.probe import PENALTIES, Probe

from .measuring import cpu_clock, peak_megabytes, timed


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
    ours, seconds = timed(lambda: Probe(features, examples), cpu_clock)
    peak = peak_megabytes() / 1e3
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
        total += timed(lambda: peer.fit(inputs, targets[:, label].numpy()), cpu_clock)[1]  # noqa: B023
        theirs, mine = peer.predict_proba(inputs)[:, 1], (ours.solver.inputs @ ours.weights[label]).sigmoid().numpy()
        print(f"label {label}: the probabilities differ by {np.abs(theirs - mine).mean():.4f} on average", flush=True)
    if count:
        total *= labels / count
        print(f"scikit-learn: {total:.1f} s (from {count} of {labels} labels), {total / seconds:.1f} times ours")
