"""Every command of the three guides, in its order, with phantoms and tiny encoders in place of the real ones."""

import re
import runpy
import shlex
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

from hma_monai import cli
from hma_monai.core.bundles import BUNDLES
from hma_monai.data.datasets import load_manifest

GUIDES = Path(__file__).parents[1] / "docs" / "guides"
pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


@pytest.fixture
def follow(tmp_path, monkeypatch, tiny_backbone):
    """Runs a guide in an empty folder that has `bundles/` and `data/`."""
    monkeypatch.chdir(tmp_path)
    Path("bundles").symlink_to(BUNDLES)
    Path("data").mkdir()

    def run(name, modality="chest_xray"):
        def encoder(name=""):
            return str(tiny_backbone(seed=len(name), modality=modality, attention="softmax"))

        page = re.sub(r"timm/[\w.]+", lambda hub: encoder(hub[0]), (GUIDES / name).read_text(encoding="utf-8"))
        for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.replace("\\\n", ""), re.DOTALL):
            if language == "python":
                exec(block, {})
                continue
            for words in map(shlex.split, block.splitlines()):
                if re.search(r"(train|evaluate)\.json", " ".join(words)):
                    words += ["--backbone", encoder(), "--bootstrap_resamples", "50"]
                module, arguments = ("hma_monai.cli", words[1:]) if words[0] == "hma-monai" else (words[2], words[3:])
                quiet = ["--logging_file", "False"] * (module == "monai.bundle")  # it would disable pytest's loggers
                monkeypatch.setattr(sys, "argv", [module, *arguments, *quiet])
                if module == "hma_monai.cli":
                    cli.main()
                else:
                    runpy.run_module(module, run_name="__main__")

    return run


def write_export(folder, phantoms):
    """A study of one film for each phantom; every tenth also has a lateral view and a dose report."""
    for number, (path, patient) in enumerate(zip(phantoms.paths(), phantoms.patients, strict=True)):
        series = folder / f"PAT{patient}" / f"ST{number}" / "SE000001"
        series.mkdir(parents=True)
        file = pydicom.Dataset()
        file.SOPClassUID, file.Modality = pydicom.uid.ComputedRadiographyImageStorage, "CR"
        file.PatientID, file.AccessionNumber = patient, f"{number:08}"
        file.StudyInstanceUID, file.SeriesInstanceUID = f"2.25.1{number}", f"2.25.2{number}"
        for view in ("PA", "LL")[: 1 + (number % 10 == 0)]:
            picture, file.ViewPosition = np.asarray(Image.open(path)), view
            file.set_pixel_data(picture if view == "PA" else picture.T.copy(), "MONOCHROME2", 8)
            file.save_as(series / f"IM_{view}", enforce_file_format=True)
        if number % 10 == 0:
            del file.PixelData
            file.SOPClassUID, file.Modality = pydicom.uid.XRayRadiationDoseSRStorage, "SR"
            file.save_as(series / "DOSE", enforce_file_format=True)


def test_from_a_pacs_export_to_results_in_dicom(follow, chest_phantoms):
    phantoms = load_manifest(chest_phantoms).with_labels(["Cardiomegaly", "Pleural Effusion"])
    old, new = phantoms.split("train"), phantoms.split("test").select(slice(12))
    write_export(Path("data/export"), old)
    write_export(Path("data/new_studies"), new)
    sheet = pd.DataFrame(np.where(old.targets, "yes", "no"), columns=["Cardiomegaly", "Erguss"])
    sheet.insert(0, "Accession Number", [f"{number:08}" for number in range(len(old))])
    sheet.assign(Comment="drain on the left").to_excel("data/export/findings.xlsx", index=False)

    follow("pacs.md")
    assert set(pd.read_csv("runs/per_study/metrics.csv")["unit"]) == {"study"}
    results = pd.read_csv("runs/results/predictions.csv", dtype={"accession": str})
    assert results.groupby("accession")["label"].agg(list).to_dict() == {
        f"{number:08}": ["Cardiomegaly", "Pleural Effusion"] for number in range(12)
    }
    reports = map(pydicom.dcmread, Path("runs/results/dicom").glob("SR.*"))
    assert {report.StudyInstanceUID for report in reports} == {f"2.25.1{number}" for number in range(12)}
    assert len(pd.read_csv("runs/results/skipped.csv")) == 4


def test_a_grading_study(follow, fundus_phantoms, fundus_phantoms_elsewhere, capsys):
    shutil.copytree(fundus_phantoms, "data/deepdrid")  # figures are named after the folder
    Path("data/idrid").symlink_to(fundus_phantoms_elsewhere)

    follow("grading.md", "fundus")
    kappas = pd.read_csv("runs/grading/comparison.csv").query("label == 'grade' and metric == 'qwk'")
    assert kappas.groupby("setting")["backbone"].nunique().to_dict() == {"id": 3, "ood": 3}
    assert f"{kappas['value'].iloc[1]:.3f}" in capsys.readouterr().out
    assert set(pd.read_csv("runs/grading_patients/metrics.csv")["unit"]) == {"patient"}
    named = re.findall(r"`(\w+\.svg)`", (GUIDES / "grading.md").read_text(encoding="utf-8"))
    assert named and set(named) <= {path.name for path in Path("runs/grading/figures").iterdir()}
    assert Path("runs/deepdrid.png").exists() and Path("grader.zip").exists()


def test_taking_a_model_to_a_second_hospital(follow, chest_phantoms, chest_phantoms_elsewhere, monkeypatch):
    pytest.importorskip("monailabel")
    Path("data/nih").symlink_to(chest_phantoms)
    shutil.copytree(chest_phantoms_elsewhere / "images", "data/children")
    site = load_manifest(chest_phantoms_elsewhere).with_labels(["Pneumonia"])
    truth = {Path(path).name: int(answer) for path, (answer,) in zip(site.paths(), site.targets, strict=True)}

    def read_blind(loop, *_):
        for _ in range(50):
            image = loop.next_image("blind", "tab", "Anna", page=True)
            loop.save_label(image, {"Pneumonia": truth[image]}, "Anna", page=True, **loop.labels.version(image))

    monkeypatch.setattr("hma_monai.labelling.server.serve", read_blind)
    monkeypatch.setattr("hma_monai.labelling.server.listen", nullcontext)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    follow("second_hospital.md")
    before, after = (pd.read_csv(f"runs/{run}/predictions.csv") for run in ("as_it_is", "decisions"))
    assert len(before) == len(after) == 80
    assert before["positive"].notna().mean() < 0.8 and after["positive"].notna().mean() > 0.9
    assert len(pd.read_csv("runs/adapted/predictions.csv")) == 50
