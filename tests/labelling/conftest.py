import json
import shutil
from contextlib import ExitStack
from threading import Thread

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image
from pydicom.uid import SecondaryCaptureImageStorage, generate_uid

from hma_monai import run_bundle
from hma_monai.data.datasets import load_manifest
from hma_monai.labelling.loop import loop_settings, open_loop

ODD_LABEL = "<b>Nodule</b>"
ODD_IMAGE = "ward 7/<i>ré&sumé#1.png"


@pytest.fixture(scope="session")
def private_data(chest_phantoms, tmp_path_factory):
    """The chest phantoms under names that can be searched for, with two labels of which one looks like HTML."""
    manifest = load_manifest(chest_phantoms).with_labels(["Cardiomegaly", "Nodule"])
    folder = tmp_path_factory.mktemp("st-secret-hospital")
    names = [f"scan-zq{row:04}.png" for row in range(len(manifest))]
    for path, name in zip(manifest.paths(), names, strict=True):
        Image.open(path).save(folder / name)
    patients = [f"mrn-xk{number:04}" for number in pd.factorize(manifest.patients)[0]]
    table = pd.DataFrame({"image": names, "patient": patients, "split": manifest.splits})
    table[["Cardiomegaly", ODD_LABEL]] = manifest.targets.astype(int)
    table.to_csv(folder / "labels.csv", index=False)
    return folder


@pytest.fixture(scope="session")
def train(private_data, tiny_backbone, tmp_path_factory):
    def run(bundle="chest_xray_classification", **keys):
        folder = tmp_path_factory.mktemp("private-run")
        keys = {"dataset_dir": private_data, "backbone": tiny_backbone()} | keys
        run_bundle(bundle, "train", output_dir=folder, report=False, bootstrap_resamples=20, **keys)
        return folder

    return run


@pytest.fixture(scope="session")
def trained(train):
    return train()


@pytest.fixture(scope="session")
def write_dicom():
    def write(path, picture, patient):
        file = pydicom.Dataset()
        file.SOPClassUID, file.SOPInstanceUID, file.PatientID = SecondaryCaptureImageStorage, generate_uid(), patient
        file.set_pixel_data(np.asarray(picture), "RGB" if picture.mode == "RGB" else "MONOCHROME2", 8)
        file.save_as(path, enforce_file_format=True)

    return write


@pytest.fixture(scope="session")
def make_studies(chest_phantoms_elsewhere, write_dicom, tmp_path_factory):
    """Makes a folder of PNG, JPEG and DICOM from another site. Returns it, and each image's true answers."""
    manifest = load_manifest(chest_phantoms_elsewhere).with_labels(["Cardiomegaly", "Nodule"])

    def make():
        folder = tmp_path_factory.mktemp("studies") / "studies"
        (folder / ODD_IMAGE).parent.mkdir(parents=True)
        names = [ODD_IMAGE, "photo.JPEG", "film.dcm", "IM0001", *(f"{row}.png" for row in range(4, len(manifest)))]
        for path, name in zip(manifest.paths(), names, strict=True):
            if name in ("film.dcm", "IM0001"):
                write_dicom(folder / name, Image.open(path), "pid-wv0042")
            else:
                Image.open(path).save(folder / name)
        shutil.copy(manifest.paths()[0], folder.parent / "outside.png")
        (folder / "link.png").symlink_to(folder.parent / "outside.png")
        answers = [dict(zip(("Cardiomegaly", ODD_LABEL), map(int, row), strict=True)) for row in manifest.targets]
        return folder, dict(zip(names, answers, strict=True))

    return make


@pytest.fixture(scope="session")
def contents():
    """Every file under a folder, as {relative path: bytes}."""
    return lambda folder: {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


@pytest.fixture(scope="session")
def bundle_predictions(tmp_path_factory):
    """What a bundle's own inference config says of a folder, as a table with the index (image, label)."""

    def predict(bundle, images):
        table = run_bundle(bundle, "inference", dataset_dir=images, output_dir=tmp_path_factory.mktemp("predicted"))
        return table.set_index(["image", "label"])

    return predict


@pytest.fixture(scope="session")
def graded(train, tiny_backbone, fundus_phantoms):
    backbone = tiny_backbone(modality="fundus")
    return train("fundus_dr_classification", dataset_dir=fundus_phantoms, backbone=backbone, labels="grade,referable")


class Server:
    """The real server, in a thread: a process would spend ten seconds on imports. A restart keeps its port."""

    def __init__(self, model):
        self.model, self.port, self._running = model, 0, ExitStack()

    def start(self, studies, token="", **keys):
        import uvicorn

        from hma_monai.labelling.guards import Access
        from hma_monai.labelling.server import guarded_api, listen

        self.stop()
        access, settings = Access(token=token, port=self.port), {"model": self.model, "blind_share": 0} | keys
        self.loop = self._running.enter_context(open_loop(loop_settings(studies, settings)))
        listening = self._running.enter_context(listen(access))
        self.port, self.folder = listening.getsockname()[1], self.loop.settings.output_dir
        self.url = f"http://127.0.0.1:{self.port}/"
        server = uvicorn.Server(uvicorn.Config(guarded_api(self.loop, access), lifespan="off", log_config=None))
        thread = Thread(target=server.run, args=[[listening]])
        thread.start()
        self._running.callback(thread.join)
        self._running.callback(setattr, server, "should_exit", True)
        return self

    def stop(self):
        self._running.close()

    def answers(self):
        """The journal's answers, as (image, reader, answers)."""
        entries = map(json.loads, (self.folder / "answers.jsonl").read_text().splitlines())
        return [(each["image"], each["reader"], each["answers"]) for each in entries if each.get("event") == "answered"]

    def table(self, name="labels.csv"):
        table = pd.read_csv(self.folder / name, dtype=str, keep_default_na=False)
        return table.set_index(table.pop("image").str.removeprefix("../"))


@pytest.fixture
def server(trained):
    pytest.importorskip("monailabel", reason="needs scripts/install_monai_label.sh")
    made = Server(trained)
    yield made
    made.stop()
