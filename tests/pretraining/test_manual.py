"""The manual's commands, on phantoms and cut short."""

import re
import shlex
from pathlib import Path

import fire
import numpy as np
from monai.bundle import run

from hma_monai import load_backbone

ROOT = Path(__file__).parents[2]


def test_the_commands_of_the_pretraining_page(chest_phantoms, fundus_phantoms, tiny_backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "nih").symlink_to(chest_phantoms)
    (tmp_path / "data" / "deepdrid").symlink_to(fundus_phantoms)
    page = (ROOT / "docs" / "pretraining.md").read_text().replace("\\\n", "")
    page = page.replace("$B", str(ROOT / re.search("^B=(.*)", page, re.MULTILINE)[1]))
    for line in re.findall("^python -m monai.bundle run (.*)", page, re.MULTILINE):
        briefly = ["--max_steps=1", "--batch_size=2", "--monitor_images=0"] if line.startswith("training") else []
        if "distill" in line:  # ViT-S would take minutes to encode the images
            tiny = tiny_backbone(modality="fundus")
            briefly += [f"--teacher={tiny}", f"--init_weights={tiny}", "--image_size=32"]
        fire.Fire(run, [*shlex.split(line), *briefly, "--logging_file=False"])
    assert load_backbone("runs/backbone").network.architecture.width == 384
    assert np.load("runs/embeddings/embeddings.npz")["embeddings"].shape == (240, 3 * 96)
