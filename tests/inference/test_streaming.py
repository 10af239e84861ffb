"""Inference on a PACS export: ids, other objects, views, and chunks."""

import json
import multiprocessing
import shutil
import subprocess
import sys
import weakref
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from hma_monai import InputError, load_model
from hma_monai.classifier import chunks
from hma_monai.classifier.model import Model
from hma_monai.data.identities import unidentified

IDS = ["patient", "study", "accession"]


def cases(table):
    return table[table["label"] == table["label"][0]].set_index("image")


def written(folder, name="predictions.csv"):
    return pd.read_csv(folder / "out" / name, dtype=str, keep_default_na=False)


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-4)


@pytest.fixture
def export(film, tmp_path):
    """Three patients with two studies of two films. No study's files are next to each other."""
    for n in range(12):
        ids = dict(PatientID=f"00{n % 3}", StudyInstanceUID=f"1.2.{n % 6}", AccessionNumber=f"0{n % 6}")
        film(tmp_path / "export" / f"IM{n:02}", n, **ids)
    return tmp_path / "export"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_IMAGES", 3)


def other_object(path, sop_class):
    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID, file.PatientID = sop_class, uid.generate_uid(), "001"
    file.save_as(path, implicit_vr=True, enforce_file_format=True)


def test_each_id_is_written_as_text_wherever_it_is_known(film, infer, model, chest_phantoms, tmp_path):
    folder = tmp_path / "export"
    film(folder / "a", 0, PatientID="007", AccessionNumber="=1+1")
    film(folder / "b", 1, PatientID="7", AccessionNumber="1E5")
    film(folder / "c", 2, PatientID=None)
    film(folder / "d", 3, PatientID="ANONYMOUS", AccessionNumber=None)
    shutil.copy(min(chest_phantoms.glob("images/*")), folder / "e.png")
    table = infer(folder)
    assert cases(written(tmp_path))[IDS].to_numpy().tolist() == [
        ["007", "1.2.3.1.0", "'=1+1"],
        ["7", "1.2.3.1.1", "1E5"],
        ["", "1.2.3.1.2", "02"],
        ["", "1.2.3.1.3", ""],
        ["", "", ""],
    ]
    assert table["accession"][0] == "=1+1"
    assert_same(load_model(model).predict(folder), table)
    assert cases(load_model(model).predict([folder / "a", folder / "b"], "patient"))["patient"].tolist() == ["007", "7"]


def test_one_patients_folder_names_that_patient(film, infer, tmp_path):
    for n in range(3):
        film(tmp_path / "export" / str(n), n, PatientID="0042")
    assert set(infer(tmp_path / "export")["patient"]) == {"0042"}


def test_a_table_adds_the_ids_that_it_has(export, infer, model):
    (export / "labels.csv").write_text("image,patient,Edema\nIM00,0099,1\nIM01,,0\n")
    assert cases(infer(export))["patient"].tolist()[:3] == ["0099", "001", "002"]
    (export / "labels.csv").write_text("image,patient,Edema\nIM00,0099,perhaps\nIM00,0098,1\n")
    with pytest.warns(UserWarning, match="No patient, study or view is taken from the table"):
        assert load_model(model).predict(export)["patient"][0] == "000"


def test_objects_that_are_not_images_are_passed_over_and_listed(export, infer, model, tmp_path):
    expected = load_model(model).predict(export)
    others = {"SR": uid.BasicTextSRStorage, "PDF.dcm": uid.EncapsulatedPDFStorage, "CSA": "1.3.12.2.1107.5.9.1"}
    for name, sop_class in others.items():
        other_object(export / name, sop_class)
    (export / "README").write_text("Open index.html")
    assert_same(infer(export), expected)
    assert set(written(tmp_path, "skipped.csv")["image"]) == set(others)
    with pytest.warns(UserWarning, match=r"structured reports \(1\)"):
        table = load_model(model).predict(sorted(export.iterdir()))
    assert_same(table.drop(columns="image"), expected.drop(columns="image"))
    assert set(table.attrs["skipped"]) == {str(export / name) for name in [*others, "README"]}
    for name in ("SR", "README"):
        with pytest.raises(InputError, match="no image to predict"):
            load_model(model).predict(export / name)


@pytest.mark.parametrize("unit", ["image", "study", "patient"])
def test_chunks_do_not_change_the_rows(unit, export, infer, model, request):
    whole = load_model(model).predict(export, unit)
    request.getfixturevalue("small_chunks")
    assert_same(infer(export, unit=unit), whole)
    assert len(cases(whole)) == {"image": 12, "study": 6, "patient": 3}[unit]
    if unit == "patient":
        assert whole.loc[0, IDS].tolist() == ["000", "1.2.0 | 1.2.3", "00 | 03"]


