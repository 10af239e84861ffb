"""What Pillow leaves undone in a TIFF, or gets wrong without a word."""

import numpy as np
from PIL import ImageSequence, TiffImagePlugin

from .levels import check_size, windowed

_UNSIGNED = 1


def check(picture: TiffImagePlugin.TiffImageFile) -> None:
    """Refuse a stack of pictures, and the layouts that Pillow would scramble."""
    sizes = [page.size for page in ImageSequence.Iterator(picture)]
    picture.seek(0)
    check_size(*picture.size, frames=sizes.count(sizes[0]))  # smaller pages are previews
    header = picture.tag_v2
    bits = header.get(TiffImagePlugin.BITSPERSAMPLE, (1,))
    if bits[0] > 8 and len(bits) > 1 and header.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2:
        layout = "deep colours in separate planes"
    elif _is_signed(picture) and bits[0] == 8:
        layout = "signed 8-bit values"
    elif (
        _is_signed(picture) and header.prefix == TiffImagePlugin.MM and header.get(TiffImagePlugin.COMPRESSION, 1) != 1
    ):
        layout = "compressed big-endian signed or floating-point values"
    else:
        return
    raise ValueError(f"we cannot decode a TIFF of {layout}; save it as a 16-bit PNG")


def deep_grey(picture: TiffImagePlugin.TiffImageFile) -> np.ndarray:
    """float32 (height, width) in [0, 1]. To Pillow all 32-bit values are signed, and it inverts only 8-bit ones."""
    values = np.asarray(picture)
    shown = windowed(values if _is_signed(picture) or values.itemsize < 4 else values.view(np.uint32))
    return 1 - shown if picture.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0 else shown


def _is_signed(picture: TiffImagePlugin.TiffImageFile) -> bool:
    return bool(picture.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (_UNSIGNED,))[0] != _UNSIGNED)
