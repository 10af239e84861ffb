import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from monai.bundle import ConfigWorkflow
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hma_monai import InputError, build_preprocessing, load_backbone, run_bundle
from hma_monai.core.bundles import config_path
from hma_monai.core.stored import BUNDLE_FILES
from hma_monai.pretraining.monitor import effective_rank, knn_auroc
from hma_monai.pretraining.settings import PretrainingSettings


def test_the_shipped_config_and_the_python_defaults_are_one_recipe():
    config = json.loads(config_path("hma_dino_pretraining", "train").read_text())
    paths = {"dataset_dir": "in", "output_dir": "out"}
    values = {key: value for key, value in config.items() if key in PretrainingSettings.model_fields}
    assert PretrainingSettings.parse(values | paths) == PretrainingSettings.parse(paths)


@pytest.mark.parametrize(("config", "kind"), [("train", "train"), ("inference", "infer")])
def test_the_configs_have_what_monai_looks_for(config, kind, chest_phantoms, tmp_path):
    paths = {"dataset_dir": chest_phantoms, "output_dir": tmp_path}
    workflow = ConfigWorkflow(str(config_path("hma_dino_pretraining", config)), workflow_type=kind, **paths)
    workflow.initialize()
    assert workflow.check_properties() == []


def test_a_run_leaves_a_log_and_a_complete_bundle_without_private_details(reference, chest_phantoms):
    first = reference.log[0]
    assert [line["epoch"] for line in reference.log] == [1, 2, 3]
    assert {"loss", "kl", "images_per_second", "data_wait_share", "knn_auroc", "knn_auroc_at_start"} <= first.keys()
    assert len(first["masks_per_head"]) == 4
    assert 0 < sum(first["masks_per_head"]) <= first["step"]
    teacher = {name.removeprefix("backbone."): tensor for name, tensor in reference.checkpoint["teacher"].items()}
    assert all(torch.equal(tensor, teacher[name]) for name, tensor in reference.weights.items())
    for name in BUNDLE_FILES:
        assert str(chest_phantoms.parent).encode() not in (reference.folder / name).read_bytes()
    events = EventAccumulator(str(reference.folder / "tensorboard")).Reload()
    assert [point.step for point in events.Scalars("epoch/knn_auroc")] == [0] + [line["step"] for line in reference.log]
    assert events.Scalars("masks/head_0")[0].value == first["masks_per_head"][0]


@pytest.mark.parametrize("micro_batch_size", [16, 5])
def test_micro_batches_do_not_change_the_result(pretrain, reference, micro_batch_size):
    pretrain(micro_batch_size=micro_batch_size).assert_equals(reference, tolerance=2e-4)


def test_monitoring_does_not_change_the_result_but_the_seed_does(pretrain, reference):
    torch.testing.assert_close(pretrain(monitor_images=0).weights, reference.weights, atol=0, rtol=0)
    assert not torch.equal(pretrain(seed=1).weights["cls_token"], reference.weights["cls_token"])


def test_test_patients_are_never_read(pretrain, reference, chest_phantoms, tmp_path):
    folder = shutil.copytree(chest_phantoms, tmp_path / "copy")
    for name in (folder / "test_list.txt").read_text().split():
        next(folder.rglob(name)).write_bytes(b"not an image")
    pretrain(dataset_dir=folder).assert_equals(reference)


@pytest.mark.parametrize("attention", ["hma", "gumbel"])
def test_a_run_in_pieces_equals_a_whole_one(pretrain, tmp_path, attention):
    whole = pretrain(attention=attention)
    for steps in (0, 2, whole.log[0]["step"], whole.log[1]["step"] + 1):
        assert pretrain(tmp_path, attention=attention, max_steps=steps).checkpoint["progress"]["step"] == steps
        assert "stopped before the end" in (tmp_path / "docs" / "README.md").read_text()
    for _ in range(2):  # the second time there is nothing left to do
        pretrain(tmp_path, attention=attention).assert_equals(whole)


def test_changed_settings_or_data_are_refused_with_the_difference(pretrain, chest_phantoms_elsewhere, tmp_path):
    pretrain(tmp_path, max_steps=1)
    with pytest.raises(InputError, match=r"learning_rate: 0\.01 then, 0\.02 now"):
        pretrain(tmp_path, learning_rate=0.02)
    with pytest.raises(InputError, match="training images"):
        pretrain(tmp_path, dataset_dir=chest_phantoms_elsewhere)


def test_a_backbone_whose_checkpoint_was_deleted_is_not_trained_over(pretrain, tmp_path):
    (pretrain(tmp_path, max_steps=2).folder / "checkpoint.pt").unlink()
    with pytest.raises(InputError, match="would overwrite"):
        pretrain(tmp_path, max_steps=1)


def test_a_checkpoint_from_a_later_release_is_refused(pretrain, tmp_path):
    torch.save(pretrain(tmp_path, max_steps=1).checkpoint | {"format_version": 99}, tmp_path / "checkpoint.pt")
    with pytest.raises(InputError, match="Upgrade"):
        pretrain(tmp_path)


@pytest.mark.parametrize(
    "keys",
    [
        {"attention": "softmax", "local_views": 0},
        {"attention": "mc_dropout"},
        {"attention": "gumbel", "gumbel_temperature": 3.0},
        {"attention": "gumbel_centroids", "centroids": 4},
        {"attention": "sinkhorn"},
        {
            "attention": "hma",
            "width": 32,
            "heads": 16,
            "masked_heads": 6,
            "mask_per_block": True,
            "rescale_heads": True,
        },
        {"arch": "vit_base", "width": None, "heads": None, "depth": 1, "batch_size": 2, "monitor_images": 0},
    ],
    ids=str,
)
def test_every_variant_trains_and_is_stored_with_its_weights(pretrain, keys):
    run = pretrain(**keys, max_steps=0)
    start = run.weights
    backbone = load_backbone(pretrain(run.folder, **keys, max_steps=3).folder)
    stated = {key: value for key, value in keys.items() if key in backbone.network.architecture.model_dump() and value}
    assert stated.items() <= backbone.network.architecture.model_dump().items()
    assert all(not torch.equal(tensor, start[name]) for name, tensor in backbone.network.state_dict().items())


def test_warm_start_trains_the_new_head_before_the_backbone(pretrain, reference, tmp_path):
    def student(steps):
        return pretrain(tmp_path, ["warm_start"], init_weights=reference.folder, max_steps=steps).checkpoint["student"]

    start, early, late = student(0), student(2), student(8)
    assert torch.equal(early["backbone.cls_token"], reference.weights["cls_token"])
    assert not torch.equal(early["head.mlp.0.weight"], start["head.mlp.0.weight"])
    assert not torch.equal(late["backbone.cls_token"], reference.weights["cls_token"])


def test_a_plain_folder_of_fundus_photographs_needs_no_labels(pretrain, fundus_phantoms):
    run = pretrain(overlays=["small_data"], dataset_dir=fundus_phantoms / "images", modality="fundus", epochs=1)
    assert "knn_auroc" not in run.log[0]
    assert run.log[0]["feature_rank"] > 1
    assert load_backbone(run.folder).preprocessing["modality"] == "fundus"


def test_fundus_photographs_are_not_pretrained_in_grey_by_mistake(pretrain, fundus_phantoms, run):
    with pytest.raises(InputError, match="--modality fundus"):
        pretrain(run.folder, dataset_dir=fundus_phantoms)
    assert not run.folder.exists()
    pretrain(run.folder, dataset_dir=fundus_phantoms, modality="chest_xray", max_steps=0)  # as a tinted film would need
    assert load_backbone(run.folder).preprocessing["modality"] == "chest_xray"


def test_the_same_command_restores_a_lost_licence_and_keeps_an_edited_card(pretrain, tmp_path):
    pretrain(tmp_path, max_steps=1)
    (tmp_path / "LICENSE").unlink()
    (tmp_path / "docs" / "README.md").write_text("Our own words.")
    pretrain(tmp_path, max_steps=1)
    assert all((tmp_path / name).is_file() for name in BUNDLE_FILES)
    assert (tmp_path / "docs" / "README.md").read_text() == "Our own words."


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dataset_dir": "no/such/folder"}, "no/such/folder"),
        ({"init_weights": "no/such/file.pt"}, "no/such/file.pt"),
        ({"attention": "hmaa"}, "'attention' cannot be 'hmaa'"),
        ({"lr": 5}, "Unknown key 'lr'. Did you mean 'learning_rate'"),
        ({"weight_decay": 0.05}, r"like its default, \[0.04, 0.4\]"),
        ({"dropout_rate": 0.2}, "Add --attention mc_dropout"),
        ({"train#trainer#max_epochs": 9}, "--epochs"),
    ],
)
def test_bad_input_stops_the_run_before_anything_is_written(pretrain, run, keys, message):
    with pytest.raises(InputError, match=message):
        pretrain(run.folder, **keys)
    assert not run.folder.exists()


def test_a_broken_training_image_is_found_before_the_first_step(pretrain, chest_phantoms, run, tmp_path):
    folder = shutil.copytree(chest_phantoms / "images", tmp_path / "copy")
    (folder / "broken.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"broken\.png"):
        pretrain(run.folder, dataset_dir=folder)
    assert not (run.folder / "checkpoint.pt").exists()
    pretrain(run.folder, dataset_dir=folder, skip_unreadable=True, max_steps=1)
    assert pd.read_csv(run.folder / "splits.csv").query("split == 'skipped'").image.tolist() == ["broken.png"]

    used = min(folder.iterdir())
    used.write_bytes(bytes(used.stat().st_size))
    with pytest.raises(InputError, match="no longer those"):
        pretrain(run.folder, dataset_dir=folder, skip_unreadable=True)


@pytest.mark.parametrize(
    ("keys", "alarms"),
    [
        ({}, []),
        ({"teacher_temperature": 1.0}, ["uniform_collapse"]),  # no sharpening
        (
            {"centre_momentum": 1.0, "teacher_temperature": 0.01, "teacher_momentum": 0.9},
            ["single_prototype_collapse"],
        ),  # no centring
    ],
)
def test_each_kind_of_collapse_raises_its_alarm_and_a_healthy_run_none(pretrain, capsys, keys, alarms):
    steady = dict(batch_size=8, epochs=8, monitor_images=0, depth=1, learning_rate=0.002, teacher_momentum=0.996)
    log = pretrain(**steady | keys).log
    assert log[0]["alarms"] == []
    assert sorted({name for line in log for name in line["alarms"]}) == alarms
    assert ("ALARM" in capsys.readouterr().out) == bool(alarms)


def test_feature_rank_counts_directions():
    assert effective_rank(torch.cat([torch.eye(5)[:3], -torch.eye(5)[:3]]) + 7) == pytest.approx(3, abs=1e-3)


def test_knn_gets_no_credit_for_recognising_a_patient():
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(200), 3)
    features, targets = torch.randn(200, 32, generator=torch.manual_seed(0))[patients], rng.integers(2, size=(200, 1))
    targets = targets[patients].astype("f4")
    assert knn_auroc(features, targets, patients.astype(str)) < 0.62
    assert math.isclose(knn_auroc(features + 9 * torch.tensor(targets - 0.5), targets, patients.astype(str)), 1)


def test_the_stored_bundle_embeds_a_folder_and_draws_each_heads_attention(reference, chest_phantoms, tmp_path):
    own = {"dataset_dir": chest_phantoms, "output_dir": tmp_path / "own"}
    for count in (3, 2):  # the third map must not outlive its run
        run_bundle(reference.folder, "inference", **own, attention_images=count)
    stored = np.load(tmp_path / "own" / "embeddings.npz")
    assert stored["embeddings"].shape == (240, 48)
    image = build_preprocessing(32)({"image": chest_phantoms / stored["images"][5]})["image"]
    with torch.no_grad():
        expected = load_backbone(reference.folder).network.features(image[None])[0]
    np.testing.assert_allclose(stored["embeddings"][5], expected, atol=1e-5)
    assert [Image.open(path).size for path in (tmp_path / "own" / "attention").rglob("*.png")] == [(5 * 32, 32)] * 2

    keys = {"dataset_dir": chest_phantoms, "output_dir": tmp_path / "shipped"}
    with pytest.raises(InputError, match="--backbone"):
        run_bundle("hma_dino_pretraining", "inference", **keys)
    run_bundle("hma_dino_pretraining", "inference", **keys, backbone=reference.folder / "checkpoint.pt")
    np.testing.assert_array_equal(np.load(tmp_path / "shipped" / "embeddings.npz")["embeddings"], stored["embeddings"])
