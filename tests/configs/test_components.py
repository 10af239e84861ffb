"""What a config names is what runs, with the right result; and it travels with the model."""

import json
import runpy
import shutil
import sqlite3
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from monai.apps import get_logger
from monai.transforms import Compose, Flipd
from PIL import Image, ImageOps

import hma_monai
from hma_monai import InputError, load_model, run_bundle
from hma_monai.cli import main
from hma_monai.core.bundles import config_path
from hma_monai.core.files import read_json, write_json
from hma_monai.export.packing import pack

CHEST, PRETRAINING, ZERO_SHOT = "chest_xray_classification", "hma_dino_pretraining", "chest_xray_zero_shot"
MIRROR = {"+preprocessing#transforms": [{"_target_": "Flipd", "keys": "image", "spatial_axis": 1}]}
NOISE = {"+train#preprocessing#transforms": [{"_target_": "RandGaussianNoised", "keys": "image", "prob": 0.7}]}
FINE_TUNE = {"head": "fine_tune", "epochs": 1, "folds": 2}


def probabilities(folder):
    return pd.read_csv(folder / "predictions.csv").set_index(["image", "label"])["probability"]


def weights(folder):
    return torch.load(folder / "models/model.pt")


def assert_close(first, second, atol=2e-3):
    assert second.std() > 0.01
    np.testing.assert_allclose(first, second, atol=atol)


@pytest.fixture(scope="module")
def home(data):
    return data["chest_xray", "home"]


@pytest.fixture(scope="module")
def mirrored(home, tmp_path_factory):
    """The same data set with every file mirrored: an oracle for `Flipd`."""
    folder = shutil.copytree(home, tmp_path_factory.mktemp("mirrored") / home.name)
    for path in (folder / "images").iterdir():
        ImageOps.mirror(Image.open(path)).save(path)
    return str(folder)


@pytest.fixture(scope="module")
def trained_mirrored(run):
    return run(CHEST, "train", MIRROR)


def test_a_changed_preprocessing_trains_and_travels(run, trained_mirrored, mirrored, home, tmp_path):
    oracle = run(CHEST, "train", dataset_dir=mirrored)
    assert_close(probabilities(trained_mirrored), probabilities(oracle))
    expected = probabilities(run(oracle, "inference", dataset_dir=mirrored))
    pack(trained_mirrored, tmp_path / "packed")
    for folder in (trained_mirrored, tmp_path / "packed"):
        assert_close(probabilities(run(CHEST, "inference", model=str(folder))), expected)
        assert_close(load_model(folder).predict(home)["probability"], expected)
    assert_close(probabilities(run(trained_mirrored, "inference")), expected)
    scored = run(CHEST, "evaluate", model=str(trained_mirrored), backbone=None)
    assert_close(probabilities(scored), probabilities(oracle))
    assert "ReadImaged, Preprocessd, Flipd" in (trained_mirrored / "docs/README.md").read_text()


def test_the_manuals_older_python_example_follows_it_too(trained_mirrored, home):
    model, file = load_model(trained_mirrored), next((home / "images").iterdir())
    prepare = hma_monai.build_preprocessing(model.classifier.image_size, **model.preprocessing.model_dump())
    found = model.classifier.predict(prepare({"image": file})["image"].as_subclass(torch.Tensor)[None]).probabilities
    np.testing.assert_allclose(found[0], model.predict(file)["probability"], atol=1e-5)


def test_a_classifier_follows_its_backbones_preprocessing(run, capsys):
    backbone = str(run(PRETRAINING, "train", MIRROR, max_steps=1))
    assert load_model(run(CHEST, "train", backbone=backbone)).preprocessing.describe().endswith("Flipd")
    own = run(CHEST, "train", {"preprocessing#transforms#1#size": 16}, backbone=backbone)
    assert load_model(own).preprocessing.transform is None
    assert "pretrained with another 'preprocessing'" in capsys.readouterr().out


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_edit_to_a_stored_config_takes_effect(version, run, mirrored, home, request, tmp_path):
    source = request.config.rootpath / "tests/stored" / version / "classifier"
    edited = shutil.copytree(source, tmp_path / "edited")
    config = read_json(edited / "configs/inference.json")
    steps = [config["preprocessing"], *MIRROR["+preprocessing#transforms"]]
    write_json(
        edited / "configs/inference.json", config | {"preprocessing": {"_target_": "Compose", "transforms": steps}}
    )
    expected = probabilities(run(source, "inference", dataset_dir=mirrored))
    assert_close(probabilities(run(edited, "inference")), expected, 0.02)
    assert_close(load_model(edited).predict(home)["probability"], expected, 0.02)
    assert (probabilities(run(source, "inference")) - expected).abs().max() > 0.05


