"""The parts of a pretraining step: making views beside lightly's PIL pipeline, and each attention variant."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hma_monai.core.memory import keep_freed_memory
from hma_monai.data.datasets import list_images
from hma_monai.networks.architecture import Architecture
from hma_monai.networks.attention import VARIANTS
from hma_monai.networks.masks import ForwardMasks, head_scale
from hma_monai.networks.precision import Arithmetic, fastest_precision
from hma_monai.networks.vit import VisionTransformer
from hma_monai.pretraining.dino import Dino, DinoSettings, MultiCropInferer
from hma_monai.transforms.multicrop import MultiCropd
from hma_monai.transforms.pipeline import Pipeline, cached_pixels

from .generated import SOURCES, write_images
from .measuring import seconds
from .peer import Views

BATCH = 2  # a CPU's micro-batch


def median_seconds(works: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The works take turns, so that a drift in the machine's speed falls on all alike. The first round is warm-up."""
    times = [[seconds(work) for work in works.values()] for _ in range(1 + rounds)]
    return dict(zip(works, np.median(times[1:], axis=0), strict=True))


def views(*sources: str, rounds: int = 7) -> None:
    """Milliseconds for the ten views of one image, on one core. `sources` are jpeg, png and fundus, by default all."""
    torch.set_num_threads(1)
    keep_freed_memory()
    print(f"{'source':8}{'hma-monai':>12}{'lightly':>10}{'ratio':>8}")
    for source in sources or SOURCES:
        with tempfile.TemporaryDirectory() as scratch:
            ours, peer = median_seconds(_view_makers(Path(scratch), source), rounds).values()
        print(f"{source:8}{1000 * ours / BATCH:12.1f}{1000 * peer / BATCH:10.1f}{peer / ours:8.1f}")


def _view_makers(scratch: Path, source: str) -> dict[str, Callable[[], object]]:
    folder = write_images(scratch, source, BATCH)
    preprocessing = Pipeline.parse({"modality": SOURCES[source][0]})
    _, pixels = cached_pixels(list_images(folder), preprocessing, 320, scratch / "cache")
    multi_crop, peer = MultiCropd(), Views(sorted(folder.iterdir()))
    return {
        "ours": lambda: multi_crop({"image": pixels[np.arange(BATCH)]}),
        "peer": lambda: [peer[row] for row in range(BATCH)],
    }


def attention(device: str = "cpu", rounds: int = 3, **keys: Any) -> None:
    """The forward and backward pass for each variant, uncompiled; HMA's is one that masks.

    `keys` are those of the architecture, which is ViT-S, and of DINO.
    """
    keep_freed_memory()
    batch = BATCH if device == "cpu" else 64
    architecture = {key: keys.pop(key) for key in Architecture.model_fields if key in keys}
    settings = DinoSettings.parse(keys)
    crops = torch.rand(2, batch, 1, 224, 224, device=device), torch.rand(8, batch, 1, 96, 96, device=device)

    def learn(dino: Dino, noise: ForwardMasks) -> None:
        with Arithmetic(fastest_precision(torch.device(device), dino), torch.device(device))():
            loss = dino(*crops, noise).loss
        loss.backward()

    works: dict[str, Callable[[], object]] = {}
    for name in VARIANTS:
        backbone = VisionTransformer(shape := Architecture.parse({"attention": name} | architecture))
        noise = ForwardMasks(head_scale(shape, [(0,) if name == "hma" else ()]).to(device))
        works[name] = partial(learn, Dino(backbone, MultiCropInferer(), settings, group_size=1).to(device), noise)
    medians = median_seconds(works, rounds)
    print(f"{'attention':18}{'images/s':>10}{'time against softmax':>22}")
    for name, value in medians.items():
        print(f"{name:18}{batch / value:10.2f}{value / medians['softmax']:22.2f}")
