"""Each class's centroid: measured for the seen classes, and placed by the two dictionaries for the unseen.

Classes are in one order throughout: the seen, then the unseen.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from ..classifier.pca import thinned
from ..core.settings import Settings
from ..networks.knn import knn_probabilities
from .optimising import cosines, minimise

NEIGHBOURS = 10
_TEXT_TEMPERATURE = 0.1
_STEPS, _RATE = 60, 0.05


class DictionarySettings(Settings):
    dict_text_weight: NonNegativeFloat = 0.1
    """λ4: a generated unseen class has the cosines of Dict_Text with the other classes. The paper's is 1."""
    dict_spe_weight: NonNegativeFloat = 1.1
    """λ5: generated seen classes keep the cosines of Dict_Spe."""
    synthesis_weight: NonNegativeFloat = 1.1
    """λ6, on L_ML-Syn: what is generated stays near the mixture of centroids that it stands for."""


def aggregate(specific: Tensor) -> Tensor:
    """Graph aggregation: each row becomes the mean of its nearest rows by cosine, itself among them."""
    bank = thinned(specific)
    return knn_probabilities(specific, bank, bank, NEIGHBOURS, temperature=torch.inf)


def text_weights(similarities: Tensor) -> Tensor:
    """(unseen, seen) cosines from Dict_Text, to weights that sum to one for each unseen class."""
    return (similarities / _TEXT_TEMPERATURE).softmax(1)


@dataclass(frozen=True, eq=False)
class Dictionaries:
    """Centroids are taken from their mean and in units of their mean length, as the embeddings are centred too."""

    seen: Tensor
    """(seen, width): the measured centroids."""
    text: Tensor
    """Dict_Text: (classes, classes)."""
    settings: DictionarySettings

    @cached_property
    def specific(self) -> Tensor:
        """Dict_Spe: (seen, seen)."""
        return cosines(self.seen, self.seen)

    def loss(self, centroids: Tensor, generated: Tensor, mixed: Tensor) -> Tensor:
        """The weighted gaps of generated `centroids` to both dictionaries, and of `generated` parts to `mixed` ones."""
        found, seen = cosines(centroids, centroids), len(self.seen)
        return (
            self.settings.dict_text_weight * _gap(found[seen:], self.text[seen:])
            + self.settings.dict_spe_weight * _gap(found[:seen, :seen], self.specific)
            + self.settings.synthesis_weight * _gap(generated, mixed)
        )

    def all_centroids(self, findings: int) -> Tensor:
        """(classes, width). An unseen one starts as the seen findings weighted by text similarity; all are refined.

        The `findings` are the first classes. No Finding is left out of the start, however like a finding's its text is.
        Centroids stay mixtures of the measured centroids, since the decoder knows no other directions.
        """
        seen = len(self.seen)
        guesses = F.pad(text_weights(self.text[seen:, :findings]), (0, seen - findings))
        mixture = torch.cat([torch.eye(seen), guesses]).requires_grad_()
        start = mixture.detach() @ self.seen

        def centroids() -> Tensor:
            # Only directions change, so a text that singles out no finding stays near the average one.
            return F.normalize(mixture @ self.seen) * start.norm(dim=1, keepdim=True)

        minimise(lambda: self.loss(now := centroids(), now, start), [mixture], _STEPS, _RATE)
        return centroids().detach()


def _gap(first: Tensor, second: Tensor) -> Tensor:
    """The mean squared distance between their rows."""
    return (first - second).square().sum(1).mean()
