"""What earlier releases stored must open whole. The folders beside this file were written by them: never rewrite one.

For a new format version, add a folder of very small runs on `pictures`, with `expected.json` from `outputs`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from hma_monai import run_bundle
from hma_monai.core.stored import FORMAT_VERSION, read_description

VERSIONS = sorted(Path(__file__).parent.glob("v*"))


def pictures(folder):
    """Stripes, as BMP files: the same bytes whatever the versions of NumPy and zlib."""
    folder.mkdir()
    rows, columns = np.mgrid[:24, :24]
    for index in range(8):
        Image.fromarray((rows * (3 + index) + columns * index**2).astype(np.uint8)).save(folder / f"{index}.bmp")
    return folder


def outputs(bundle, images, folder):
    run_bundle(bundle, "inference", dataset_dir=images, output_dir=folder)
    if (folder / "embeddings.npz").exists():
        return {"embeddings": np.load(folder / "embeddings.npz")["embeddings"].ravel().tolist()}
    return pd.read_csv(folder / "predictions.csv").select_dtypes("number").to_dict("list")


def test_the_newest_format_has_samples():
    assert [path.name for path in VERSIONS] == [f"v{number + 1}" for number in range(FORMAT_VERSION)]


@pytest.mark.parametrize("kind", ["backbone", "classifier", "zero_shot"])
@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_stored_bundle_gives_what_it_gave(version, kind, tmp_path):
    found = outputs(version / kind, pictures(tmp_path / "images"), tmp_path / "results")
    assert read_description(version / kind)["format_version"] == int(version.name[1:])
    then = json.loads((version / "expected.json").read_text())[kind]
    if "positive" in then:  # they abstain too
        then["positive"] = np.where(then["novel"], np.nan, then["positive"])
    for column, expected in then.items():
        np.testing.assert_allclose(found[column], expected, atol=1e-3, rtol=1e-3, err_msg=column)


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_stored_checkpoint_continues_as_it_did(version, tmp_path):
    expected, run = json.loads((version / "expected.json").read_text()), tmp_path / "run"
    shutil.copytree(version / "unfinished", run)
    images = pictures(tmp_path / "images")
    run_bundle("hma_dino_pretraining", "train", **expected["keys"], dataset_dir=images, output_dir=run, device="cpu")
    log = pd.read_json(run / "log.jsonl", lines=True)
    assert log.images_per_second[0] == pytest.approx(expected["first_epoch_speed"])  # so it did not start again
    np.testing.assert_allclose(log.loss, expected["losses"], atol=1e-3)
