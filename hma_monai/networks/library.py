"""What timm's and transformers' networks share as encoders: normalisation, pooling, masks and parameter names."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..core.errors import InputError
from ..core.settings import Settings
from .architecture import Architecture, AttentionName
from .encoder import FEATURE_BLOCKS, POOLED_BLOCKS, Encoder, Pooling, mean_and_max
from .hooks import BlockParts, ClsAttention, exact_start, install_hooks, run_hooked
from .linear import Linear
from .masks import NO_MASKS, ForwardMasks

VARIANT_KEYS = ("attention", "masked_heads", "mask_per_block", "rescale_heads")
"""The keys of `Architecture` that a library's ViT can be given."""
_BLOCK = re.compile(r".*?\.\d+\.((layers?|blocks)\.\d+\.)?")


class LibraryDefinition(Settings):
    library: str
    image_size: PositiveInt
    mean: tuple[float, ...] = Field(min_length=1, max_length=3)
    """One value for each input channel of the network."""
    std: tuple[PositiveFloat, ...] = Field(min_length=1, max_length=3)
    pooling: Pooling = "standard"
    attention: AttentionName = "softmax"
    masked_heads: PositiveInt = 1
    mask_per_block: bool = False
    rescale_heads: bool = False


class VitParts(NamedTuple):
    blocks: Sequence[BlockParts]
    norm: nn.Module
    """Follows the last block."""
    width: int
    heads: int
    patch_size: int
    has_cls: bool


