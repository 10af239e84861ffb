"""Structured reports and captures, as highdicom, dicom3tools and a real PACS read them."""

import hashlib
import http.client
import json
import re
import runpy
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

from hma_monai import InputError, load_model, read_image, run_bundle
from hma_monai.classifier.heat_maps import draw_heat_map
from hma_monai.export.packing import pack

highdicom = pytest.importorskip("highdicom")
ORTHANC = shutil.which("Orthanc") or shutil.which("Orthanc", path="/usr/sbin")
needs_dciodvfy = pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")

WHOLE = dict(
    PatientName="Doe^Jane", PatientBirthDate="19700131", PatientSex="F", StudyDate="20240229", StudyTime="101500",
    StudyID="1", ReferringPhysicianName="Who^Doctor", IssuerOfPatientID="St Anne's", BodyPartExamined="CHEST",
    PatientOrientation=["L", "F"],
)  # fmt: skip
SOURCES = {
    "whole": WHOLE,
    "lateral": WHOLE | dict(ViewPosition="LL", PatientID="000", StudyInstanceUID="1.2.3.1.0", AccessionNumber="00"),
    "latin": dict(SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Jörg", ImageLaterality="L"),
    "undeclared": dict(PatientName="Björk^Åsa"),
    "utf8": dict(SpecificCharacterSet="ISO_IR 192", PatientName="Wang^XiaoDong=王^小東"),
    "japanese": dict(SpecificCharacterSet=["", "ISO 2022 IR 87"], PatientName="Yamada^Tarou=山田^太郎"),
    "cyrillic": dict(SpecificCharacterSet="ISO_IR 144", PatientName="Иванов^Иван", StudyDescription="Грудь"),
    "anonymous": dict(PatientID=None, AccessionNumber=None, PatientIdentityRemoved="YES", PatientName="Anonymous"),
    "sloppy": dict(PatientSex="U", PatientBirthDate="00000000", StudyDate="2024.02.29", StudyTime="10:15:00"),
}


@pytest.fixture(scope="module")
def export(film, chest_phantoms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    with pydicom.config.disable_value_validation():
        for number, (name, tags) in enumerate(SOURCES.items()):
            film(folder / name, number, **tags)
    film(folder / "orphan", 20, StudyInstanceUID=None)
    shutil.copy(min(chest_phantoms.glob("images/*")), folder / "picture.png")
    return folder


@pytest.fixture(scope="module")
def out(export, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("out")
    run_bundle(model, "inference", dataset_dir=export, output_dir=folder, dicom_results=True)
    return folder


def read(folder, name):
    return pd.read_csv(folder / name, dtype={"patient": str}, keep_default_na=False, na_values={"positive": ""})


def results_of(image, folder):
    """Its report, and its captures."""
    files = read(folder, "dicom.csv").query("image == @image")["file"]
    report, *captures = (pydicom.dcmread(folder / "dicom" / file) for file in files)
    return report, captures


def items(dataset, name):
    """The content items with this name, at any depth."""
    for item in dataset.get("ContentSequence", []):
        yield from [item] if item.ConceptNameCodeSequence[0].CodeMeaning == name else items(item, name)


def texts(report, name):
    return [item.TextValue for item in items(report, name)]


def names_in(folder):
    return sorted(file.name for file in (folder / "dicom").iterdir())


def assert_valid(folder):
    for file in (folder / "dicom").iterdir():
        run = subprocess.run(["dciodvfy", file], capture_output=True, text=True, errors="replace")
        lines = run.stderr.splitlines()
        assert {"EnhancedSR", "SCImage"} & set(lines), run.stderr
        assert not [line for line in lines if "Error" in line] and run.returncode == 0, run.stderr


def test_a_report_holds_the_rows_of_predictions_and_names_the_model(out, model):
    rows = read(out, "predictions.csv").query("image == 'whole'")
    file = out / "dicom" / read(out, "dicom.csv").query("image == 'whole'")["file"].iloc[0]
    report = highdicom.sr.srread(file)
    groups = report.content.get_image_measurement_groups()
    assert [group.tracking_identifier for group in groups] == rows["label"].tolist()
    for group, row in zip(groups, rows.itertuples(), strict=True):
        figures = {each.name.meaning: each.value for each in group.get_measurements()}
        expected = {"Probability": row.probability} | ({"Threshold": float(row.threshold)} if row.threshold else {})
        assert figures == pytest.approx(expected, rel=1e-5)
        said = {each.name.meaning: each.value.meaning.lower() for each in group.get_qualitative_evaluations()}
        assert said == {"Decision": ("negative", "positive")[int(row.positive)], "Prediction set": row.conformal_set}
        assert [image.referenced_sop_instance_uid for image in group.source_images] == ["1.2.3.3.0"]
    report, called = pydicom.dcmread(file), rows.query("positive == 1")["label"].iloc[-1]
    assert [line.split()[0] for line in texts(report, "Result")] == ["Cardiomegaly:", "lungs:"]
    assert texts(report, "Result")[1].startswith(called.replace("=", ": "))
    assert texts(report, "Algorithm Name") + texts(report, "Algorithm Version") == [
        "Chest X-ray classification",
        "0.1.0",
    ]
    assert (
        hashlib.sha256((model / "models/model.pt").read_bytes()).hexdigest() in texts(report, "Algorithm Parameters")[0]
    )
    assert report.ContentSequence[0].TextValue.startswith("RESEARCH ONLY") and report.VerificationFlag == "UNVERIFIED"


def picture_in(capture):
    """The phantom's 512 rows, below the band with the warning."""
    top = 2 * 6 + 2 * 15 if capture.pixel_array[27:42, -1].max() == 0 else 2 * 6 + 15
    return capture.pixel_array[top : top + 512], capture.pixel_array[:top]


def test_each_called_finding_has_a_capture_of_its_heat_map(out, export, model):
    called = read(out, "predictions.csv").query("image == 'whole' and positive == 1")["label"].tolist()
    _, captures = results_of("whole", out)
    assert [capture.DerivationDescription for capture in captures] == [f"Heat map of {label}" for label in called]
    picture = Image.fromarray(np.rint(255 * read_image(export / "whole")[0]).astype(np.uint8)).resize((512, 512))
    maps = load_model(model).heat_maps(export / "whole", called, (512, 512))
    assert maps.max() > 0.5
    for capture, heat_map in zip(captures, maps, strict=True):
        shown, band = picture_in(capture)
        np.testing.assert_allclose(shown, draw_heat_map(picture, heat_map), atol=2)
        assert (band == (255, 210, 74)).all(2).sum() > 50  # the warning's letters
        assert capture.SourceImageSequence[0].ReferencedSOPInstanceUID == "1.2.3.3.0"


def test_an_abstention_has_its_reason_and_no_map(out):
    reason = read(out, "predictions.csv").query("image == 'lateral'")["abstained"].iloc[0]
    report, (capture,) = results_of("lateral", out)
    assert reason and texts(report, "Abstention") == [reason] and reason in capture.ImageComments
    assert {item.ConceptCodeSequence[0].CodeMeaning for item in items(report, "Decision")} == {"No decision"}
    assert not np.ptp(picture_in(capture)[0], axis=2).any()


@pytest.mark.parametrize("name", SOURCES)
def test_results_have_their_sources_patient_and_study(name, out, export):
    source, (report, captures) = pydicom.dcmread(export / name), results_of(name, out)
    mended = (
        dict(PatientSex="", PatientBirthDate="", StudyDate="20240229", StudyTime="101500") if name == "sloppy" else {}
    )
    for result in (report, *captures):
        assert result.PatientName == SOURCES[name].get("PatientName", "")
        for keyword in ("PatientID", "StudyInstanceUID", "AccessionNumber", "StudyDescription", *list(WHOLE)[1:8]):
            assert str(result.get(keyword) or "") == mended.get(keyword, str(source.get(keyword, ""))), keyword
        assert result.SeriesInstanceUID != source.SeriesInstanceUID and "research only" in result.SeriesDescription


def test_images_without_a_study_are_listed(out):
    problems = read(out, "dicom.csv").query("problem != ''").set_index("image")["problem"]
    assert problems.to_dict() == {"orphan": "it has no StudyInstanceUID", "picture.png": "it is not DICOM"}
    assert set(read(out, "dicom.csv")["file"]) == {"", *names_in(out)}


def test_what_cannot_be_done_is_refused_before_any_work(export, infer, monkeypatch, tmp_path):
    with pytest.raises(InputError, match=r"No image in .* is DICOM"):
        infer(export / "picture.png", dicom_results=True)
    for name in [name for name in sys.modules if name.startswith("hma_monai.export.dicom")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(InputError, match="pip install highdicom"):
        infer(export, dicom_results=True)
    assert not (tmp_path / "out").exists()


@needs_dciodvfy
def test_every_object_is_valid(out):
    assert len(names_in(out)) >= 2 * len(SOURCES)
    assert_valid(out)


def test_a_rerun_gives_the_same_uids_and_leaves_no_stale_file(film, infer, out, export, tmp_path):
    (tmp_path / "moved").mkdir()
    shutil.copy(export / "whole", tmp_path / "moved" / "renamed")
    infer(tmp_path / "moved", dicom_results=True)
    first = names_in(tmp_path / "out")
    assert first == sorted(read(out, "dicom.csv").query("image == 'whole'")["file"])
    (tmp_path / "out/dicom/mine.dcm").write_text("precious")
    film(
        tmp_path / "moved" / "renamed",
        30,
        **WHOLE,
        SOPInstanceUID="1.2.3.3.0",
        StudyInstanceUID="1.2.3.1.0",
        PatientID="000",
    )
    infer(tmp_path / "moved", dicom_results=True)
    assert set(names_in(tmp_path / "out")) == {"mine.dcm", *read(tmp_path / "out", "dicom.csv")["file"]}
    assert not set(first) & set(names_in(tmp_path / "out"))


def test_no_header_is_cached_outside_cache_dir(export, infer, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "default"))
    infer(export / "whole", dicom_results=True, cache_dir=tmp_path / "cache")
    assert not (tmp_path / "default").exists()


def test_our_results_are_never_scored(out, export, infer, tmp_path, capsys):
    with pytest.raises(InputError, match="results of hma-monai"):
        infer(out / "dicom")
    folder = shutil.copytree(out / "dicom", shutil.copytree(export, tmp_path / "again") / "from the PACS").parent
    assert infer(folder)["image"].tolist() == read(out, "predictions.csv")["image"].tolist()
    assert f"results of hma-monai ({len(names_in(out))})" in capsys.readouterr().out


@needs_dciodvfy
def test_a_patient_has_a_report_in_each_study(film, infer, tmp_path):
    for number, study in enumerate("112"):
        film(tmp_path / "in" / f"IM{number}", number, PatientID="7", StudyInstanceUID=f"1.2.{study}")
    film(tmp_path / "in" / "other", 9)
    table = infer(tmp_path / "in", dicom_results=True, unit="patient")
    first, second, third = (results_of(f"IM{number}", tmp_path / "out")[0] for number in range(3))
    assert first == second and [first.StudyInstanceUID, third.StudyInstanceUID] == ["1.2.1", "1.2.2"]
    assert first.PertinentOtherEvidenceSequence[0].StudyInstanceUID == "1.2.2"
    for report in (first, third):
        assert texts(report, "Result is for") == ["this patient, from 3 images"]
        value = next(items(report, "Probability")).MeasuredValueSequence[0].NumericValue
        assert value == pytest.approx(table["probability"][0], rel=1e-5)
    assert_valid(tmp_path / "out")


@needs_dciodvfy
def test_a_label_in_another_script_turns_the_objects_to_utf_8(export, model, infer, tmp_path):
    bundle, label = shutil.copytree(model, tmp_path / "bundle"), "Сердце\\ß " + "я" * 40
    metadata = json.loads((bundle / "configs/metadata.json").read_text())
    metadata["hma_monai"]["spec"]["labels"][0] = metadata["name"] = label
    (bundle / "configs/metadata.json").write_text(json.dumps(metadata))
    infer(export / "japanese", bundle, dicom_results=True)
    report, captures = results_of("japanese", tmp_path / "out")
    assert texts(report, "Tracking Identifier")[0] == label
    assert {str(each.PatientName) for each in (report, *captures)} == {SOURCES["japanese"]["PatientName"]}
    assert_valid(tmp_path / "out")


@needs_dciodvfy
@pytest.mark.parametrize("kind", ["classifier", "zero_shot"])
def test_a_format_1_bundle_writes_them_too(kind, export, infer, request, tmp_path):
    table = infer(export / "whole", request.config.rootpath / "tests/stored/v1" / kind, dicom_results=True)
    report, _ = results_of("whole", tmp_path / "out")
    assert texts(report, "Tracking Identifier") == table["label"].tolist()
    assert len(list(items(report, "Zero-shot score"))) == (table["zero_shot"].sum() if kind == "zero_shot" else 0)
    guesses = [line for line in texts(report, "Result") if "zero-shot" in line]
    assert all(line.endswith("(not recorded)") for line in guesses)
    assert_valid(tmp_path / "out")


def test_a_packed_bundle_writes_the_same_objects(model, export, out, infer, monkeypatch, tmp_path):
    pack(model, tmp_path / "packed")
    assert "pip install highdicom" in (tmp_path / "packed/docs/README.md").read_text()
    monkeypatch.syspath_prepend(tmp_path / "packed")
    try:
        infer(export / "whole", tmp_path / "packed", dicom_results=True)
        assert any(name.startswith("scripts.") and name.endswith(".dicom.writer") for name in sys.modules)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
            del sys.modules[name]
    assert names_in(tmp_path / "out") == sorted(read(out, "dicom.csv").query("image == 'whole'")["file"])


@pytest.fixture
def orthanc(tmp_path):
    """Asks a PACS of this test's own, which refuses other hosts and has no DICOM port: `orthanc("/studies")`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = dict(
        Name=tmp_path.name, StorageDirectory=str(tmp_path / "db"), IndexDirectory=str(tmp_path / "db"), HttpPort=port,
        RemoteAccessAllowed=False, DicomServerEnabled=False, Plugins=[], SyncStorageArea=False,
        HttpBindAddresses=["127.0.0.1"],
    )  # fmt: skip
    (tmp_path / "orthanc.json").write_text(json.dumps(config))
    log = tmp_path / "orthanc.log"

    def ask(route, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", route, body)
            response = connection.getresponse()
            content = response.read()
        assert response.status == 200, content
        return json.loads(content) if "json" in response.headers["Content-Type"] else content

    with log.open("w") as stream, subprocess.Popen([ORTHANC, tmp_path / "orthanc.json"], stderr=stream) as server:
        try:
            for _ in range(1200):
                if "Orthanc has started" in log.read_text() or server.poll() is not None:
                    break
                time.sleep(0.05)
            assert "Orthanc has started" in log.read_text(), log.read_text()
            yield ask
        finally:
            server.kill()


@pytest.mark.skipif(not ORTHANC, reason="needs Orthanc")
def test_orthanc_files_the_results_under_the_source_study(orthanc, out, export, tmp_path):
    def store(file: Path):
        return orthanc("/instances", file.read_bytes())

    sources = {name: store(export / name) for name in SOURCES}
    studies, patients = orthanc("/studies"), orthanc("/patients")
    for row in read(out, "dicom.csv").query("file != ''").itertuples():
        stored = store(out / "dicom" / row.file)
        assert stored["Status"] == "Success" and stored["ParentStudy"] == sources[row.image]["ParentStudy"]
        assert store(out / "dicom" / row.file)["Status"] == "AlreadyStored"
        tags = orthanc(f"/instances/{stored['ID']}/simplified-tags")
        assert tags["PatientName"] == orthanc(f"/studies/{stored['ParentStudy']}")["PatientMainDicomTags"].get(
            "PatientName", ""
        )
        if row.image == "whole" and row.file.startswith("SC"):
            (tmp_path / "shown.png").write_bytes(orthanc(f"/instances/{stored['ID']}/preview"))
            np.testing.assert_array_equal(
                Image.open(tmp_path / "shown.png"), pydicom.dcmread(out / "dicom" / row.file).pixel_array
            )
    assert (orthanc("/studies"), orthanc("/patients")) == (studies, patients)
    series = orthanc(f"/studies/{sources['latin']['ParentStudy']}/series")
    assert sorted(each["MainDicomTags"]["Modality"] for each in series) == ["CR", "OT", "SR"]


def test_the_manuals_examples(model, export, request, monkeypatch, tmp_path):
    page = (request.config.rootpath / "docs/dicom.md").read_text()
    command, example = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "runs/chest")
    Path("data/export").mkdir(parents=True)
    shutil.copy(export / "whole", "data/export")
    monkeypatch.setattr(sys, "argv", [*command.replace("\\\n", "").split()[2:], "--logging_file", "False"])
    with pytest.warns(match="parsing config_file"):
        runpy.run_module("monai.bundle", run_name="__main__")
    Path("example.py").write_text(example)
    expected = read(Path("runs/for_pacs"), "predictions.csv").set_index("label")["probability"].to_dict()
    assert runpy.run_path("example.py")["probabilities"] == pytest.approx(expected, rel=1e-5)


def test_a_label_may_abstain_while_others_are_decided():
    from hma_monai.export.dicom.capture import outputs_to_show
    from hma_monai.export.dicom.case import Case, Output

    outputs = [
        *(Output(f"grade={grade}", "grade", 0.5, None, None, "either", None, "not adapted") for grade in (0, 1)),
        Output("Edema", "Edema", 0.012, 0.25, False, "negative", None, ""),
        Output("Mass", "Mass", 0.2, 0.3, False, "either", None, ""),
        Output("Hernia", "Hernia", None, None, None, None, None, ""),
    ]
    case = Case(None, "image", [""], outputs)
    assert case.summary() == [
        "grade: no decision (not adapted)",
        "Edema: negative (probability 0.012, threshold 0.25)",
        "Mass: negative, unsure (probability 0.2, threshold 0.3)",
        "Hernia: not learned",
    ]
    assert outputs_to_show(case) == [outputs[3]]


def test_a_result_in_words_claims_no_more_than_its_figures():
    from hma_monai.export.dicom.case import Output

    sure = Output("Edema", "Edema", 0.9997, 0.72, True, "positive", None, "")
    assert sure.describe() == "Edema: positive (probability above 0.999, threshold 0.72)"
    at_odds_with_its_set = sure._replace(probability=0.6, positive=False)
    assert at_odds_with_its_set.describe() == "Edema: negative, unsure (probability 0.6, threshold 0.72)"


@needs_dciodvfy
def test_a_fundus_photograph_has_a_capture_of_its_grade(fundus_phantoms, tiny_backbone, film, infer, tmp_path):
    keys = dict(backbone=tiny_backbone(modality="fundus", attention="softmax"), labels="grade", report=False)
    run_bundle("fundus_dr_classification", "train", dataset_dir=fundus_phantoms, output_dir=tmp_path / "model", **keys)
    photograph = pydicom.dcmread(film(tmp_path / "eye", 0, ImageLaterality="R", ViewPosition=None))
    photograph.set_pixel_data(np.asarray(Image.open(min(fundus_phantoms.glob("images/*")))), "RGB", 8)
    photograph.save_as(tmp_path / "eye")
    (called,) = infer(tmp_path / "eye", tmp_path / "model", dicom_results=True).query("positive == 1")["label"]
    report, (capture,) = results_of("eye", tmp_path / "out")
    (result,) = texts(report, "Result")
    assert result.startswith(called.replace("=", ": ")) and result in capture.ImageComments
    assert capture.ImageLaterality == "R"
    assert_valid(tmp_path / "out")
