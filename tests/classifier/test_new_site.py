"""A trained bundle at another site: abstaining, `adapt.json` and another `sensitivity`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps
from sklearn.metrics import roc_auc_score

from hma_monai import InputError, load_model, run_bundle
from hma_monai.data.datasets import load_manifest
from hma_monai.data.phantoms import write_phantoms
from hma_monai.export.packing import pack

CHEST, FUNDUS = "chest_xray_classification", "fundus_dr_classification"
QUICK = {"report": False, "bootstrap_resamples": 20}


@pytest.fixture
def site(chest_phantoms_elsewhere, tmp_path):
    """Makes the second site with a table of the user's own, after `edit(table)`."""

    def make(edit=lambda table: table):
        manifest, folder = load_manifest(chest_phantoms_elsewhere), tmp_path / "site"
        shutil.copytree(chest_phantoms_elsewhere / "images", folder / "images")
        truth = manifest.with_labels(["Cardiomegaly"]).targets[:, 0].astype(int)
        table = pd.DataFrame({"image": manifest.images, "patient": manifest.patients, "Cardiomegaly": truth})
        edit(table).to_csv(folder / "labels.csv", index=False)
        return folder

    return make


def adapt(model, site, folder, bundle=CHEST, **keys):
    run_bundle(bundle, "adapt", model=model, dataset_dir=site, output_dir=folder, **QUICK | {"folds": 3} | keys)
    return folder


def test_novel_images_count_in_the_scores_of_probabilities_and_in_none_of_the_calls(run_chest, trained, edited):
    folder = edited()
    for name in pd.read_csv(folder / "labels.csv").query("split == 'test'")["image"][::3]:
        ImageOps.invert(Image.open(folder / name)).save(folder / name)
    out = run_chest("evaluate", model=trained, dataset_dir=folder)
    rows = pd.read_csv(out / "predictions.csv").query("label == 'Cardiomegaly'")
    scores = pd.read_csv(out / "metrics.csv").query("label == 'Cardiomegaly'").set_index("metric")
    novel, decided = rows[rows["novel"] == 1], rows[rows["novel"] == 0]
    assert len(novel) >= len(rows) / 3 and decided["abstained"].isna().all()
    assert novel["positive"].isna().all() and novel["probability"].notna().all()
    assert set(novel["conformal_set"]) == {"either"} and set(novel["abstained"]) == {"unlike the training images"}
    expected = {
        "abstained": len(novel) / len(rows),
        "auroc": roc_auc_score(rows["truth"], rows["logit"]),
        "sensitivity": decided.query("truth == 1")["positive"].mean(),
        "specificity": 1 - decided.query("truth == 0")["positive"].mean(),
    }
    assert scores["value"][list(expected)].to_dict() == pytest.approx(expected)
    assert scores["n_images"][["auroc", "sensitivity"]].tolist() == [len(rows), len(decided)]


def test_the_new_bundle_decides_there_and_can_be_packed_and_scored(trained, site, run_chest, tmp_path, capsys):
    folder = site(lambda table: table.iloc[:50])
    pack(trained, tmp_path / "packed")
    new = adapt(tmp_path / "packed", folder, tmp_path / "new", report=True, mistakes=0)
    said, report = capsys.readouterr().out, (new / "report.html").read_text()
    assert all("more patients, labelled at random" in text and "Not adapted" in text for text in (said, report))
    nll = pd.read_csv(new / "adaptation.csv").query("label == 'Cardiomegaly' and metric == 'nll'").set_index("model")
    assert nll["difference"]["after"] == pytest.approx(nll["value"]["after"] - nll["value"]["before"])

    pack(new, tmp_path / "shared")
    assert "30 unlabelled images" in (tmp_path / "shared/docs/README.md").read_text()
    before, after = (load_model(model).predict(folder) for model in (trained, tmp_path / "shared"))
    adapted = after["label"] == "Cardiomegaly"
    assert before["positive"].isna().mean() > 0.25 > 0.15 > after["positive"][adapted].isna().mean()
    assert after["probability"][~adapted].equals(before["probability"][~adapted])
    assert after["positive"][~adapted & before["positive"].isna()].isna().all()

    with pytest.raises(InputError, match=r"No labelled image .* is left to score"):
        run_chest("evaluate", model=new, dataset_dir=folder)
    with pytest.raises(InputError, match="has already learned"):
        adapt(new, folder, tmp_path / "again")


