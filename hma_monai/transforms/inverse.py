"""The way back from a network's square input to the picture that it was made from."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..core.definitions import blaming, instantiate
from ..core.errors import InputError
from ..data.images.reader import as_picture, read_image
from .filters import as_float
from .fundus import field_window
from .pipeline import ID, Pipeline
from .preprocessing import Preprocessing, prepare

Shape = tuple[int, ...]
Undo = Callable[[Tensor, Shape], Tensor]
"""From (maps, rows, columns) over a transform's output to maps of this height and width over its input."""
_SPOTS = ((0.40, 0.31), (0.56, 0.67))
"""Shares of height and width, off every axis of symmetry and inside any likely crop."""
_SPOT_RADIUS = 0.03
_THUMBNAIL = (64, 64)


class Invertible(NamedTuple):
    pixels: Tensor
    """(channels, size, size): what the network is given."""
    undo: Undo
    """Onto the picture as `read_picture` gives it. What the network was not shown gets 0."""


def prepare_invertibly(path: str, pipeline: Pipeline, size: int) -> Invertible:
    if pipeline.transform is not None:
        return _through_own_transforms(path, instantiate(pipeline.definition(size), ID))
    pixels, _, picture = prepare(path, pipeline, size)
    return Invertible(as_float(torch.tensor(pixels)), _undo_square(picture, pipeline, size))


def resized(maps: Tensor, shape: Shape) -> Tensor:
    return F.interpolate(maps[None], shape, mode="bilinear", antialias=shape[0] < maps.shape[1])[0]


def _undo_square(picture: Image.Image, preprocessing: Preprocessing, size: int) -> Undo:
    if preprocessing.modality != "fundus":
        return resized
    (left, top, width, height), shown = field_window(picture.convert("RGB"), size)
    # From the picture's coordinates to the window's, both running from -1 to 1.
    across = [picture.width / width, 0, (picture.width - 2 * left) / width - 1]
    down = [0, picture.height / height, (picture.height - 2 * top) / height - 1]

    def undo(maps: Tensor, shape: Shape) -> Tensor:
        grid = F.affine_grid(torch.tensor([[across, down]]), [1, 1, *shape], align_corners=False)
        seen = resized(maps, (size, size)) * torch.from_numpy(shown)
        return F.grid_sample(seen[None], grid, align_corners=False)[0]

    return undo


def _through_own_transforms(path: str, transform: Any) -> Invertible:
    from monai.transforms import Compose

    data: dict[str, Any] = {"image": path}
    steps: list[tuple[Undo, Shape | None]] = []
    for step in Compose([transform]).flatten().transforms:
        before = data
        with blaming(ID, f"(on {path})"):
            data = step(dict(before))
        if not _is_picture(data["image"]):
            steps.clear()
        elif steps:
            steps.append((_undo_step(step, before), _image(before).shape[1:]))
        else:
            steps.append((_undo_reading(path, _image(data), type(step).__name__), None))

    def undo(maps: Tensor, shape: Shape) -> Tensor:
        for undo_step, own_shape in reversed(steps):
            maps = undo_step(maps, own_shape or shape)
        return maps

    return Invertible(_image(data), undo)


def _is_picture(image: Any) -> bool:
    return getattr(image, "ndim", 0) == 3 and len(image) <= 4


def _image(data: dict[str, Any]) -> Tensor:
    return torch.tensor(np.ascontiguousarray(data["image"], np.float32))


def _undo_reading(path: str, image: Tensor, reader: str) -> Undo:
    """Readers differ in which way up they give a picture: MONAI's `LoadImaged` transposes it."""

    def undo(maps: Tensor, shape: Shape, turns: int, mirrored: bool) -> Tensor:
        return resized((maps.mT if mirrored else maps).rot90(turns, (1, 2)), shape)

    ours, theirs = (resized(each[:3], _THUMBNAIL).mean(0, True) for each in (torch.from_numpy(read_image(path)), image))
    ways = [partial(undo, turns=turns, mirrored=mirrored) for mirrored in (False, True) for turns in range(4)]
    pairs = (torch.cat([ours, way(theirs, _THUMBNAIL)]).flatten(1) for way in ways)
    likeness = torch.stack([pair.corrcoef()[0, 1].abs().nan_to_num(1) for pair in pairs])  # NaN: the picture is blank
    if likeness.max() < 0.8:
        raise InputError(
            f"A heat map cannot be laid on {path}, because {reader} in '{ID}' gives another picture than a viewer "
            "shows. Read images with hma_monai.ReadImaged."
        )
    return ways[int(likeness.argmax())]


def _undo_step(step: Any, before: dict[str, Any]) -> Undo:
    """MONAI's `inverse` where the step has one; any other must leave everything in its place."""
    from monai.data import MetaTensor
    from monai.transforms import InvertibleTransform, Lambdad

    from .dictionary import Preprocessd

    image = _image(before)
    if isinstance(step, Preprocessd):
        return _undo_square(as_picture(image.numpy()), step.preprocessing, step.size)
    after = step({**before, "image": MetaTensor(image.clone())})
    output, operations = _image(after), getattr(after["image"], "applied_operations", [])
    # A Lambdad claims to be invertible, but any inverse that it has is for intensities.
    has_inverse = operations and isinstance(step, InvertibleTransform) and not isinstance(step, Lambdad)

    def undo(maps: Tensor, shape: Shape) -> Tensor:
        if has_inverse:
            traced = MetaTensor(resized(maps, output.shape[1:]), applied_operations=deepcopy(operations))
            maps = _image(step.inverse({**after, "image": traced}))
        return resized(maps, shape)

    for row, column in _SPOTS:
        spotted, place = _with_spot(image, row, column)
        changed = _image(step({**before, "image": MetaTensor(spotted)}))
        if changed.shape != output.shape or not (change := (changed - output).abs().amax(0, True)).any():
            continue  # the spot has altered a crop, or lies outside it
        found = divmod(int(F.avg_pool2d(undo(change, _THUMBNAIL), 3, 1, 1).argmax()), _THUMBNAIL[1])
        if (torch.tensor(found) + 0.5 - torch.tensor(place) * _THUMBNAIL[0]).abs().max() > 2.5:
            raise InputError(
                f"A heat map cannot be laid on the original image, because {type(step).__name__} in '{ID}' moves "
                "pixels and has no inverse. Use MONAI's spatial transforms, or make it an InvertibleTransform."
            )
    return undo


def _with_spot(image: Tensor, row: float, column: float) -> tuple[Tensor, tuple[float, float]]:
    """A copy in which a small square has the darkest or the brightest value, whichever differs more."""
    window = [
        slice(int((share - _SPOT_RADIUS) * side), int((share + _SPOT_RADIUS) * side) + 1)
        for share, side in zip((row, column), image.shape[1:], strict=True)
    ]
    spotted, (low, high) = image.clone(), image.aminmax()
    spot = spotted[:, window[0], window[1]]
    spot.fill_(low if spot.mean() > (low + high) / 2 else high)
    centre = [(part.start + part.stop) / 2 / side for part, side in zip(window, image.shape[1:], strict=True)]
    return spotted, (centre[0], centre[1])
