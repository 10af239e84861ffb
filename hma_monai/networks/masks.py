"""The random choices of one forward pass. The caller makes them, so that each can be repeated."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .architecture import Architecture

SAMPLED_AT_PREDICTION = frozenset({"mc_dropout", "gumbel", "gumbel_centroids"})
"""The variants whose prediction is by definition a mean over sampled passes. HMA's masks are an extra."""


class ForwardMasks(NamedTuple):
    head_scale: Tensor | None = None
    """(depth, heads): multiplies each head's output; 0 masks the head."""
    branch_scale: Tensor | None = None
    """(depth, 2, batch): multiplies each sample's attention and MLP branch; 0 drops the branch."""
    seed: int | None = None
    """In eval mode, seeds dropout and Gumbel noise; without it they are off."""


NO_MASKS = ForwardMasks()


def head_scale(architecture: Architecture, masks: Sequence[Sequence[int]]) -> Tensor:
    """(depth, heads) multipliers for the heads to mask: one set for all blocks, or a set per block."""
    scale = torch.ones(len(masks), architecture.heads)
    for row, masked in zip(scale, masks, strict=True):
        if architecture.rescale_heads:
            row *= architecture.heads / (architecture.heads - len(masked))
        row[list(masked)] = 0
    return scale.expand(architecture.depth, -1).contiguous()


def prediction_masks(architecture: Architecture, passes: int, seed: int = 0) -> list[ForwardMasks]:
    """Up to `passes` sampled networks: dropout or Gumbel noise where the variant has it, otherwise head masks.

    A pass is the same network for every image, so an image's result does not depend on its batch or rank.
    If there are no more head masks than `passes`, each is used once.
    """
    rng = np.random.default_rng(seed)
    if architecture.attention in SAMPLED_AT_PREDICTION:
        return [ForwardMasks(seed=int(drawn)) for drawn in rng.integers(2**31, size=passes)]
    heads, masked = architecture.heads, architecture.masked_heads
    if not architecture.mask_per_block and math.comb(heads, masked) <= passes:
        return [ForwardMasks(head_scale(architecture, [mask])) for mask in combinations(range(heads), masked)]
    draws = architecture.depth if architecture.mask_per_block else 1
    drawn = ([rng.choice(heads, masked, replace=False).tolist() for _ in range(draws)] for _ in range(passes))
    return [ForwardMasks(head_scale(architecture, masks)) for masks in drawn]


def is_eager_cpu(tensor: Tensor) -> bool:
    """Here it pays to skip work and to choose kernels by hand. A GPU or a compiler gains more from fixed shapes."""
    return tensor.device.type == "cpu" and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
