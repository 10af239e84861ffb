"""DINO's projection head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .vit import initialise_linear


class DinoHead(nn.Module):
    """An MLP to a unit vector, then its cosine with each prototype: a weight-normalised layer with gain 1."""

    def __init__(self, width: int, hidden: int, bottleneck: int, prototypes: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, bottleneck)
        )
        self.mlp.apply(initialise_linear)
        bound = bottleneck**-0.5  # nn.Linear's default, which DINO keeps for this layer
        self.prototypes = nn.Parameter(torch.empty(prototypes, bottleneck).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        """(…, width) to (…, prototypes)."""
        # Dividing the few outputs by the prototypes' lengths is cheaper than normalising the large matrix.
        return F.linear(F.normalize(self.mlp(x), dim=-1), self.prototypes) / self.prototypes.norm(dim=1)