def test_a_stated_sensitivity_reaches_every_label_and_nothing_is_left_out_unsaid(trained, site, tmp_path):
    folder = site(lambda table: table.iloc[:50])
    (folder / "images/damaged.png").write_bytes(next((folder / "images").iterdir()).read_bytes()[:100])
    new = adapt(trained, folder, tmp_path / "new", sensitivity=0.7, skip_unreadable=True, report=True, mistakes=1)
    assert pd.read_csv(new / "skipped.csv")["image"].tolist() == ["images/damaged.png"]
    assert "A heat map shows" in (new / "mistakes.html").read_text()
    image = folder / pd.read_csv(folder / "labels.csv")["image"][0]
    moved, found = (model.predict(image)[1:] for model in (load_model(trained).with_sensitivity(0.7), load_model(new)))
    assert found["threshold"].equals(moved["threshold"])


def test_a_test_split_is_scored_and_never_learned_from(trained, site, tmp_path):
    folder = site(lambda table: table.assign(split=np.where(table.index < 56, "train", "test")))
    first = adapt(trained, folder, tmp_path / "first")
    sizes = pd.read_csv(first / "metrics.csv").query("metric == 'nll'").groupby("dataset")["n_images"].max()
    assert sizes.to_dict() == {"the new site": 56, "the new site's test split": 24}
    table = pd.read_csv(folder / "labels.csv")
    for name in table["image"][56:]:
        (folder / name).unlink()
    table[:56].to_csv(folder / "labels.csv", index=False)
    second = adapt(trained, folder, tmp_path / "second")
    assert load_model(first).predict(folder).equals(load_model(second).predict(folder))


@pytest.mark.parametrize("rows", [0, 8])
def test_unlabelled_images_alone_restore_nothing(trained, site, tmp_path, rows):
    folder = site(lambda table: table.assign(Cardiomegaly=table["Cardiomegaly"].where(table.index < rows)))
    with pytest.raises(InputError, match=r"Adapting takes 10 labelled patients|has no labels"):
        adapt(trained, folder, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_grades_by_patient(tiny_backbone, fundus_phantoms, tmp_path):
    keys = {"backbone": tiny_backbone(modality="fundus", attention="softmax"), "labels": "grade,referable"}
    run_bundle(
        FUNDUS, "train", dataset_dir=fundus_phantoms, output_dir=tmp_path / "home", unit="patient", **keys, **QUICK
    )
    folder = write_phantoms(tmp_path / "site", "fundus", images=90, site="elsewhere", size=64)
    table = load_model(adapt(tmp_path / "home", folder, tmp_path / "new", FUNDUS)).predict(folder)
    grades = table[table["label"] != "referable"].groupby("patient")
    assert len(grades) == 45 and np.allclose(grades["probability"].sum(), 1, atol=1e-5)
    assert (grades["positive"].sum() == 1).mean() > 0.8


def test_a_bundle_of_format_1_is_adapted(site, tmp_path):
    old = Path(__file__).parents[1] / "stored/v1/classifier"
    model = load_model(old)
    with pytest.raises(InputError, match="keeps no threshold for another sensitivity"):
        model.with_sensitivity(0.8)
    folder = site(lambda table: table.rename(columns={"Cardiomegaly": model.labels[0]}))
    table = load_model(adapt(old, folder, tmp_path / "new")).predict(folder)
    assert table["positive"][table["label"] == model.labels[0]].notna().mean() > 0.85


def test_another_sensitivity_gives_the_decisions_of_training_with_it(run_chest, trained, chest_phantoms):
    retrained = load_model(run_chest("train", sensitivity=0.7)).predict(chest_phantoms)
    assert not retrained["positive"].equals(load_model(trained).predict(chest_phantoms)["positive"])
    assert load_model(trained).with_sensitivity(0.7).predict(chest_phantoms).equals(retrained)
    for config in ("inference", "evaluate"):
        table = pd.read_csv(run_chest(config, model=trained, sensitivity=0.7) / "predictions.csv")
        assert table["threshold"][:5].tolist() == pytest.approx(retrained["threshold"][:5].tolist())
