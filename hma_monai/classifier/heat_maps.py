"""Heat maps: where in an image a model finds its evidence for each output."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image

from ..core.errors import InputError, did_you_mean
from ..data.identities import identified_files
from ..data.images.reader import read_picture
from ..metrics.predictions import Predictions
from ..transforms.inverse import prepare_invertibly
from .attribution import Attribution, outputs_without_map

if TYPE_CHECKING:
    from .model import Model

_COLOURS = np.array([(0, 60, 255), (0, 200, 255), (120, 255, 60), (255, 255, 0)])
"""From faint to strong. There is no red, which a retina would swallow."""
_MOST_OPACITY = 0.55
_FAINTEST = 0.2


class HeatMapper:
    """Makes `Model.heat_maps` of many images, setting the model up once. It serves one thread at a time."""

    def __init__(self, model: "Model") -> None:
        self.model = model
        without_map = outputs_without_map(model.classifier.readout)
        self.labels = [label for output, label in enumerate(model.labels) if output not in without_map]
        """Those whose maps can show anything."""

    @cached_property
    def attribution(self) -> Attribution:
        return Attribution(self.model.classifier)

    def __call__(
        self,
        path: str | os.PathLike[str],
        labels: Sequence[str] | None = None,
        shape: tuple[int, int] | None = None,
        faded: bool = True,
    ) -> np.ndarray:
        model, path = self.model, os.fspath(path)
        labels = model.labels if labels is None else [labels] if isinstance(labels, str) else labels
        for label in labels:
            if label not in model.labels:
                raise InputError(f"The model has no label '{label}'.{did_you_mean(label, model.labels)}")
        if shape is not None and (len(shape) != 2 or min(shape) < 1):
            raise InputError(f"'shape' must be a height and a width in pixels, not {shape}.")
        pixels, undo = prepare_invertibly(path, model.preprocessing, model.classifier.image_size)
        evidence, peaks = self.attribution(pixels, [model.labels.index(label) for label in labels])
        if faded and model.has_other_view(identified_files([path])).any():
            peaks.zero_()
        shape = shape or read_picture(path).size[::-1]
        maps = torch.zeros(len(labels), *shape)
        for heat_map, square, peak in zip(maps, evidence, peaks if faded else torch.ones_like(peaks), strict=True):
            if peak and (highest := heat_map.copy_(undo(square[None], shape)[0]).clamp_(min=0).max()):
                heat_map.div_(highest).mul_(peak)
        return maps.numpy()


def with_heat_maps(result: Predictions, *models: "Model") -> Predictions:
    """For the page of mistakes: `result` with the model that gave it, or with that of each fold."""
    return replace(result, heat_mappers=tuple(map(HeatMapper, models)))


def draw_heat_map(image: Image.Image | str | os.PathLike[str], heat_map: np.ndarray) -> Image.Image:
    """An RGB copy of a picture or file under one of its `heat_maps`, of any size. Where that is faint, it is clear."""
    picture = image if isinstance(image, Image.Image) else read_picture(os.fspath(image))
    return Image.alpha_composite(picture.convert("RGBA"), heat_map_layer(heat_map, picture.size)).convert("RGB")


def heat_map_layer(heat_map: np.ndarray, size: tuple[int, int] | None = None) -> Image.Image:
    """The RGBA colours that `draw_heat_map` lays over a picture of that width and height."""
    if heat_map.ndim != 2:
        raise InputError(f"A heat map is (height, width), not {heat_map.shape}. Choose one label's, such as maps[0].")
    levels = Image.fromarray(np.rint(255 * heat_map.clip(0, 1)).astype(np.uint8))
    layer = levels.resize(size or levels.size, Image.Resampling.BILINEAR)
    shares = ((np.arange(256) / 255 - _FAINTEST) / (1 - _FAINTEST)).clip(0)
    colours = [np.interp(shares, np.linspace(0, 1, len(_COLOURS)), channel) for channel in _COLOURS.T]
    opacity = 255 * _MOST_OPACITY * (2 * shares).clip(max=1)
    layer.putpalette(np.rint(np.column_stack([*colours, opacity])).astype(np.uint8).tobytes(), "RGBA")
    return layer.convert("RGBA")
