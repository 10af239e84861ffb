"""What DICOM headers say, which files are passed over, and the cache of both."""

import gzip
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image, ImageDraw
from pydicom import uid

from hma_monai.data import workers
from hma_monai.data.images import headers, tags
from hma_monai.data.images.headers import Header, read_headers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*use of fork:DeprecationWarning")

FILM = np.add.outer(np.arange(0, 128, 2), np.arange(0, 128, 2)).astype(np.uint8)
CAPTURE = uid.SecondaryCaptureImageStorage


def page(background, ink):
    picture = Image.new("L", (128, 128), background)
    drawing = ImageDraw.Draw(picture)
    drawing.fontmode = "1"
    drawing.text((8, 8), "Name\nWard\n0.12 dGy cm2", ink)
    return np.asarray(picture)


def write(path, sop_class=uid.DigitalXRayImageStorageForPresentation, pixels=FILM, **values):
    file = pydicom.Dataset()
    file.file_meta = pydicom.dataset.FileMetaDataset()
    file.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    file.SOPClassUID, file.SOPInstanceUID = sop_class, uid.generate_uid()
    if pixels is not None:
        file.set_pixel_data(pixels, "MONOCHROME2", 8)
    file.update(values)
    file.save_as(path, enforce_file_format=True)
    return str(path)


def coded(meaning):
    item = pydicom.Dataset()
    item.CodeMeaning = meaning
    return [item]


@pytest.fixture
def read(tmp_path):
    return lambda *paths: read_headers(paths, tmp_path / "cache")


@pytest.fixture
def opened(monkeypatch):
    """The name of each file that pydicom opens."""
    names, real = [], tags.open_dicom
    monkeypatch.setattr(tags, "open_dicom", lambda path, **keys: names.append(Path(path).name) or real(path, **keys))
    return names


@pytest.mark.parametrize("fewest_for_processes", [1, 1000])
def test_a_row_for_each_path_in_order(tmp_path, read, monkeypatch, fewest_for_processes):
    monkeypatch.setattr(workers, "_FEWEST_FOR_PROCESSES", fewest_for_processes)
    values = dict(StudyInstanceUID="1.2.3", AccessionNumber="0042", ViewPosition="LL", ImageLaterality="U")
    values |= dict(SpecificCharacterSet="ISO_IR 192", PatientID="007é ", PatientSex="F", PatientAge="058Y")
    film = write(tmp_path / "IM000001", **values)
    Image.fromarray(FILM).save(tmp_path / "a.png")
    (tmp_path / "README").write_text("An export")
    table = read(str(tmp_path / "a.png"), film, str(tmp_path / "absent"), str(tmp_path / "README"), film)
    assert list(table) == ["patient", "study", "accession", "view", "laterality", "sex", "age", "passed_over"]
    full, empty = ["007é", "1.2.3", "0042", "LL", "U", "F", "58", ""], [""] * 8
    assert table.to_numpy().tolist() == [empty, full, empty, empty, full]
    assert read().shape == (0, 8)


@pytest.mark.parametrize(
    ("values", "column", "expected"),
    [
        (dict(PatientAge="018M"), "age", "1"),
        (dict(PatientAge="003D"), "age", "0"),
        (dict(PatientAge="51"), "age", "51"),
        (dict(PatientAge="000Y"), "age", ""),
        (dict(PatientAge="412Y"), "age", ""),
        (dict(PatientBirthDate="19600615", StudyDate="20200614"), "age", "59"),
        (dict(PatientBirthDate="19600615", StudyDate="20200615"), "age", "60"),
        (dict(PatientBirthDate="19000101", StudyDate="20100615"), "age", ""),
        (dict(Laterality="R"), "laterality", "R"),
        (dict(Laterality="R", ImageLaterality="L"), "laterality", "L"),
        (dict(ViewCodeSequence=coded("postero-anterior")), "view", "PA"),
        (dict(ViewCodeSequence=coded("left lateral"), SeriesDescription="Chest PA"), "view", "LATERAL"),
        (dict(SeriesDescription="W Chest Lat."), "view", "LATERAL"),
        (dict(SeriesDescription="Chest PA and LAT"), "view", ""),
        (dict(PatientID=None), "patient", ""),
        (dict(PatientID="A\\B"), "patient", "A\\B"),
    ],
)
def test_values(tmp_path, read, values, column, expected):
    assert read(write(tmp_path / "a", **values))[column][0] == expected


