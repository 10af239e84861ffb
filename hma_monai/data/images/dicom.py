"""DICOM as a viewer shows it."""

import logging
import warnings
from typing import Any

import numpy as np
import pydicom
from pydicom.pixels import apply_color_lut, pixel_array
from pydicom.uid import JPEG2000, UID, ImplicitVRLittleEndian, JPEG2000Lossless

from . import jpeg
from .greyscale import Transform, shades
from .levels import check_size, windowed

_PLUGINS = dict.fromkeys(jpeg.SYNTAXES, jpeg.PLUGIN) | dict.fromkeys((JPEG2000, JPEG2000Lossless), "pylibjpeg")
"""Named, so that a file's pixels do not depend on which other decoders are installed."""

# Exports break the standard in small ways, and pydicom would warn of each and log it, quoting patients' data. Files
# are read in threads, where `catch_warnings` is not safe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.")
logging.getLogger("pydicom").propagate = False


def open_dicom(path: str, **options: Any) -> pydicom.FileDataset:
    """With or without the preamble, which old files lack."""
    return pydicom.dcmread(path, force=True, **options)


def read_dicom(path: str, finish: Transform = np.asarray, voi: bool = True) -> np.ndarray:
    """float32 (height, width) or (height, width, 3) in [0, 1], or what `finish` makes of each such value.

    Without `voi`, the file's own window is not applied, and so clips nothing.
    """
    file = open_dicom(path, defer_size="1 MB")
    if not voi:
        file.VOILUTSequence, file.WindowCenter = [], None
    if "Rows" not in file:
        raise ValueError("it holds no DICOM picture")
    _refuse_raw(file)
    check_size(file.Columns, file.Rows, int(file.get("NumberOfFrames") or 1))
    file.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian)  # the standard's default
    stored = _stored(file)
    if file.PhotometricInterpretation == "PALETTE COLOR":
        return finish(windowed(apply_color_lut(stored, file)[..., :3]))
    if stored.shape[2:]:
        return finish(windowed(stored))
    if (padding := _padding(stored, file)) is None or not padding.any():
        return shades(stored, file, finish)
    shown = np.zeros(stored.shape, finish(np.zeros(1, np.float32)).dtype)
    if not padding.all():
        shown[~padding] = shades(stored[~padding], file, finish)
    return shown


def _refuse_raw(file: pydicom.Dataset) -> None:
    intent = f"{file.get('PresentationIntentType')} {UID(str(file.get('SOPClassUID') or '')).name}"
    if "FOR PROCESSING" in intent.upper().replace("_", " "):
        raise ValueError(
            "it is a raw detector image (FOR PROCESSING), which is not meant to be shown; "
            "export the FOR PRESENTATION image of the same exposure"
        )


def _stored(file: pydicom.Dataset, **options: Any) -> np.ndarray:
    """pydicom turns YBR into RGB."""
    try:
        stored = pixel_array(file, decoding_plugin=_PLUGINS.get(file.file_meta.TransferSyntaxUID, ""), **options)
    except RuntimeError as error:
        if "raised by all available plugins" not in str(error):
            raise
        cause = str(error).splitlines()[1].partition(": ")[2]
        raise ValueError(f"its compressed pixels cannot be decoded ({cause}); export it again") from error
    if stored.shape[:2] != (file.Rows, file.Columns) or stored.shape[2:] not in ((), (3,)):
        raise ValueError("its pixels are not the one grey or colour picture that its header describes")
    return stored


def _padding(stored: np.ndarray, file: pydicom.Dataset) -> np.ndarray | None:
    """Where the pixels only fill the picture out to a rectangle."""
    limits = [file.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if not isinstance(limits[0], int) or stored.dtype.kind == "f":
        return None
    # The tags are often written with the wrong sign: 32768 for −32768.
    values = np.array([limit for limit in limits if isinstance(limit, int)]).astype(stored.dtype)
    unused = 8 * stored.itemsize - file.BitsStored
    if (values << unused >> unused != values).any():
        stored = _stored(file, correct_unused_bits=False)  # the padding uses bits that pydicom has cleared
    return (values.min() <= stored) & (stored <= values.max())
