"""No score comes from an image that a head or a backbone has learned from, and no blank image is learned from."""

import hashlib
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from hma_monai import InputError
from hma_monai.data.datasets import load_manifest
from hma_monai.data.phantoms import write_phantoms
from hma_monai.export.packing import pack

CHEST, PRETRAINING, ZERO_SHOT = "chest_xray_classification", "hma_dino_pretraining", "chest_xray_zero_shot"


def scored(folder):
    return set(pd.read_csv(folder / "predictions.csv")["image"])


def skipped(folder):
    return pd.read_csv(folder / "skipped.csv").set_index("image")["reason"].to_dict()


def save_copy(source, target, way):
    picture = Image.open(source)
    if way == "bytes":
        shutil.copyfile(source, target)
    elif way == "jpeg":
        picture.convert("RGB").save(target, "JPEG", quality=90)
    else:
        picture.resize((96, 96), Image.Resampling.LANCZOS).save(target)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load_manifest(
        write_phantoms(tmp_path_factory.mktemp("leakage") / "clean", "chest_xray", images=100, size=128)
    )


@pytest.fixture(scope="module")
def leaky(clean):
    """A data set in which three test files are copies of training files; and its other test images."""
    folder, test = shutil.copytree(clean.root, clean.root.with_name("leaky")), clean.split("test").images
    for source, target, way in zip(clean.split("train").images, test, ("bytes", "jpeg", "resized"), strict=False):
        save_copy(folder / source, folder / target, way)
    return str(folder), set(test[3:])


@pytest.mark.parametrize("config", ["train", "evaluate"])
@pytest.mark.parametrize("bundle", [CHEST, ZERO_SHOT])
def test_copies_of_training_images_are_counted_and_not_scored(run, leaky, bundle, config, capsys):
    folder = run(bundle, config, dataset_dir=leaky[0], **({"no_finding": "keep"} if bundle == ZERO_SHOT else {}))
    assert scored(folder) == leaky[1]
    assert list(skipped(folder).values()) == ["it is a copy of a training image"] * 3
    assert "copies of training images, and so not scored: 3." in capsys.readouterr().out


def test_a_stored_or_packed_model_does_not_score_them_either(run, leaky, tmp_path):
    model = run(CHEST, "train", dataset_dir=leaky[0])
    pack(model, tmp_path / "packed")
    assert "not scored: 3." in (tmp_path / "packed/docs/README.md").read_text()
    for folder in (model, tmp_path / "packed"):
        assert scored(run(CHEST, "evaluate", dataset_dir=leaky[0], model=str(folder), backbone=None)) == leaky[1]


@pytest.fixture(scope="module")
def seen_by_a_backbone(run, clean):
    """A backbone whose own start was pretrained on copies of five test images, under other names."""
    folder, test = clean.root.with_name("unlabelled"), clean.split("test").images
    folder.mkdir()
    for number, image in enumerate(test[:5]):
        save_copy(clean.root / image, folder / f"{number}.png", "resized")
    first = run(PRETRAINING, "train", dataset_dir=str(folder), max_steps=1)
    start = str(first / "models/model.pt")
    return run(PRETRAINING, "train", dataset_dir=str(clean.root), init_weights=start, max_steps=1), set(test[5:])


@pytest.mark.parametrize("file", ["", "checkpoint.pt"])
def test_images_that_a_backbone_was_pretrained_on_are_not_scored(run, clean, seen_by_a_backbone, file):
    (backbone, rest), data = seen_by_a_backbone, {"dataset_dir": str(clean.root)}
    model = run(CHEST, "train", backbone=str(backbone / file), **data)
    assert scored(model) == scored(run(CHEST, "evaluate", model=str(model), backbone=None, **data)) == rest
    assert scored(run(ZERO_SHOT, "train", backbone=str(backbone / file), **data)) == rest


def test_with_every_test_image_pretrained_on_there_is_a_model_but_no_score(run, clean):
    keys = {"backbone": str(run(PRETRAINING, "train", dataset_dir=str(clean.root / "images"), max_steps=1))}
    model = run(CHEST, "train", dataset_dir=str(clean.root), **keys)
    assert (model / "models/model.pt").exists() and not (model / "metrics.csv").exists()
    with pytest.raises(InputError, match="left to score"):
        run(CHEST, "evaluate", dataset_dir=str(clean.root), **keys)


