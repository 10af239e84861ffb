"""Where in an encoder its activations still lie over the image, and what each place there adds to a score."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..core.errors import InputError
from .encoder import Encoder

M = TypeVar("M", bound=nn.Module)
_MOST_LEADING_TOKENS = 8  # CLS, distillation and registers
_LEAST_SIDE = 3


def frozen_twin(module: M) -> M:
    """A copy that shares the weights and asks no gradient of them. Hooks on it disturb no other thread."""
    shared: dict[int, Any] = {id(weight): nn.Parameter(weight.detach(), False) for weight in module.parameters()}
    return deepcopy(module, shared | {id(buffer): buffer for buffer in module.buffers()}).eval()


def as_grid(activation: Tensor) -> Tensor | None:
    """(channels, side, side) of one image's map or tokens; None for anything else."""
    if activation.ndim not in (3, 4) or len(activation) != 1:
        return None
    values = activation[0]
    if values.ndim == 3:
        values = values if values.shape[1] == values.shape[2] else values.permute(2, 0, 1)
        return values if values.shape[1] == values.shape[2] >= _LEAST_SIDE else None
    side = math.isqrt(len(values))
    is_grid = side >= _LEAST_SIDE and len(values) - side**2 <= _MOST_LEADING_TOKENS
    return values[-(side**2) :].T.unflatten(1, (side, side)) if is_grid else None


class Taps:
    """Hooks on a `frozen_twin`, which keep each pass's activations. Autograd records only what follows them."""

    def __init__(self, network: Encoder) -> None:
        self.network = network
        self.activations: list[Tensor] = []
        _last_map(network).register_forward_hook(self._keep, prepend=True)

    def _keep(self, _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        self.activations.append(output if output.requires_grad else output.detach().requires_grad_())
        return self.activations[-1].clone()  # the next layer may work in place

    def contributions(self, activations: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
        """(side, side)"""
        grids = [as_grid(a.detach().float() * g.float()) for a, g in zip(activations, gradients, strict=True)]
        return torch.stack([grid.sum(0) for grid in grids if grid is not None]).sum(0)


def _last_map(network: Encoder) -> nn.Module:
    """The last module that gives a map on which the features depend."""
    outputs: list[tuple[nn.Module, Tensor]] = []

    def note(module: nn.Module, _inputs: Any, output: Any) -> Tensor | None:
        if not (isinstance(output, Tensor) and output.requires_grad):
            return None
        outputs.append((module, output))
        return output.clone()

    hooks = [module.register_forward_hook(note, prepend=True) for module in network.modules()]
    image = torch.rand(network.example_input()[:1].shape, generator=torch.Generator().manual_seed(0))
    with torch.enable_grad():
        features = network.features(image.to(network.example_input().device).requires_grad_())
        score = features.square().mul(torch.arange(features.shape[1], device=features.device)).sum()
    for hook in hooks:
        hook.remove()
    token_counts = {output.shape[1] for _, output in outputs if output.ndim == 3}
    for module, output in reversed(outputs):
        grid = as_grid(output)
        if grid is not None and not (output.ndim == 4 and grid.shape[1] in token_counts):
            (gradient,) = torch.autograd.grad(score, output, retain_graph=True, allow_unused=True)
            if gradient is not None and as_grid(gradient).any():  # type: ignore[union-attr]
                return module
    raise InputError(f"{network.describe()} has no map.")
