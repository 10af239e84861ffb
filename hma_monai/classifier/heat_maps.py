"""Heat maps: where in an image a model finds its evidence for each output."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image

from ..core.errors import InputError, did_you_mean
from ..data.images.reader import read_picture
from ..transforms.inverse import prepare_invertibly
from .attribution import Attribution

if TYPE_CHECKING:
    from .model import Model

_COLOURS = np.array([(0, 60, 255), (0, 200, 255), (120, 255, 60), (255, 255, 0)])
"""From faint to strong. None of them is a colour of a retina or of an X-ray."""
_MOST_OPACITY = 0.55
_FAINTEST = 0.2


class HeatMapper:
    """Makes `heat_maps` of many images, setting the model up once. It serves one thread at a time."""

    def __init__(self, model: "Model") -> None:
        self.model, self.attribution = model, Attribution(model.classifier)

    def __call__(
        self,
        path: str | os.PathLike[str],
        labels: Sequence[str] | None = None,
        shape: tuple[int, int] | None = None,
        faded: bool = True,
    ) -> np.ndarray:
        model, path = self.model, os.fspath(path)
        for label in labels or ():
            if label not in model.labels:
                raise InputError(f"The model has no label '{label}'.{did_you_mean(label, model.labels)}")
        outputs = [model.labels.index(label) for label in (model.labels if labels is None else labels)]
        pixels, undo = prepare_invertibly(path, model.preprocessing, model.classifier.image_size)
        evidence, strengths = self.attribution(pixels, outputs)
        maps = undo(evidence, shape or read_picture(path).size[::-1]).clamp_(min=0)
        peaks = maps.amax((1, 2)).clamp(min=torch.finfo().tiny)
        return maps.div_(peaks[:, None, None]).mul_(strengths[:, None, None] if faded else 1).numpy()


def heat_maps(
    model: "Model",
    path: str | os.PathLike[str],
    labels: Sequence[str] | None = None,
    shape: tuple[int, int] | None = None,
    faded: bool = True,
) -> np.ndarray:
    """float32 (labels, height, width) in [0, 1], over the image as `read_picture` gives it.

    Args:
        labels: some of `model.labels`; by default all.
        shape: the height and width of the picture that the maps are for; by default the image's own.
        faded: a map reaches 1 only if its label is called, and is empty if the model abstains. Without this, every
            map that has any evidence reaches 1.
    """
    return HeatMapper(model)(path, labels, shape, faded)


def draw_heat_map(picture: Image.Image, heat_map: np.ndarray) -> Image.Image:
    """An RGB copy of `picture` under one of its `heat_maps`, of any size. Where the map is faint, nothing changes."""
    return Image.alpha_composite(picture.convert("RGBA"), heat_map_layer(heat_map, picture.size)).convert("RGB")


def heat_map_layer(heat_map: np.ndarray, size: tuple[int, int] | None = None) -> Image.Image:
    """The RGBA colours that `draw_heat_map` lays over a picture of that width and height."""
    levels = Image.fromarray(np.rint(255 * heat_map.clip(0, 1)).astype(np.uint8))
    layer = levels.resize(size or levels.size, Image.Resampling.BILINEAR)
    shares = ((np.arange(256) / 255 - _FAINTEST) / (1 - _FAINTEST)).clip(0)
    colours = [np.interp(shares, np.linspace(0, 1, len(_COLOURS)), channel) for channel in _COLOURS.T]
    opacity = 255 * _MOST_OPACITY * (2 * shares).clip(max=1)
    layer.putpalette(np.rint(np.column_stack([*colours, opacity])).astype(np.uint8).tobytes(), "RGBA")
    return layer.convert("RGBA")
