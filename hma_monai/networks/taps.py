"""Where an encoder's activations still lie over the image, and what each place there adds to a score."""

import math
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..core.errors import InputError
from .encoder import Encoder
from .library import LibraryEncoder
from .vit import VisionTransformer

M = TypeVar("M", bound=nn.Module)
_MOST_LEADING_TOKENS = 8  # CLS, distillation and registers
_LEAST_SIDE = 3
_SMOOTHING_CELLS, _SMOOTHING_SHARES = 1.25, (1 / 32, 1 / 9)
"""The Gaussian's σ in cells of the grid, and its limits as shares of the image's side."""


def frozen_twin(module: M) -> M:
    """A copy that shares the weights and asks no gradient of them. Hooks on it disturb no other thread."""
    shared: dict[int, Any] = {id(weight): nn.Parameter(weight.detach(), False) for weight in module.parameters()}
    return deepcopy(module, shared | {id(buffer): buffer for buffer in module.buffers()}).eval()


class Taps:
    """Hooks on a `frozen_twin` that keep one image's activations. Autograd records only what follows the first.

    A ViT is tapped at the inputs of the last two thirds of its blocks; any other network at its last map.
    """

    def __init__(self, network: Encoder, device: torch.device) -> None:
        self.activations: list[Tensor] = []
        self.depths: list[int] = []
        """For each of the `activations`, its place among the taps. Sampled passes repeat them."""
        self.side, self.covered, self.takes_pixels = 0, 1.0, False
        self.early = 0
        """How many of the taps are early ones. With none, the first is early and late at once."""
        if (blocks := _blocks(network)) and network.architecture:
            self.side = network.image_size // network.architecture.patch_size
            self.covered = self.side * network.architecture.patch_size / network.image_size
            self.early = len(blocks) // 6
            for depth, block in enumerate(blocks[len(blocks) // 3 :]):
                block.register_forward_pre_hook(partial(self._keep_input, depth))
        elif found := _last_map(network, device):
            found[0].register_forward_hook(partial(self._keep_output, found[1]))
        else:
            self.takes_pixels = True

    def begin(self, images: Tensor) -> Tensor:
        """Forget the last image, and return these as the network must be given them."""
        self.activations, self.depths = [], []
        return self._keep(0, images.clone()) if self.takes_pixels else images

    def evidence(self, gradients: Sequence[Tensor], size: int) -> Tensor:
        """(size, size), given a score's gradient for each of the `activations`.

        To first order, gradient × (activation − its mean over the image) is what each channel would cost the score if
        that place were ordinary. Its sum over channels at the late taps is weighted by the square of its length at
        the early ones, which says where anything is at stake, for the score or against.
        """
        losses, lengths = [], []
        for depth, activation, gradient in zip(self.depths, self.activations, gradients, strict=True):
            values = self.on_grid(activation.detach())
            costs = self.on_grid(gradient) * (values - values.mean((1, 2), keepdim=True))
            if depth >= self.early:
                losses.append(costs.sum(0))
            if depth < max(self.early, 1):
                lengths.append(costs.norm(dim=0))
        loss, length = (self.smoothed(torch.stack(parts).sum(0).cpu(), size) for parts in (losses, lengths))
        return loss.clamp(min=0) * (length / length.max().clamp(min=torch.finfo().tiny)) ** 2

    def on_grid(self, activation: Tensor) -> Tensor:
        """(channels, side, side), in fp32."""
        grid = _as_grid(activation.float(), self.side)
        assert grid is not None
        return grid

    def smoothed(self, cells: Tensor, size: int) -> Tensor:
        """(side, side) to (size, size). Pixels beyond a ViT's last whole patch get 0."""
        cell, pixels = self.covered / len(cells), (torch.arange(size)[:, None] + 0.5) / size
        sigma = min(max(_SMOOTHING_CELLS * cell, _SMOOTHING_SHARES[0]), _SMOOTHING_SHARES[1])
        weights = (-0.5 * ((pixels - (torch.arange(len(cells)) + 0.5) * cell) / sigma) ** 2).exp()
        weights *= (pixels < self.covered) / sigma  # so that the grids of an ensemble count alike
        return weights @ cells @ weights.T

    def _keep(self, depth: int, activation: Tensor) -> Tensor:
        self.activations.append(activation if activation.requires_grad else activation.requires_grad_())
        self.depths.append(depth)
        return activation

    def _keep_input(self, depth: int, _block: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._keep(depth, inputs[0])

    def _keep_output(self, shape: torch.Size, _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        """The module may also serve maps of other sizes, and the next layer may work in place."""
        return self._keep(0, output.clone()).clone() if output.shape == shape else output


def _blocks(network: Encoder) -> list[nn.Module]:
    if isinstance(network, LibraryEncoder) and network.vit:
        return [parts.block for parts in network.vit.blocks]
    return list(network.blocks) if isinstance(network, VisionTransformer) else []


def _as_grid(activation: Tensor, side: int = 0) -> Tensor | None:
    """(channels, side, side) of one image's map or tokens; None for anything else. A known `side` is not guessed."""
    if activation.ndim not in (3, 4) or len(activation) != 1:
        return None
    values = activation[0]
    if values.ndim == 3:
        values = values if values.shape[1] == values.shape[2] else values.permute(2, 0, 1)
        return values if values.shape[1] == values.shape[2] >= _LEAST_SIDE else None
    if not side and ((side := math.isqrt(len(values))) < _LEAST_SIDE or len(values) - side**2 > _MOST_LEADING_TOKENS):
        return None
    return values[-(side**2) :].T.unflatten(1, (side, side))


@torch.enable_grad()
def _last_map(network: Encoder, device: torch.device) -> tuple[nn.Module, torch.Size] | None:
    """The last module that gives a map on which the features depend, and the shape of its output."""
    outputs: list[tuple[nn.Module, Tensor]] = []

    def note(module: nn.Module, _inputs: Any, output: Any) -> Tensor | None:
        if not (isinstance(output, Tensor) and output.requires_grad):
            return None
        outputs.append((module, output))
        return output.clone()

    size, generator = network.image_size, torch.Generator().manual_seed(0)
    hooks = [module.register_forward_hook(note) for module in network.modules()]
    features = network.features(torch.rand(1, 3, size, size, generator=generator).to(device).requires_grad_())
    for hook in hooks:
        hook.remove()
    if not features.requires_grad:
        raise InputError(f"A heat map needs gradients, and the encoder ({network.describe()}) lets none through.")
    direction = torch.randn(features.shape, generator=generator).to(device)
    token_counts = {output.shape[1] for _, output in outputs if output.ndim == 3}
    for module, output in reversed(outputs):
        grid = _as_grid(output)
        if grid is None or (output.ndim == 4 and grid.shape[1] in token_counts):  # attention weights are square too
            continue
        (gradient,) = torch.autograd.grad(features, output, direction, retain_graph=True, materialize_grads=True)
        if (slopes := _as_grid(gradient)) is not None and slopes.any():  # a CLS token may be all that is read of it
            return module, output.shape
    return None
