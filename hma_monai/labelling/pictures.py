"""An image for the page's viewer: at its full size, and at its full depth."""

import io
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from starlette.responses import Response

from ..data.images.dicom import read_dicom
from ..data.images.reader import as_picture, read_image, read_picture, reads_as_dicom

_THUMBNAIL = 160
_SAMPLE = 100_000
_TOP = 2**16 - 1


def full_picture(path: Path) -> Response:
    """The file as it is; a PNG if 8 bits lose nothing; or else 16-bit levels, which no browser's decoder keeps."""
    if media_type := _type_for_browsers(path):
        return Response(path.read_bytes(), media_type=media_type)
    shown = read_image(path)
    if path.is_file() and len(shown) == 1 and reads_as_dicom(str(path)):
        shown = _unclipped(shown, read_dicom(str(path), voi=False)[None])
    low, high = min(float(shown.min()), 0), max(float(shown.max()), 1)
    if (low, high) == (0, 1) and np.abs(shown * 255 - np.rint(shown * 255)).max() < 1e-3:
        return png(as_picture(shown))
    levels = np.rint((shown.transpose(1, 2, 0) - low) * (_TOP / (high - low))).astype("<u2")
    black, white = (_TOP * (shade - low) / (high - low) for shade in (0, 1))
    layout = ",".join(map(str, (*levels.shape, black, white)))
    return Response(levels.tobytes(), media_type="application/octet-stream", headers={"x-levels": layout})


def thumbnail(path: Path) -> Response:
    picture = read_picture(path, _THUMBNAIL)
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return png(picture)


def png(picture: Image.Image) -> Response:
    content = io.BytesIO()
    Image.fromarray(np.asarray(picture)).save(content, "PNG", compress_level=1)  # without the file's metadata
    return Response(content.getvalue(), media_type="image/png")


def _type_for_browsers(path: Path) -> str | None:
    """The media type of a file that a browser is sure to decode as we do: upright, opaque and of 8 bits."""
    try:
        with Image.open(path, formats=["JPEG", "PNG"]) as picture:
            is_plain = (
                picture.mode in ("L", "RGB") and ";" not in str(picture.tile) and not picture.has_transparency_data
            )
            is_upright = picture.getexif().get(ExifTags.Base.Orientation, 1) == 1
            return picture.get_format_mimetype() if is_plain and is_upright else None
    except (OSError, SyntaxError, ValueError):
        return None


def _unclipped(shown: np.ndarray, unwindowed: np.ndarray) -> np.ndarray:
    """`shown`, continued below 0 and above 1 where the file's window has clipped it, so a wider window finds detail."""
    inside = (shown > 0) & (shown < 1)
    values, shades = (each[inside][:: inside.sum() // _SAMPLE | 1] for each in (unwindowed, shown))
    if not len(values) or not np.ptp(values):
        return shown
    line = np.polyval(np.polyfit(values.astype(float), shades, 1).astype(np.float32), unwindowed)
    # The 16 bits are shared with what lies beyond the window, which must leave the window itself enough of them.
    return np.where(inside, shown, np.where(shown > 0, line.clip(1, 32), line.clip(-32, 0)))
