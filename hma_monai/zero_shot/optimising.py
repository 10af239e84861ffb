"""What the small networks of this stage share. They are so small that they train on the CPU."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within this, torch's random numbers depend on `seed` alone. The caller's are left as they were."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


def batches(rows: int, size: int) -> Iterator[Tensor]:
    """Row numbers without end, shuffled for each epoch. An epoch's batches are of nearly equal size."""
    while True:
        yield from torch.randperm(rows).tensor_split(-(-rows // size))


def minimise(loss: Callable[[], Tensor], parameters: Iterable[Tensor], steps: int, rate: float) -> None:
    """Adam, with a rate that falls to zero."""
    optimiser = torch.optim.Adam(parameters, rate, fused=True)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = rate * (1 - step / steps)
        descend(optimiser, loss())


def descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def cosines(first: Tensor, second: Tensor) -> Tensor:
    """(rows of first, rows of second)."""
    return F.normalize(first, dim=1) @ F.normalize(second, dim=1).T


def shares(members: Tensor) -> Tensor:
    """Each row of zeros and ones over its sum, so that a product with it takes a mean. An empty row stays empty."""
    return members / members.sum(1, keepdim=True).clamp(min=1)
