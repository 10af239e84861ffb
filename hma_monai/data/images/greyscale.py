"""DICOM's greyscale pipeline: from stored values, through the modality and VOI transforms, to shades of grey."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pydicom
from pydicom.pixels import apply_windowing

from .levels import windowed

Transform = Callable[[np.ndarray], np.ndarray]
_SAMPLE = 20_000
_PIECE = 2**15
_MOST_AT_ONE_END, _MOST_AT_BOTH_ENDS = 0.9, 0.99
_LEAST_CONTRAST = 0.1


@np.errstate(over="ignore")  # far from a sigmoid window's centre
def shades(stored: np.ndarray, file: pydicom.Dataset, finish: Transform = np.asarray) -> np.ndarray:
    """float32 in [0, 1], or what `finish` makes of each such value, in the shape of `stored`, which has no padding."""
    voi = _first_that_fits(_modality_values(stored.ravel()[:: stored.size // _SAMPLE | 1], file), file)
    # The two tags describe one inversion, and digital radiographs carry both.
    inverted = file.PhotometricInterpretation == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE"

    def shown(values: np.ndarray) -> np.ndarray:
        grey = (voi or windowed)(_modality_values(values, file)).astype(np.float32, copy=False)
        return finish(1 - grey if inverted else grey)

    if stored.itemsize > 2:
        return shown(stored)
    # A film has millions of pixels but only thousands of values, so each value is worked out once.
    values = np.arange(int(stored.min()), int(stored.max()) + 1).astype(stored.dtype)
    if voi is None and (file.get("ModalityLUTSequence") or _modality_values(values, file).max() == 65535):
        return shown(stored)  # the window then depends on more than the lowest and the highest value
    entries = shown(values)
    table = np.empty(2**16, entries.dtype)  # negative values count from its end
    table[values] = entries
    return _gathered(table, stored)


def _gathered(table: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`table[places]`, in pieces whose 64-bit indices stay in the processor's cache."""
    flat, found = places.ravel(), np.empty(places.size, table.dtype)
    for start in range(0, len(flat), _PIECE):
        table.take(flat[start : start + _PIECE], out=found[start : start + _PIECE], mode="wrap")
    return found.reshape(places.shape)


def _modality_values(stored: np.ndarray, file: pydicom.Dataset) -> np.ndarray:
    if file.get("ModalityLUTSequence"):
        return _looked_up(stored, *_table(file.ModalityLUTSequence[0], file))
    slope, intercept = file.get("RescaleSlope"), file.get("RescaleIntercept")
    # Exports leave these empty or at values that mean nothing.
    if not slope or intercept is None or (slope, intercept) == (1, 0):
        return stored
    return stored * float(slope) + float(intercept)


def _first_that_fits(sample: np.ndarray, file: pydicom.Dataset) -> Transform | None:
    """A window may be left over from another depth or scale, and show the picture as all white, black or grey."""
    low, high = float(sample.min()), float(sample.max())
    between = sample[(low < sample) & (sample < high)]  # a collimated or saturated surround says nothing of the fit
    for voi in _voi_transforms(file):
        shown = voi(between if between.size else sample)
        black, white = (shown < 0.5 / 255).mean(), (shown > 254.5 / 255).mean()
        clipped = max(black, white) >= _MOST_AT_ONE_END or black + white >= _MOST_AT_BOTH_ENDS
        flattened = high - low > 255 and np.ptp(voi(sample)) < _LEAST_CONTRAST
        if low == high or not (clipped or flattened):
            return voi
    return None


def _voi_transforms(file: pydicom.Dataset) -> Iterator[Transform]:
    """Each of the file's tables and then each of its windows, giving values in [0, 1]."""
    for item in file.get("VOILUTSequence") or ():
        entries, first = _table(item, file)
        white = 2 ** max(8, int(entries.max()).bit_length()) - 1  # some makers overstate the depth
        yield partial(_looked_up, entries=entries / white, first=first)
    function = str(file.get("VOILUTFunction")).upper()
    function = function if function in ("LINEAR_EXACT", "SIGMOID") else "LINEAR"
    for centre, width in zip(_numbers(file, "WindowCenter"), _numbers(file, "WindowWidth"), strict=False):
        if np.isfinite(centre + width) and width > (1 if function == "LINEAR" else 0):
            window = pydicom.Dataset()  # of one bit, so that pydicom's output runs from 0 to 1
            window.PhotometricInterpretation, window.BitsStored, window.PixelRepresentation = "MONOCHROME2", 1, 0
            window.WindowCenter, window.WindowWidth, window.VOILUTFunction = centre, width, function
            yield partial(apply_windowing, ds=window)


def _numbers(file: pydicom.Dataset, keyword: str) -> list[float]:
    try:
        return np.array(file.get(keyword), float).ravel().tolist()
    except ValueError:  # such as a decimal comma
        return []


def _table(item: pydicom.Dataset, file: pydicom.Dataset) -> tuple[np.ndarray, int]:
    """A lookup table's entries, and the value that the first is for. pydicom fails on 12-bit and on packed ones."""
    count, first, _ = item.LUTDescriptor
    count = count % 2**16 or 2**16
    if file.PixelRepresentation and first >= 2**15:
        first -= 2**16
    if isinstance(item.LUTData, bytes):
        entries = np.frombuffer(item.LUTData, "<u2" if file.file_meta.TransferSyntaxUID.is_little_endian else ">u2")
    else:
        entries = np.ravel(item.LUTData)
    entries = entries.astype("<u2")
    if len(entries) < count:
        if len(entries) != (count + 1) // 2:
            raise ValueError(f"its lookup table has {len(entries)} of {count} entries; export it again")
        entries = entries.view(np.uint8)  # two 8-bit entries in each word
    return entries[:count], first


def _looked_up(values: np.ndarray, entries: np.ndarray, first: int) -> np.ndarray:
    return entries.take(values.round().astype(np.int64) - first, mode="clip")
