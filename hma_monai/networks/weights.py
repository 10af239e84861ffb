"""Loading a backbone, strictly, from one of our runs, a weights file, a model's folder or the Hugging Face hub."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt, field_validator

from ..core import stored
from ..core.errors import InputError
from ..core.settings import Many, Settings
from .architecture import AttentionName
from .build import build_backbone
from .encoder import Encoder, Pooling
from .folders import check_config, read_folder
from .hub import download, hub_name
from .library import changeable
from .provenance import pretraining_data
from .source import WeightsSource
from .state_dicts import load_strictly, weights_hash
from .weights_file import read_weights_file

DEFAULT_BACKBONE = "timm/vit_small_patch16_224.dino"


class WeightsFileSettings(Settings):
    backbone_heads: PositiveInt | None = None
    """The head count of a bare weights file."""
    backbone_attention: AttentionName | None = None
    """The attention variant of a bare weights file; by default `softmax`."""
    backbone_architecture: str | None = None
    """timm's name for the network in a bare weights file, such as `resnet50`."""
    backbone_mean: Many[float] | None = None
    """The mean that a weights file's network subtracts from pixels in [0, 1]: one value, or one for each channel."""
    backbone_std: Many[PositiveFloat] | None = None
    """The standard deviation by which it then divides them."""

    @field_validator("backbone_mean", "backbone_std")
    @classmethod
    def _check_channels(cls, values: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if values is not None and len(values) not in (1, 3):
            raise ValueError("it takes one value, or three")
        return values

    def stated_for_file(self) -> dict[str, Any]:
        """The `stated` of `load_backbone`."""
        given = self.model_dump(include=set(WeightsFileSettings.model_fields), exclude_none=True)
        return {key.removeprefix("backbone_"): value for key, value in given.items()}


@dataclass(frozen=True, kw_only=True)
class Backbone:
    network: Encoder
    """In eval mode, on the CPU."""
    sha256: str
    """Of the source's tensors, so it is the same whatever file they came in."""
    origin: str | None
    """"owner/name@revision", if the weights come from the hub."""
    pretrained_on: tuple[str, ...]
    """The public medical data sets that it is known to have seen."""
    path: Path
    """The local file or folder."""
    preprocessing: dict[str, Any] | None
    """How its pretraining images were prepared, if it is one of our runs."""


def load_backbone(
    source: str | Path,
    stated: Mapping[str, Any] | None = None,
    *,
    image_size: int | None = None,
    pooling: Pooling = "standard",
) -> Backbone:
    """Load a pretraining `output_dir`, a weights file, or a timm or transformers encoder by folder or hub name.

    Args:
        stated: what a bare weights file cannot tell: `heads`, `attention`, `architecture`, `mean` and `std`.
            A value that contradicts the source is refused.
        image_size: by default the encoder's own.
    """
    size = {} if image_size is None else {"image_size": image_size}
    return _load(source, stated or {}, {"pooling": pooling, **size})


def load_for_pretraining(
    source: str | Path, stated: Mapping[str, Any] | None, *, image_size: int, variant: Mapping[str, Any]
) -> Backbone:
    """The network of `source` at `image_size`, with the attention keys of `Architecture` that `variant` holds."""
    return _load(source, stated or {}, {**variant, "image_size": image_size, "pooling": "standard"})


def _load(source: str | Path, stated: Mapping[str, Any], changes: dict[str, Any]) -> Backbone:
    """`changes` replace keys of the source's definition."""
    stated = {key: value for key, value in stated.items() if value is not None}
    path, origin = _locate(source)
    found = read_weights_file(path, stated) if path.is_file() else read_folder(path, stated, source)
    network = _network(found, changes, source)
    _check_stated(stated, found, network, source)
    names = (origin,) if origin else (path.name, path.absolute().parent.name if path.is_file() else "")
    return Backbone(
        network=network.eval(),
        sha256=weights_hash(found.weights),
        origin=origin or found.origin,
        pretrained_on=found.pretrained_on or pretraining_data(*names),
        path=path,
        preprocessing=found.preprocessing,
    )


def _network(found: WeightsSource, changes: dict[str, Any], source: str | Path) -> Encoder:
    weights = found.weights
    if "module" in found.definition and changes.get("attention", "softmax") != "softmax":
        raise InputError(f"{source} has no attention that can be changed. Use --attention softmax.")
    if found.definition.keys().isdisjoint({"library", "module"}):
        # First as it is: `adapt_weights` would fill in centroids that a file lacks.
        network = build_backbone(**found.definition)
        load_strictly(network, weights, source)
        if changes.keys() == {"pooling"} and changes["pooling"] == network.pooling:
            return network
    network = build_backbone(**found.definition | changeable(found.definition, changes))
    try:
        load_strictly(network, network.adapt_weights(weights), source)
    except InputError as error:
        if network.image_size == (own_size := found.definition["image_size"]):
            raise
        raise InputError(f"{error} Some networks work only at their own image_size, here {own_size}.") from error
    return network


def _check_stated(stated: Mapping[str, Any], found: WeightsSource, network: Encoder, source: str | Path) -> None:
    facts = {
        "heads": network.architecture and network.architecture.heads,
        "attention": found.definition.get("attention", "softmax"),
        "architecture": found.timm_name,
        "mean": list(found.mean),
        "std": list(found.std),
    }
    for key, value in stated.items():
        if key not in facts:
            raise InputError(f"'{key}' cannot be stated for a backbone, only {', '.join(facts)}.")
        fact: Any = facts[key]
        if key in ("mean", "std"):
            agrees = np.allclose(value, fact)
        else:
            agrees = fact == (value.partition(".")[0] if key == "architecture" else value)
        if not agrees:
            its_own = f"does not apply to {source}" if fact is None else f"contradicts {source}, which has {fact}"
            raise InputError(f"'backbone_{key}' ({value}) {its_own}. Leave it out: it is for bare weights files.")


def _locate(source: str | Path) -> tuple[Path, str | None]:
    """The local file or folder, and its "owner/name@revision" if it comes from the hub."""
    path = Path(source).expanduser()
    if path.exists():
        is_bundles = path.parts[-2:] == Path(stored.WEIGHTS).parts and (path.parents[1] / stored.METADATA).exists()
        return path.parents[1] if is_bundles else path, None
    if not (name := hub_name(str(source))):
        raise InputError(
            f"There is no file or folder {source}. Give a pretraining output_dir, a weights file or a hub name "
            "(hf-hub:owner/name is never taken for a path)."
        )
    folder = download(name, check_config)
    return folder, f"{name.partition('@')[0]}@{folder.name}"
