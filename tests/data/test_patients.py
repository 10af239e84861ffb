"""Patients and studies from DICOM headers and file names, and a PACS export as it comes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from hma_monai import InputError
from hma_monai.data.datasets import list_images, load_manifest, survey
from hma_monai.data.patients import split_groups
from hma_monai.data.policy import TablePolicy
from hma_monai.data.tables.rows import Rows


def is_split_by(manifest, owners):
    return len(set(zip(owners, manifest.splits, strict=True))) == len(set(owners)) > len(set(manifest.splits)) == 2


@pytest.fixture
def export(dataset, dicom):
    """Twelve patients with two studies, each of a frontal and a lateral view. Folders do not tell whose they are."""

    def write(table, patient="P{}".format, name="labels.csv"):
        folder = dataset({name: table} if table else {})
        for n in range(48):
            dicom(
                folder / f"S{n // 2:02}" / f"SE{n % 2}" / "IM000001", PatientID=patient(n // 4), PatientSex="F",
                StudyInstanceUID=f"1.2.{n // 2}", AccessionNumber=f"00{n // 2 + 10}", ViewPosition=("PA", "LL")[n % 2],
                PatientAge="045Y", ImageLaterality="L",
            )  # fmt: skip
        return folder

    return write


def by_image(titles="", cells=lambda n: ""):
    return f"image,Edema{titles}\n" + "".join(f"S{n // 2:02}/SE{n % 2}/IM000001,{n % 2}{cells(n)}\n" for n in range(48))


def by_study(title="Accession Number", studies=24):
    return f"{title},Edema\n" + "".join(f"{n + 10},{n % 2}\n" for n in range(studies))


def test_headers_give_what_the_table_does_not(export):
    folder = export(by_image(",sex", lambda n: ",M" if n == 0 else ","))
    manifest = load_manifest(folder)
    assert manifest.knows_patients and is_split_by(manifest, np.arange(48) // 4)
    assert (manifest.patients[5], manifest.studies[5]) == ("P1", "1.2.2")
    assert {name: values[:2].tolist() for name, values in manifest.groups.items()} == {
        "sex": ["male", "female"],
        "age": ["40-59", "40-59"],
        "view": ["PA", "lateral"],
        "laterality": ["left", "left"],
    }
    assert load_manifest(folder, TablePolicy(frontal_only=True)).images.tolist() == manifest.images[::2].tolist()
    listed = list_images(folder)
    assert (listed.patients.tolist(), listed.studies.tolist()) == (
        manifest.patients.tolist(),
        manifest.studies.tolist(),
    )


def test_ids_spelled_otherwise_in_the_table_are_no_conflict_and_both_count(export):
    manifest = load_manifest(export(by_image(",patient", lambda n: f",visit{n // 2}")))
    assert len(set(manifest.patients)) == 12 and is_split_by(manifest, np.arange(48) // 4)


def test_a_column_that_may_name_patients_is_no_matter_beside_headers(export):
    manifest = load_manifest(export(by_image(",MRN", lambda n: f",{n // 4}")))
    assert manifest.patients[0] == "P0" and "not read: MRN" in manifest.notes[0]


@pytest.mark.parametrize("titles", [",split", ",split,patient"])
def test_one_patient_of_the_headers_in_two_splits_stops_the_run(export, titles):
    folder = export(by_image(titles, lambda n: f",{'test' if n < 2 else 'train'}" + f",x{n}" * ("patient" in titles)))
    with pytest.raises(
        InputError, match=r"patient P0 of the DICOM headers is in test \(labels.csv, row 2\) and in train"
    ):
        load_manifest(folder)
    assert len(load_manifest(folder, TablePolicy(columns={"patient": []})).split("test")) == 2


@pytest.mark.parametrize("patient", [lambda n: "", lambda n: "12345", lambda n: "ANONYMOUS" if n else "P0"])
def test_a_blank_or_constant_patient_id_is_unknown_but_studies_stay_whole(export, patient):
    manifest = load_manifest(export(by_image(), patient))
    assert not manifest.knows_patients and is_split_by(manifest, np.arange(48) // 2)
    assert any("patient is unknown" in note for note in manifest.notes)


def test_one_studys_images_may_share_their_patient(export):
    assert list_images(export("") / "S03").patients.tolist() == ["P1", "P1"]


def test_a_pacs_export_with_a_sheet_of_accession_numbers(export, dicom):
    folder = export(by_study(studies=23), name="Reading list.csv")
    theirs = dict(PatientID="P0", AccessionNumber="0010")
    dicom(folder / "S00/SE7/IM000001", SOPClassUID=uid.BasicTextSRStorage, **theirs)
    dicom(folder / "S00/SE8/IM000001", SOPClassUID=uid.SecondaryCaptureImageStorage, ConversionType="SD", **theirs)
    manifest = load_manifest(folder)
    assert manifest.targets[:, 0].tolist() == [n // 2 % 2 for n in range(46)] and not manifest.skipped
    assert manifest.studies[:3].tolist() == ["10", "10", "11"] and is_split_by(manifest, np.arange(46) // 4)
    assert len(manifest.with_labels(["Edema"])) == 46 and "46 of 48" in manifest.notes[-1]
    for found in (manifest, list_images(folder)):
        assert "passed over: structured reports (1), scanned forms (1)" in found.notes[0]


def test_a_pacs_export_without_a_table_is_a_plain_folder(dataset, dicom):
    folder = dataset({})
    for n, name in enumerate(["Doe", "Doe", "Roe"]):
        dicom(folder / name / f"IM{n}", PatientID=name)
    manifest = load_manifest(folder)
    assert (manifest.format, manifest.patients.tolist(), manifest.classes) == ("folder", ["Doe", "Doe", "Roe"], {})


def test_accession_numbers_that_the_export_lacks(export):
    with pytest.raises(InputError, match=r"study 34: it has no image \(labels.csv, row 26\)"):
        load_manifest(export(by_study(studies=25)))
    with pytest.raises(InputError, match=r"No image .* is of the study X"):
        load_manifest(export("Accession Number,Edema\nX,1"))


def test_an_unknown_title_over_accession_numbers_is_a_study(export):
    with pytest.raises(InputError, match=r"""--columns '{"study": "Auftrag"}'"""):
        load_manifest(export(by_study("Auftrag")))


def test_an_accession_beside_images_is_a_study_and_not_a_patient(dataset):
    table = "image,Accession Number,Edema\n" + "".join(f"{n}.png,A{n // 2},1\n" for n in range(60))
    manifest = survey(dataset({"labels.csv": table})).manifest
    assert not manifest.knows_patients and manifest.studies[3] == "A1" and is_split_by(manifest, np.arange(60) // 2)


def test_rows_for_patients_are_read_but_not_trained_on(export):
    manifest = load_manifest(export("Patient ID,Edema\np0,1\nP1,0"))
    assert (manifest.label_unit, manifest.targets[:, 0].tolist()) == ("patient", [1] * 4 + [0] * 4)


def test_a_studys_row_for_one_eye_labels_that_eye_alone(dataset):
    table = {"labels.csv": "study,eye,grade\nA1,OS,3\nA1,OD,0\nA2,OD,4"}
    manifest = load_manifest(dataset(table, ["A1/left.jpg", "A1/right.jpg", "A2/left.jpg", "A2/right.jpg"]))
    assert manifest.images.tolist() == ["A1/left.jpg", "A1/right.jpg", "A2/right.jpg"]
    assert manifest.targets[:, 0].tolist() == [1, 0, 1]
    with pytest.raises(InputError, match="row 2 is for one eye"):
        load_manifest(dataset(table, ["A1/1.jpg", "A1/2.jpg"]))


def test_patient_zero_is_a_patient(export):
    assert load_manifest(export(by_image(), "{:04}".format)).knows_patients


def test_studies_numbered_within_patients_become_unique(dataset):
    manifest = survey(dataset({"labels.csv": "image,patient,study\na,p,1\nb,p,1\nc,q,1"})).manifest
    assert manifest.studies.tolist() == ["p/1", "p/1", "q/1"]


@pytest.mark.parametrize(
    "names",
    [
        ("{}_l1.jpg", "{}_r2.jpg"), ("{}_left", "{}_right"), ("ID{}-OD-macula.png", "ID{}-OS-disc.png"),
        ("{}L.jpg", "{}R.jpg"), ("x/{}_PA.png", "y/{}_LAT.png"), ("left/{}.jpg", "right/{}.jpg"),
        ("{}/left.jpg", "{}/right.jpg"), ("img_left_{}.jpg", "img_right_{}.jpg"),
        ("site1_left_{}.jpg", "site1_right_{}.jpg"), ("patient{}/a.png", "patient{}/b.png"),
        ("person{}_virus_1.jpeg", "person{}_virus_2.jpeg"), ("IM-{:04}-0001.jpeg", "IM-{:04}-0001-0002.jpeg"),
        ("{:08}_000.png", "{:08}_001.png"), ("{}/visit0/left.png", "{}/visit1/right.png"),
        ("{}_v0_left.png", "{}_v1_left.png"), ("OD_{}_20200101.png", "OS_{}_20200102.png"),
    ],
    ids=lambda names: names[0],
)  # fmt: skip
def test_names_that_show_a_patient_are_kept_together_or_stop_the_run(dataset, names):
    files = [name.format(patient) for patient in range(30) for name in names]
    manifest = survey(dataset({"labels.csv": "\n".join(["image", *files])})).manifest
    assert manifest.knows_patients and len(set(manifest.patients)) == 30 and is_split_by(manifest, np.arange(60) // 2)
    rows = [f"{file},{'train' if place else 'test'}" for place, file in enumerate(files)]
    with pytest.raises(InputError, match="in two splits"):
        survey(dataset({"labels.csv": "\n".join(["image,split", *rows])}))


def test_a_surname_before_the_side_shows_a_patient(dataset):
    files = [f"Mc{letter}son_{side}.png" for letter in "abcdefghij" for side in ("OD_0", "OS_1")]
    manifest = survey(dataset({"labels.csv": "\n".join(["image", *files])})).manifest
    assert len(set(manifest.patients)) == 10 and is_split_by(manifest, np.arange(20) // 2)


@pytest.mark.parametrize("name", ["IDRiD_{:03}", "a3r5k{}", "20240101_{:03}", "scan_PA_{}", "file {}", "p10/p{}x"])
def test_other_names_show_no_patient(dataset, name):
    manifest = survey(dataset({"labels.csv": "\n".join(["image", *map(name.format, range(30))])})).manifest
    assert not manifest.knows_patients and len(set(manifest.patients)) == 30


def test_frontal_only_uses_names_or_says_that_it_cannot(dataset):
    policy = TablePolicy(frontal_only=True)
    manifest = survey(dataset({"labels.csv": "image\n1_pa\n1_lat"}), policy).manifest
    assert manifest.images.tolist() == ["1_pa"] and "Lateral views that frontal_only leaves out: 1." in manifest.notes
    assert "leaves nothing out" in survey(dataset({"labels.csv": "image\na"}), policy).manifest.notes[-1]


IDS = st.sampled_from(["", "a", "b", "c", "d", "e"])


@given(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=12))
def test_any_shared_id_keeps_images_together_whatever_the_order(tmp_path_factory, ids):
    rows = Rows.of_files([f"{n}.png" for n in range(len(ids))])
    rows.facts["patient"], rows.facts["header patient"] = np.array(ids, object).T
    root = tmp_path_factory.getbasetemp()
    together = split_groups(rows, root, is_hashed=True)
    for role in ("patient", "header patient"):
        assert all(len(set(together[rows[role] == name])) == 1 for name in set(rows[role]) - {""})
    backwards = split_groups(rows.take(np.arange(len(ids))[::-1]), root, is_hashed=True)
    assert backwards[::-1].tolist() == together.tolist()
