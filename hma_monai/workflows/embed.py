"""The pretraining bundle's `inference`: embeddings and attention maps for a folder of images."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from monai.inferers import Inferer
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from ..classifier.image_set import ImageSet, load_images
from ..classifier.passes import SampledEncoder
from ..classifier.rounding import settle_precision
from ..classifier.storage import AFTER_THE_NETWORK
from ..core import stored
from ..core.config import NO_TRANSFORMS, SIMPLE_INFERER, Config
from ..core.definitions import TARGET, blaming
from ..core.distributed import on_main_rank, say, select_device
from ..core.errors import InputError
from ..core.files import fingerprint, replacing
from ..core.runs import claiming_output
from ..core.settings import Source
from ..data.manifest import Manifest
from ..data.records import write_skipped
from ..engines.evaluator import ImageEvaluator, Job
from ..networks.batches import map_images
from ..networks.custom import network_in
from ..networks.encoder import Encoder, Pooling
from ..networks.precision import Precision, computing_in
from ..networks.state_dicts import load_strictly
from ..networks.weights import Backbone, WeightsFileSettings, load_backbone
from ..reporting.attention_maps import attention_strip
from ..transforms import pipeline
from ..transforms.filters import as_float
from ..transforms.pipeline import Pipeline, choose_pipeline
from ..transforms.preprocessing import Preprocessing
from .predict import InferenceSettings, images_in

_BUILDER = {TARGET: "hma_monai.build_backbone"}


class EmbeddingSettings(WeightsFileSettings, Preprocessing, InferenceSettings):
    incidental: ClassVar[frozenset[str]] = InferenceSettings.incidental | {"attention_images"}

    backbone: Source | None = None
    """Any encoder that a classifier takes, in place of the bundle's own weights."""
    image_size: PositiveInt | None = None
    """The side of the encoder's input; by default its own."""
    pooling: Pooling = "standard"
    """`standard`: a ViT's last four CLS tokens, or a ConvNet's pooled output. `mean_max` adds the patch tokens'."""
    attention_images: NonNegativeInt = 16
    """How many images, from the first on, get attention maps."""


class Embedder:
    """It gets its settings only when it runs, because the model zoo's checks build it without a `dataset_dir`."""

    def __init__(self, list_images: Callable[[Path], Manifest], inferer: Inferer) -> None:
        self.list_images, self.inferer = list_images, inferer

    def run(self, settings: EmbeddingSettings) -> Path:
        dataset, device = images_in(self.list_images, settings), select_device(settings.device)
        backbone, config = _backbone(settings), settings.bundle_config
        network, preprocessing = backbone.network.to(device), _preprocessing(settings, backbone)
        inputs = {
            "images": dataset.fingerprint(),
            "weights": backbone.sha256,
            "network_def": fingerprint(network.definition()),
            "preprocessing": preprocessing.model_dump(),
            **config.record(AFTER_THE_NETWORK),
        }
        with claiming_output(settings, "embedding", inputs, ["embeddings.npz", "attention"]):
            keys = network.image_size, settings.cache_dir, settings.skip_unreadable
            images = load_images(dataset, preprocessing, *keys)
            features = computing_in(_precision(settings, backbone, images, device), device, network.features)
            embeddings = self._embed(features, images, device, config)
            on_main_rank(lambda: _write(settings.output_dir, images, embeddings))
            on_main_rank(lambda: _remove_maps(settings.output_dir / "attention", dataset))
            shown = images.select(np.arange(len(images.manifest))[: settings.attention_images])
            on_main_rank(lambda: _draw(settings.output_dir / "attention", shown, network, device))
            notes = [*dataset.notes, *write_skipped(settings.output_dir, [images.manifest])]
        done = f"Embeddings of {len(images.manifest):,} images, and attention maps, are in {settings.output_dir}"
        say("\n".join([*notes, done]))
        return settings.output_dir

    def _embed(
        self, features: Callable[[Tensor], Tensor], images: ImageSet, device: torch.device, config: Config
    ) -> Tensor:
        def embed(batch: Tensor) -> Tensor:
            with blaming("inferer"):
                return self.inferer(batch, features)

        postprocessing, handlers = config.build_changed("postprocessing", NO_TRANSFORMS), config.handlers("handlers")
        if postprocessing is None and not handlers:
            return map_images(
                embed, images.pixels, device, "Embedding", config.changed("inferer", SIMPLE_INFERER) is None
            )
        found: list[Tensor] = []
        job = Job(lambda _, batch: embed(batch), images.pixels, images.manifest.paths(), found.append)
        ImageEvaluator([job], device, postprocessing, handlers).run()
        return found[0]


