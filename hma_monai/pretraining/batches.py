"""Each step's images and random choices, as a pure function of the seed and the step.

Every rank draws for the whole batch and keeps its own rows. So neither the number of ranks nor the micro-batch size
changes what happens to an image, and a resumed run needs no saved generator.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any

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
        for rows in (slice(start, start + size) for start in range(0, len(self), size)):
            views, branches = self.views.select(rows), self.branch_scale[rows]
            yield Batch(self.images[rows], views, self.head_scale, branches, self.view_seeds[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        images, heads, branches = map(change, (self.images, self.head_scale, self.branch_scale))
        return Batch(images, self.views.map(change), heads, branches, self.view_seeds)


class Epochs:
    """Each epoch's order of images and, for a network of this `shape`, its head masks."""

    def __init__(self, schedule: Schedule, recipe: MaskRecipe, shape: Architecture | None, seed: int) -> None:
        self.schedule, self.recipe, self.shape, self.seed = schedule, recipe, shape, seed
        self._order = lru_cache(maxsize=2)(lambda epoch: Stream.ORDER.rng(seed, epoch).permutation(schedule.images))
        self._masks = lru_cache(maxsize=4)(self._draw_masks)

    def rows(self, step: int) -> np.ndarray:
        """The images of the whole batch."""
        (epoch, position), size = divmod(step, self.schedule.steps_per_epoch), self.schedule.batch_size
        return self._order(epoch)[position * size : (position + 1) * size]

    def head_scale(self, step: int) -> Tensor:
        assert self.shape is not None
        epoch, position = divmod(step, self.schedule.steps_per_epoch)
        return head_scale(self.shape, self._masks(epoch)[position])

    def mask_facts(self, epoch: int) -> dict[str, Any]:
        """What the log says of an epoch's masks; nothing without HMA."""
        if self.shape is None or self.shape.attention != "hma":
            return {}
        masked = [head for step in self._masks(epoch) for mask in step for head in mask]
        counts = [masked.count(head) for head in range(self.shape.heads)]
        return {"mask_probability": self._probability(epoch), "masks_per_head": counts}

    def _probability(self, epoch: int) -> float:
        return self.recipe.mask_probability_in(epoch, self.schedule.recipe.epochs)

    def _draw_masks(self, epoch: int) -> list[list[Mask]]:
        assert self.shape is not None
        rng, steps = Stream.MASKS.rng(self.seed, epoch), self.schedule.steps_per_epoch
        return draw_masks(rng, self.shape, self._probability(epoch), steps, self.recipe.mask_cap)


class StepBatches:
    """`batches[step]` is this rank's part of that step."""

    def __init__(self, pixels: Pixels, settings: Draws, schedule: Schedule, group_size: int, seed: int) -> None:
        self.pixels, self.settings, self.group_size, self.seed = pixels, settings, group_size, seed
        self.mine = my_share(schedule.batch_size, group_size)
        self.epochs = Epochs(schedule, settings, settings, seed)

    def __getitem__(self, step: int) -> Batch:
        settings, rows, mine = self.settings, self.epochs.rows(step), self.mine
        size, side = len(rows), self.pixels.shape[-1]
        views = settings.draw_views(Stream.VIEWS.rng(self.seed, step), self.pixels.aspects[rows], side, side)
        branches = settings.draw_branches(Stream.DROP_PATH.rng(self.seed, step), size, settings.depth, settings.views)
        seeds = Stream.AUGMENTATION.rng(self.seed, step).integers(2**31, size=(size, settings.views))
        return Batch(
            images=self.pixels[rows[mine]],
            views=views.select(mine),
            head_scale=self.epochs.head_scale(step),
            branch_scale=branches[mine],
            view_seeds=torch.from_numpy(seeds[mine]),
        )