def test_an_overlay_never_silently_replaces_a_models_own_preprocessing(run, trained_mirrored):
    other = {"+preprocessing#transforms": [{"_target_": "own.Invertd", "keys": "image"}]}
    with pytest.raises(InputError, match=r"of its own .*Flipd"):
        run(CHEST, "inference", other, model=str(trained_mirrored))


def test_the_cache_key_follows_references_and_a_classes_code(run, tmp_path, monkeypatch):
    shift = {"+preprocessing#transforms": [{"_target_": "ShiftIntensityd", "keys": "image", "offset": "$@by * 2"}]}
    first, second = (probabilities(run(CHEST, "inference", shift | {"by": by})) for by in (0.1, 0.2))
    assert not first.equals(second)
    code = "import monai\nclass Dim(monai.transforms.Transform):\n __call__ = lambda s, d: {'image': d['image'] * %s}"
    found = []
    for factor in ("0.5", "0.25"):
        (tmp_path / "dimming.py").write_text(code % factor)
        monkeypatch.syspath_prepend(tmp_path)
        found.append(
            probabilities(run(CHEST, "inference", {"+preprocessing#transforms": [{"_target_": "dimming.Dim"}]}))
        )
        del sys.modules["dimming"]
    assert not found[0].equals(found[1])


def test_lists_of_transforms_can_be_added_up_as_in_the_zoo(run, trained_mirrored):
    parts = {
        "first": run.config(CHEST, "train")["preprocessing"]["transforms"],
        "more": MIRROR["+preprocessing#transforms"],
    }
    added = run(CHEST, "train", parts | {"preprocessing#transforms": "$@first + @more"})
    assert load_model(added).preprocessing == load_model(trained_mirrored).preprocessing


def test_values_outside_the_unit_range_survive_the_cache(run, home):
    normalise = {"_target_": "NormalizeIntensityd", "keys": "image"}
    folder = run(CHEST, "train", {"+preprocessing#transforms": [normalise]})
    found, model = probabilities(folder), load_model(folder)
    files = [home / name for name, _ in found.index]
    images = torch.stack([hma_monai.build_preprocessing(16)({"image": file})["image"] for file in files])
    images = (images - images.mean((1, 2, 3), keepdim=True)) / images.std((1, 2, 3), keepdim=True, correction=0)
    assert_close(model.classifier.predict(images).probabilities.flatten(), found)


def test_monais_own_reader_can_take_the_place_of_ours(run):
    steps = [
        {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True, "reverse_indexing": False},
        {"_target_": "ScaleIntensityRanged", "keys": "image", "a_min": 0, "a_max": 255, "b_min": 0, "b_max": 1},
        {"_target_": "hma_monai.transforms.dictionary.Preprocessd", "keys": "image"},
    ]
    assert_close(
        probabilities(run(CHEST, "inference", {"preprocessing#transforms": steps})),
        probabilities(run(CHEST, "inference")),
    )


def test_our_transforms_work_in_a_users_compose(home):
    file = next((home / "images").iterdir())
    steps = [hma_monai.ReadImaged("scan"), Flipd("scan", 0), hma_monai.Preprocessd("scan", 32)]
    np.testing.assert_allclose(
        Compose(steps)({"scan": file})["scan"][0], np.asarray(Image.open(file))[::-1] / 255, atol=1e-6
    )


@pytest.mark.parametrize(
    ("bundle", "step", "message"),
    [
        (CHEST, {"_target_": "RandFlipd", "prob": 0.5}, "random RandFlipd"),
        (CHEST, {"_target_": "CenterSpatialCropd", "roi_size": 8}, "8 × 8 pixels, and the network takes 16"),
        (CHEST, {"_target_": "Flipd", "keys": "imgae"}, "'preprocessing' failed with KeyError"),
        (CHEST, {"_target_": "SaveImaged", "output_dir": "@output_dir"}, "cannot refer to @output_dir"),
        (PRETRAINING, {"_target_": "NormalizeIntensityd"}, r"pixels in \[0, 1\]"),
    ],
)
def test_a_preprocessing_that_cannot_work_is_refused(run, bundle, step, message):
    with pytest.raises(InputError, match=message):
        run(bundle, "train", {"+preprocessing#transforms": [{"keys": "image"} | step]})


