"""The peer, CXR-ML-GZSL (Hayat et al. 2021): images and texts in one space, where true labels rank above false."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from .optimising import batches, cosines, minimise, seeded, shares

_MARGIN, _ALIGNMENT, _CONSISTENCY = 0.5, 0.01, 0.01
_HIDDEN, _JOINT, _BATCH = 256, 128, 128
_EPOCHS, _FEWEST_STEPS, _RATE = 10, 50, 1e-3


def ranking_loss(scores: Tensor, members: Tensor) -> Tensor:
    """How far each true class falls short of leading each false one by the margin. Both are (images, classes)."""
    shortfall = (_MARGIN + scores[:, None, :] - scores[:, :, None]).relu()
    return (shortfall * members[:, :, None] * (1 - members[:, None, :])).sum((1, 2)).mean() / members.shape[1]


def fit_peer(points: Tensor, members: Tensor, embeddings: Tensor, seed: int) -> Callable[[Tensor, Tensor], Tensor]:
    """From the seen classes' `embeddings`, a function of any points and embeddings that gives their cosines."""
    with seeded(seed):
        for_images, for_texts = _projection(points.shape[1]), _projection(embeddings.shape[1])
        rows, unit = batches(len(points), _BATCH), embeddings.square().mean().sqrt()
        dictionary = cosines(embeddings, embeddings)

        def loss() -> Tensor:
            batch = next(rows)
            images, texts = for_images(points[batch]), for_texts(embeddings / unit)
            alignment = 1 - F.cosine_similarity(images, shares(members[batch]) @ texts).mean()
            consistency = F.l1_loss(cosines(texts, texts), dictionary)
            ranking = ranking_loss(cosines(images, texts), members[batch])
            return ranking + _ALIGNMENT * alignment + _CONSISTENCY * consistency

        steps = max(_FEWEST_STEPS, _EPOCHS * len(points) // _BATCH)
        minimise(loss, [*for_images.parameters(), *for_texts.parameters()], steps, _RATE)
    return lambda images, texts: cosines(for_images(images), for_texts(texts / unit)).detach()


def _projection(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _JOINT))
