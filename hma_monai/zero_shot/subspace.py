"""The main directions of the training features. Working in them is faster, and leaves less to overfit."""

import torch
from torch import Tensor, nn

from ..classifier.heads.base import blank_linear
from ..classifier.pca import standardisation, thinned


class Subspace:
    """Principal components of the standardised features, with a mean variance of one."""

    def __init__(self, features: Tensor, components: int) -> None:
        sample = thinned(features)
        self.mean, scale = standardisation(sample)
        count = min(components, *sample.shape)
        _, singular, axes = torch.svd_lowrank((sample - self.mean) / scale, count)
        # Turned at random, the coordinates have about equal variances. Standardising them, as the logistic solver
        # does, then keeps the weak components weak. Rounding flips and mixes axes of like variance, so the turn is
        # towards fixed directions: the coordinates then depend only on the space that the axes span.
        left, _, right = torch.linalg.svd(axes.T @ torch.randn(len(axes), count))
        turn = left @ right
        spread = (singular.square().mean() / len(sample)).sqrt().clamp(min=1e-6)
        self.matrix = axes @ turn / (scale[:, None] * spread)

    def __call__(self, features: Tensor) -> Tensor:
        """(images, width) to points: (images, components)."""
        return (features - self.mean) @ self.matrix

    def lift(self, layer: nn.Linear) -> nn.Linear:
        """The layer that gives on features what `layer` gives on their points."""
        lifted = blank_linear(len(self.mean), layer.out_features)
        lifted.weight.copy_(layer.weight @ self.matrix.T)
        lifted.bias.copy_(layer.bias - lifted.weight.double() @ self.mean.double())
        return lifted
