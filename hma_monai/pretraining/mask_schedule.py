"""Hierarchical-Masked-Attention: which heads of the student are masked at which step (the thesis's Algorithm 1)."""

import math
from collections import Counter

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from ..core.settings import Settings
from ..networks.architecture import Architecture

Mask = tuple[int, ...]
"""The masked heads; empty if none is."""
_THESIS_DECAY = 0.005


class MaskRecipe(Settings):
    mask_probability: NonNegativeFloat | None = None
    """HMA's h_p in the first epoch, which may exceed 1; by default max(0.5, 0.005 · `epochs`)."""
    mask_decay: NonNegativeFloat | None = None
    """How far h_p falls after each epoch: 0.005 if h_p is given, otherwise such that it ends at zero."""
    mask_cap: PositiveInt | None = None
    """HMA's T: uses of one set of heads in an epoch, before any set is used more. By default an even share."""

    def mask_probability_in(self, epoch: int, epochs: int) -> float:
        """h_p in `epoch`, counting from 0."""
        start, decay = self.mask_probability, _THESIS_DECAY
        if start is None:
            start = max(0.5, _THESIS_DECAY * epochs)
            decay = start / epochs
        return max(start - epoch * (decay if self.mask_decay is None else self.mask_decay), 0.0)


def draw_masks(
    rng: np.random.Generator, architecture: Architecture, probability: float, steps: int, cap: int | None = None
) -> list[list[Mask]]:
    """One epoch's masks. Each step has one for the whole network or, with `mask_per_block`, one for each block."""
    draws = architecture.depth if architecture.mask_per_block else 1
    if architecture.attention != "hma":
        return [[()] * draws] * steps
    sets = math.comb(architecture.heads, architecture.masked_heads)
    cap = cap or math.ceil(min(probability, 1) * steps / sets)
    pools = [_Pool(architecture.heads, architecture.masked_heads, cap) for _ in range(draws)]
    return [[pool.take(rng) if rng.random() < probability else () for pool in pools] for _ in range(steps)]


class _Pool:
    """Every set of `masked` heads, `cap` times over. The sets are never listed: 32 heads can have 600 million."""

    def __init__(self, heads: int, masked: int, cap: int) -> None:
        self.heads, self.masked, self.cap = heads, masked, cap
        self.used: Counter[Mask] = Counter()

    def take(self, rng: np.random.Generator) -> Mask:
        if self.used.total() == self.cap * math.comb(self.heads, self.masked):
            self.used.clear()
        while True:
            mask = tuple(sorted(rng.permutation(self.heads)[: self.masked].tolist()))
            if self.used[mask] < self.cap:
                self.used[mask] += 1
                return mask