def test_a_stored_model_runs_no_code_that_the_user_has_not_run(run, home, tmp_path, monkeypatch):
    step = {"_target_": "Lambdad", "keys": "image", "func": "$lambda x: x * math.sqrt(@gain)"}
    folder = run(CHEST, "train", {"imports": ["$import math"], "gain": 0.25, "+preprocessing#transforms": [step]})
    expected = probabilities(folder)
    files = [home / name for name, _ in expected.index]
    assert_close(load_model(folder).predict(files)["probability"], expected)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another_user"))
    with pytest.raises(InputError, match="holds Python code"):
        load_model(folder)
    run(folder, "inference")
    assert_close(load_model(folder).predict(files)["probability"], expected)

    config = read_json(folder / "configs/inference.json")
    config["inferer"] = {"_target_": "os.mkdir", "path": str(tmp_path / "made")}
    write_json(folder / "configs/inference.json", config)
    with pytest.raises(InputError, match=r"os\.mkdir, which is not run"):
        load_model(folder)
    assert not (tmp_path / "made").exists()


def test_a_class_that_no_one_else_has_is_not_packed(run, tmp_path):
    folder = run(CHEST, "train", {"+preprocessing#transforms": [{"_target_": "own.Invertd", "keys": "image"}]})
    with pytest.raises(InputError, match="no installed package"):
        pack(folder, tmp_path / "shared.zip")


@pytest.mark.parametrize("bundle", [CHEST, ZERO_SHOT])
def test_inferer_and_postprocessing_decide_the_probabilities_and_the_calls(run, bundle, mirrored):
    def table(overlay=None, **keys):
        return pd.read_csv(run(bundle, "inference", overlay, **keys) / "predictions.csv")

    plain, column = table(), "probability" if bundle == CHEST else "score"
    averaged = table({"inferer": {"_target_": "own.MirrorInferer"}})
    assert_close(averaged[column], (plain[column] + table(dataset_dir=mirrored)[column]) / 2)
    inverted = table({"+postprocessing#transforms": [{"_target_": "own.Invertd", "keys": "pred"}]})
    assert_close(inverted[column], 1 - plain[column], 1e-5)
    called = inverted.dropna(subset="positive")
    assert (called["positive"] == (called["probability"] >= called["threshold"])).all()
    with pytest.raises(InputError, match="probabilities for an image"):
        table({"+postprocessing#transforms": [{"_target_": "ShiftIntensityd", "keys": "pred", "offset": 2}]})


def test_monais_classification_saver_gets_files_and_predictions(run, home):
    saver = {
        "_target_": "ClassificationSaver",
        "output_dir": "@output_dir",
        "filename": "saved.csv",
        "batch_transform": "$monai.handlers.from_engine('image_meta_dict')",
        "output_transform": "$monai.handlers.from_engine('pred')",
    }
    folder = run(CHEST, "inference", {"+handlers": [saver]})
    saved, expected = pd.read_csv(folder / "saved.csv", header=None), probabilities(folder)
    assert saved[0].tolist() == [str(home / name) for name, _ in expected.index]
    assert_close(saved[1], expected, 1e-5)


JOBS = [(PRETRAINING, {}), (CHEST, {}), (CHEST, FINE_TUNE), (ZERO_SHOT, {})]


@pytest.mark.parametrize(
    "reader", [{}, {"output_transform": "$monai.handlers.from_engine(['loss'], first=True)", "tag_name": "loss"}]
)
@pytest.mark.parametrize(("bundle", "keys"), JOBS)
def test_stats_handler_logs_the_loss(run, bundle, keys, reader, caplog, monkeypatch):
    monkeypatch.setattr(get_logger("monai.handlers.StatsHandler"), "handlers", [caplog.handler])
    folder = run(bundle, "train", {"train#handlers": [{"_target_": "StatsHandler", **reader}]}, **keys)
    assert any(" Iter: 1/" in line and "loss: " in line and "nan" not in line for line in caplog.messages)
    assert (folder / "models/model.pt").exists()  # although the list of handlers was replaced


