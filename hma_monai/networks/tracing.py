"""TorchScript for networks that its compiler cannot read."""

import warnings

import torch
from torch import Tensor, nn


class Traceable(nn.Module):
    """MONAI's `ckpt_export` and the model zoo call `torch.jit.script`. For these modules that gives a trace."""

    def example_input(self) -> Tensor:
        """A batch of the right size. The trace takes any number of images of that size, grey or colour."""
        raise NotImplementedError

    def __prepare_scriptable__(self) -> nn.Module:
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):  # of sizes, which are fixed
            trace = torch.jit.trace(self, self.example_input(), check_trace=False)
        return nn.Sequential(trace)  # the compiler takes a trace only as a part of another module