def _backbone(settings: EmbeddingSettings) -> Backbone:
    if settings.backbone is None and not (settings.bundle_root / "models").is_dir():
        raise InputError("This bundle has no weights of its own. Add --backbone with a pretraining output_dir.")
    source, config = settings.backbone or settings.bundle_root, settings.bundle_config
    backbone = load_backbone(
        source, settings.stated_for_file(), image_size=settings.image_size, pooling=settings.pooling
    )
    as_stored = [_BUILDER]
    if config.is_in(backbone.path):
        as_stored.append(_BUILDER | stored.read_description(backbone.path)["spec"]["architecture"])
    if not (config.decides("network_def", backbone.path, _BUILDER) and config.changed("network_def", *as_stored)):
        return backbone
    if idle := settings.differing("image_size", "pooling"):
        raise InputError(f"'{idle[0]}' does nothing with this 'network_def'. Give it there.")
    network = network_in(config, {"image_size": backbone.network.image_size})
    load_strictly(network, network.adapt_weights(backbone.network.state_dict()), source)
    return replace(backbone, network=network.eval())


def _preprocessing(settings: EmbeddingSettings, backbone: Backbone) -> Pipeline:
    """The config's, if the user has changed it; otherwise the backbone's own, at the size that is asked for."""
    config, size = settings.bundle_config, backbone.network.image_size
    decides = config.decides(pipeline.ID, backbone.path, *pipeline.AS_SHIPPED)
    if decides and config.is_in(backbone.path):
        spec = stored.read_description(backbone.path)["spec"]
        theirs = Pipeline.parse(spec["preprocessing"])
        decides = Pipeline.of(config.portable(pipeline.ID), theirs, spec["architecture"]["image_size"]) != theirs
    return choose_pipeline(config if decides else Config(), settings, size, backbone.preprocessing)


def _precision(settings: EmbeddingSettings, backbone: Backbone, images: ImageSet, device: torch.device) -> Precision:
    """A format 1 bundle keeps the numbers that it gave."""
    encoder, asked = SampledEncoder(backbone.network), settings.precision
    if asked == "auto" and (backbone.path / stored.METADATA).is_file():
        asked = "fp32" if stored.read_description(backbone.path)["format_version"] == 1 else asked
    settle_precision([encoder], images.pixels, asked, device, settings.cache_dir)
    return encoder.precision


def _write(folder: Path, images: ImageSet, embeddings: Tensor) -> None:
    with replacing(folder / "embeddings.npz") as path:
        np.savez(path, images=np.array(images.manifest.images.tolist()), embeddings=embeddings.numpy())


def _remove_maps(folder: Path, dataset: Manifest) -> None:
    """An earlier attempt may have drawn more."""
    for name in dataset.images if folder.is_dir() else ():
        (folder / f"{name}.png").unlink(missing_ok=True)


@torch.no_grad()
def _draw(folder: Path, images: ImageSet, network: Encoder, device: torch.device) -> None:
    for row, name in enumerate(images.manifest.images):
        image = as_float(images.pixels[row : row + 1])
        maps = network.attention_maps(image.to(device)).cpu()
        with replacing(folder / f"{name}.png") as path:
            attention_strip(image[0], maps[0]).save(path)
