"""The commands of the manual, with phantoms and a tiny backbone in place of the real ones."""

import os
import re
import runpy
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hma_monai import InputError
from hma_monai.core.bundles import BUNDLES

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")
QUICK = ["--report", "false", "--bootstrap_resamples", "20"]


def documented(page, start):
    lines = (ROOT / page).read_text().replace("\\\n", "").splitlines()
    commands = [shlex.split(line) for line in lines if line.strip().startswith(start)]
    assert commands
    return commands


@pytest.fixture
def checkout(tmp_path, monkeypatch, request, backbone):
    """A working folder with the paths that the manual uses."""
    sets = {"nih": "chest_phantoms", "kermany": "chest_phantoms_elsewhere"}
    sets |= {"deepdrid": "fundus_phantoms", "idrid": "fundus_phantoms_elsewhere"}
    links = {f"data/{name}": request.getfixturevalue(fixture) for name, fixture in sets.items()}
    for name, target in (links | {"bundles": BUNDLES, "runs/dino": backbone, "runs/warm": backbone}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(target)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def blocks(page, language):
    return re.findall(rf"```{language}(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_example(page):
    (snippet,) = blocks(page, "python")
    Path("snippet.py").write_text(snippet)
    return runpy.run_path("snippet.py")


@pytest.fixture
def run_commands(checkout, monkeypatch):
    def run(page, stand_in=("--backbone", "runs/dino")):
        for command in documented(page, "python -m monai.bundle"):
            text = " ".join(command)
            if "inference" not in text:
                fits = "--model" not in text
                command += QUICK + list(stand_in) * fits + ["--repeats", "1"] * (fits and "evaluate" in text)
            monkeypatch.setattr(sys, "argv", [*command[2:], "--logging_file", "False"])
            runpy.run_module("monai.bundle", run_name="__main__")
            assert len(pd.read_csv(Path(command[command.index("--output_dir") + 1]) / "predictions.csv")) > 0

    return run


def test_the_classifiers_page(checkout, run_commands):
    run_commands("docs/classifiers.md")
    row = pd.read_csv("runs/predictions/predictions.csv").iloc[0]
    Path("chest.png").symlink_to(checkout / "data/kermany" / row["image"])
    prediction = run_example("docs/classifiers.md")["prediction"]
    assert prediction.probabilities[0, 0].item() == pytest.approx(row["probability"], abs=1e-4)


def test_the_adapting_page(checkout, run_commands):
    run_commands("docs/adapting.md")
    table = pd.read_csv("runs/sensitive/predictions.csv")
    Path("chest.png").symlink_to(checkout / "data/kermany" / table["image"][0])
    assert run_example("docs/adapting.md")["table"]["threshold"][0] == pytest.approx(table["threshold"][0])


def test_the_grades_page(run_commands, tiny_backbone):
    run_commands("docs/grades.md", ("--backbone", str(tiny_backbone(modality="fundus"))))
    grades = run_example("docs/grades.md")["table"].query("label != 'referable'")
    np.testing.assert_allclose(grades.groupby("patient")["probability"].sum(), 1, atol=1e-4)


def test_the_metrics_page(run_commands):
    run_commands("docs/metrics.md", ("--backbone", "runs/dino", "--label_fractions", "[]"))
    assert set(pd.read_csv("runs/scores/metrics.csv")["setting"]) == {"id", "ood"}


def test_the_configs_page(run_commands):
    Path("equalise.json").write_text(blocks("docs/configs.md", "json")[0])
    run_commands("docs/configs.md")
    assert "HistogramNormalized" in Path("runs/equalised/configs/inference.json").read_text()
    Path("chest.png").symlink_to(next(Path("data/nih/images").iterdir()))
    assert run_example("docs/configs.md")["image"].shape == (1, 224, 224)


def test_the_encoders_page(run_commands):
    try:
        example = run_example("docs/encoders.md")
    except InputError:
        pytest.skip("needs the Hugging Face hub")
    assert example["features"].shape == (2, 2048)
    run_commands("docs/encoders.md", ("--image_size", "32", "--labels", "Cardiomegaly", "--penalty", "1"))


def test_the_readmes_commands_in_a_shell(checkout):
    (script,) = (block for block in (ROOT / "README.md").read_text().split("```bash") if block.startswith("\nB="))
    script = script.partition("```")[0].replace(
        "run training", f"run training --backbone runs/dino {' '.join(QUICK[2:])}"
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-e", "-c", script], env=os.environ | {"PATH": path}, check=True, capture_output=True)
    assert "synthetic phantoms" in Path("runs/chest/report.html").read_text()
    assert pd.read_csv("runs/predictions/predictions.csv")["image"].nunique() == 80
    assert "chest/models/model.pt" in zipfile.ZipFile("chest.zip").namelist()


@pytest.mark.parametrize(("config", "ranks", "keys"), [("train", 2, {"epochs": 2}), ("evaluate", 3, {"repeats": 1})])
def test_torchrun_gives_the_figures_of_one_process(checkout, run_chest, edited, tiny_backbone, config, ranks, keys):
    (command,) = (words for words in documented("docs/classifiers.md", "torchrun") if f"gpu_{config}" in str(words))
    site = edited(lambda rows: rows.head(239).assign(split=np.where(np.arange(239) < 138, "train", "test")))
    keys = keys | {"dataset_dir": str(site), "backbone": str(tiny_backbone(attention="hma")), "labels": "Cardiomegaly"}
    if "fine_tune" in command:
        keys |= {"head": "fine_tune", "batch_size": 15, "norm_group": 5, "learning_rate": 3e-4, "penalty": 300000}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", str(ranks), "--rdzv_backend", "c10d"]
    launcher += ["--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1"]
    flags = [word for key, value in keys.items() for word in (f"--{key}", str(value))]
    flags += [*QUICK, "--output_dir", "ranks", "--cache_dir", "cache"]
    done = subprocess.run(
        launcher + command[command.index("-m") :] + flags, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert "did not beat the probe" not in done.stdout

    alone = run_chest(config, **keys)
    predictions = [
        pd.read_csv(folder / "predictions.csv").query("setting == 'id'") for folder in (Path("ranks"), alone)
    ]
    assert predictions[0]["image"].nunique() == len(predictions[0]) == 101
    pd.testing.assert_frame_equal(*predictions, atol=2e-3)
    pd.testing.assert_frame_equal(
        *(pd.read_csv(folder / "metrics.csv") for folder in (Path("ranks"), alone)), atol=2e-3
    )
