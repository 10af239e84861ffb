"""Each step's images and random choices, as a pure function of the seed and the step.

Every rank draws for the whole batch and keeps its own rows. So neither the number of ranks nor the micro-batch size
changes what happens to an image, and a resumed run needs no saved generator.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ..core.distributed import my_share
from ..core.settings import Settings
from ..data.cache import Pixels
from ..networks.architecture import Architecture
from ..networks.masks import ForwardMasks, head_scale
from ..transforms.views import ViewParameters, ViewRecipe
from .mask_schedule import Mask, MaskRecipe, draw_masks
from .schedules import Schedule


class DropPath(Settings):
    drop_path: float = Field(0.1, ge=0, lt=1)
    """A ViT student's stochastic depth in the last block; it rises from 0 in the first."""

    def draw_branches(self, rng: np.random.Generator, images: int, depth: int, views: int) -> Tensor:
        """(images, depth, 2, views): 0 for a branch that is dropped, and for the others what makes up for those."""
        keep = 1 - np.linspace(0, self.drop_path, depth)[:, None, None]
        return torch.from_numpy((rng.random((images, depth, 2, views)) < keep) / keep).float()


class Draws(DropPath, ViewRecipe, MaskRecipe, Architecture):
    """What decides a step's views, head masks and dropped branches."""


class Stream(IntEnum):
    """Independent sources of randomness, so that using one never shifts another."""

    WEIGHTS, ORDER, MASKS, VIEWS, DROP_PATH, ATTENTION_NOISE, MONITOR, AUGMENTATION = range(8)

    def rng(self, seed: int, *position: int) -> np.random.Generator:
        return np.random.default_rng([seed, self, *position])

    def seed_torch(self, seed: int, *position: int) -> None:
        torch.manual_seed(int(self.rng(seed, *position).integers(2**63)))


@dataclass(frozen=True)
class Batch:
    images: Tensor
    """(batch, channels, side, side), as cached."""
    views: ViewParameters
    head_scale: Tensor
    """(depth, heads)"""
    branch_scale: Tensor
    """(batch, depth, 2, views)"""
    view_seeds: Tensor
    """(batch, views): for the config's own augmentations."""

    def __len__(self) -> int:
        return len(self.images)

    @property
    def masks(self) -> ForwardMasks:
        return ForwardMasks(self.head_scale, self.branch_scale.movedim(0, -1).contiguous())

    def split(self, size: int) -> Iterator["Batch"]:
        for start in range(0, len(self), size):
            rows = slice(start, start + size)
            yield Batch(
                self.images[rows],
                self.views.select(rows),
                self.head_scale,
                self.branch_scale[rows],
                self.view_seeds[rows],
            )

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(
            change(self.images),
            self.views.map(change),
            change(self.head_scale),
            change(self.branch_scale),
            self.view_seeds,
        )


class StepBatches:
    """`batches[step]` is this rank's part of that step."""

    def __init__(self, pixels: Pixels, settings: Draws, schedule: Schedule, group_size: int, seed: int) -> None:
        self.pixels, self.settings, self.schedule = pixels, settings, schedule
        self.group_size, self.seed = group_size, seed
        self.mine = my_share(schedule.batch_size, self.group_size)
        self.order = lru_cache(maxsize=2)(self._shuffle)
        self.masks = lru_cache(maxsize=4)(self._draw_masks)

    def __getitem__(self, step: int) -> Batch:
        settings, size, side = self.settings, self.schedule.batch_size, self.pixels.shape[-1]
        epoch, position = divmod(step, self.schedule.steps_per_epoch)
        rows, mine = self.order(epoch)[position * size : (position + 1) * size], self.mine
        views = settings.draw_views(Stream.VIEWS.rng(self.seed, step), self.pixels.aspects[rows], side, side)
        branches = settings.draw_branches(Stream.DROP_PATH.rng(self.seed, step), size, settings.depth, settings.views)
        seeds = Stream.AUGMENTATION.rng(self.seed, step).integers(2**31, size=(size, settings.views))
        return Batch(
            images=self.pixels[rows[mine]],
            views=views.select(mine),
            head_scale=head_scale(settings, self.masks(epoch)[position]),
            branch_scale=branches[mine],
            view_seeds=torch.from_numpy(seeds[mine]),
        )

    def _shuffle(self, epoch: int) -> np.ndarray:
        return Stream.ORDER.rng(self.seed, epoch).permutation(len(self.pixels))

    def _draw_masks(self, epoch: int) -> list[list[Mask]]:
        settings = self.settings
        rng, probability = (
            Stream.MASKS.rng(self.seed, epoch),
            settings.mask_probability_in(epoch, self.schedule.recipe.epochs),
        )
        return draw_masks(rng, settings, probability, self.schedule.steps_per_epoch, settings.mask_cap)
