"""A heat map over its image as a Secondary Capture, with what it means burnt in."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np
from highdicom import sc
from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFont
from pydicom import Dataset

from ...classifier.heat_maps import draw_heat_map
from .case import RESEARCH_ONLY, Case, Output, file_with, long_string
from .source import Source

_SERIES_NUMBER = 9002
_SIDES = (512, 1024)
"""The least and the most pixels on a picture's longer side. The maps are far coarser than either."""
_FONT = Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")  # Pillow's own has few letters beyond ASCII
_WARNING, _WHITE, _GREY = "#ffd24a", "#ffffff", "#b8b8b8"


def at_capture_size(picture: Image.Image) -> Image.Image:
    scale = np.clip(max(picture.size), *_SIDES) / max(picture.size)
    width, height = (max(1, round(side * scale)) for side in picture.size)
    return picture.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2).convert("RGB")


def outputs_to_show(case: Case) -> list[Output]:
    """Those that are called; or else the likeliest, to show what little spoke for it. None after an abstention."""
    decided = [output for output in case.outputs if output.positive is not None]
    likeliest = sorted(decided, key=lambda output: output.probability or 0)[-1:]
    return [output for output in decided if output.positive] or likeliest


def secondary_capture(
    case: Case,
    source: Source,
    picture: Image.Image,
    number: int = 1,
    output: Output | None = None,
    heat_map: np.ndarray | None = None,
) -> Dataset:
    """`picture` under any `heat_map` of `output`. It is instance `number` in a series of this source's own."""
    model, description, legend = case.model, "No heat map", []
    if output and heat_map is not None and heat_map.any():  # the lowest grade, for one, has none
        picture, description = draw_heat_map(picture, heat_map), f"Heat map of {output.name}"
        legend = [("Colours show the model's evidence, not the outline of a finding.", _GREY)]
    result = output.describe() if output else "; ".join(case.summary())
    lines = [(result, _WHITE)] + [(f"The result is for {case.scope()}.", _WHITE)] * (case.unit != "image")
    lines += [*legend, (f"{model.name} {model.version}, weights {model.sha256[:12]}", _GREY)]
    capture = sc.SCImage(
        pixel_array=np.asarray(_lettered(picture, [(RESEARCH_ONLY, _WARNING)], lines)),
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("L", "F"),  # highdicom insists on one; the source's own replaces it below
        study_instance_uid=source.reference.StudyInstanceUID,
        series_instance_uid=case.uid([source], "capture series"),
        series_number=_SERIES_NUMBER,
        sop_instance_uid=case.uid([source], "capture", output.name if output else ""),
        instance_number=number,
        series_description="AI heat maps, research only",
        **case.equipment(),
    )
    reference = Dataset()
    reference.ReferencedSOPClassUID = source.reference.SOPClassUID
    reference.ReferencedSOPInstanceUID = source.reference.SOPInstanceUID
    capture.update(deepcopy(source.picture))
    capture.SourceImageSequence, capture.ConversionType = [reference], "WSD"
    capture.DerivationDescription = long_string(description)
    capture.ImageComments = f"{RESEARCH_ONLY} {result}"
    return file_with(capture, source)


def _lettered(picture: Image.Image, above: Sequence[tuple[str, str]], below: Sequence[tuple[str, str]]) -> Image.Image:
    """With lines of (text, colour) in bands of their own, so that they hide nothing."""
    width = max(picture.width, _SIDES[0])
    font = ImageFont.truetype(_FONT, width // 44)
    step, margin = round(1.4 * font.size), round(font.size / 2)
    top, bottom = (
        [(line, colour) for text, colour in band for line in _wrapped(text, font, width - 2 * margin)]
        for band in (above, below)
    )
    start = 2 * margin + step * len(top)
    page = Image.new("RGB", (width, start + picture.height + 2 * margin + step * len(bottom)))
    page.paste(picture, ((width - picture.width) // 2, start))
    for band, edge in ((top, 0), (bottom, start + picture.height)):
        for row, (line, colour) in enumerate(band):
            ImageDraw.Draw(page).text((margin, edge + margin + step * row), line, colour, font)
    return page


def _wrapped(text: str, font: ImageFont.FreeTypeFont, width: int) -> list[str]:
    lines: list[str] = []
    for word in text.split():
        if lines and font.getlength(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines
