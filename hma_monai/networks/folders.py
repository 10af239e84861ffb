"""Which network a model's folder holds: one of timm's, one of transformers', ours, or a lone weights file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core import stored
from ..core.errors import InputError
from ..core.files import read_json
from .architecture import PRESETS
from .checkpoints import as_timm_vit, read_checkpoint, refuse_lfs_pointer
from .model_files import CONFIG, files_in, weights_files
from .source import WeightsSource, normalisation
from .weights_file import IMAGENET, is_plain_vit, own_vit, read_weights_file, vit_shape

_PLAIN_VIT = re.compile(r"(vit_(?:tiny|small|base))_patch\d+_\d+")
_SHOWN_BY_TENSORS = {"embed_dim", "depth", "patch_size", "img_size", "num_classes", "in_chans"}


def read_folder(folder: Path, stated: Mapping[str, Any], source: str | Path) -> WeightsSource:
    files = weights_files(files_in(folder))
    for name in files:
        refuse_lfs_pointer(folder / name)
    if (folder / stored.METADATA).is_file() or not (files or (folder / CONFIG).is_file()):
        bundle = stored.read_bundle(folder, "backbone")
        return WeightsSource.stored(bundle.spec, bundle.weights)
    if not files:
        raise InputError(f"{source} has a {CONFIG}, but no model.safetensors or pytorch_model.bin. Copy all of it.")
    config = _config(folder)
    if "architecture" in config:
        return _read_timm(folder / files[0], config, source)
    if _is_of_transformers(config) and files[0].startswith(("model", "pytorch_model")):
        return _read_transformers(folder, config, stated, source)
    return read_weights_file(folder / files[0], stated)


def check_config(folder: Path, source: str) -> None:
    """Refuse what is not an image encoder, before its weights are fetched."""
    if _is_of_transformers(config := _config(folder)):
        from .transformers_encoder import encoder_config

        encoder_config(config, source)


def _config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    return config if isinstance(config, dict) else {}


def _is_of_transformers(config: Mapping[str, Any]) -> bool:
    return "architecture" not in config and ("model_type" in config or "auto_map" in config)


def _read_timm(file: Path, config: Mapping[str, Any], source: str | Path) -> WeightsSource:
    name, arguments = str(config["architecture"]).partition(".")[0], config.get("model_args") or {}
    pretrained = config.get("pretrained_cfg", config)  # older configs are flat
    channels, size, _ = pretrained.get("input_size") or (3, 224, 224)
    pixels = normalisation(IMAGENET | pretrained, arguments.get("in_chans", channels), source)
    weights, _ = read_checkpoint(file)
    plain = _PLAIN_VIT.fullmatch(name)
    if plain and arguments.keys() <= _SHOWN_BY_TENSORS | {"num_heads"} and is_plain_vit(weights):
        weights, heads = as_timm_vit(weights), arguments.get("num_heads", PRESETS[plain[1]]["heads"])
        described = {"arch": plain[1], "heads": heads, "attention": "softmax"}
        return own_vit(weights, vit_shape(weights, source) | described, pixels, name)
    size = arguments.get("img_size") or size
    definition = {"library": "timm", "name": name, "model_args": arguments} | pixels
    return WeightsSource.defined(definition | {"image_size": size if isinstance(size, int) else size[0]}, weights)


def _read_transformers(
    folder: Path, values: Mapping[str, Any], stated: Mapping[str, Any], source: str | Path
) -> WeightsSource:
    from .transformers_encoder import config_values, encoder_config, image_processor, pretrained_weights

    config, processor = encoder_config(values, source), image_processor(folder)
    channels = getattr(config, "num_channels", 3)
    definition = {
        "library": "transformers",
        "config": config_values(config),
        "image_size": _input_size(processor, config),
        "bgr": bool(getattr(processor, "do_flip_channel_order", False)),
    }
    known = stated if processor is None else _processor_normalisation(processor, channels, source)
    pixels = normalisation(known, channels, source)
    return WeightsSource.defined(definition | pixels, pretrained_weights(folder, config, source))


def _processor_normalisation(processor: Any, channels: int, source: str | Path) -> dict[str, list[float]]:
    """The one mean and std, for pixels in [0, 1], that do all of the processor's arithmetic."""

    def option(name: str) -> Any:
        return getattr(processor, name, None)

    known = (
        {"mean": option("image_mean"), "std": option("image_std")} if option("do_normalize") else {"mean": 0, "std": 1}
    )
    pixels = normalisation(known, channels, source)
    scale = round(255 * (processor.rescale_factor if option("do_rescale") else 1), 9)
    # EfficientNet's processor can shift pixels to [−1, 1], and divide by the std a second time.
    offset, power = bool(option("do_rescale") and option("rescale_offset")), 2 if option("include_top") else 1
    return {
        "mean": [(mean + offset) / scale for mean in pixels["mean"]],
        "std": [std**power / scale for std in pixels["std"]],
    }


def _input_size(processor: Any, config: Any) -> int:
    size = getattr(processor, "crop_size" if getattr(processor, "do_center_crop", False) else "size", None) or {}
    side = size.get("height") or size.get("shortest_edge") or getattr(config, "image_size", 224)
    return side if isinstance(side, int) else side[0]
