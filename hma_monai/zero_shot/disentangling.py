"""Splitting each image's features into a class-agnostic part a and, for each of its classes, a specific part s."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from ..core.settings import Settings
from .optimising import batches, minimise

_FEWEST_STEPS, _FEWEST_EPOCHS = 200, 10
_RATE = 0.02


class DisentanglingSettings(Settings):
    spec_weight: NonNegativeFloat = 1.1
    """λ1, on L_spec: specific parts agree within a class and differ between classes."""
    agn_weight: NonNegativeFloat = 0.7
    """λ2, on L_agn: agnostic parts agree between classes."""
    agn_spec_weight: NonNegativeFloat = 0.9
    """λ3, on L_agn-spec: an image's two parts are orthogonal."""
    epochs: PositiveInt | None = None
    """The disentangler's passes over the training images; by default 10, or as many as make 200 steps."""
    batch_size: PositiveInt = 256
    """The most images in one of its steps."""


class Parts(NamedTuple):
    """A row for each pair of an image and one of its classes."""

    agnostic: Tensor
    specific: Tensor
    images: Tensor
    """(pairs,)."""
    classes: Tensor
    """(pairs,)."""

    def by_image(self, values: Tensor) -> Tensor:
        """(images, width): the mean over each image's classes."""
        return _means(values, self.images)

    def by_class(self, values: Tensor) -> Tensor:
        """(classes, width): the mean over each class's images; zero for a class without any."""
        return _means(values, self.classes)


class Disentangler(nn.Module):
    """A shared trunk, a head for each class that scales and shifts its output, and one decoder.

    The decoder is linear, so that it carries over to specific parts that it never saw.
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.trunk, self.decoder = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        # At the start a is the image and s is its class's own direction, which the decoder does not read yet.
        nn.init.eye_(self.trunk.weight)
        nn.init.eye_(self.decoder.weight)
        self.gains = nn.Parameter(torch.ones(classes, 2 * width))
        self.shifts = nn.Parameter(F.pad(torch.randn(classes, width) / math.sqrt(width), (width, 0)))
        nn.init.zeros_(self.trunk.bias)

    def forward(self, points: Tensor, members: Tensor) -> Parts:
        """`members` (images, classes) holds each image's classes as ones. Every image has at least one."""
        images, classes = members.nonzero(as_tuple=True)
        heads = F.one_hot(classes, len(self.gains)).float()
        both = self.trunk(points).index_select(0, images) * (heads @ self.gains) + heads @ self.shifts
        agnostic, specific = both.chunk(2, 1)
        return Parts(agnostic, specific, images, classes)

    def decode(self, agnostic: Tensor, specific: Tensor) -> Tensor:
        return self.decoder(torch.cat([agnostic, specific], 1))

    def reconstruction_loss(self, parts: Parts, points: Tensor) -> Tensor:
        """L_rec: the error of each image rebuilt from its own parts, plus that of one rebuilt from its classes alone.

        Without the second, a could carry everything while constants that the decoder ignores satisfy the cosine
        losses. With it, s must carry what a class does to an image, and a is left with the rest.
        """
        agnostic = parts.by_image(parts.agnostic)
        own = self.decode(agnostic, parts.by_image(parts.specific))
        centroids = parts.by_class(parts.specific).index_select(0, parts.classes)
        typical = self.decode(agnostic.mean(0).expand_as(agnostic), parts.by_image(centroids))
        return F.mse_loss(own, points) + F.mse_loss(typical, points)


def cosine_losses(parts: Parts) -> Tensor:
    """L_spec, L_agn and L_agn-spec, over all pairs of rows, with each class counting the same.

    The mean cosine between the rows of two classes is the product of their mean unit vectors, so no pair is formed.
    """
    agnostic, specific = F.normalize(parts.agnostic), F.normalize(parts.specific)
    present = parts.classes.unique()
    same, different = _agreement(parts.by_class(specific)[present])
    agnostic_agreement = _agreement(parts.by_class(agnostic)[present])[1]
    return torch.stack([1 - same + different, 1 - agnostic_agreement, (agnostic * specific).sum(1).square().mean()])


def disentangle(points: Tensor, members: Tensor, settings: DisentanglingSettings) -> Disentangler:
    network = Disentangler(points.shape[1], members.shape[1])
    weights = torch.tensor([settings.spec_weight, settings.agn_weight, settings.agn_spec_weight])
    rows = batches(len(points), settings.batch_size)

    def loss() -> Tensor:
        batch = next(rows)
        parts = network(points[batch], members[batch])
        return network.reconstruction_loss(parts, points[batch]) + weights @ cosine_losses(parts)

    per_epoch = math.ceil(len(points) / settings.batch_size)
    epochs = settings.epochs or max(_FEWEST_EPOCHS, math.ceil(_FEWEST_STEPS / per_epoch))
    minimise(loss, network.parameters(), epochs * per_epoch, _RATE)
    return network.requires_grad_(False)


def _agreement(means: Tensor) -> tuple[Tensor, Tensor]:
    """The mean product of a row with itself, and with another."""
    count, own = len(means), means.square().sum()
    return own / count, (means.sum(0).square().sum() - own) / max(count * (count - 1), 1)


def _means(values: Tensor, groups: Tensor) -> Tensor:
    counts = groups.bincount().clamp(min=1)
    return values.new_zeros(len(counts), values.shape[1]).index_add(0, groups, values) / counts[:, None]
