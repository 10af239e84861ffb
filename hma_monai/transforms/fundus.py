"""A fundus photograph as its field alone: cropped, padded to a square, and under one fixed mask."""

import math
from typing import Literal

import numpy as np
from PIL import Image

FundusContrast = Literal["none", "graham", "clahe"]
MASK_RADIUS = 0.97
"""As a share of the field's. It hides the rim, whose notches and sharpness tell which camera took the picture."""


def field_window(picture: Image.Image, size: int) -> tuple[tuple[float, float, float, float], np.ndarray]:
    """The left, top, width and height of what is cut from an RGB `picture`, and the (size, size) mask laid over it."""
    from .field import find_field  # SciPy and scikit-image are slow to import, and chest X-rays need neither

    field = find_field(picture)
    width, height = 2 * field.radius, 2 * field.radius * field.stretch
    left, top = field.x - width / 2, field.y - height / 2
    steps = (np.arange(size) + 0.5) / size
    x, y = left + steps * width, top + steps[:, None] * height
    shown = (steps - 0.5) ** 2 + (steps[:, None] - 0.5) ** 2 <= (MASK_RADIUS / 2) ** 2
    shown &= (field.box[0] + width / size < x) & (x < field.box[2] - width / size)
    shown &= (field.box[1] + height / size < y) & (y < field.box[3] - height / size)
    return (left, top, width, height), shown


def square_fundus(picture: Image.Image, size: int, contrast: FundusContrast) -> np.ndarray:
    """uint8 (3, size, size)."""
    picture = picture if picture.mode == "RGB" else picture.convert("RGB")
    (left, top, width, height), shown = field_window(picture, size)
    # Cropping pads with black but takes whole pixels; resizing takes the fractions.
    column, row = math.floor(left), math.floor(top)
    cropped = picture.crop((column, row, column + math.ceil(width) + 1, row + math.ceil(height) + 1))
    box = (left - column, top - row, left - column + width, top - row + height)
    pixels = np.asarray(cropped.resize((size, size), Image.Resampling.BICUBIC, box, reducing_gap=3))
    if contrast != "none" and pixels[shown].any():  # a black frame stays black
        pixels = np.rint((_graham if contrast == "graham" else _clahe)(pixels, shown).clip(0, 255)).astype(np.uint8)
    return pixels.transpose(2, 0, 1) * shown


def _graham(pixels: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """4·(I − local mean) + 128, at σ = radius / 30. The mean is over retina only, or the rim would glow."""
    from skimage.filters import gaussian

    weighted = np.dstack([pixels, np.ones_like(shown)]).astype(np.float32) * shown[..., None]
    blurred = gaussian(weighted, len(pixels) / 2 / 30, mode="constant", channel_axis=2)
    return 4 * (pixels - blurred[..., :3] / blurred[..., 3:].clip(1e-6)) + 128


def _clahe(pixels: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """The surround takes the retina's mean colour first, so that it does not skew the tiles at the rim."""
    from skimage.exposure import equalize_adapthist

    filled = np.where(shown[..., None], pixels, pixels[shown].mean(axis=0)).astype(np.float32)
    brightness = filled.max(axis=2)
    equalised = 255 * equalize_adapthist(brightness / 255, clip_limit=0.01)
    return filled * (equalised / brightness.clip(1))[..., None]
