"""The one image reader, for training, inference and serving."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from ...core.errors import InputError
from . import png, tiff
from .archives import ARCHIVED, read_archived
from .levels import check_size, windowed

_NIFTI = (".nii", ".nii.gz")
_DICOM = (".dcm", ".dicom")
NOT_DICOM_SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".webp", *_NIFTI)
SUFFIXES = (*NOT_DICOM_SUFFIXES, *_DICOM)
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP")
SMALLEST_DRAFT = 256
"""A reduced JPEG's sides are rounded up to whole pixels. Below this size, that would visibly shift the picture."""


class UnreadableImage(InputError):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.reason}."


def read_image(path: str | Path, at_least: int | None = None) -> np.ndarray:
    """float32 (channels, height, width) in [0, 1], as a viewer would show it: one channel if grey, else three.

    Args:
        at_least: lets a JPEG be decoded at a half, quarter or eighth of its size, if both sides keep this many pixels
            (and 256).
    """
    return as_array(_decode(os.fspath(path), at_least))


def read_picture(path: str | Path, at_least: int | None = None) -> Image.Image:
    """`read_image` as an 8-bit grey or RGB picture, without the detour through floats for an 8-bit file."""
    decoded = _decode(os.fspath(path), at_least, eight_bit=True)
    return decoded if isinstance(decoded, Image.Image) else as_picture(as_array(decoded))


def as_array(picture: Image.Image | np.ndarray) -> np.ndarray:
    """float32 (channels, height, width) in [0, 1]."""
    values = windowed(np.asarray(picture)) if isinstance(picture, Image.Image) else picture
    return np.ascontiguousarray(np.atleast_3d(values).transpose(2, 0, 1))


def as_picture(image: np.ndarray) -> Image.Image:
    """The inverse of `as_array`, rounded to 8 bits."""
    levels = _in_8_bits(image)
    return Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0))


def _in_8_bits(values: np.ndarray) -> np.ndarray:
    scaled = values * 255
    return np.rint(scaled, out=scaled).astype(np.uint8)


def is_dicom(path: str) -> bool:
    """By content, since DICOM files have any extension or none."""
    with Path(path).open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def reads_as_dicom(path: str) -> bool:
    """Old files lack the preamble that `is_dicom` looks for, and only their name says what they are."""
    return is_dicom(path) or path.lower().endswith(_DICOM)


def is_dicom_file(path: str) -> bool:
    """`reads_as_dicom` for a path that may lead nowhere, or into an archive."""
    with suppress(OSError):
        return reads_as_dicom(path)
    return False


def _decode(path: str, at_least: int | None, *, eight_bit: bool = False) -> Image.Image | np.ndarray:
    """An 8-bit picture, or for anything deeper float32 (height, width[, 3]) in [0, 1].

    Args:
        eight_bit: the caller wants no more, which spares a DICOM film the floats.
    """
    try:
        if match := ARCHIVED.fullmatch(path):
            return read_archived(**match.groupdict())
        if path.lower().endswith(_NIFTI):
            from .nifti import read_nifti  # importing nibabel and pydicom takes longer than reading a hundred PNGs

            return read_nifti(path)
        if reads_as_dicom(path):
            from .dicom import read_dicom

            return Image.fromarray(read_dicom(path, _in_8_bits)) if eight_bit else read_dicom(path)
        return _read_with_pillow(path, at_least)
    except UnidentifiedImageError:
        reason = "it is empty, damaged, or not PNG, JPEG, DICOM, NIfTI, or TIFF of up to 32 bits (16 in colour)"
        raise UnreadableImage(path, reason) from None
    except Exception as error:  # a damaged file can fail in almost any way, in any of the decoders
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:240] or type(error).__name__
        raise UnreadableImage(path, reason.rstrip(".")) from error


def _read_with_pillow(path: str, at_least: int | None) -> Image.Image | np.ndarray:
    """From a file object: given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one."""
    with Path(path).open("rb") as file:
        try:
            return _read_stream(file, at_least)
        except ValueError as error:
            if "MAX_TEXT" not in str(error):
                raise
            return _read_stream(png.without_metadata(file), at_least)


def _read_stream(file: IO[bytes], at_least: int | None) -> Image.Image | np.ndarray:
    picture = Image.open(file, formats=_PILLOW_FORMATS)
    check_size(*picture.size)
    if isinstance(picture, TiffImageFile):
        tiff.check(picture)
    if at_least:
        side = max(at_least, SMALLEST_DRAFT)
        picture.draft(None, (side, side))
    deep_colour = picture.mode in ("RGB", "RGBA") and re.search(";16[BLN]", str(picture.tile))
    _load_upright(picture)
    if deep_colour:
        return _with_low_bytes(picture, file)
    if picture.mode.startswith(("I", "F")):
        return tiff.deep_grey(picture) if isinstance(picture, TiffImageFile) else windowed(np.asarray(picture))
    if picture.mode in ("P", "PA"):
        colours = np.asarray(picture.convert("RGBA"))[..., :3]
        return Image.fromarray(colours if np.ptp(colours, axis=2).any() else colours[..., 0])
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    return picture if picture.mode == mode else picture.convert(mode)


def _load_upright(picture: Image.Image) -> None:
    picture.load()
    with suppress(SyntaxError):  # Pillow's error for damaged EXIF data, which viewers pass over
        ImageOps.exif_transpose(picture, in_place=True)


def _with_low_bytes(high: Image.Image, file: IO[bytes]) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour, which leaves 16 levels of a 12-bit picture.

    Decoding it again with the opposite byte order gives the low byte.
    """
    low = Image.open(file, formats=_PILLOW_FORMATS)
    first: Any = low.tile[0].args
    layout = first if isinstance(first, str) else first[0]
    grey = layout == "LA;16B"  # of its four bytes, ARGB takes the second for red
    swapped = "ARGB" if grey else layout[:-1] + ("L" if layout.endswith("B") else "B")
    low.tile = [
        tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *(tile.args or ())[1:]))
        for tile in low.tile
    ]
    _load_upright(low)
    values = np.asarray(high).astype(np.uint16) << 8 | np.asarray(low)
    return windowed(values[..., 0] if grey else values[..., :3])
