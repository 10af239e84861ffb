"""Training an encoder and a linear layer towards a target for each image: what fine-tuning and distillation share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from ..core.definitions import blaming
from ..core.distributed import my_share, rank, sum_over_ranks
from ..core.errors import InputError
from ..data.cache import Pixels
from ..engines.execution import (
    Execution,
    ExecutionSettings,
    activation_bytes,
    equal_groups,
    plan_execution,
    require_a_group_for_each_rank,
)
from ..engines.gradients import Gradients
from ..networks.architecture import Architecture
from ..networks.encoder import Encoder
from ..networks.masks import NO_MASKS, ForwardMasks
from ..networks.precision import Arithmetic, Precision
from ..networks.state_dicts import load_strictly
from ..transforms.affine import AffineRecipe, affine_views
from ..transforms.augmentation import Augmentation
from ..transforms.filters import as_float
from .batches import DropPath, Epochs, Stream
from .mask_schedule import MaskRecipe
from .optimiser import DinoOptimiser
from .schedules import Schedule

_FULL_SIZE_SHARE = 0.25
Inferer = Callable[..., Tensor]


class SupervisedRecipe(DropPath, AffineRecipe, MaskRecipe):
    layer_decay: float = Field(0.85, gt=0, le=1)
    """Each block's learning rate as a share of the next block's."""
    head_rate_share: PositiveFloat = 0.25
    """The linear layer's learning rate as a share of the last block's."""
    frozen_share: float = Field(0.25, ge=0, lt=1)
    """The share of the encoder's blocks, counted from its input, that stay as they are: 3 of a ViT-S's 12."""
    early_scale: float = Field(0.65, gt=0, le=1)
    """The side of a ViT's views in the first three quarters of the steps, as a share of `image_size`."""
    norm_group: int = Field(16, ge=2)
    """Images among which the features are standardised in training. Ranks and micro-batches take whole groups."""


class LinearOnEncoder(nn.Module):
    """The layer reads features that are standardised within groups of images, as by BatchNorm.

    Medical images are so alike that a step moves all their features further than they lie apart. Without this, much
    of the gradient would go to undoing that. A group is never split, so ranks and micro-batches change no result.
    """

    def __init__(self, backbone: Encoder, weight: Tensor, bias: Tensor) -> None:
        """`weight` (outputs, features) and `bias` are for standardised features."""
        super().__init__()
        self.backbone, self.group_size = backbone, 2
        self.head = nn.ParameterDict({"weight": weight.clone(), "bias": bias.clone()})

    def forward(self, images: Tensor, masks: ForwardMasks = NO_MASKS) -> Tensor:
        features = self.backbone.features(images, masks).float()
        with torch.autocast(images.device.type, enabled=False):
            return self.read(features.unflatten(0, (-1, self.group_size))).flatten(0, 1)

    def read(self, features: Tensor) -> Tensor:
        """The outputs for (…, images, features), standardised among those images."""
        mean, scale = _moments(features)
        return F.linear((features - mean) / scale, self.head["weight"], self.head["bias"])

    @torch.no_grad()
    def write(self, layer: nn.Linear, features: Tensor) -> None:
        """Make `layer` give as many of the first outputs as it has, for any raw features, standardised as these are."""
        (mean, scale), outputs = _moments(features), layer.out_features
        layer.weight.copy_(self.head["weight"][:outputs] / scale)
        layer.bias.copy_(self.head["bias"][:outputs] - layer.weight.double() @ mean[0].double())


