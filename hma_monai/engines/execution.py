"""How a step is computed on the device at hand. Nothing here changes the mathematics."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ..core.distributed import say, world_size
from ..core.errors import InputError
from ..core.memory import keep_freed_memory
from ..networks.precision import Precision, PrecisionSettings

_CPU_ACTIVATION_BYTES = {"fp32": 0.6e9, "bf16": 0.3e9, "fp16": 0.3e9}
"""This gives the thesis's ViT-S micro-batches of 2. Larger ones take more memory and gain little speed."""
_USABLE_GPU_SHARE = 0.6


class MicroBatchSettings(PrecisionSettings):
    micro_batch_size: PositiveInt | None = None
    """Images that a rank trains on at once; by default what fits the device. It shrinks if a GPU runs out of memory."""


class ExecutionSettings(MicroBatchSettings):
    compile: bool | None = None
    """Use `torch.compile`; by default on a GPU only. Where that cannot work, the run goes on without it."""
    cuda_graphs: bool = False
    """Replay the compiled step as a CUDA graph, which may help when micro-batches are small."""


@dataclass(frozen=True, kw_only=True)
class Execution:
    device: torch.device
    precision: Precision
    compile: bool
    cuda_graphs: bool
    micro_batch_size: int
    group_size: int
    """A micro-batch is a whole number of groups of this many images."""
    group_key: str = "contrast_group"
    """The key that sets `group_size`."""
    is_oversized: bool
    """Whether one group is more than the user asked for, or than the memory is likely to hold."""

    def compiled(self, network: nn.Module) -> Callable[..., Any]:
        """`network`, which is compiled at its first call if that is asked for."""
        if not self.compile:
            return network
        torch.compiler.reset()  # torch keeps only eight graphs of a function, and a study trains more networks
        mode = "reduce-overhead" if self.cuda_graphs else None
        return torch.compile(network, fullgraph=True, dynamic=False, mode=mode)

    def with_smaller_micro_batches(self) -> Self:
        """After running out of memory."""
        if self.micro_batch_size <= self.group_size:
            remedy = f"a smaller --{self.group_key}" if self.group_size > 1 else "a smaller --image_size or encoder"
            raise InputError(f"{self.device} cannot hold {self.group_size} image(s). Start a run with {remedy}.")
        size = self.micro_batch_size // self.group_size // 2 * self.group_size
        say(f"{self.device} ran out of memory. Going on in micro-batches of {size}; the batch stays as it is.")
        return replace(self, micro_batch_size=size)


def equal_groups(batch_size: int, wanted: int, key: str) -> int:
    """The size of the groups that a batch is cut into: `wanted`, which the `key` gave, or a size near it that fits."""
    for size in range(wanted, (wanted - 1) // 2, -1):
        if size > 1 and batch_size % size == 0:
            return size
    if batch_size < 2 * wanted:
        return batch_size
    raise InputError(
        f"A batch of {batch_size} images cannot be cut into equal groups of about '{key}' ({wanted}). "
        f"Try --batch_size {batch_size // wanted * wanted}."
    )


def require_a_group_for_each_rank(batch_size: int, group_size: int, key: str) -> None:
    if batch_size < group_size * world_size():
        other_way = f", or a smaller --{key} than {group_size}" if group_size > 1 else ""
        raise InputError(
            f"A batch of {batch_size} images cannot be shared by {world_size()} ranks. Use fewer ranks{other_way}."
        )


def plan_execution(
    settings: ExecutionSettings,
    device: torch.device,
    precision: Precision,
    images: int,
    bytes_per_image: float,
    group_size: int = 1,
) -> Execution:
    """Settle the defaults for a rank that has `images` in each step."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()  # or what an earlier run in this process has freed would count as taken
    else:
        keep_freed_memory()
    budget = _USABLE_GPU_SHARE * torch.cuda.mem_get_info(device)[0] if on_gpu else _CPU_ACTIVATION_BYTES[precision]
    wanted = max(1, min(images, settings.micro_batch_size or int(budget / bytes_per_image)))
    most, groups = max(1, wanted // group_size), images // group_size
    # Equal micro-batches have one shape, and so compile once.
    even = next((size for size in range(most, most // 2, -1) if groups % size == 0), most)
    return Execution(
        device=device,
        precision=precision,
        compile=on_gpu if settings.compile is None else settings.compile,
        cuda_graphs=on_gpu and settings.cuda_graphs,
        micro_batch_size=group_size * (most if settings.micro_batch_size else even),
        group_size=group_size,
        is_oversized=group_size > wanted,
    )


def activation_bytes(forward: Callable[[int], object], device: torch.device) -> float:
    """What one more image adds to the memory that `forward(images)` keeps for its backward pass."""

    def kept(images: int) -> int:
        sizes: dict[int, int] = {}
        held: list[Tensor] = []  # or a later tensor could take an earlier one's address

        def note(tensor: Tensor) -> None:
            base = tensor if tensor._base is None else tensor._base
            sizes[id(base)] = 0 if isinstance(base, nn.Parameter) else base.nbytes
            held.append(base)

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
            forward(images)
        held.clear()  # their graph refers to `note`, in a cycle that Python cannot collect
        return sum(sizes.values())

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return max(kept(2) - kept(1), 1)
