"""ML-GZSL on features: disentangle the seen classes, place the unseen ones, synthesise them, and classify."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..classifier.heads.base import blank_linear
from ..classifier.heads.logistic import LogisticSolver
from .centroids import Dictionaries, aggregate
from .disentangling import Disentangler, DisentanglingSettings, disentangle
from .optimising import seeded
from .subspace import Subspace
from .synthesis import SynthesisSettings, Synthetic, label_sets, mixup, wgan
from .text import NO_FINDING, Vocabulary


class MethodSettings(SynthesisSettings, DisentanglingSettings):
    components: PositiveInt = 128
    """The principal components of the features that the method and its peer work in."""
    unseen_penalty: PositiveFloat = 1.0
    """The ridge penalty of the unseen outputs, for each synthetic image."""


@dataclass(frozen=True, eq=False)
class Disentangled:
    """The training images, taken apart. Specific parts are aggregated, and measured from the mean class centroid."""

    network: Disentangler
    agnostic: Tensor
    specific: Tensor
    centroids: Tensor
    centre: Tensor
    unit: Tensor

    @classmethod
    def of(cls, network: Disentangler, points: Tensor, members: Tensor) -> "Disentangled":
        parts = network(points, members)
        specific = aggregate(parts.specific)
        centroids = parts.by_class(specific)
        centre = centroids.mean(0)
        unit = (centroids - centre).norm(dim=1).mean().clamp(min=1e-6)
        specific, centroids = (parts.by_image(specific) - centre) / unit, (centroids - centre) / unit
        return cls(network, parts.by_image(parts.agnostic), specific, centroids, centre, unit)

    def decode(self, donors: Tensor, specific: Tensor) -> Tensor:
        """The points of the images `donors`, had they these specific parts."""
        return self.network.decode(self.agnostic[donors], self.centre + self.unit * specific)


@dataclass(frozen=True, eq=False)
class UnseenHead:
    layer: nn.Linear
    """From features to a logit for each unseen label, with mean 0 and variance 1 on the training images."""
    synthetic: Synthetic
    centroids: Tensor
    """(classes, components): seen, then unseen."""
    dictionaries: Dictionaries


class ZeroShotLearner:
    """Holds all that the method may know of the images: their features, and their labels for the seen findings.

    Attributes:
        findings: the seen labels that have a positive image.
        classes: those, and No Finding if some image has none of them.
        members: (images, classes).
    """

    def __init__(self, features: Tensor, targets: Tensor, seen: Sequence[str], components: int, seed: int) -> None:
        positive = targets == 1
        members = torch.cat([positive, ~positive.any(1, keepdim=True)], 1)
        present = members.any(0)
        self.classes = tuple(name for name, has in zip((*seen, NO_FINDING), present, strict=True) if has)
        self.findings = self.classes[: int(present[:-1].sum())]
        self.members, self.seed = members[:, present].float(), seed
        with seeded(seed):
            self.subspace = Subspace(features, components)
        self.points = self.subspace(features)
        self.disentangled = cache(self._disentangle)  # controls and ablations mostly share this step

    def fit(self, vocabulary: Vocabulary, unseen: Sequence[str], settings: MethodSettings) -> UnseenHead:
        parts = self.disentangled(settings.part(DisentanglingSettings))
        dictionaries = Dictionaries(parts.centroids, vocabulary.select([*self.classes, *unseen]).dictionary, settings)
        centroids = dictionaries.all_centroids(len(self.findings))
        with seeded(self.seed):
            sets, donors = label_sets(self.members, len(self.findings), len(unseen))
            if settings.synthesis == "mixup":
                specific = mixup(sets, centroids)
            else:
                specific = wgan(sets, centroids, parts.specific, self.members, dictionaries)
        synthetic = Synthetic(parts.decode(donors, specific), sets, donors)
        layer = self._classify(synthetic.points, sets[:, len(self.classes) :], settings.unseen_penalty)
        return UnseenHead(self.subspace.lift(layer), synthetic, centroids, dictionaries)

    def imitate(self, scores: Tensor) -> nn.Linear:
        """The standardised layer on features that follows the training images' `scores` best, by least squares."""
        layer = blank_linear(self.points.shape[1], scores.shape[1])
        layer.weight.copy_((torch.linalg.pinv(self.points, rtol=1e-3) @ (scores - scores.mean(0))).T)
        return self.subspace.lift(standardised(layer, self.points))

    def _disentangle(self, settings: DisentanglingSettings) -> Disentangled:
        with seeded(self.seed):
            return Disentangled.of(disentangle(self.points, self.members, settings), self.points, self.members)

    def _classify(self, points: Tensor, targets: Tensor, penalty: float) -> nn.Linear:
        """The unseen outputs. Each tells the synthetic images that have its label from those with seen labels only.

        Real images are masked: that one lacks such a label is never assumed. So are those made for the other unseen
        labels, which would be most of the negatives: an output would unlearn whatever it shares with them.
        """
        counted = (targets == 1) | ~targets.any(1, keepdim=True)
        solver, layer = LogisticSolver(points), blank_linear(points.shape[1], targets.shape[1])
        start = torch.zeros(layer.out_features, layer.in_features + 1)
        weights, _ = solver.solve(start, targets.where(counted, torch.nan).T.contiguous(), penalty * counted.sum(0))
        solver.write(weights, layer)
        return standardised(layer, self.points)


def standardised(layer: nn.Linear, inputs: Tensor) -> nn.Linear:
    """`layer`, changed so that its outputs have mean 0 and variance 1 on `inputs`."""
    spread, mean = torch.std_mean(layer(inputs), 0, correction=0)
    rescale(layer, 1 / spread.clamp(min=1e-12), -mean / spread.clamp(min=1e-12))
    return layer


def rescale(layer: nn.Linear, factor: Tensor, shift: Tensor) -> None:
    """Make `layer` give `factor` × its output + `shift`."""
    layer.weight.mul_(factor[..., None])
    layer.bias.mul_(factor).add_(shift)
