"""How unlike the training images an image is."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn

from .heads.base import Examples
from .pca import PATIENTS_PER_STATISTIC, FeaturePCA, thinned

USUAL_SHARE = 0.99
FEWEST_PATIENTS = 2 * PATIENTS_PER_STATISTIC


class Novelty(nn.Module):
    """The Mahalanobis distance from the training features, scaled so that 99% of held-out patients' images are below 1.

    It is NaN if there were too few patients to keep statistics of.
    """

    limit: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.spread = FeaturePCA(width)
        self.register_buffer("limit", torch.tensor(torch.nan))

    def fit(self, features: Tensor, examples: Examples) -> None:
        if examples.count_patients() >= FEWEST_PATIENTS:
            self._fit(features, examples, FeaturePCA.fit)

    def move_to(self, features: Tensor, examples: Examples) -> None:
        """Make another site's images the usual ones. A few cannot give new axes, but the old ones serve well."""
        if not self.limit.isfinite():
            self.fit(features, examples)
        elif examples.count_patients() >= PATIENTS_PER_STATISTIC:
            self._fit(features, examples, FeaturePCA.move_to)

    def _fit(self, features: Tensor, examples: Examples, learn: Callable[[FeaturePCA, Tensor, int], None]) -> None:
        """An image is nearer to statistics that it helped to make, so the limit comes from held-out patients."""
        sample, distances = torch.zeros_like(examples.folds, dtype=torch.bool), []
        thinned(sample).fill_(True)
        for fold in examples.folds.unique():
            spread, others = deepcopy(self.spread), sample & (examples.folds != fold)
            learn(spread, features[others], examples.count_patients(others))
            distances.append(_distance(spread, features[sample & ~others]))
        self.limit.copy_(torch.cat(distances).quantile(USUAL_SHARE, interpolation="higher").clamp(min=1e-6))
        learn(self.spread, features[sample], examples.count_patients(sample))

    def forward(self, features: Tensor) -> Tensor:
        """(images, width) to (images,)."""
        return _distance(self.spread, features) / self.limit


class EarlierSite(nn.Module):
    """The site from which a model was adapted, kept for the `outputs` that had no labels at the new one."""

    outputs: Tensor

    def __init__(self, novelty: Novelty, outputs: int) -> None:
        super().__init__()
        self.novelty = novelty
        self.register_buffer("outputs", torch.zeros(outputs, dtype=torch.bool))

    def forward(self, features: Tensor) -> Tensor:
        """(images, width) to (images, outputs): the novelty there, and 0 for the other outputs."""
        return self.novelty(features)[:, None].where(self.outputs, 0)


def _distance(spread: FeaturePCA, features: Tensor) -> Tensor:
    return (spread(features) / spread.variances).sum(1).sqrt()
