"""Which network a weights file holds: from what it says, what the user states, and the shapes of its tensors."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.errors import InputError
from .architecture import PRESETS
from .checkpoints import as_timm_vit, read_checkpoint
from .source import WeightsSource, normalisation
from .vit import IMAGENET_MEAN, IMAGENET_STD

IMAGENET = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
_HEADS = {name: preset["heads"] for name, preset in PRESETS.items()} | {"vit_large": 16, "vit_huge": 16}
_DINOV2_HEADS = {384: 6, 768: 12, 1024: 16, 1536: 24}
_PATCHES = "patch_embed.proj.weight"
_OF_EVERY_VIT = (_PATCHES, "pos_embed", "blocks.0.attn.qkv.weight")


class HeadsUnknown(InputError):
    def __init__(self, path: Path, width: int) -> None:
        super().__init__(path, width)
        self.path, self.width = path, width

    def __str__(self) -> str:
        return (
            f"{self.path} does not say how many attention heads it has, and its tensors cannot tell. "
            f"State them with --backbone_heads (a standard ViT of this width has {self.width // 64})."
        )


def read_weights_file(path: Path, stated: Mapping[str, Any]) -> WeightsSource:
    tensors, content = read_checkpoint(path)
    if isinstance(content.get("architecture"), Mapping):
        return WeightsSource.stored(content, tensors)
    weights = as_timm_vit(tensors)
    if "architecture" in stated:
        return _named_network(weights, stated, path)
    shape = vit_shape(weights, path)
    is_dinov2 = "mask_token" in tensors and "blocks.0.ls1.gamma" in weights
    arch = _saved_arch(content.get("args"))
    heads = _HEADS.get(arch) or stated.get("heads") or (_DINOV2_HEADS.get(shape["width"]) if is_dinov2 else None)
    if not heads:
        raise HeadsUnknown(path, shape["width"])
    known = IMAGENET if stated.keys().isdisjoint(IMAGENET) else stated
    pixels, attention = normalisation(known, weights[_PATCHES].shape[1], path), stated.get("attention", "softmax")
    if is_plain_vit(weights):
        described = {"heads": heads, "attention": attention} | ({"arch": arch} if arch in PRESETS else {})
        return own_vit(weights, shape | described, pixels)
    name, extras = _beyond_plain_vit(weights)
    sizes = {"embed_dim": shape["width"], "depth": shape["depth"], "patch_size": shape["patch_size"]}
    network = {"library": "timm", "name": name, "model_args": sizes | {"num_heads": heads} | extras}
    return WeightsSource.defined(
        network | pixels | {"image_size": shape["image_size"], "attention": attention}, weights
    )


def vit_shape(weights: Mapping[str, Tensor], source: str | Path) -> dict[str, Any]:
    for name in _OF_EVERY_VIT:
        if name not in weights:
            raise InputError(
                f"{source} is not a ViT with timm's parameter names: it has no tensor {name}. "
                "If it is another of timm's networks, name that with --backbone_architecture."
            )
    width, _, patch_size, _ = weights[_PATCHES].shape
    return {
        "width": width,
        "depth": 1 + max(int(name.split(".")[1]) for name in weights if name.startswith("blocks.")),
        "patch_size": patch_size,
        "image_size": _image_size(weights),
    }


def is_plain_vit(weights: Mapping[str, Tensor]) -> bool:
    """Whether our own ViT can hold these."""
    return _PATCHES in weights and weights[_PATCHES].shape[1] == 3 and not _beyond_plain_vit(weights)[1]


def own_vit(
    weights: dict[str, Tensor], definition: dict[str, Any], pixels: Mapping[str, Any], timm_name: str | None = None
) -> WeightsSource:
    """A patch embedding that expects another mean and std is rewritten to give the same output with ImageNet's."""
    mean, std = tuple(pixels["mean"]), tuple(pixels["std"])
    if (mean, std) != (IMAGENET_MEAN, IMAGENET_STD) and "patch_embed.proj.bias" in weights:
        values = torch.tensor([mean, std, IMAGENET_MEAN, IMAGENET_STD])
        their_mean, their_std, our_mean, our_std = values[..., None, None]
        weight = weights[_PATCHES] / their_std
        bias = weights["patch_embed.proj.bias"] + (weight * (our_mean - their_mean)).sum((1, 2, 3))
        weights = weights | {_PATCHES: weight * our_std, "patch_embed.proj.bias": bias}
    return WeightsSource(definition=definition, weights=weights, timm_name=timm_name, mean=mean, std=std)


def _named_network(weights: dict[str, Tensor], stated: Mapping[str, Any], path: Path) -> WeightsSource:
    from .timm_encoder import pretrained_config

    name, _, tag = stated["architecture"].partition(".")
    config = pretrained_config(stated["architecture"])
    first = weights.get(f"{config.first_conv}.weight")
    channels = config.input_size[0] if first is None or first.shape[1] != 1 else 1
    # Weights of one architecture differ in their normalisation, so only a tag can tell it.
    known = ({"mean": config.mean, "std": config.std} if tag else {}) | dict(stated)
    is_vit = all(key in weights for key in _OF_EVERY_VIT)
    is_hybrid = any(key.startswith("patch_embed.backbone.") for key in weights)
    definition = {
        "library": "timm",
        "name": name,
        "model_args": {"global_pool": "avg"} if is_vit and "fc_norm.weight" in weights else {},
        "image_size": _image_size(weights) if is_vit and not is_hybrid else config.input_size[1],
        "attention": stated.get("attention", "softmax"),
    }
    return WeightsSource.defined(definition | normalisation(known, channels, path), weights)


def _image_size(weights: Mapping[str, Tensor]) -> int:
    return weights[_PATCHES].shape[-1] * math.isqrt(weights["pos_embed"].shape[1])


def _saved_arch(arguments: Any) -> str:
    """ "vit_small" and the like, from the arguments that DINO (`arch`) and MAE (`model`) save."""
    name = str(getattr(arguments, "arch", None) or getattr(arguments, "model", "")).replace("deit", "vit")
    return match[1] if (match := re.fullmatch(r"(?:mae_)?(vit_[a-z]+)(?:_patch\d+)?", name)) else ""


def _beyond_plain_vit(weights: Mapping[str, Tensor]) -> tuple[str, dict[str, Any]]:
    """An architecture of timm's, and its arguments for whatever these tensors have that a plain ViT has not."""
    name, extras = "vit_base_patch16_224", dict[str, Any]()
    if "blocks.0.ls1.gamma" in weights:
        extras["init_values"] = 1e-5
    if "reg_token" in weights:
        extras["reg_tokens"] = weights["reg_token"].shape[1]
    if "pos_embed" in weights and math.sqrt(weights["pos_embed"].shape[1]).is_integer():
        extras["no_embed_class"] = True
    if "fc_norm.weight" in weights:
        extras["global_pool"] = "avg"
    if {"blocks.0.mlp.fc1.weight", "blocks.0.mlp.fc2.weight"} <= weights.keys():
        hidden, width = weights["blocks.0.mlp.fc1.weight"].shape
        is_gated = hidden == 2 * weights["blocks.0.mlp.fc2.weight"].shape[1]
        if is_gated or hidden != 4 * width:
            extras["mlp_ratio"] = (hidden + 0.5) / width  # timm rounds down
        if is_gated:
            name = "vit_giant_patch14_dinov2"
    return name, extras