def test_a_format_1_backbones_record_still_counts(run, clean, backbones, tmp_path):
    backbone, (first, *rest) = shutil.copytree(backbones["chest_xray", 0], tmp_path / "old"), clean.split("test").images
    digest = hashlib.blake2b(str(clean.root / first).encode(), digest_size=8).digest()
    np.save(backbone / "pretraining_files.npy", np.frombuffer(digest, "<u8"))
    assert scored(run(CHEST, "train", dataset_dir=str(clean.root), backbone=str(backbone))) == set(rest)


@pytest.mark.parametrize("bundle", [CHEST, ZERO_SHOT, PRETRAINING])
def test_blank_images_are_not_trained_on(run, clean, bundle, tmp_path, capsys):
    folder, blank = shutil.copytree(clean.root, tmp_path / "blank"), clean.split("train").images[:2]
    for image, shade in zip(blank, (0, 255), strict=True):
        Image.new("L", (128, 128), shade).save(folder / image)
    output = run(bundle, "train", dataset_dir=str(folder))
    assert skipped(output) == dict.fromkeys(blank, "it is blank")
    assert "Blank images, which were not trained on: 2." in capsys.readouterr().out
    if bundle != ZERO_SHOT:
        assert f"{len(clean.split('train')) - 2} images" in (output / "docs/README.md").read_text()


def test_no_output_counts_patients_that_are_unknown(run, clean, tmp_path):
    names = [f"{np.random.default_rng(row).bytes(6).hex()}.png" for row in range(len(clean))]
    for path, name in zip(clean.paths(), names, strict=True):
        shutil.copyfile(path, tmp_path / name)
    truth = clean.with_labels(["Cardiomegaly"]).targets[:, 0]
    pd.DataFrame({"image": names, "Cardiomegaly": truth.astype(int)}).to_csv(tmp_path / "labels.csv", index=False)
    backbone = run(PRETRAINING, "train", dataset_dir=str(tmp_path), max_steps=1)
    model = run(CHEST, "train", dataset_dir=str(tmp_path), report=True)
    for text in (backbone / "docs/README.md", model / "docs/README.md", model / "report.html"):
        assert not pd.Series([text.read_text()]).str.contains(r"\d patients?\b").any(), text
    for file, column in (("metrics", "n_patients"), ("predictions", "patient"), ("splits", "patient")):
        assert pd.read_csv(model / f"{file}.csv")[column].isna().all()


@pytest.mark.parametrize("first_id", [1, 4_810_000])
def test_training_patients_are_known_in_a_later_export(run, data, first_id, tmp_path, capsys):
    for site, first in (("home", first_id), ("elsewhere", first_id + 60)):
        manifest = load_manifest(data["chest_xray", site]).with_labels(["Cardiomegaly"]).select(slice(80))
        shutil.copytree(manifest.root / "images", tmp_path / site / "images")
        table = {"image": manifest.images, "patient": first + np.arange(80), "Cardiomegaly": manifest.targets[:, 0]}
        pd.DataFrame(table | ({"split": "train"} if site == "home" else {})).to_csv(
            tmp_path / site / "labels.csv", index=False
        )
    model = run(CHEST, "train", dataset_dir=str(tmp_path / "home"))
    later = run(CHEST, "evaluate", model=str(model), backbone=None, dataset_dir=str(tmp_path / "elsewhere"))
    assert len(scored(later)) == (80 if first_id == 1 else 60)
    assert ("among the training patients: 20." in capsys.readouterr().out) == (first_id == 1)


def test_a_packed_backbone_says_that_it_has_no_record(run, clean, seen_by_a_backbone, tmp_path, capsys):
    pack(seen_by_a_backbone[0], tmp_path / "packed")
    for backbone in (seen_by_a_backbone[0], tmp_path / "packed"):
        run(CHEST, "train", backbone=str(backbone))
        assert ("no record of its pretraining" in capsys.readouterr().out) == (backbone.name == "packed")
    shutil.copy(seen_by_a_backbone[0] / "pretraining_images.npz", backbone)
    assert scored(run(CHEST, "train", backbone=str(backbone), dataset_dir=str(clean.root))) == seen_by_a_backbone[1]
    assert "no record" not in capsys.readouterr().out
