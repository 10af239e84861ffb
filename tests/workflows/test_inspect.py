import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hma_monai import InputError
from hma_monai.cli import main
from hma_monai.workflows.inspect.command import inspect

MANUAL = (Path(__file__).parents[2] / "docs" / "data.md").read_text()


@pytest.fixture
def troubled(tmp_path):
    folder, random = tmp_path / "troubled", np.random.default_rng(0)
    folder.mkdir()
    Image.fromarray(random.integers(0, 256, (40, 40), np.uint8)).save(folder / "good.png")
    Image.fromarray(random.integers(0, 4, (200, 200, 3), np.uint8)).save(folder / "black.jpg")
    shutil.copy(folder / "good.png", folder / "copy.png")
    (folder / "broken.png").write_text("no")
    rows = ["good.png,train,1,a", "black.jpg,train,-1,b", "broken.png,train,0,", "copy.png,test,1,", "gone.png,test,,"]
    (folder / "labels.csv").write_text("\n".join(["image,split,Edema,notes", *rows]))
    return folder


def report(capsys, path, **options):
    inspect(path, json=True, **options)
    return json.loads(capsys.readouterr().out)


def test_counts_and_problems(troubled, capsys):
    found = report(capsys, troubled)
    assert (found["format"], found["images"], found["patients"]) == ("own", 5, None)
    counts = {name: (split["images"], split["positives"]) for name, split in found["splits"].items()}
    assert counts == {"train": (3, {"Edema": 1}), "test": (2, {"Edema": 1})}
    problems = {problem["image"]: problem["kind"] for problem in found["problems"]}
    assert problems == {
        "gone.png": "missing",
        "broken.png": "unreadable",
        "black.jpg": "blank",
        "copy.png": "duplicate",
    }
    assert "notes" in found["notes"][0]
    assert report(capsys, troubled / "labels.csv") == found


def test_options(troubled, capsys):
    found = report(capsys, troubled, quick=True, uncertain="ones")
    assert (found["splits"]["train"]["positives"], found["splits"]["train"]["ignored"]) == ({"Edema": 2}, {"Edema": 0})
    assert {problem["kind"] for problem in found["problems"]} == {"missing", "duplicate"}
    with pytest.raises(InputError, match="'uncertain' cannot be 'maybe'"):
        inspect(troubled, uncertain="maybe")


def test_a_resized_copy_in_another_split_is_a_duplicate(chest_phantoms, tmp_path, capsys):
    first, second = sorted((chest_phantoms / "images").iterdir())[:3:2]
    for split in ("train", "val", "test"):
        (tmp_path / split).mkdir()
    shutil.copy(first, tmp_path / "train" / "a.png")
    shutil.copy(second, tmp_path / "val" / "b.png")
    Image.open(first).resize((96, 96)).save(tmp_path / "test" / "c.jpg", quality=90)
    problems = report(capsys, tmp_path)["problems"]
    assert [(problem["kind"], problem["image"]) for problem in problems] == [("duplicate", "test/c.jpg")]
    assert "train/a.png" in problems[0]["detail"]


def test_classes_are_counted_under_the_names_of_predictions(tmp_path, capsys):
    (tmp_path / "labels.csv").write_text("image,split,grade,class\na,test,3,viral\nb,test,3,Viral\nc,train,0,normal")
    positives = report(capsys, tmp_path)["splits"]["test"]["positives"]
    assert positives == {"referable": 2, "class=normal": 0, "class=viral": 2, "grade=0": 0, "grade=3": 2}


def test_labels_per_patient_are_counted_in_patients(tmp_path, capsys):
    (tmp_path / "data.csv").write_text("ID,Left-Fundus,Right-Fundus,split,C\n1,a.jpg,b.jpg,test,1")
    found = report(capsys, tmp_path)
    assert (found["unit"], found["images"], found["splits"]["test"]["positives"]) == ("patient", 2, {"C": 1})


def test_the_table_for_people_starts_without_torch(troubled):
    script = "import sys, hma_monai.cli; hma_monai.cli.main(); assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", script, "inspect", troubled], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"Edema +1 \(1 ignored\) +1 \(1 ignored\)\n", result.stdout)
    assert not re.search(r"\d patients|patients +\d", result.stdout)
    assert "1 missing:\n  gone.png: no such file (labels.csv, row 6)" in result.stdout


def test_the_sheet_shows_what_can_be_read_and_stays_out_of_the_data_set(troubled, tmp_path):
    inspect(troubled, sheet=tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as sheet, Image.open(troubled / "good.png") as good:
        assert sheet.height == 3 * 248
        np.testing.assert_array_equal(sheet.convert("L").crop((0, 20, 224, 244)), good.resize((224, 224)))
    with pytest.raises(InputError, match="outside"):
        inspect(troubled, sheet=troubled / "good.png")


def test_the_manuals_table_and_commands(tmp_path, monkeypatch, capsys, fundus_phantoms):
    table = re.search(r"```csv\n(.*?)```", MANUAL, re.DOTALL)[1]
    folder = tmp_path / "data" / "clinic"
    (folder / "images").mkdir(parents=True)
    (folder / "labels.csv").write_text(table)
    for line, phantom in zip(table.splitlines()[1:], (fundus_phantoms / "images").iterdir(), strict=False):
        Image.open(phantom).save(folder / line.partition(",")[0], "PNG")
    monkeypatch.chdir(tmp_path)
    outputs = []
    for command in re.findall(r"^hma-monai inspect .*", MANUAL, re.MULTILINE):
        monkeypatch.setattr(sys, "argv", shlex.split(command, comments=True))
        main()
        outputs.append(capsys.readouterr().out.replace(f"{tmp_path}/", ""))
    assert outputs[0] in MANUAL
    assert json.loads(outputs[-2])["problems"] == []
    assert (tmp_path / "sheet.png").exists()
