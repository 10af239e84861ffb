"""What one DICOM file says of its patient and study, and whether it is an image to learn from."""

import re
from contextlib import suppress

import numpy as np
import pydicom
from pydicom.multival import MultiValue
from pydicom.tag import Tag
from pydicom.uid import UID, MediaStorageDirectoryStorage, SecondaryCaptureImageStorage

from .dicom import open_dicom
from .headers import MANUFACTURER, OTHER_MODALITIES, Header
from .reader import UnreadableImage, read_picture, reads_as_dicom

_KEYWORDS = """
    PatientID StudyInstanceUID AccessionNumber ViewPosition ViewCodeSequence ImageLaterality Laterality PatientSex
    PatientAge PatientBirthDate StudyDate SOPClassUID Modality ImageType ConversionType SeriesDescription Rows
    Manufacturer
"""
_TAGS = [Tag(keyword) for keyword in _KEYWORDS.split()]
_VIEWS = {
    "PA": r"\bPA\b|POSTERO\W?ANTERIOR",
    "AP": r"\bAP\b|ANTERO\W?POSTERIOR",
    "LATERAL": r"\b(LAT|LATERAL|LL|RL)\b(?! DECUB)",
}
_PER_YEAR = {"D": 365.25, "W": 52.18, "M": 12, "Y": 1, "": 1}
_OLDEST = 120

_DOSE_SHEETS, _FORMS, _REPORTS, _STATES = "dose sheets", "scanned forms", "structured reports", "presentation states"
_BY_CLASS_NAME = {
    "Dose": _DOSE_SHEETS,
    " SR ": _REPORTS,
    "Presentation State": _STATES,
    "Key Object": "key object selections",
    "Encapsulated": "encapsulated documents",
    "Segmentation": "segmentations",
    "Single Bit": _FORMS,
}
_BY_MODALITY = {"SR": _REPORTS, "PR": _STATES, "KO": "key object selections", "DOC": _FORMS, "SEG": "segmentations"}
_BY_MODALITY |= dict.fromkeys(("CT", "MR", "PT", "NM", "US", "MG", "XA", "OPT", "OPV", "OPM", "ECG"), OTHER_MODALITIES)
_DOSE_WORDS = re.compile(r"(?<!LOW.)\bDOS(E|IS)|\b(EXAM|PATIENT) PROTOCOL")
_FORM_WORDS = re.compile(r"\b(FORMS?|DOC(UMENT)?S?|PAPERWORK|REQUEST|REQUISITION|REFERRAL|CONSENT|REPORT)\b")
_PAGE_BACKGROUND = 0.8
"""The least share of a page that is bare. A white surround is at most half of a fundus photograph."""


def read_header(path: str) -> Header:
    try:
        if not reads_as_dicom(path):
            return Header()
        file = open_dicom(path, stop_before_pixels=True, specific_tags=_TAGS)
    except Exception as error:  # the decoder reports it, with the others
        raise UnreadableImage(path, str(error)) from error
    header = Header(
        patient=_text(file, "PatientID"),
        study=_text(file, "StudyInstanceUID"),
        accession=_text(file, "AccessionNumber"),
        view=_view(file),
        laterality=_code(file, "ImageLaterality") or _code(file, "Laterality"),
        sex=_code(file, "PatientSex"),
        age=_age(file),
    )
    return header._replace(passed_over=_kind(file, header, path))


def _text(file: pydicom.Dataset, keyword: str) -> str:
    try:
        value = file.get(keyword) or ""
    except Exception:  # pydicom parses a value when it is asked for, and one bad value should not cost the others
        return ""
    return ("\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value)).strip("\0 ")


def _code(file: pydicom.Dataset, keyword: str) -> str:
    return _text(file, keyword).upper().replace("_", " ")


def _view(file: pydicom.Dataset) -> str:
    """ViewPosition is optional: some makers give a coded view, or only describe the series."""
    if position := _code(file, "ViewPosition"):
        return position
    description = _code(file, "SeriesDescription")
    with suppress(Exception):
        description = _code(file.ViewCodeSequence[0], "CodeMeaning") or description
    named = [view for view, pattern in _VIEWS.items() if re.search(pattern, description)]
    return named[0] if len(named) == 1 else ""


def _age(file: pydicom.Dataset) -> str:
    """Anonymisers leave 000Y, a birth in 1900 or one on the day of the study, and none of those is an age."""
    stated = re.fullmatch(r"0*([1-9][0-9]{0,3}) ?([DWMY]?)", _code(file, "PatientAge"))
    born, seen = _text(file, "PatientBirthDate"), _text(file, "StudyDate")
    if stated:
        years = int(int(stated[1]) / _PER_YEAR[stated[2]])
    elif all(re.fullmatch(r"[0-9]{8}", date) for date in (born, seen)) and "1902" < born < seen:
        years = (int(seen) - int(born)) // 10_000
    else:
        return ""
    return str(years) if years <= _OLDEST else ""


def _kind(file: pydicom.Dataset, header: Header, path: str) -> str:
    """A file is passed over for what it is, never for what it lacks: it may be a radiograph that was cut off."""
    sop_class = UID(_text(file, "SOPClassUID") or _text(file.file_meta, "MediaStorageSOPClassUID"))
    if _text(file, "Manufacturer") == MANUFACTURER:
        return f"results of {MANUFACTURER}"
    if sop_class == MediaStorageDirectoryStorage:
        return "DICOMDIR files"
    if kind := next((kind for words, kind in _BY_CLASS_NAME.items() if words in sop_class.name), ""):
        return kind
    captured = sop_class.startswith(SecondaryCaptureImageStorage)
    if captured and (kind := _described_capture(file, header)):
        return kind
    if kind := _BY_MODALITY.get(_code(file, "Modality"), ""):
        return kind
    is_whole = _text(file, "SOPClassUID") == _text(file.file_meta, "MediaStorageSOPClassUID") != ""
    is_makers_own = is_whole and sop_class.is_private and "Rows" not in file
    if is_makers_own or ("Storage" in sop_class.name and "Image" not in sop_class.name):
        return "other non-image objects"
    return _page(path) if captured and not (header.view or header.laterality) else ""


def _described_capture(file: pydicom.Dataset, header: Header) -> str:
    """Secondary Capture holds radiographs and photographs as well as paperwork."""
    words = "" if header.view or header.laterality else _code(file, "SeriesDescription")
    if _DOSE_WORDS.search(f"{_code(file, 'ImageType')} {words}"):
        return _DOSE_SHEETS
    return _FORMS if _code(file, "ConversionType") == "SD" or _FORM_WORDS.search(words) else ""


def _page(path: str) -> str:
    """Where the header does not tell, the pixels do: ink on paper, or lettering on a black screen."""
    try:
        counts = np.array(read_picture(path).convert("L").histogram())
    except UnreadableImage:
        return ""
    black, grey, white = np.add.reduceat(counts, [0, 16, 200]) / counts.sum()
    if white >= _PAGE_BACKGROUND and counts[:128].any():
        return _FORMS
    return "screens of text" if black >= _PAGE_BACKGROUND and white > grey else ""
