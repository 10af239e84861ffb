"""From the `backbone` key, or a config's own `network_def`, to encoders and the preprocessing that goes with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field, PositiveInt, model_validator

from ..core.config import FROM_BACKBONE, Config
from ..core.definitions import TARGET, public_name
from ..core.distributed import say
from ..core.errors import InputError
from ..core.settings import Many, Source
from ..core.stored import load_tensors
from ..data.leakage import PRETRAINED_ON, SeenImages, pretrained_on
from ..networks.custom import network_in
from ..networks.encoder import Pooling
from ..networks.masks import SAMPLED_AT_PREDICTION
from ..networks.precision import PrecisionSettings
from ..networks.weights import (
    DEFAULT_BACKBONE,
    Backbone,
    WeightsFileSettings,
    load_backbone,
    load_strictly,
    weights_hash,
)
from ..transforms.pipeline import Pipeline, choose_pipeline
from ..transforms.preprocessing import Preprocessing
from .passes import SampledEncoder
from .readout import Ensemble

DEFAULTS: dict[str, tuple[str, int, Pooling]] = {
    "chest_xray": (DEFAULT_BACKBONE, 224, "standard"),
    "fundus": ("timm/vit_small_patch14_reg4_dinov2.lvd142m", 448, "mean_max"),
}
"""Each modality's encoder, with its size and pooling: the best in cross-validation over training patients."""


class BackboneSettings(PrecisionSettings, WeightsFileSettings, Preprocessing):
    backbone: Many[Source] = Field((), min_length=1)
    """A pretraining `output_dir`, a weights file, or a timm or transformers model by hub name or folder. A list
    makes an ensemble. By default DINO's ViT-S/16 for chest X-rays, and DINOv2's ViT-S/14 for the fundus."""
    image_size: Many[PositiveInt] = ()
    """The side of the encoder's input, or one for each backbone. By default its own; 448 for the fundus default."""
    pooling: Pooling | None = None
    """`standard`: a ViT's last four CLS tokens, or a ConvNet's pooled output. `mean_max` adds the mean and maximum
    of the patch tokens, and is the default for the fundus default only."""
    sample_masks: bool | None = None
    """Add sampled head masks to the model uncertainty; by default only for a backbone pretrained with HMA."""
    passes: int = Field(10, ge=2)
    """Sampled passes per image, for MC dropout and Gumbel attention; the most for head masks."""

    @model_validator(mode="after")
    def _fill_in_backbone(self) -> Self:
        self.__dict__["backbone"] = self.backbone or DEFAULTS[self.modality][:1]  # it does not count as stated
        if len(self.image_size) not in (0, 1, len(self.backbone)):
            raise ValueError("'image_size' takes one size, or one for each backbone.")
        return self


@dataclass(frozen=True, kw_only=True)
class Backbones:
    loaded: tuple[Backbone, ...]
    encoders: tuple[SampledEncoder, ...]
    preprocessing: Pipeline
    precision: str
    """As it was asked for."""

    @property
    def image_size(self) -> int:
        """Of the cached pixels. A member of an ensemble that takes less shrinks them."""
        return max(encoder.network.image_size for encoder in self.encoders)

    @property
    def hashes(self) -> tuple[str, ...]:
        return tuple(backbone.sha256 for backbone in self.loaded)

    @property
    def pretrained_on(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for backbone in self.loaded for name in backbone.pretrained_on))

    @cached_property
    def seen(self) -> SeenImages:
        """The images that our own runs among these were pretrained on."""
        return pretrained_on(backbone.path for backbone in self.loaded)

    @property
    def lack_a_record(self) -> bool:
        """Whether one of these comes from a pretraining of ours that cannot say which images it has seen."""
        ours = (each.path if each.path.is_dir() else each.path.parent for each in self.loaded if each.preprocessing)
        return not all((folder / PRETRAINED_ON).exists() for folder in ours)

    def named_hashes(self, name: str) -> dict[str, str]:
        several = len(self.hashes) > 1
        return {f"{name} {number}" if several else name: sha256 for number, sha256 in enumerate(self.hashes, 1)}

    def identity(self) -> dict[str, object]:
        """What decides the features beside the keys, for a run's record."""
        return {"sha256": self.hashes, "preprocessing": self.preprocessing.model_dump()}


def load_backbones(
    sources: Sequence[str], settings: BackboneSettings, ensemble: Ensemble, seed: int, config: Config | None = None
) -> Backbones:
    config = config or Config()
    if has_own_network(config):
        loaded = [_from_config(config, sources, settings, seed)]
    else:
        if len(settings.image_size) not in (0, 1, len(sources)):
            raise InputError(f"'image_size' has {len(settings.image_size)} sizes for {len(sources)} backbones.")
        sizes = settings.image_size * len(sources) or (None,) * len(sources)
        loaded = [_load(source, size, settings) for source, size in zip(sources, sizes, strict=False)]
    encoders = tuple(SampledEncoder(backbone.network, _passes(backbone, settings), seed) for backbone in loaded)
    size = max(encoder.network.image_size for encoder in encoders)
    pipelines = [choose_pipeline(config, settings, size, _earlier(backbone, settings)) for backbone in loaded]
    needs: dict[str, Sequence[object]] = {"preprocessing": [pipeline.model_dump() for pipeline in pipelines]}
    if ensemble == "features":
        needs["feature width"] = [encoder.network.feature_width for encoder in encoders]
        needs["number of sampled passes"] = [len(encoder.masks) for encoder in encoders]
    for name, values in needs.items():
        if any(value != values[0] for value in values):
            listing = "; ".join(f"{source} has {value}" for source, value in zip(sources, values, strict=True))
            raise InputError(f"The backbones of this ensemble need the same {name}, but {listing}.")
    return Backbones(loaded=tuple(loaded), encoders=encoders, preprocessing=pipelines[0], precision=settings.precision)


def has_own_network(config: Config) -> bool:
    return config.raw("network_def") not in (None, FROM_BACKBONE)


def _load(source: str, size: int | None, settings: BackboneSettings) -> Backbone:
    name, usual_size, pooling = DEFAULTS[settings.modality]
    size = size or (usual_size if source == name else None)
    pooling = pooling if source == name else "standard"
    return load_backbone(source, settings.stated_for_file(), image_size=size, pooling=settings.pooling or pooling)


def _from_config(config: Config, sources: Sequence[str], settings: BackboneSettings, seed: int) -> Backbone:
    """A network with the weights that it is built with, or those in the file that `backbone` names."""
    keys: dict[str, Any] = {"image_size": max(settings.image_size, default=None), "pooling": settings.pooling}
    keys = {key: value for key, value in keys.items() if value}
    if public_name(config.raw(f"network_def#{TARGET}")) == FROM_BACKBONE[TARGET]:
        backbone: Backbone = config.build("network_def")
    else:
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            network = network_in(config, {"image_size": 224} | keys).eval()
        file = Path(sources[0]).expanduser()
        if sources[0] not in (name for name, *_ in DEFAULTS.values()):
            if len(sources) > 1 or not file.is_file():
                raise InputError("With a 'network_def' of your own, 'backbone' can only be a file of its state dict.")
            load_strictly(getattr(network, "module", network), load_tensors(file), file)
        sha256 = weights_hash(network.state_dict())
        backbone = Backbone(
            network=network, sha256=sha256, origin=None, pretrained_on=(), path=file, preprocessing=None
        )
    idle = [key for key, value in keys.items() if getattr(backbone.network, key) != value]
    if idle := idle + settings.differing(*WeightsFileSettings.model_fields):
        raise InputError(f"'{idle[0]}' does nothing with this 'network_def'. Give it there, or leave it out.")
    return backbone


def _passes(backbone: Backbone, settings: BackboneSettings) -> int:
    if (shape := backbone.network.architecture) is None:
        if settings.sample_masks:
            raise InputError(f"'sample_masks' needs a ViT, and the backbone is {backbone.network.describe()}.")
        return 0
    masks = shape.attention == "hma" if settings.sample_masks is None else settings.sample_masks
    return settings.passes if masks or shape.attention in SAMPLED_AT_PREDICTION else 0


def _earlier(backbone: Backbone, settings: Preprocessing) -> dict[str, Any]:
    """The bundle decides the modality. Within it, what the user left alone follows the backbone's pretraining."""
    theirs = backbone.preprocessing or {}
    if theirs and theirs["modality"] != settings.modality:
        say(f"A backbone was pretrained on {theirs['modality']} images; here it is given {settings.modality} images.")
        theirs = {}
    return theirs | {"modality": settings.modality}
