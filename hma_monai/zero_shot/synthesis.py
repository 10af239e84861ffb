"""Specific parts for label sets that no real image has: by mixup of centroids, or from a conditional WGAN-GP."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .centroids import Dictionaries, DictionarySettings
from .optimising import batches, descend, shares

_MOST_DONORS = 2000
_CONCENTRATION = 4.0
_NOISE, _HIDDEN, _BATCH = 16, 64, 64
_GENERATOR_STEPS, _CRITIC_STEPS, _GRADIENT_PENALTY, _RATE = 100, 3, 10.0, 2e-3


class SynthesisSettings(DictionarySettings):
    synthesis: Literal["mixup", "wgan"] = "mixup"
    """Where a synthetic image's specific part comes from: `mixup` of centroids, or a conditional WGAN-GP."""


class Synthetic(NamedTuple):
    points: Tensor
    members: Tensor
    """(points, classes): each one's label set."""
    donors: Tensor
    """(points,): the training image whose agnostic part it has."""


def label_sets(members: Tensor, findings: int, unseen: int) -> tuple[Tensor, Tensor]:
    """Label sets (sets, classes) for the real images of `members` (images, seen classes), and the donor of each.

    A donor gives its own set, and one more for each unseen class. Every donor is then among both the positives and
    the negatives of an unseen class, so nothing about the donors can pass for that class. Beside the unseen class
    stand half of the donor's `findings` (the first classes), and other unseen ones as often as findings coincide.
    """
    donors = torch.randperm(len(members))[:_MOST_DONORS]
    own = members[donors]
    kept = (own.repeat(unseen, 1) / 2).bernoulli()
    kept[:, findings:] = 0
    companions = float((members.sum(1) - 1).mean()) / findings
    added = torch.eye(unseen).repeat_interleave(len(donors), 0).clamp(min=companions).bernoulli()
    sets = torch.cat([nn.functional.pad(own, (0, unseen)), torch.cat([kept, added], 1)])
    return sets, donors.repeat(1 + unseen)


def mixup(sets: Tensor, centroids: Tensor) -> Tensor:
    """Each set's centroids, mixed with Dirichlet weights."""
    weights = torch.distributions.Gamma(_CONCENTRATION, 1.0).sample(sets.shape) * sets
    return weights / weights.sum(1, keepdim=True) @ centroids


class Generator(nn.Module):
    """From a label set's mean centroid, and noise, to a specific part. Untrained, it returns that centroid."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = _perceptron(width + _NOISE, width)
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, mixed: Tensor) -> Tensor:
        return mixed + self.layers(torch.cat([mixed, torch.randn(len(mixed), _NOISE) / _NOISE**0.5], 1))


def wgan(sets: Tensor, centroids: Tensor, real: Tensor, members: Tensor, dictionaries: Dictionaries) -> Tensor:
    """A part for each of `sets`, from a generator that learns the `real` parts of the label sets `members`.

    The critic only ever meets seen classes. For the unseen ones the generator answers to the dictionaries.
    """
    width, rows = centroids.shape[1], batches(len(real), _BATCH)
    generator, critic = Generator(width), _perceptron(2 * width, 1)
    for_generator, for_critic = (
        torch.optim.Adam(network.parameters(), _RATE, betas=(0.5, 0.9), fused=True) for network in (generator, critic)
    )
    known, wanted = shares(members) @ centroids[: members.shape[1]], shares(sets) @ centroids
    for step in range(_GENERATOR_STEPS):
        for_generator.param_groups[0]["lr"] = _RATE * (1 - step / _GENERATOR_STEPS)
        for _ in range(_CRITIC_STEPS):
            batch = next(rows)
            descend(for_critic, critic_loss(critic, real[batch], generator(known[batch]).detach(), known[batch]))
        mixed = wanted[torch.randint(len(wanted), (_BATCH,))]
        adversarial = -critic(torch.cat([generator(known[batch]), known[batch]], 1)).mean()
        descend(for_generator, adversarial + dictionaries.loss(generator(centroids), generator(mixed), mixed))
    return generator(wanted).detach()


def critic_loss(critic: nn.Module, real: Tensor, fake: Tensor, condition: Tensor) -> Tensor:
    """The Wasserstein loss, with a penalty on gradients of other than unit length between real and fake parts."""
    between = real.lerp(fake, torch.rand(len(real), 1)).requires_grad_()
    scores = critic(torch.cat([torch.cat([real, fake, between]), condition.repeat(3, 1)], 1))
    of_real, of_fake, of_between = scores.chunk(3)
    (slope,) = torch.autograd.grad(of_between.sum(), between, create_graph=True)
    return of_fake.mean() - of_real.mean() + _GRADIENT_PENALTY * (slope.norm(dim=1) - 1).square().mean()


def _perceptron(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.LeakyReLU(0.2), nn.Linear(_HIDDEN, outputs))
