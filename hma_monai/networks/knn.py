"""DINO's weighted k-nearest-neighbour classifier."""

import torch
import torch.nn.functional as F
from torch import Tensor

_QUERIES_AT_ONCE = 1024


def knn_probabilities(queries: Tensor, bank: Tensor, targets: Tensor, k: int = 20, temperature: float = 0.07) -> Tensor:
    """(queries, labels): the mean target of the k nearest by cosine, weighted by exp(cosine / temperature).

    Args:
        queries: (queries, features).
        bank: (images, features).
        targets: (images, labels), 0 or 1. A NaN casts no vote; with no votes the answer is the label's prevalence.
    """
    bank = F.normalize(bank, dim=1)
    known, positive = targets.isfinite().to(bank.dtype), targets.nan_to_num().to(bank.dtype)
    results = []
    for chunk in queries.split(_QUERIES_AT_ONCE):
        cosines, nearest = (F.normalize(chunk, dim=1) @ bank.T).topk(min(k, len(bank)))
        weights = (cosines / temperature).softmax(1)[:, :, None]
        results.append((weights * positive[nearest]).sum(1) / (weights * known[nearest]).sum(1))
    probabilities = torch.cat(results)
    return probabilities.where(probabilities.isfinite(), targets.nanmean(0).to(bank.dtype))
