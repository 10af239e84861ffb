import base64
import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from monai.bundle import ConfigParser, ConfigWorkflow
from sklearn.metrics import roc_auc_score

import hma_monai
from hma_monai import InputError, load_zero_shot, run_bundle
from hma_monai.core.bundles import BUNDLES, config_path
from hma_monai.core.stored import BUNDLE_FILES
from hma_monai.data.datasets import load_manifest
from hma_monai.zero_shot.experiment import ExperimentSettings
from hma_monai.zero_shot.task import USUAL_UNSEEN

ODD = "=$x$ <b>|"


@pytest.fixture(scope="module")
def trained(run):
    return run("train", report=True, unseen_labels=[*USUAL_UNSEEN, ODD])


@pytest.fixture
def own_table(chest_phantoms, tmp_path):
    """Makes a user's own data set of the phantoms, from `edit(table)`."""
    manifest = load_manifest(chest_phantoms)
    columns = dict(image=manifest.images, patient=manifest.patients, split=manifest.splits)
    table = pd.DataFrame(columns | dict(zip(manifest.labels, manifest.targets.T.astype(int), strict=True)))

    shutil.copytree(chest_phantoms / "images", tmp_path / "own" / "images")

    def make(edit):
        edit(table).to_csv(tmp_path / "own" / "labels.csv", index=False)
        return tmp_path / "own"

    return make


def test_the_tables(trained):
    metrics, predictions = (pd.read_csv(trained / f"{name}.csv") for name in ("metrics", "predictions"))
    assert ",".join(metrics).startswith("setting,dataset,label_fraction,label,metric,value,ci_low,ci_high,n_images")
    assert not metrics.duplicated(["label", "metric"]).any()
    auroc = metrics[metrics["metric"] == "auroc"].set_index("label")["value"]
    unseen = predictions[predictions["zero_shot"] == 1].dropna(subset="truth").groupby("label")
    assert set(unseen.groups) == set(USUAL_UNSEEN)
    assert auroc["unseen"] == pytest.approx(np.mean([roc_auc_score(r["truth"], r["logit"]) for _, r in unseen]))
    assert auroc["seen"] > 0.6
    guesses = predictions.query("zero_shot == 1")
    assert guesses["probability"].isna().all() and guesses["score"].between(0, 1).all()
    assert pd.read_csv(trained / "comparison.csv")["method"].nunique() == 6


def test_nothing_shared_names_a_patient_or_a_folder(trained, chest_phantoms):
    page = (trained / "report.html").read_text()
    charts = [base64.b64decode(data) for data in re.findall(r'base64,([^"]+)', page)]
    assert len(charts) == len(list((trained / "figures").iterdir())) > 5
    assert all(name in page for name in ("ranking-loss peer", "shuffled embeddings", "supervised ceiling", "&lt;b&gt;"))
    for content in [page.encode(), *charts, *((trained / name).read_bytes() for name in BUNDLE_FILES)]:
        assert not re.search(rb"\d{8}_\d{3}\.png", content)
        assert str(trained.parent).encode() not in content
    assert set(pd.read_csv(trained / "nearest_images.csv")["image"]) <= set(load_manifest(chest_phantoms).images)
    card = (trained / "docs" / "README.md").read_text()
    assert "not probabilities" in card
    assert "| harmonic |" in card
    assert re.search(r"Zero-shot AUROC is .* Nothing shows whether the scores for [^,]* are of any use", card)