@pytest.mark.parametrize(
    ("sop_class", "values", "expected"),
    [
        (uid.BasicTextSRStorage, dict(pixels=None), "structured reports"),
        (uid.XRayRadiationDoseSRStorage, dict(pixels=None, Modality="SR"), "dose sheets"),
        (uid.GrayscaleSoftcopyPresentationStateStorage, dict(pixels=None), "presentation states"),
        (uid.KeyObjectSelectionDocumentStorage, dict(pixels=None), "key object selections"),
        (uid.EncapsulatedPDFStorage, dict(pixels=None, Modality="DOC"), "encapsulated documents"),
        (uid.MediaStorageDirectoryStorage, dict(pixels=None), "DICOMDIR files"),
        (uid.RawDataStorage, dict(pixels=None), "other non-image objects"),
        (uid.SegmentationStorage, {}, "segmentations"),
        (uid.CTImageStorage, dict(Modality="CT"), "images of other modalities"),
        ("1.2.3.4", dict(pixels=None, Modality="PR"), "presentation states"),
        (CAPTURE, dict(Modality="CR", ConversionType="SD"), "scanned forms"),
        (CAPTURE, dict(Modality="DOC"), "scanned forms"),
        (CAPTURE, dict(Modality="OT", SeriesDescription="Request form"), "scanned forms"),
        (CAPTURE, dict(Modality="DX", SeriesDescription="Dose Report"), "dose sheets"),
        (CAPTURE, dict(ImageType=["DERIVED", "SECONDARY", "DOSE_INFO"]), "dose sheets"),
        (CAPTURE, dict(Modality="OT", pixels=page(240, 20)), "scanned forms"),
        (CAPTURE, dict(Modality="OT", pixels=page(0, 255)), "screens of text"),
        (CAPTURE, dict(Modality="CR", ConversionType="WSD", ViewPosition="PA"), ""),
        (CAPTURE, dict(Modality="OT", ConversionType="DF", SeriesDescription="Low-dose chest"), ""),
        (CAPTURE, dict(Modality="OP", SeriesDescription="For report", Laterality="L"), ""),
        (CAPTURE, dict(pixels=FILM // 16), ""),
        (CAPTURE, dict(pixels=np.full_like(FILM, 255)), ""),
        (uid.OphthalmicPhotography8BitImageStorage, dict(Modality="OP"), ""),
        (uid.DigitalXRayImageStorageForProcessing, dict(Modality="DX"), ""),
        ("1.2.3.4", {}, ""),
    ],
)
def test_what_is_passed_over(tmp_path, read, sop_class, values, expected):
    table = read(write(tmp_path / "a", sop_class, **values), write(tmp_path / "film"))
    assert table.passed_over.tolist() == [expected, ""]


def test_another_modality_on_its_own_is_not_passed_over(tmp_path, read):
    assert read(write(tmp_path / "a", uid.CTImageStorage, Modality="CT")).passed_over.tolist() == [""]


@pytest.mark.parametrize("sop_class", [CAPTURE, uid.ComputedRadiographyImageStorage])
def test_a_damaged_image_is_never_passed_over(tmp_path, read, sop_class):
    whole = Path(write(tmp_path / "whole", sop_class, PatientID="A", Modality="CR")).read_bytes()
    for length in range(130, 600, 3):
        (tmp_path / f"cut{length}").write_bytes(whole[:length])
    table = read(*map(str, tmp_path.glob("cut*")))
    assert set(table.passed_over) == {""} and set(table.patient) == {"", "A"}


def test_dicom_under_a_pictures_name(tmp_path, read):
    assert read(write(tmp_path / "a.jpg", PatientID="A")).patient.tolist() == ["A"]


def test_only_a_sample_of_pictures_is_opened(tmp_path, read, monkeypatch):
    asked = []
    monkeypatch.setattr(headers, "is_dicom", asked.append)
    table = read(*(f"{tmp_path}/{row}.JPG" for row in range(5000)), f"{tmp_path}/a.npz/train/000001")
    assert set(table.itertuples(index=False)) == {Header()} and len(table) == 5001
    assert len(asked) <= 64 and not (tmp_path / "cache").exists()


def test_only_new_and_changed_files_are_read_again(tmp_path, read, opened):
    paths = [write(tmp_path / name, PatientID=name) for name in "abc"]
    read(*paths[:2])
    write(tmp_path / "b", PatientID="changed")
    assert read(*paths).patient.tolist() == read(*paths).patient.tolist() == ["a", "changed", "c"]
    assert sorted(opened) == ["a", "b", "b", "c"]


def test_a_damaged_cache_gives_no_wrong_patient(tmp_path, read):
    paths = [write(tmp_path / name, PatientID="A17") for name in "ab"]
    read(*paths)
    [file] = (tmp_path / "cache" / "headers").iterdir()
    whole = gzip.compress(gzip.decompress(file.read_bytes()), compresslevel=0)
    for damaged in (b"", whole[:-9], bytes(len(whole)), whole.replace(b"A17", b"A18")):
        file.write_bytes(damaged)
        assert read(*paths).patient.tolist() == ["A17"] * 2


def test_the_cache_is_private_and_optional(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    paths = [write(tmp_path / name, PatientID="A") for name in "ab"]
    read_headers(paths)
    made = [tmp_path / "hma-monai", *(tmp_path / "hma-monai").rglob("*")]
    assert len(made) == 3 and {entry.stat().st_mode & 0o077 for entry in made} == {0}
    assert read_headers(paths, tmp_path / "a" / "not a folder").patient.tolist() == ["A"] * 2
