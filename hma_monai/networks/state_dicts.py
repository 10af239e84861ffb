"""Loading and identifying a network's weights, wherever they came from."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from ..core.errors import InputError


def load_strictly(network: nn.Module, weights: Mapping[str, Tensor], source: str | Path) -> None:
    """`load_state_dict`, with a missing, extra, misshapen or non-finite tensor as an `InputError`."""
    expected = network.state_dict()
    problems = [f"{name} is missing" for name in expected if name not in weights]
    for name, tensor in weights.items():
        if name not in expected:
            problems.append(f"{name} has no place in the network")
        elif tensor.shape != expected[name].shape:
            problems.append(f"{name} is {tuple(tensor.shape)}, not {tuple(expected[name].shape)}")
        elif name.endswith(("weight", "bias")) and not tensor.isfinite().all():
            problems.append(f"{name} holds NaN or infinity")
    if problems:
        more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
        raise InputError(f"The weights in {source} do not fit the network: {'; '.join(problems[:4])}{more}.")
    network.load_state_dict(weights)


def weights_hash(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].detach().cpu().float().contiguous().numpy().data)
    return digest.hexdigest()