def standardised_layer(layer: nn.Linear, features: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias that give, once `features` are standardised, what `layer` gives for them as they are."""
    mean, scale = _moments(features)
    return layer.weight * scale, layer(mean[0])


def _moments(features: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(features, -2, correction=0, keepdim=True)
    return mean, (variance + 1e-3 * variance.mean(-1, keepdim=True) + 1e-12).sqrt()


@dataclass(frozen=True, kw_only=True)
class Supervision:
    pixels: Pixels
    targets: Tensor
    """(images, outputs), on the device; NaN for unknown."""
    loss: Callable[[Tensor, Tensor], Tensor]
    """Of outputs and targets, both (groups, images, outputs), element by element; 0 where the target is unknown."""
    masked: Architecture | None = None
    """The encoder's shape with HMA's attention, if its heads are to be masked."""
    augmentation: Augmentation | None = None
    inferer: Inferer | None = None


@dataclass(frozen=True)
class SupervisedBatch:
    rows: Tensor
    """Of the whole batch. The rest is this rank's part."""
    images: Tensor
    maps: Tensor
    gamma: Tensor
    view_seeds: Tensor
    head_scale: Tensor | None
    """(depth, heads), if heads are masked."""
    branch_scale: Tensor | None
    """(images, depth, 2), for a ViT."""

    def masks(self, rows: slice, device: torch.device) -> ForwardMasks:
        heads, branches = self.head_scale, self.branch_scale
        return ForwardMasks(
            None if heads is None else heads.to(device),
            None if branches is None else branches[rows].movedim(0, -1).contiguous().to(device),
        )

    def __len__(self) -> int:
        return len(self.images)


class SupervisedStep:
    """As in DINO, a step's images and random choices follow from the seed and its number, whatever the ranks."""

    statistics = ("loss", "gradient_norm")

    def __init__(
        self,
        network: LinearOnEncoder,
        supervision: Supervision,
        recipe: SupervisedRecipe,
        schedule: Schedule,
        seed: int,
    ) -> None:
        if schedule.batch_size == 1 < schedule.images:
            raise InputError("The features are standardised within a batch, so 'batch_size' must be at least 2.")
        network.group_size = equal_groups(schedule.batch_size, recipe.norm_group, "norm_group")
        require_a_group_for_each_rank(schedule.batch_size, network.group_size, "norm_group")
        self.network, self.supervision, self.recipe = network, supervision, recipe
        self.schedule, self.seed, self.mine = schedule, seed, my_share(schedule.batch_size, network.group_size)
        self.epochs = Epochs(schedule, recipe, supervision.masked, seed)
        shares = layer_shares(network.backbone, recipe)
        self._frozen = [parameter for parameter, share in shares.items() if parameter.requires_grad and not share]
        for parameter in self._frozen:
            parameter.requires_grad_(False)
        head = dict.fromkeys(network.head.parameters(), recipe.head_rate_share)
        self.optimiser = DinoOptimiser(network, schedule, shares | head)

    def plan(self, settings: ExecutionSettings, precision: Precision) -> None:
        """Settle how the steps are computed. This comes before the first of them."""
        device, size = self.supervision.targets.device, self.network.backbone.image_size

        backbone, channels = self.network.backbone.train(), self.supervision.pixels.shape[0]

        def forward(images: int) -> None:
            with Arithmetic(precision, device)():
                backbone.features(torch.zeros(images, channels, size, size, device=device))

        needs = len(range(self.schedule.batch_size)[self.mine]), activation_bytes(forward, device)
        execution = plan_execution(settings, device, precision, *needs, self.network.group_size)
        self.gradients = Gradients(self.network.parameters(), replace(execution, group_key="norm_group"))
        self._compiled = execution.compiled(self.network)

    def batch(self, step: int) -> SupervisedBatch:
        size, mine, rows = self.schedule.batch_size, self.mine, self.epochs.rows(step)
        maps, gamma = self.recipe.draw_affine(Stream.VIEWS.rng(self.seed, step), size)
        seeds = torch.from_numpy(Stream.AUGMENTATION.rng(self.seed, step).integers(2**31, size=size))
        heads, branches = self.epochs.head_scale(step) if self.supervision.masked else None, None
        if (vit := self.network.backbone.architecture) and self.recipe.drop_path:
            rng = Stream.DROP_PATH.rng(self.seed, step)
            branches = self.recipe.draw_branches(rng, size, vit.depth, 1)[mine, ..., 0]
        images = self.supervision.pixels[rows[mine]]
        return SupervisedBatch(torch.from_numpy(rows), images, maps[mine], gamma[mine], seeds[mine], heads, branches)

    def view_size(self, step: int) -> int:
        """Small views cost a ViT a fraction of the time, and the last steps accustom it to its own size again."""
        shape, size = self.network.backbone.architecture, self.network.backbone.image_size
        if shape is None or self.recipe.early_scale == 1 or step + 1 > (1 - _FULL_SIZE_SHARE) * self.schedule.steps:
            return size
        return shape.patch_size * max(1, round(self.recipe.early_scale * size / shape.patch_size))

    def __call__(self, step: int, batch: SupervisedBatch, after_micro_batch: Callable[[], None]) -> Tensor:
        """Learn from this rank's `batch`, and return the `statistics` of all ranks', without waiting for the device."""
        supervision, device = self.supervision, self.gradients.execution.device
        images, maps, gamma, rows = (part.to(device) for part in (batch.images, batch.maps, batch.gamma, batch.rows))
        views = affine_views(as_float(images), maps, gamma, self.view_size(step))
        if supervision.augmentation:
            views = supervision.augmentation(views, batch.view_seeds)
        targets = supervision.targets[rows]
        known = targets.isfinite().sum().clamp(min=1)

        def backpropagate(execution: Execution) -> Tensor:
            Stream.ATTENTION_NOISE.seed_torch(self.seed, step, rank())
            total, size = torch.zeros((), device=device), execution.micro_batch_size
            for part in (slice(start, start + size) for start in range(0, len(views), size)):
                pair = self._outputs(views[part], batch.masks(part, device), execution), targets[self.mine][part]
                loss = supervision.loss(*(each.unflatten(0, (-1, execution.group_size)) for each in pair)).sum() / known
                self.gradients.add(loss)
                total = total + loss.detach()
                after_micro_batch()
            return total

        loss = sum_over_ranks(self.gradients.gather(backpropagate))
        return torch.stack([loss, self.optimiser.step(self.gradients, step)])

    def release(self) -> None:
        """Leave the network as any other is: in eval mode, without gradients, and with nothing frozen."""
        self.network.eval().zero_grad()
        for parameter in self._frozen:
            parameter.requires_grad_(True)

    def epoch_facts(self, epoch: int) -> dict[str, Any]:
        """For the log of `epoch`, counting from 0."""
        last = (epoch + 1) * self.schedule.steps_per_epoch - 1
        return {"learning_rate": self.schedule.learning_rate(last), **self.epochs.mask_facts(epoch)}

    def state_dict(self) -> dict[str, Any]:
        return {"student": self.network.state_dict(), **self.optimiser.checkpoint(self.gradients)}

    def restore(self, checkpoint: Mapping[str, Any], path: Path) -> None:
        load_strictly(self.network, checkpoint["student"], path)
        self.optimiser.restore(self.gradients, checkpoint)

    def _outputs(self, views: Tensor, masks: ForwardMasks, execution: Execution) -> Tensor:
        network, inferer = self._compiled if execution.compile else self.network, self.supervision.inferer
        self.network.train()
        if execution.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with self.gradients.arithmetic(plain=execution.compile):
            if inferer is None:
                return network(views, masks)

            def run(images: Tensor) -> Tensor:
                """An inferer may put several versions of the views into one batch."""
                if (branches := masks.branch_scale) is not None:
                    branches = branches.repeat(1, 1, len(images) // len(views))
                return network(images, masks._replace(branch_scale=branches))

            with blaming("train#inferer"):
                return inferer(views, run)


def layer_shares(encoder: Encoder, recipe: SupervisedRecipe) -> dict[nn.Parameter, float]:
    """Each parameter's share of the learning rate; 0 if it is frozen.

    The first of the encoder's layers is its embedding or stem, which is frozen with any block. The last follows the
    blocks, and learns at the last block's rate.
    """
    layers = encoder.layers()
    blocks = int(np.floor(recipe.frozen_share * max(len(layers) - 2, 0) + 1e-9))
    return {
        parameter: 0.0 if blocks and place <= blocks else recipe.layer_decay ** max(len(layers) - 2 - place, 0)
        for place, layer in enumerate(layers)
        for parameter in layer
    }
