"""`--heat_maps true`."""

import re
import runpy
import shutil
import sys
from dataclasses import replace

import pandas as pd
import pytest
from PIL import Image

from hma_monai import draw_heat_map, load_model
from hma_monai.export.packing import pack
from hma_monai.workflows.heat_map_files import HeatMapFiles

LABELS = ["Cardiomegaly", "lungs=clear", "lungs=dense", "lungs=wet"]


def index_of(folder):
    return pd.read_csv(folder / "heat_maps.csv", keep_default_na=False)


def test_each_decided_image_gets_its_own_pictures_and_no_other_gets_any(model, infer, film, tmp_path):
    site, out = tmp_path / "site", tmp_path / "out"
    names = ["a/b.dcm", "a_b.dcm", "A_b.dcm", "é/" + "x" * 200 + ".dcm"]
    for number, name in enumerate(names):
        film(site / name, number)
    side = film(site / "side.dcm", 4, ViewPosition="LL")
    Image.new("L", (64, 64), 255).save(site / "blank.png")
    table, loaded = infer(site, heat_maps=True), load_model(model)
    index = index_of(out)
    assert (
        index[["image", "label", "abstained"]].to_numpy().tolist()
        == table[["image", "label", "abstained"]].fillna("").to_numpy().tolist()
    )
    drawn = index[index["file"] != ""]
    assert sorted(drawn["image"]) == sorted(names * 4) and drawn["file"].str.lower().is_unique
    assert {out / file for file in drawn["file"]} == set((out / "heat_maps").iterdir())
    for image, label, file, _ in drawn[:4].to_numpy():
        assert (
            Image.open(out / file).tobytes()
            == draw_heat_map(site / image, loaded.heat_maps(site / image, [label])[0]).tobytes()
        )
    assert not loaded.heat_maps(side).any() and loaded.heat_maps(side, faded=False).any()


def test_an_image_of_a_study_without_a_decision_gets_none(infer, film, tmp_path):
    for number, study in enumerate("1122"):
        film(tmp_path / "site" / f"{number}.dcm", number, StudyInstanceUID=f"1.2.{study}", PatientID=study)
    film(
        tmp_path / "site" / "3.dcm", 3, StudyInstanceUID="1.2.2", PatientID="2", PhotometricInterpretation="MONOCHROME1"
    )
    infer(tmp_path / "site", heat_maps=True, unit="study")
    index = index_of(tmp_path / "out")
    assert set(index["image"][index["file"] != ""]) == {"0.dcm", "1.dcm"}


def test_labels_give_distinct_names_that_stay_in_the_folder(model):
    names = HeatMapFiles(replace(load_model(model), labels=("../a", "A", "б", "x=1"))).names
    assert list(names.values()) == ["a-1", "A-2", "_", "x=1"]


def test_a_packed_bundle_draws_the_same_with_its_own_code(model, infer, film, tmp_path, monkeypatch):
    image, runs = film(tmp_path / "site" / "chest.dcm", 0), (tmp_path / "out", tmp_path / "theirs")
    infer(image, heat_maps=True)
    pack(model, tmp_path / "packed")
    monkeypatch.syspath_prepend(tmp_path / "packed")
    try:
        infer(image, tmp_path / "packed", heat_maps=True, output_dir=runs[1])
        assert any(name.startswith("scripts.") and name.endswith(".networks.taps") for name in sys.modules)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
            del sys.modules[name]
    assert index_of(runs[1])["label"].tolist() == LABELS
    for file in index_of(runs[0])["file"]:
        assert (runs[0] / file).read_bytes() == (runs[1] / file).read_bytes()


def test_the_manuals_examples_run(model, film, tmp_path, monkeypatch, request):
    page = (request.config.rootpath / "docs/heat_maps.md").read_text()
    command, example = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "runs/chest")
    film(tmp_path / "data/export/chest.dcm", 0)
    monkeypatch.setattr(sys, "argv", [*command.replace("\\\n", "").split()[2:], "--logging_file", "False"])
    with pytest.warns(match="parsing config_file"):
        runpy.run_module("monai.bundle", run_name="__main__")
    exec(example, {})
    assert (
        Image.open("where.png").tobytes()
        == Image.open(f"runs/maps/{index_of(tmp_path / 'runs/maps')['file'][0]}").tobytes()
    )
