"""SNGP's output layer (Liu et al., 2020): a Gaussian process, approximated by random Fourier features."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..pca import PATIENTS_PER_STATISTIC, thinned
from .base import Examples, Head, HeadSettings, blank_linear, cross_entropy
from .heteroscedastic import LabelNoise
from .logistic import LogisticSolver
from .probe import Probe

RANDOM_FEATURES = 1024
MEAN_FIELD_FACTORS = (math.pi / 8, 0.01, 0.03, 0.1, 1.0, 3.0, 10.0)
"""Candidates for λ. The first, the probit approximation's, is kept when there are no held-out logits."""


class SngpHead(Head):
    """φ = cos(LayerNorm(h)·W + b), v = φᵀ(I + Σφφᵀ)⁻¹φ, and the logit is linear(φ) / √(1 + λv)."""

    covariance: Tensor
    mean_field: Tensor

    def __init__(self, width: int, labels: int, heteroscedastic: bool = False) -> None:
        super().__init__(width, labels)
        self.projection = blank_linear(width, RANDOM_FEATURES)
        self.linear = blank_linear(RANDOM_FEATURES, labels)
        self.noise = LabelNoise(width, labels) if heteroscedastic else None
        self.register_buffer("covariance", torch.eye(RANDOM_FEATURES))
        self.register_buffer("mean_field", torch.tensor(MEAN_FIELD_FACTORS[0]))

    def fit(self, features: Tensor, examples: Examples, settings: HeadSettings) -> Tensor:
        self._draw_projection(features, examples.generator())
        phi = self.random_features(features)
        probe = Probe(phi, examples, settings.penalty)
        if self.noise:
            self.noise.fit(probe, LogisticSolver(features), examples)
        probe.solver.write(probe.weights, self.linear)

        gram = (phi.T @ phi).double()
        self.covariance.copy_(_covariance(gram, examples.count_patients()))

        def held_out_variance(_: int, rows: Tensor) -> Tensor:
            held = phi[rows]
            return _variance(held, _covariance(gram - (held.T @ held).double(), examples.count_patients()))

        variance = examples.out_of_fold(held_out_variance)
        candidates = [probe.held_out / (1 + factor * variance).sqrt() for factor in MEAN_FIELD_FACTORS]
        best = int(torch.stack([cross_entropy(logits, examples.targets).nansum() for logits in candidates]).argmin())
        self.mean_field.fill_(MEAN_FIELD_FACTORS[best])
        return candidates[best]

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        phi = self.random_features(features)
        logits = self.noise(self.linear(phi), features) if self.noise else self.linear(phi)
        damping = self.mean_field * _variance(phi, self.covariance)
        # A normal logit of variance s² has a mean probability of about sigmoid(logit / √(1 + s²·π/8)).
        return logits / (1 + damping).sqrt(), (damping * 8 / math.pi).expand_as(logits)

    def random_features(self, features: Tensor) -> Tensor:
        return self.projection(self._normalise(features)).cos_()

    def _normalise(self, features: Tensor) -> Tensor:
        return F.layer_norm(features, [self.projection.in_features])

    def _draw_projection(self, features: Tensor, generator: torch.Generator) -> None:
        """The kernel's length is twice the typical distance between two training images."""
        spread = self._normalise(thinned(features)).var(0, correction=0).sum()
        length = 2 * max(2 * float(spread), 1e-6) ** 0.5
        self.projection.weight.copy_(torch.randn(self.projection.weight.shape, generator=generator) / length)
        self.projection.bias.copy_(2 * math.pi * torch.rand(RANDOM_FEATURES, generator=generator))


def _covariance(gram: Tensor, patients: int) -> Tensor:
    """(I + Σφφᵀ)⁻¹. The sum over fewer patients than features would span them, so its minor axes are then pooled."""
    squares, axes = torch.linalg.eigh(gram)
    if patients < RANDOM_FEATURES:
        minor = squares[: RANDOM_FEATURES - patients // PATIENTS_PER_STATISTIC]
        minor.fill_(minor.mean())
    return (axes / (1 + squares.clamp(min=0)) @ axes.T).float()


def _variance(phi: Tensor, covariance: Tensor) -> Tensor:
    return (phi @ covariance * phi).sum(1, keepdim=True).clamp(min=0)
