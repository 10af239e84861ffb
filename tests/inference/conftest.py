"""A small classifier for frontal views, and a PACS export of the phantoms that it was trained on."""

import shutil

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

from hma_monai import run_bundle
from hma_monai.data.datasets import load_manifest


@pytest.fixture(scope="session")
def model(chest_phantoms, tiny_backbone, tmp_path_factory):
    """With a binary label and one of three classes, and calibrated for studies and patients too."""
    phantoms, site = load_manifest(chest_phantoms), tmp_path_factory.mktemp("site")
    shutil.copytree(chest_phantoms / "images", site / "images")
    found = pd.DataFrame(phantoms.targets.astype(int), columns=phantoms.labels)
    rows = np.arange(len(found))
    table = {"image": phantoms.images, "patient": rows // 4, "study": rows // 2, "split": "train", "view": "PA"}
    lungs = np.array(["clear", "dense", "wet"])[rows // 4 % 3]
    pd.DataFrame(table).assign(Cardiomegaly=found["Cardiomegaly"], lungs=lungs).to_csv(site / "labels.csv", index=False)
    keys = dict(backbone=tiny_backbone(attention="softmax"), labels="Cardiomegaly,lungs", frontal_only=True)
    keys["columns"] = {"classes": "lungs"}
    folder = tmp_path_factory.mktemp("model")
    run_bundle("chest_xray_classification", "train", dataset_dir=site, output_dir=folder, report=False, **keys)
    return folder


@pytest.fixture(scope="session")
def film(chest_phantoms):
    """Writes a phantom as a radiograph: `film(path, 3, PatientID="7")`. A tag that is None is left out."""
    pictures = sorted((chest_phantoms / "images").iterdir())

    def write(path, number, **tags):
        file = pydicom.Dataset()
        file.set_pixel_data(np.asarray(Image.open(pictures[number])), "MONOCHROME2", 8)
        del file.SOPInstanceUID
        usual = dict(
            SOPClassUID=pydicom.uid.ComputedRadiographyImageStorage, SOPInstanceUID=f"1.2.3.3.{number}", Modality="CR",
            SeriesInstanceUID=f"1.2.3.2.{number}", StudyInstanceUID=f"1.2.3.1.{number}", PatientID=f"00{number}",
            AccessionNumber=f"0{number}", ViewPosition="PA",
        )  # fmt: skip
        file.update({keyword: value for keyword, value in (usual | tags).items() if value is not None})
        file.ensure_file_meta()
        file.preamble = bytes(128)
        path.parent.mkdir(parents=True, exist_ok=True)
        file.save_as(path)
        return path

    return write


@pytest.fixture
def infer(model, tmp_path):
    """Runs inference into `tmp_path / "out"`, and returns the table."""

    def run(images, bundle=model, **keys):
        return run_bundle(bundle, "inference", **{"dataset_dir": images, "output_dir": tmp_path / "out"} | keys)

    return run
