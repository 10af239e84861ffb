"""Any torch module that a config names, as an encoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..core.config import Config
from ..core.definitions import TARGET, blaming, instantiate, require_safe
from ..core.errors import InputError
from .encoder import Encoder, Pooling
from .library import changeable
from .masks import NO_MASKS, ForwardMasks

ID = "network_def"


class CustomEncoder(Encoder):
    """The module gets the preprocessed pixels as they are. Its output is the features, averaged if it is a map.

    Args:
        module: its definition, or the module itself where MONAI has built that already.
    """

    def __init__(self, module: Mapping[str, Any] | nn.Module, image_size: int, pooling: Pooling = "standard") -> None:
        super().__init__()
        self.source = None if isinstance(module, nn.Module) else dict(module)
        require_safe(self.source, "The model")
        self.module = module if isinstance(module, nn.Module) else instantiate(self.source, ID)
        if not isinstance(self.module, nn.Module):
            raise InputError(f"'{ID}' must be a network, not a {type(self.module).__name__}.")
        self.image_size, self.pooling, self.architecture, self.has_attention = image_size, pooling, None, False
        first = next((layer for layer in self.modules() if isinstance(layer, nn.Conv2d)), None)
        self.channels = 1 if first is not None and first.in_channels == 1 else 3
        with torch.no_grad(), blaming(ID, f"It is given images of (batch, 1 or 3, {image_size}, {image_size})."):
            output = self.eval()._output(torch.zeros(2, self.channels, image_size, image_size))
        if output.ndim not in (2, 4) or (pooling != "standard" and output.ndim == 2):
            wanted = "(batch, features) or a map" if pooling == "standard" else f"a map, for the pooling {pooling},"
            raise InputError(f"'{ID}' must give {wanted} (batch, channels, rows, columns), not {tuple(output.shape)}.")
        self.width = output.shape[1]
        self.feature_width = self.width * (2 if pooling == "mean_max" else 1)

    def forward(self, images: Tensor, masks: ForwardMasks = NO_MASKS) -> Tensor:
        return self.patch_tokens(images).mean((2, 3))

    def features(self, images: Tensor, masks: ForwardMasks = NO_MASKS) -> Tensor:
        maps = self.patch_tokens(images)
        return torch.cat([maps.mean((2, 3)), maps.amax((2, 3))], 1) if self.pooling == "mean_max" else maps.mean((2, 3))

    def patch_tokens(self, images: Tensor) -> Tensor:
        output = self._output(images)
        return output if output.ndim == 4 else output[:, :, None, None]

    def layers(self) -> list[list[nn.Parameter]]:
        return [list(self.parameters())]

    def definition(self) -> dict[str, Any]:
        return {"module": self.source, "image_size": self.image_size, "pooling": self.pooling}

    def describe(self) -> str:
        return f"{type(self.module).__name__} from the config, at {self.image_size} pixels"

    def _output(self, images: Tensor) -> Tensor:
        output = self.module(images.mean(1, keepdim=True) if self.channels == 1 else images.expand(-1, 3, -1, -1))
        return output[0] if isinstance(output, tuple) else output


def network_in(config: Config, defaults: Mapping[str, Any]) -> Encoder:
    """The config's own `network_def`. `defaults` hold at least `image_size`, and fill in what it does not state."""
    from .build import build_backbone

    definition = config.portable(ID)
    if not (isinstance(definition, dict) and TARGET in definition):
        raise InputError(f"'{ID}' must be a network, given as JSON with a `{TARGET}`.")
    if definition[TARGET] != "hma_monai.build_backbone":
        definition = {"module": definition}
    stated = {key: value for key, value in definition.items() if key != TARGET}
    with blaming(ID):
        return build_backbone(**changeable(definition, defaults) | stated)