class LibraryEncoder(Encoder):
    """A subclass gives `_run`, and for a ViT its parts and `_pool`."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, model: nn.Module, spec: LibraryDefinition, name: str, vit: VitParts | None, takes_any_size: bool
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.spec, self.name, self.vit, self.takes_any_size = spec, name, vit, takes_any_size
        self.image_size, self.pooling = spec.image_size, spec.pooling
        self.architecture, self.has_attention = self._architecture(), vit is not None and vit.has_cls
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(getattr(spec, key)).view(-1, 1, 1), persistent=False)
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = Linear
        if vit is not None:
            install_hooks(vit.blocks)
        self.register_state_dict_post_hook(_drop_model_prefix)
        self.register_load_state_dict_pre_hook(_restore_model_prefix)
        self._measure_widths()

    def _run(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled output, and the last map as (batch, channels, rows, columns) or (batch, tokens, channels)."""
        raise NotImplementedError

    def _pool(self, tokens: Tensor) -> Tensor:
        """A ViT's normalised (batch, tokens, width), pooled as it pools its last block."""
        raise NotImplementedError

    def _layers(self) -> list[list[nn.Parameter]]:
        """`layers` of a network that is not a ViT: one for each numbered block in the parameters' names."""

        def block(named: tuple[str, nn.Parameter]) -> str | None:
            return match[0] if (match := _BLOCK.match(named[0])) else None

        return [[parameter for _, parameter in group] for _, group in groupby(self.model.named_parameters(), block)]

    def forward(self, images: Tensor, masks: ForwardMasks = NO_MASKS) -> Tensor:
        return run_hooked(self._run, self._pixels(images), masks)[0]

    def features(self, images: Tensor, masks: ForwardMasks = NO_MASKS) -> Tensor:
        pixels, vit = self._pixels(images), self.vit
        if vit is None:
            pooled, last = self._run(pixels)
            return pooled if self.pooling == "standard" else torch.cat([pooled, _as_map(last).amax((2, 3))], 1)
        outputs, statistics = [], []
        patches = math.prod(side // vit.patch_size for side in pixels.shape[2:])

        def visit(index: int, tokens: Tensor) -> None:
            wants_output = index >= len(vit.blocks) - FEATURE_BLOCKS
            wants_statistics = self.pooling == "mean_max" and index >= len(vit.blocks) - POOLED_BLOCKS
            if wants_output or wants_statistics:
                tokens = vit.norm(tokens)
            if wants_output:
                outputs.append(self._pool(tokens).clone())  # a view would keep the whole block's output alive
            if wants_statistics:
                statistics.append(mean_and_max(tokens[:, -patches:]))

        with exact_start(pixels.device.type):
            run_hooked(self._run, pixels, masks, visit)
        return torch.cat(outputs + statistics, 1)

    def patch_tokens(self, images: Tensor) -> Tensor:
        pixels, vit = self._pixels(images), self.vit
        if vit is None:
            return _as_map(self._run(pixels)[1])
        return self._from_last_block(pixels, lambda tokens: vit.norm(tokens).mT)

    def attention_maps(self, images: Tensor) -> Tensor:
        if not self.has_attention:
            return super().attention_maps(images)
        with ClsAttention() as attention:
            return self._from_last_block(self._pixels(images), lambda _: attention.latest)

    def layers(self) -> list[list[nn.Parameter]]:
        if self.vit is None:
            return self._layers()
        blocks = [list(parts.block.parameters()) for parts in self.vit.blocks]
        everything = list(self.parameters())
        place = {parameter: index for index, parameter in enumerate(everything)}
        return [everything[: place[blocks[0][0]]], *blocks, everything[place[blocks[-1][-1]] + 1 :]]

    def definition(self) -> dict[str, Any]:
        return self.spec.model_dump(mode="json", exclude=set(VARIANT_KEYS) if self.vit is None else None)

    def describe(self) -> str:
        name = f"{self.name} from {self.spec.library}"
        if self.architecture is None:
            return f"{name}, at {self.image_size} pixels"
        return f"{self.architecture.describe()} (built on {name})"

    def _architecture(self) -> Architecture | None:
        vit, spec = self.vit, self.spec
        allowed = ("softmax",) if vit is None else ("hma", "softmax")
        if spec.attention not in allowed:
            raise InputError(
                f"{self.name} from {spec.library} cannot have {spec.attention} attention, only {' or '.join(allowed)}. "
                "Change the attention, or use a plain ViT such as timm/vit_small_patch16_224.dino, which takes all."
            )
        if vit is None:
            return None
        shape = {"width": vit.width, "depth": len(vit.blocks), "heads": vit.heads, "patch_size": vit.patch_size}
        return Architecture.parse(shape | spec.model_dump(include={"image_size", *VARIANT_KEYS}))

    @torch.no_grad()
    def _measure_widths(self) -> None:
        """An image through the network, which also shows whether it works at this size."""
        image = self.eval().example_input()[:1]
        try:
            self.feature_width = self.features(image).shape[1]
            self.width = self(image).shape[1]
        except Exception as error:  # each network has its own way to fail
            raise InputError(
                f"{self.name} from {self.spec.library} cannot encode an image of {self.image_size} pixels "
                f"({first_line(error)}). Choose another image_size, or another encoder."
            ) from error
        self.train()

    def _pixels(self, images: Tensor) -> Tensor:
        size = (self.image_size, self.image_size)
        if not self.takes_any_size and images.shape[2:] != size:
            images = F.interpolate(images, size, mode="bilinear", antialias=True)
        if len(self.spec.mean) == 1:
            images = images.mean(1, keepdim=True)
        return (images - self.mean) / self.std  # this also repeats a grey channel

    def _from_last_block(self, pixels: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor:
        """The (batch, channels, tokens) that `read` makes of the last block's output, on the grid of patches."""
        vit, found = self.vit, []
        assert vit is not None

        def visit(index: int, tokens: Tensor) -> None:
            if index == len(vit.blocks) - 1:
                found.append(read(tokens))

        run_hooked(self._run, pixels, NO_MASKS, visit)
        rows, columns = (side // vit.patch_size for side in pixels.shape[2:])
        return found[0][:, :, -rows * columns :].unflatten(2, (rows, columns))


def changeable(definition: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that an encoder of this `definition` takes. Only our own ViT takes them all."""
    if "library" not in definition and "module" not in definition:
        return dict(values)
    keys = ("image_size", "pooling", *(VARIANT_KEYS if "library" in definition else ()))
    return {key: value for key, value in values.items() if key in keys}


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def _as_map(last: Tensor) -> Tensor:
    """Tokens are a square of patches, after any others such as CLS."""
    if last.ndim == 4:
        return last
    side = math.isqrt(int(last.shape[1]))
    return last[:, -side * side :].mT.unflatten(2, (side, side))


def _drop_model_prefix(_module: nn.Module, state: dict[str, Tensor], prefix: str, _metadata: Mapping[str, Any]) -> None:
    """The state dict has the library's own names, so that the library can load it."""
    _rename(state, f"{prefix}model.", prefix)


def _restore_model_prefix(_module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    _rename(state, prefix, f"{prefix}model.")


def _rename(state: dict[str, Tensor], old: str, new: str) -> None:
    state.update({new + name.removeprefix(old): state.pop(name) for name in list(state) if name.startswith(old)})
