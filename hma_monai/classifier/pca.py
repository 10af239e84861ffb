"""Where the training features lie, in statistics too coarse to give back any one patient."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

AXES = 64
PATIENTS_PER_STATISTIC = 10
"""The mean, and each further axis, needs this many patients. A full covariance of few images would span them."""
MOST_ROWS = 10_000
_PATIENTS_OF_INERTIA = 20


def thinned(rows: Tensor) -> Tensor:
    """At most `MOST_ROWS`, evenly spaced: enough for any statistic of features."""
    return rows[:: 1 + len(rows) // MOST_ROWS]


def standardisation(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each feature's mean and scale. Two rows' worth of the mean variance keep a few rows from giving a tiny scale."""
    variance, mean = torch.var_mean(features, 0, correction=0)
    return mean, variance.lerp(variance.mean(), 2 / (len(features) + 2)).sqrt().clamp(min=1e-6)


class FeaturePCA(nn.Module):
    """Probabilistic PCA of standardised features: the variance along the main axes, and one variance for the rest.

    Unfitted, or with too few patients, it puts every image at the centre.
    """

    mean: Tensor
    inverse_scale: Tensor
    axes: Tensor
    variances: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("inverse_scale", torch.zeros(width))
        self.register_buffer("axes", torch.zeros(width, AXES))
        self.register_buffer("variances", torch.ones(AXES + 1))

    def fit(self, features: Tensor, patients: int) -> None:
        if patients < PATIENTS_PER_STATISTIC:
            return
        features = thinned(features)
        mean, scale = standardisation(features)
        self.mean.copy_(mean)
        self.inverse_scale.copy_(1 / scale)
        width = len(mean)
        count = min(AXES, width // 2, patients // PATIENTS_PER_STATISTIC - 1)
        self.axes.copy_(F.pad(main_axes((features - mean) / scale, count), (0, AXES - count)))
        self.variances.copy_(self._variances_of(features))

    def move_to(self, features: Tensor, patients: int) -> None:
        """Keep the scale and the axes. Take the mean of `features`, and their variances as far as they are known."""
        self.mean.copy_(features.mean(0))
        self.variances.lerp_(self._variances_of(features), patients / (patients + _PATIENTS_OF_INERTIA))

    def _variances_of(self, features: Tensor) -> Tensor:
        variances = self(features).mean(0)
        variances[-1] /= len(self.mean) - self.axes.any(0).sum()
        return variances.clamp(min=1e-6)

    def forward(self, features: Tensor) -> Tensor:
        """(images, axes + 1): the squared distance from the mean along each axis, and off them all."""
        standard = (features - self.mean) * self.inverse_scale
        along = standard @ self.axes
        rest = standard - along @ self.axes.T
        return torch.cat([along**2, (rest**2).sum(1, keepdim=True)], 1)


def main_axes(centred: Tensor, count: int) -> Tensor:
    """(width, count): the first principal axes, by randomised SVD."""
    with torch.random.fork_rng([centred.device] if centred.is_cuda else []):
        torch.manual_seed(0)
        return torch.svd_lowrank(centred, count + 8)[2][:, :count]