@given(st.lists(st.integers(0, 6), min_size=2, max_size=40), st.sampled_from([448, 1024, 4096]))
def test_a_plan_has_every_image_once_and_parts_no_study(studies, size):
    images = replace(unidentified([str(row) for row in range(len(studies))]), studies=np.array(studies, str))
    plan = chunks.Plan.of(images, "study", size, torch.device("cpu")).chunks
    assert sorted(np.concatenate(plan)) == list(range(len(studies)))
    assert [study for rows in plan for study in pd.unique(images.studies[rows])] == list(pd.unique(images.studies))
    assert max(map(len, plan)) < max(1, 256 * 224**2 // size**2) + np.bincount(studies).max()


def test_nothing_of_a_chunk_is_kept_in_memory_or_in_the_cache(export, infer, small_chunks, monkeypatch, tmp_path):
    features, alive, table = [], [], Model.table

    def watched(self, images, of_chunk, *more):
        features.append(weakref.ref(of_chunk[0]))
        alive.append(sum(each() is not None for each in features))
        return table(self, images, of_chunk, *more)

    monkeypatch.setattr(Model, "table", watched)
    infer(export, cache_dir=tmp_path / "cache")
    assert alive == [1, 1, 1, 1]
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["headers"]
    assert {path.name for path in (tmp_path / "out").iterdir()} <= {"predictions.csv", "run.json", ".lock"}


def test_handlers_see_one_epoch_of_all_chunks(export, infer, small_chunks, tmp_path):
    saver = {
        "_target_": "ClassificationSaver",
        "output_dir": str(tmp_path),
        "batch_transform": "$monai.handlers.from_engine('image_meta_dict')",
        "output_transform": "$monai.handlers.from_engine('pred')",
    }
    table = cases(infer(export, handlers=[saver]))
    saved = pd.read_csv(tmp_path / "predictions.csv", header=None)
    assert saved[0].tolist() == [str(export / name) for name in table.index]
    np.testing.assert_allclose(saved[1], table["probability"], atol=1e-5)


def test_work_is_kept_when_a_file_cannot_be_read(export, infer, model, film, small_chunks, capsys, tmp_path):
    for name in ("IM00", "IM01", "IM02", "IM10"):  # all of the first chunk
        (export / name).write_bytes((export / name).read_bytes()[:-2000])
    with pytest.raises(InputError, match=r"(?s)4 of 12 images.*IM00.*IM10"):
        infer(export)
    assert not (tmp_path / "out" / "predictions.csv").exists()
    with pytest.raises(InputError, match="IM00"):
        load_model(model).predict(export)
    film(export / "IM04", 50, PatientID="001", StudyInstanceUID="1.2.4", AccessionNumber="04")
    table = infer(export, skip_unreadable=True)
    assert "after the 9 images that an earlier attempt finished" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="Unreadable images that were left out: 4"):
        assert_same(load_model(model).predict(export, skip_unreadable=True), table)
    assert len(written(tmp_path, "skipped.csv")) == 4


def test_predicting_from_python_does_not_import_monai(export, model):
    """That alone would take longer than a hundred films."""
    code = "import sys, hma_monai; hma_monai.load_model(sys.argv[1]).predict(sys.argv[2]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, model, export], text=True).split()
    assert "torch" in modules and not {"monai", "sympy", "highdicom"} & set(modules)


def test_a_lateral_view_gets_no_decision_from_a_model_for_frontal_ones(export, infer, model, film):
    film(export / "IM06", 6, ViewPosition="LL")
    (export / "labels.csv").write_text("image,view,Edema\nIM07,Lateral,1\nIM08,AP,0\n")
    table = infer(export)
    lateral = table["image"].isin(["IM06", "IM07"])
    assert (table["abstained"] == "lateral view").equals(lateral)
    assert table["positive"][lateral].isna().all() and (table["conformal_set"][lateral] == "either").all()
    assert_same(load_model(model).predict(export), table)
    assert set(load_model(model).predict(export / "IM06")["abstained"]) == {"lateral view"}
    unfiltered = replace(load_model(model), table_policy={}).predict(export)
    assert "lateral view" not in set(unfiltered["abstained"])


def test_a_lateral_view_is_not_pooled(export, infer, model, film, tmp_path):
    expected = load_model(model).predict(export, "study")
    film(export / "IM20", 20, PatientID="000", StudyInstanceUID="1.2.0", ViewPosition="LL")
    film(export / "IM21", 21, ViewPosition="RL")
    table = infer(export, unit="study")
    assert_same(table[: len(expected)], expected)
    assert cases(table)["abstained"].to_dict()["IM21"] == "lateral view"
    assert written(tmp_path, "skipped.csv")["image"].tolist() == ["IM20"]


@pytest.mark.parametrize("kind", ["classifier", "zero_shot"])
def test_a_format_1_bundle_applies_its_view_filter(kind, film, infer, request, tmp_path):
    bundle = shutil.copytree(request.config.rootpath / "tests/stored/v1" / kind, tmp_path / "bundle")
    metadata = json.loads((bundle / "configs/metadata.json").read_text())
    metadata["hma_monai"]["spec"]["table_policy"]["frontal_only"] = True
    (bundle / "configs/metadata.json").write_text(json.dumps(metadata))
    table = infer(film(tmp_path / "IM0", 0, ViewPosition="LL"), bundle)
    assert set(table["abstained"]) == {"lateral view"} and table["positive"].isna().all()
    assert set(table["accession"]) == {"00"}


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_two_ranks_write_the_same_rows(export, infer, model, small_chunks, tmp_path):
    """The last chunk has one readable image, so one rank has no batch of it."""
    for name in ("IM09", "IM10"):
        (export / name).write_bytes((export / name).read_bytes()[:-2000])
    expected = load_model(model).predict(export, skip_unreadable=True)

    def as_rank(rank):
        torch.set_num_threads(1)
        store = f"file://{tmp_path}/ranks"
        torch.distributed.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
        unchanged = {"_target_": "Compose", "transforms": [{"_target_": "Identityd", "keys": "pred"}]}
        assert_same(infer(export, skip_unreadable=True, postprocessing=unchanged, device="cpu"), expected)

    ranks = [multiprocessing.get_context("fork").Process(target=as_rank, args=[rank]) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0]
