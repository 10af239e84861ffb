"""A picture in 512 bytes that survive re-encoding and resizing: the lowest frequencies of its cosine transform."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from PIL import Image

from .reader import SMALLEST_DRAFT, read_picture

SIGNATURE = np.dtype(("<f2", 256))
"""Runs keep signatures in their records, so those of any two releases must compare."""
_SIDE = 64
_BLANK_RANGE = 8
"""Grey levels: what is left of sensor noise and JPEG ripples in a thumbnail of nothing."""
_MARKER_PIXELS = _SIDE**2 // 200
"""So many of the brightest and darkest do not count: a side marker on an unexposed plate is no picture."""

_steps = np.arange(_SIDE)
_COSINES = np.cos(np.pi * _steps[:, None] * (_steps + 0.5) / _SIDE) * np.where(_steps, 1, 0.5**0.5)[:, None]
_squares = np.add.outer(_steps**2, _steps**2).ravel()
_LOWEST = _squares.argsort(kind="stable")[1 : 1 + SIGNATURE.shape[0]]  # the first is the mean
FREQUENCIES = np.sqrt(_squares[_LOWEST] / _squares[_LOWEST[-1]]).astype(np.float32)
"""Of each coefficient, as a share of the highest."""
_DOWN, _ACROSS = np.divmod(_LOWEST, _SIDE)


def signature(picture: Image.Image) -> np.ndarray:
    """Of length 1, whatever the picture's brightness and contrast; or all zeros if the picture is blank."""
    thumbnail = _thumbnail(picture)
    levels = np.sort(thumbnail, axis=None)
    if levels[-1 - _MARKER_PIXELS] - levels[_MARKER_PIXELS] < _BLANK_RANGE:
        return np.zeros((), SIGNATURE)
    coefficients = (_COSINES @ thumbnail @ _COSINES.T).ravel()[_LOWEST]
    return (coefficients / np.linalg.norm(coefficients)).astype(SIGNATURE.base)


def file_signature(path: str) -> np.ndarray:
    return signature(read_picture(path, SMALLEST_DRAFT))


def is_blank(signatures: np.ndarray) -> np.ndarray:
    """For one signature, or for each row."""
    return np.asarray(~signatures.any(axis=-1))


def orientations(signatures: np.ndarray) -> Iterator[np.ndarray]:
    """The rows as they are, and then as they would be for each mirror image, quarter turn and negative of the pictures.

    Mirroring negates the odd frequencies along one axis, and transposing swaps the axes. Two of the highest
    frequencies are then not known, and are NaN.
    """
    partners = _ACROSS[:, None] * _SIDE + _DOWN[:, None] == _LOWEST
    for rows in (signatures, np.where(partners.any(1), signatures[:, partners.argmax(1)], np.nan)):
        for sign, vertical, horizontal in product((1, -1), repeat=3):
            yield rows * (sign * vertical**_DOWN * horizontal**_ACROSS).astype(rows.dtype)


def _thumbnail(picture: Image.Image) -> np.ndarray:
    """In floats, since rounding would be as large as a dark picture's detail."""
    grey = picture if picture.mode == "L" else picture.convert("L")
    across, down = (max(1, side // SMALLEST_DRAFT) for side in grey.size)
    box = (0, 0, grey.width / across, grey.height / down)
    return np.asarray(grey.reduce((across, down)).convert("F").resize((_SIDE, _SIDE), Image.Resampling.BICUBIC, box))
