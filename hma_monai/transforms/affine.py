"""Mild views, which keep an image's findings and its sides: a random crop, rotation and gamma."""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from ..core.settings import Settings


class AffineRecipe(Settings):
    crop_area: float = Field(0.7, gt=0, le=1)
    """The least share of the picture in a training view's random crop; 1 for no cropping."""
    rotation_degrees: float = Field(10.0, ge=0, le=180)
    """The greatest rotation of a training view, in either direction."""
    log_gamma: NonNegativeFloat = 0.3
    """A training view's pixels are raised to a power whose logarithm is at most this far from 0."""

    def draw_affine(self, rng: np.random.Generator, images: int) -> tuple[Tensor, Tensor]:
        """Each image's map (images, 2, 3) from its view's coordinates in [-1, 1] to its own, and its gamma."""
        side = np.sqrt(rng.uniform(self.crop_area, 1, images))
        angle, right, down, gamma = rng.uniform(-1, 1, (4, images))
        angle *= np.radians(self.rotation_degrees)
        cos, sin = side * np.cos(angle), side * np.sin(angle)
        maps = np.stack([cos, -sin, right * (1 - side), sin, cos, down * (1 - side)], 1).reshape(-1, 2, 3)
        return torch.from_numpy(maps).float(), torch.from_numpy(np.exp(self.log_gamma * gamma)).float()


def affine_views(images: Tensor, maps: Tensor, gamma: Tensor, size: int) -> Tensor:
    """(batch, channels, size, size), from float `images`. What lies outside an image is black."""
    grid = F.affine_grid(maps, [len(images), 1, size, size], align_corners=False)
    views = F.grid_sample(images, grid, align_corners=False)
    return (views.abs() ** gamma[:, None, None, None]).copysign(views)  # a user's own pixels may be negative
