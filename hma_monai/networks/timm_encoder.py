"""Any of timm's networks as an encoder."""

import math
import re
import sys
from typing import Any, Literal

import timm
from pydantic import JsonValue, field_validator
from timm.layers import resample_abs_pos_embed
from timm.models import PretrainedCfg, group_parameters
from torch import Tensor, nn

from ..core.errors import InputError, did_you_mean
from .hooks import BlockParts
from .library import LibraryDefinition, LibraryEncoder, VitParts, first_line

_ANY_SIZE_VITS = ("vision_transformer", "vision_transformer_hybrid", "deit", "eva")
_VIT_CLASSES = (
    timm.models.VisionTransformer,
    timm.models.VisionTransformerRelPos,
    timm.models.Eva,
    timm.models.Beit,
)
_NOT_ARCHITECTURE = re.compile(r"pretrained.*|checkpoint_path|cache_dir|model_name|features_only|device|dtype")


class TimmDefinition(LibraryDefinition):
    library: Literal["timm"]
    name: str
    """The architecture, without the tag of any weights."""
    model_args: dict[str, JsonValue] = {}  # noqa: RUF012

    @field_validator("model_args")
    @classmethod
    def _only_architecture(cls, model_args: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if refused := [key for key in model_args if _NOT_ARCHITECTURE.fullmatch(key)]:
            raise ValueError(f"they may only describe the network, which {refused[0]} does not")
        return model_args


class TimmEncoder(LibraryEncoder):
    def __init__(self, spec: TimmDefinition) -> None:
        is_fixed = pretrained_config(spec.name).fixed_input_size
        is_dynamic = timm.models.is_model_in_modules(spec.name, _ANY_SIZE_VITS)
        arguments: dict[str, Any] = spec.model_args | {"num_classes": 0, "in_chans": len(spec.mean)}
        if is_fixed or is_dynamic or "img_size" in arguments:
            arguments["img_size"] = (spec.image_size, spec.image_size)
        if is_dynamic:
            arguments |= {"dynamic_img_size": True, "dynamic_img_pad": False}
        try:
            model = timm.create_model(spec.name, pretrained=False, **arguments)
        except Exception as error:  # each network has its own way to fail
            raise InputError(
                f"timm cannot build {spec.name} at {spec.image_size} pixels ({first_line(error)}). "
                "Choose another image_size, or upgrade timm."
            ) from error
        super().__init__(model, spec, spec.name, _vit_parts(model), takes_any_size=is_dynamic or not is_fixed)

    def adapt_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Leaves out the classifier. timm resamples positions, and translates the names of the network's authors."""
        own = self.state_dict()
        counters = {name: tensor for name, tensor in own.items() if name.endswith("num_batches_tracked")}
        weights = counters | weights
        module = sys.modules[timm.models.model_entrypoint(self.name).__module__]
        translate = getattr(module, "checkpoint_filter_fn", None)
        if translate and any(name not in weights or weights[name].shape != own[name].shape for name in own):
            try:
                translated = translate(dict(weights), self.model)
            except (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, ValueError):
                translated = weights  # of another network: loading them says which tensors do not fit
            # timm would also resample a patch embedding, and so hide that the architecture is the wrong one.
            weights = translated | {name: weights[name] for name in own if "patch_embed" in name and name in weights}
        if "pos_embed" in own and "pos_embed" in weights:
            weights["pos_embed"] = _resampled(weights["pos_embed"], own["pos_embed"])
        classifiers = self.model.pretrained_cfg.get("classifier") or ()
        names = [classifiers] if isinstance(classifiers, str) else classifiers
        heads = {name.partition(".")[0] for name in names} | {"AuxLogits"}
        return {name: tensor for name, tensor in weights.items() if name in own or name.partition(".")[0] not in heads}

    def _run(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        model = self.model
        if isinstance(model, _VIT_CLASSES) and self.takes_any_size:  # pixels beyond a whole patch are left out
            patch = _patch_size(model)
            pixels = pixels[:, :, : pixels.shape[2] // patch * patch, : pixels.shape[3] // patch * patch]
        last = model.forward_features(pixels)
        pooled = model.forward_head(last)
        if isinstance(last, list):  # one for each branch
            last = last[-1]
        channels_last = last.ndim == 4 and (
            getattr(model, "output_fmt", None) == "NHWC" or last.shape[1] != model.num_features == last.shape[3]
        )
        return pooled, last.permute(0, 3, 1, 2) if channels_last else last

    def _pool(self, tokens: Tensor) -> Tensor:
        return self.model.forward_head(tokens)

    def _layers(self) -> list[list[nn.Parameter]]:
        if not hasattr(self.model, "group_matcher"):
            return super()._layers()
        groups = group_parameters(self.model, self.model.group_matcher(coarse=False), return_values=True)
        return [groups[level] for level in sorted(groups)]


def pretrained_config(name: str) -> PretrainedCfg:
    """What timm knows, offline, of `architecture` or `architecture.tag`."""
    if not is_architecture(name):
        hint = did_you_mean(name.partition(".")[0], timm.list_models())
        raise InputError(
            f"timm {timm.__version__} has no architecture '{name}'. Check the name, or upgrade timm.{hint}"
        )
    try:
        return timm.models.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError as error:
        known = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")) or "none"
        raise InputError(f"timm has no weights named '{name}'. For this architecture it has: {known}.") from error


def is_architecture(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.-]+", name)) and timm.is_model(name)


def _resampled(positions: Tensor, wanted: Tensor) -> Tensor:
    """For the networks whose positions timm does not resample itself: (1, leading tokens + side², width)."""
    if not positions.ndim == wanted.ndim == 3:
        return positions
    old, new = math.isqrt(positions.shape[1]), math.isqrt(wanted.shape[1])
    leading = positions.shape[1] - old**2
    if leading != wanted.shape[1] - new**2:
        return positions
    return resample_abs_pos_embed(positions, [new, new], [old, old], leading)


def _patch_size(model: Any) -> int:
    return int(model.patch_embed.feat_ratio())


def _vit_parts(model: Any) -> VitParts | None:
    if not isinstance(model, _VIT_CLASSES):
        return None
    vit: Any = model
    try:
        blocks = [
            # Some attention layers normalise the heads' outputs before they project them.
            BlockParts(block, getattr(block.attn, "norm", block.attn.proj), (block.drop_path1, block.drop_path2))
            for block in vit.blocks
        ]
        heads = vit.blocks[0].attn.num_heads
    except AttributeError:  # blocks with parallel branches
        return None
    if vit.embed_dim % heads:
        return None
    return VitParts(blocks, vit.norm, vit.embed_dim, heads, _patch_size(vit), has_cls=vit.cls_token is not None)