def test_the_stored_bundle_stands_alone_and_marks_its_guesses(trained, chest_phantoms, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    table = run_bundle(trained, "inference", dataset_dir=chest_phantoms, output_dir=tmp_path)
    labels = load_zero_shot(trained).labels
    assert table["label"].tolist() == list(labels) * 240
    guesses, known = (table[table["zero_shot"] == mark] for mark in (1, 0))
    assert set(guesses["label"]) == {*USUAL_UNSEEN, ODD}
    assert guesses[["probability", "logit", "threshold", "positive", "conformal_set"]].isna().all(axis=None)
    assert known["probability"].equals(known["score"])
    tested = pd.read_csv(trained / "predictions.csv").query("zero_shot == 1")
    assert guesses["verdict"][:10].tolist() == tested["verdict"][:10].tolist()
    assert set(guesses.query("label == @ODD")["verdict"]) == {"untested"}
    assert known["verdict"].isna().all()

    config = ConfigParser(ConfigParser.load_config_file(trained / "configs" / "inference.json"))
    network, prepare = config.get_parsed_content("network_def"), config.get_parsed_content("preprocessing")
    network.load_state_dict(torch.load(trained / "models" / "model.pt"))
    first = table.dropna(subset="score").query("image == image.iloc[0]")
    image = prepare({"image": chest_phantoms / first["image"].iloc[0]})["image"][None]
    scripted = torch.jit.script(network)(image.repeat(3, 1, 1, 1))
    np.testing.assert_allclose(scripted[2, first.index].detach(), first["score"], atol=1e-4)


def test_a_stored_model_scores_as_in_its_training_run(run, trained):
    again = run("evaluate", model=trained, bootstrap_resamples=20, report=False)
    pd.testing.assert_frame_equal(*(pd.read_csv(folder / "metrics.csv") for folder in (trained, again)))
    with pytest.raises(InputError, match="'synthesis' is for fitting"):
        run("evaluate", model=trained, synthesis="wgan")
    with pytest.raises(InputError, match="holds a zero_shot model"):
        hma_monai.load_model(trained)


def test_the_weights_are_the_same_without_the_unseen_images_their_columns_and_the_test_split(run, own_table):
    def blind(table):
        kept = table[(table["split"] == "train") & ~table[list(USUAL_UNSEEN)].any(axis=1)]
        return kept.drop(columns=list(USUAL_UNSEEN))

    keys = dict(unseen_labels=USUAL_UNSEEN, descriptions={"Pneumonia": "pneumonia"})
    first, second = (
        load_zero_shot(run("train", dataset_dir=own_table(edit), **keys)) for edit in (pd.DataFrame, blind)
    )
    torch.testing.assert_close(
        first.classifier.state_dict(), second.classifier.state_dict(), rtol=0, atol=0, equal_nan=True
    )
    assert second.notes[-1].startswith("Nothing shows whether the scores for Pneumonia, Edema")
    assert second.verdicts == ("untested",) * 4


def test_a_model_from_before_verdicts_were_stored_claims_none(chest_phantoms):
    model = load_zero_shot(Path(__file__).parents[1] / "stored" / "v2" / "zero_shot")
    table = model.predict(next((chest_phantoms / "images").iterdir()))
    assert set(table.query("zero_shot == 1")["verdict"]) == {"not recorded"}


def test_findings_that_no_table_has_get_scores_and_a_warning(run, tiny_backbone, quick):
    folder = run("train", unseen_labels="Tuberculosis", backbone=[quick["backbone"], str(tiny_backbone(seed=1))])
    assert "Nothing shows whether the scores for Tuberculosis" in load_zero_shot(folder).notes[-1]
    assert pd.read_csv(folder / "predictions.csv").query("label == 'Tuberculosis'")["logit"].std() > 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(unseen_labels="Pnuemonia"), "Did you mean 'Pneumonia'"),
        (dict(unseen_labels="Edema,oedema"), "each finding once"),
        (dict(unseen_labels="No Finding"), "only findings"),
        (dict(labels="Cardiomegaly,Edema", unseen_labels="Edema"), "at least 2 seen labels"),
        (dict(labels=["Nodule", *USUAL_UNSEEN]), "none of the usual unseen labels"),  # named as seen, they stay seen
        (dict(labels="Cardiomegali,Nodule"), "Did you mean 'Cardiomegaly'"),
        (dict(spec_weigth=1), "Did you mean 'spec_weight'"),
    ],
)
def test_bad_keys(run, keys, message):
    with pytest.raises(InputError, match=message):
        run("train", **keys)


def test_a_table_without_the_usual_unseen_labels(run, own_table):
    with pytest.raises(InputError, match="--unseen_labels"):
        run("train", dataset_dir=own_table(lambda table: table.drop(columns=list(USUAL_UNSEEN))))


def test_the_configs_have_monais_properties_and_the_defaults_of_the_settings():
    for config, kind in (("train", "train"), ("inference", "infer")):
        workflow = ConfigWorkflow(
            str(config_path("chest_xray_zero_shot", config)), workflow_type=kind, logging_file=False
        )
        workflow.initialize()
        assert workflow.check_properties() == []
    paths = dict(dataset_dir="a", output_dir="b")
    keys = ConfigParser.load_config_file(config_path("chest_xray_zero_shot", "train"))
    stated = {key: value for key, value in keys.items() if key in ExperimentSettings.model_fields}
    assert ExperimentSettings.parse(stated | paths).model_dump() == ExperimentSettings.parse(paths).model_dump()


@pytest.mark.filterwarnings("ignore:parsing config_file")
def test_the_commands_of_the_manual(chest_phantoms, chest_phantoms_elsewhere, quick, tmp_path, monkeypatch):
    page = (BUNDLES.parent / "docs" / "zero_shot.md").read_text().replace("\\\n", "")
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name, target in {
        "data/nih": chest_phantoms,
        "data/kermany": chest_phantoms_elsewhere,
        "bundles": BUNDLES,
    }.items():
        Path(name).symlink_to(target)
    for command in re.findall(r"^python -m (monai.bundle .*)", page, re.MULTILINE):
        keys = {} if "inference" in command else {"report": False} if "--model" in command else quick
        if "--rotate" in command:  # three rounds; the ablation is run below
            keys = keys | {"labels": "Cardiomegaly,Effusion,Nodule", "ablation": False}
        flags = [word for key, value in keys.items() for word in (f"--{key}", str(value))]
        monkeypatch.setattr(sys, "argv", [*shlex.split(command), *flags, "--logging_file", "False"])
        runpy.run_module("monai.bundle", run_name="__main__")

    assert pd.read_csv("runs/benchmark/ablation.csv")["method"].nunique() == 9
    assert pd.read_csv("runs/rotation/rotation.csv").query("label == 'mean'")["value"].between(0, 1).sum() == 5
    assert json.loads(Path("runs/paper/run.json").read_text())["inputs"]["texts"]["Edema"] == "Edema"
    assert not Path("runs/rotation/metrics.csv").exists()
    assert pd.read_csv("runs/scores/predictions.csv")["zero_shot"].any()
    fewest = {
        name: pd.read_csv(f"runs/{name}/predictions.csv").groupby("image")["truth"].sum().min()
        for name in ("benchmark", "zero_shot")
    }
    assert fewest == {"benchmark": 1, "zero_shot": 0}  # only the benchmark drops healthy chests
