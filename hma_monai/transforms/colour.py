"""Colour changes for a batch of (batch, 1 or 3, height, width) in [0, 1], each image with its own parameters."""

import torch
from torch import Tensor

_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)


def colour_jitter(images: Tensor, amounts: Tensor, order: Tensor) -> Tensor:
    """Change brightness, contrast, saturation and hue by `amounts` (batch, 4), each image in its own `order`."""
    is_grey = images.shape[1] == 1  # then it has no saturation or hue to change
    turns, changes = order[:, : _SATURATION if is_grey else _HUE].sort(1)
    factors = amounts.gather(1, changes)
    if is_grey:
        return _blend_in_turn(images, changes, factors)
    # The hue change is the costly one. It runs once for the whole batch, between two rounds of the others
    # in which a factor of 1 stands for "not now".
    before_hue = turns < order[:, _HUE:]
    images = _blend_in_turn(images, changes, factors.where(before_hue, 1))
    images = _shift_hue(images, amounts[:, _HUE])
    return _blend_in_turn(images, changes, factors.where(~before_hue, 1))


def greyscale(images: Tensor, chosen: Tensor) -> Tensor:
    return images if images.shape[1] == 1 else torch.lerp(images, _luma(images), _each(chosen).to(images.dtype))


def solarise(images: Tensor, chosen: Tensor) -> Tensor:
    """Invert the values from 0.5 up, in the `chosen` images."""
    return torch.minimum(images, _each(2.0 - chosen.to(images.dtype)) - images)


def _blend_in_turn(images: Tensor, changes: Tensor, factors: Tensor) -> Tensor:
    """Brightness, contrast and saturation each blend the image with another: black, its mean grey, its grey."""
    for change, factor in zip(changes.T, factors.T, strict=True):
        grey = _luma(images)
        other = grey.mean((2, 3), keepdim=True) * _each(change == _CONTRAST)
        if images.shape[1] > 1:
            other = torch.addcmul(other, grey, _each(change == _SATURATION).to(grey.dtype))
        images = (images * _each(factor)).add_(other * _each(1 - factor)).clamp_(0, 1)
    return images


def _shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    sector = torch.where(
        value == red, green - blue, torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    sixths = sector / chroma.clamp(min=1e-12) + 6 * _each(turns)
    # A channel falls from `value` by `chroma` as the hue moves from one to two sixths away from the channel's own.
    offset = sixths - torch.arange(0, 6, 2, device=images.device).view(3, 1, 1)
    away = offset.sub_((offset / 6).round_(), alpha=6).abs_()
    return torch.addcmul(value, away.sub_(1).clamp_(0, 1), chroma, value=-1)


def _luma(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _each(values: Tensor) -> Tensor:
    return values[:, None, None, None]