@pytest.mark.parametrize(("bundle", "config", "keys"), [(b, "train", k) for b, k in JOBS] + [(CHEST, "evaluate", {})])
def test_mlflow_tracks_the_loss(run, bundle, config, keys):
    pytest.importorskip("mlflow")
    folder = run(bundle, config, tracking="mlflow", **keys)
    with sqlite3.connect(folder / "mlruns.db") as database:
        logged = pd.read_sql("select key, step, value from metrics", database)
    losses = logged[logged["key"] == ("train_loss" if config == "train" else "loss")].sort_values("step")["value"]
    assert len(losses) and (losses > 0).all()
    if bundle == PRETRAINING:
        epochs = pd.read_json(folder / "log.jsonl", lines=True)
        assert losses.to_numpy().reshape(2, -1).mean(1) == pytest.approx(epochs["loss"], rel=1e-5)


def test_augmentations_repeat_exactly_when_resumed_or_split_differently(run):
    whole = run(PRETRAINING, "train", NOISE)
    resumed = run(PRETRAINING, "train", NOISE, max_steps=2)
    with pytest.raises(InputError, match="train#preprocessing"):
        run(PRETRAINING, "train", output_dir=str(resumed))
    torch.testing.assert_close(
        weights(run(PRETRAINING, "train", NOISE, output_dir=str(resumed))), weights(whole), atol=0, rtol=0
    )
    losses = [
        json.loads((folder / "log.jsonl").read_text().splitlines()[0])["loss"]
        for folder in (whole, run(PRETRAINING, "train", NOISE, micro_batch_size=5))
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


def test_an_augmentation_is_refused_where_it_would_do_nothing(run):
    with pytest.raises(InputError, match="Add --head fine_tune"):
        run(CHEST, "train", NOISE)


DENSENET = {
    "_target_": "DenseNet",
    "spatial_dims": 2,
    "in_channels": 1,
    "out_channels": 12,
    "init_features": 4,
    "growth_rate": 2,
    "block_config": [1],
}


def test_any_monai_network_pretrains_trains_packs_and_predicts(run, home, tmp_path):
    shape = dict.fromkeys(("width", "depth", "heads", "patch_size"))
    with pytest.raises(InputError, match="Add --attention softmax"):
        run(PRETRAINING, "train", network_def=DENSENET, **shape)
    backbone = run(PRETRAINING, "train", network_def=DENSENET, attention="softmax", local_views=0, **shape)
    assert np.load(run(backbone, "inference") / "embeddings.npz")["embeddings"].shape == (100, 12)
    torch.save({name.removeprefix("module."): value for name, value in weights(backbone).items()}, tmp_path / "own.pt")
    expected = probabilities(run(CHEST, "train", backbone=str(backbone)))
    folder = run(CHEST, "train", network_def=DENSENET, backbone=str(tmp_path / "own.pt"), image_size=16)
    assert_close(probabilities(folder), expected, 1e-5)
    pack(folder, tmp_path / "packed")
    assert_close(
        load_model(tmp_path / "packed").predict([home / name for name, _ in expected.index])["probability"], expected
    )


def test_an_id_is_unused_if_only_unused_ids_refer_to_it(run):
    with pytest.raises(InputError, match="Unknown key 'rate'"):
        run(CHEST, "train", {"rate": 0.1, "optimizer": {"_target_": "torch.optim.Adam", "lr": "@rate"}})


def test_predict_takes_a_file_a_list_or_a_folder_and_writes_nothing(run, home, tmp_path, monkeypatch):
    model = load_model(run.model(CHEST))
    written = pd.read_csv(run(CHEST, "inference") / "predictions.csv", dtype={"patient": str})
    written["abstained"] = written["abstained"].fillna("")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    pd.testing.assert_frame_equal(model.predict(home), written, check_dtype=False, atol=1e-4)
    files = [home / written["image"][7], home / written["image"][3]]
    found = model.predict(files)
    assert found["image"].tolist() == list(map(str, files))
    assert found["probability"].tolist() == pytest.approx(written["probability"][[7, 3]].tolist(), abs=1e-5)
    assert len(model.predict(str(files[0]))) == 1
    assert not any(tmp_path.iterdir())
    for paths, message in (([], "no image"), ("absent.png", "absent.png: No such file")):
        with pytest.raises(InputError, match=message):
            model.predict(paths)


def test_training_again_keeps_the_users_edits(run):
    folder = run(CHEST, "train")
    (folder / "docs/README.md").write_text("# Ours")
    for name, key in (("metadata", "authors"), ("inference", "_desc_")):
        write_json(folder / f"configs/{name}.json", read_json(folder / f"configs/{name}.json") | {key: "St Anne's"})
    run(CHEST, "train", output_dir=str(folder))
    assert [path.read_text() for path in (folder / "docs").iterdir()] == ["# Ours"]
    assert all("St Anne's" in (folder / f"configs/{name}.json").read_text() for name in ("metadata", "inference"))


@pytest.mark.parametrize("edit", [True, False])
def test_a_continued_pretraining_renews_its_card_unless_that_was_edited(run, edit):
    folder = run(PRETRAINING, "train", max_steps=1)
    if edit:
        (folder / "docs/README.md").write_text("# Ours")
    run(PRETRAINING, "train", output_dir=str(folder), max_steps=2)
    assert "| steps | 2 of" in (folder / "docs" / ("README.new.md" if edit else "README.md")).read_text()
    assert ((folder / "docs/README.md").read_text() == "# Ours") == edit


@pytest.mark.parametrize("damage", ["flipped", "cut"])
def test_damaged_weights_are_neither_used_nor_packed(run, damage, tmp_path):
    folder = shutil.copytree(run.model(CHEST), tmp_path / "model")
    content = bytearray((folder / "models/model.pt").read_bytes())
    content[content.index(weights(folder)["encoders.0.network.pos_embed"].numpy().tobytes()) + 9] ^= 1
    (folder / "models/model.pt").write_bytes(content if damage == "flipped" else content[:-500])
    for use in (load_model, lambda folder: pack(folder, tmp_path / "shared.zip")):
        with pytest.raises(InputError, match="damaged"):
            use(folder)


def test_run_bundle_takes_paths_as_they_are_written(run, home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans").mkdir()
    for name in ("scans#2", "@scans", "$scans", "%scans"):
        (tmp_path / name).symlink_to(home)
        run_bundle(CHEST, "inference", model=run.model(CHEST), dataset_dir=name, output_dir=f"out#{name}")
        assert len(probabilities(tmp_path / f"out#{name}")) == 100
    with pytest.raises(InputError, match=r"put \./ before it"):
        run_bundle(CHEST, "inference", model=run.model(CHEST), dataset_dir=home, output_dir="@new")


@pytest.mark.parametrize("name", ["scans#2", "2024_01", "@scans"])
def test_the_command_line_takes_paths_as_they_are_typed(run, home, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(home, name)
    keys = ["--model", run.model(CHEST), "--dataset_dir", name, "--output_dir=1_000#a", "--logging_file=False"]
    monkeypatch.setattr(sys, "argv", ["", "run", "--config_file", str(config_path(CHEST, "inference")), *keys])
    runpy.run_module("monai.bundle", run_name="__main__", alter_sys=True)
    assert len(probabilities(tmp_path / "1_000#a")) == 100
    monkeypatch.setattr(sys, "argv", ["hma-monai", "inspect", name])
    main()
    assert f"{name}: 100 images" in capsys.readouterr().out


def test_a_column_title_that_monai_would_take_for_a_macro_is_stored_as_text(run, home, tmp_path):
    shutil.copytree(home / "images", tmp_path / "images")
    images = sorted(path.name for path in (tmp_path / "images").iterdir())
    pd.DataFrame({"% Bild": images, "Cardiomegaly": [0, 1] * 50}).to_csv(tmp_path / "labels.csv", index=False)
    model = run(CHEST, "train", dataset_dir=str(tmp_path), columns='{"image": "% Bild"}')
    assert len(probabilities(run(model, "inference"))) == 100


def test_training_again_over_a_format_1_bundle_leaves_one_that_loads(run, home, request):
    folder = run(CHEST, "train")
    expected = load_model(folder).predict(home)
    shutil.copytree(request.config.rootpath / "tests/stored/v1/classifier", folder, dirs_exist_ok=True)
    pd.testing.assert_frame_equal(load_model(run(CHEST, "train", output_dir=str(folder))).predict(home), expected)


def test_the_manuals_overlay_extends_a_format_1_bundle(run, mirrored, request):
    bundle = request.config.rootpath / "tests/stored/v1/classifier"
    expected = probabilities(run(bundle, "inference", dataset_dir=mirrored))
    assert_close(probabilities(run(bundle, "inference", MIRROR)), expected, 0.02)


def test_components_can_refer_to_the_device(run):
    def to_device(key):
        return [{"_target_": "EnsureTyped", "keys": key, "device": "@device"}]

    overlay = {"+preprocessing#transforms": to_device("image"), "+postprocessing#transforms": to_device("pred")}
    assert_close(probabilities(run(CHEST, "inference", overlay)), probabilities(run(CHEST, "inference")))
