"""What a result takes over from the image that it is about."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from pydicom import Dataset
from pydicom.charset import python_encoding
from pydicom.multival import MultiValue
from pydicom.uid import UID

from ...data.images.dicom import open_dicom
from ...data.images.reader import is_dicom_file

REQUIRED = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate",
    "StudyTime", "ReferringPhysicianName",
)  # fmt: skip
"""Of type 2: they must be there, and may be empty."""
_OPTIONAL = (
    "IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence", "IssuerOfAccessionNumberSequence", "StudyDescription",
    "PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence",
)  # fmt: skip
_OF_THE_PICTURE = ("PatientOrientation", "BodyPartExamined", "BurnedInAnnotation", "LossyImageCompression")
_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
_FORMS = {
    "PatientSex": "[MFO]",
    "StudyTime": r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?",
    "PatientIdentityRemoved": "YES|NO",
    "PatientOrientation": r"[APRLHF]{1,3}\\[APRLHF]{1,3}",
    "BodyPartExamined": "[A-Z0-9_ ]{1,16}",
    "BurnedInAnnotation": "YES|NO",
    "LossyImageCompression": "0[01]",
}
_LATIN_1, UTF_8 = "ISO_IR 100", "ISO_IR 192"


class UnfitError(Exception):
    """No result can be filed with this image. The message says why, and names no file."""


class Source(NamedTuple):
    reference: Dataset
    """Its UIDs, with the required attributes empty: highdicom refuses values that exports often have."""
    study: Dataset
    """Its patient and study."""
    picture: Dataset
    """What also holds for a copy of its picture."""
    character_set: str | list[str]

    @property
    def owner(self) -> tuple[str, str]:
        """A PACS files an object by these two."""
        return str(self.study.PatientID), str(self.reference.StudyInstanceUID)


def read_source(path: str) -> Source:
    if not is_dicom_file(path):
        raise UnfitError("it is not DICOM")
    file, blank = open_dicom(path, stop_before_pixels=True), dict.fromkeys(REQUIRED, "")
    reference = _dataset(blank)
    for keyword in _UIDS:
        if not isinstance(uid := _value(file, keyword) or _value(file.file_meta, f"MediaStorage{keyword}"), UID):
            raise UnfitError(f"it has no {keyword}")
        setattr(reference, keyword, uid)
    if "Image Storage" not in reference.SOPClassUID.name or reference.SOPClassUID.is_retired:
        raise UnfitError("its SOP class is not one of the standard's images")
    study = _dataset(blank | _valid(file, *REQUIRED, *_OPTIONAL))
    if study.get("PatientIdentityRemoved") == "YES" and "DeidentificationMethodCodeSequence" not in study:
        study.setdefault("DeidentificationMethod", "Not stated in the source image")
    picture = _dataset({"PatientOrientation": ""} | _valid(file, *_OF_THE_PICTURE))
    if (side := _value(file, "ImageLaterality") or _value(file, "Laterality")) in ("L", "R", "B", "U"):
        picture.ImageLaterality = side
    elif picture.get("BodyPartExamined") != "CHEST":  # it may be one of a pair, of which the side is unknown
        picture.pop("BodyPartExamined", None)
        picture.Laterality = ""
    return Source(reference, study, picture, _character_set(file))


def _dataset(values: dict[str, Any]) -> Dataset:
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def _value(file: Dataset, keyword: str) -> Any:
    """Decoded, down to a sequence's items; or None if it is absent, empty or damaged."""
    with suppress(Exception):  # pydicom parses a value when it is asked for, and may fail in almost any way
        element = file[keyword]
        for item in element.value if element.VR == "SQ" else ():
            item.decode()
        return None if element.is_empty or isinstance(element.value, bytes) else element.value
    return None


def _valid(file: Dataset, *keywords: str) -> dict[str, Any]:
    """Names and ids stay as they are, since a PACS matches on them. A date or a code that is not one is left out."""
    found = {}
    for keyword in keywords:
        if (value := _value(file, keyword)) is None:
            continue
        text = "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value)
        if keyword.endswith("Date"):
            with suppress(ValueError):  # the standard's forerunner wrote 1970.01.31 and 12:30:00
                date = datetime.strptime(re.sub("[.-]", "", text), "%Y%m%d").date()
                found[keyword] = date.isoformat().replace("-", "")
        elif keyword not in _FORMS:
            found[keyword] = value
        elif re.fullmatch(_FORMS[keyword], text := text.replace(":", "")):
            found[keyword] = text
    return found


def _character_set(file: Dataset) -> str | list[str]:
    """One that holds the file's text as it was read. A file that names none is read as Latin-1."""
    named = _value(file, "SpecificCharacterSet") or "ISO_IR 6"
    if not all(term in python_encoding for term in (named if isinstance(named, MultiValue) else [named])):
        return UTF_8
    return list(named) if isinstance(named, MultiValue) else _LATIN_1 if named == "ISO_IR 6" else named
