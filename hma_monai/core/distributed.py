"""Ranks, and the device of each. Everything here also works, trivially, in a single process."""

import atexit
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .devices import usable_device
from .errors import InputError
from .heartbeat import start_heartbeat

T = TypeVar("T")
# The other ranks wait while one decodes a large data set. A dead or frozen rank is the heartbeat's to notice.
_PATIENCE = timedelta(hours=6)


def select_device(name: str = "auto") -> torch.device:
    """The device of this process. Under torchrun this also joins the other ranks: NCCL on CUDA, gloo on CPU."""
    device = usable_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched() and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
        atexit.register(dist.destroy_process_group)
        start_heartbeat()
    return device


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def my_share(count: int, unit: int = 1) -> slice:
    """This rank's part of `count` items. The parts are in rank order, unpadded, and differ by at most one `unit`."""
    start, stop = (unit * (count // unit * place // world_size()) for place in (rank(), rank() + 1))
    return slice(start, stop)


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    """Sum `tensor` in place over all ranks."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_main_rank(work: Callable[[], T]) -> T:
    """Do `work` on rank 0 while the others wait. All ranks get its result, or raise its `InputError`."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [work()]
        except InputError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], InputError):
        raise outcome[0]
    return outcome[0]


def say(message: str) -> None:
    """Tell the user something, once however many ranks there are, without breaking a progress bar."""
    from tqdm import tqdm

    if rank() == 0:
        tqdm.write(message)
