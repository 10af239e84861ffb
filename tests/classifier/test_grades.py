"""Grades, classes, units, cross-validation and comparisons, through the bundles."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk

import hma_monai
from hma_monai import InputError, run_bundle
from hma_monai.classifier.learner import Learner
from hma_monai.export.packing import pack

GRADES = [f"grade={grade}" for grade in range(5)]


@pytest.fixture(scope="module")
def run(fundus_phantoms, tiny_backbone, tmp_path_factory):
    backbone = tiny_backbone(modality="fundus", attention="softmax")

    def run(config, **keys):
        defaults = {"dataset_dir": fundus_phantoms, "output_dir": tmp_path_factory.mktemp(config)}
        if config != "inference":
            defaults |= {"report": False, "bootstrap_resamples": 20}
            defaults |= {} if "model" in keys else {"backbone": backbone, "folds": 2}
        run_bundle("fundus_dr_classification", config, **defaults | keys)
        return defaults["output_dir"]

    return run


@pytest.fixture(scope="module")
def graded(run):
    return run("train", labels="referable,grade")


@pytest.fixture
def site(fundus_phantoms, tmp_path):
    """Makes a copy of the phantoms whose file names tell nothing, with the table that `edit` returns."""

    def make(edit=lambda table: table):
        table, folder = pd.read_csv(fundus_phantoms / "labels.csv"), tmp_path / "site"
        folder.mkdir()
        for row, image in enumerate(table["image"]):
            shutil.copy(fundus_phantoms / image, folder / f"scan{row:03}.png")
        edit(table.assign(image=[f"scan{row:03}.png" for row in table.index])).to_csv(
            folder / "labels.csv", index=False
        )
        return folder

    return make


def wide(folder, column="probability", index="image"):
    return pd.read_csv(folder / "predictions.csv").pivot(index=index, columns="label", values=column)


def scores(folder, label):
    return pd.read_csv(folder / "metrics.csv").query("label == @label").set_index("metric")["value"]


def test_grades_are_coherent_and_scored_as_scikit_learn_does(graded):
    p, called, truth = (wide(graded, column) for column in ("probability", "positive", "truth"))
    np.testing.assert_allclose(p[GRADES].sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(p[GRADES[2:]].sum(axis=1), p["referable"], atol=1e-5)
    grades, calls, p = truth[GRADES].to_numpy().argmax(1), called[GRADES].to_numpy().argmax(1), p[GRADES].to_numpy()
    found, decided = scores(graded, "grade"), called[GRADES[0]].notna().to_numpy()
    pairs = grades[decided], calls[decided]
    np.testing.assert_array_equal(calls[decided], np.round(p[decided] @ np.arange(5)))
    assert found["qwk"] == pytest.approx(sk.cohen_kappa_score(*pairs, labels=range(5), weights="quadratic"))
    assert found["abstained"] == pytest.approx(1 - decided.mean()) and decided.mean() > 0.9
    assert found["auroc"] == pytest.approx(sk.roc_auc_score(grades, p, multi_class="ovr"))
    assert found["nll"] == pytest.approx(sk.log_loss(grades, p / p.sum(1, keepdims=True)), abs=1e-5)
    assert scores(graded, "mean")["nll"] == pytest.approx((found["nll"] + scores(graded, "referable")["nll"]) / 2)
    assert set(pd.read_csv(graded / "metrics.csv")["label"]) == {"grade", "referable", "mean"}
    assert pd.read_csv(graded / "confusion.csv")["n"].tolist() == sk.confusion_matrix(*pairs).ravel().tolist()
    recalls = pd.read_csv(graded / "classes.csv").query("metric == 'sensitivity'")["value"]
    np.testing.assert_allclose(recalls, sk.recall_score(*pairs, average=None))
    assert "| Kappa |" in (graded / "docs" / "README.md").read_text()


def test_a_stored_model_gives_the_same_grades_everywhere(graded, run, fundus_phantoms, tmp_path):
    expected = wide(graded)
    pack(graded, tmp_path / "packed")
    model, files = hma_monai.load_model(tmp_path / "packed"), [fundus_phantoms / image for image in expected.index]
    table = model.predict(files)
    assert table["label"].tolist()[:6] == [*GRADES, "referable"] and table["patient"].nunique() == len(files) // 2
    for found in (wide(run("inference", model=graded)), wide(run("evaluate", model=graded, labels="grade,referable"))):
        np.testing.assert_allclose(found.loc[expected.index], expected, atol=1e-4)
    np.testing.assert_allclose(table["probability"].to_numpy().reshape(-1, 6), expected, atol=1e-4)
    images = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    exported = torch.export.export(model.classifier, (images,)).module()
    np.testing.assert_allclose(exported(images).detach(), model.classifier.predict(images).probabilities, atol=1e-5)


def test_what_cannot_be_done_with_grades_is_refused(graded, run):
    halve = {"_target_": "ScaleIntensityd", "keys": "pred", "minv": None, "maxv": None, "factor": -0.5}
    with pytest.raises(InputError, match="grade=0 to grade=4 must still sum to 1"):
        run("inference", model=graded, postprocessing={"_target_": "Compose", "transforms": [halve]})
    with pytest.raises(InputError, match="no calibration for the unit 'study', only for: image, patient"):
        run("inference", model=graded, unit="study")
    with pytest.raises(InputError, match="has a known study"):
        run("train", unit="study")
    with pytest.raises(InputError, match="names 'grade' twice"):
        run("train", labels="grade,Grade")
    with pytest.raises(InputError, match="takes 'grade' as a whole"):
        run("train", labels="grade=3")


def test_a_site_with_only_referable_is_scored_on_that(graded, run, fundus_phantoms_elsewhere, tmp_path):
    other = shutil.copytree(fundus_phantoms_elsewhere, tmp_path / "other")
    table = pd.read_csv(other / "labels.csv")
    table.assign(referable=table.pop("grade") // 2 > 0).to_csv(other / "labels.csv", index=False)
    assert list(wide(run("evaluate", model=graded, dataset_dir=other))) == ["referable"]


def test_class_folders_are_fine_tuned(run, fundus_phantoms, tmp_path, capsys):
    names = ["clear", "clear", "spots", "vessels", "vessels"]
    for row in pd.read_csv(fundus_phantoms / "labels.csv").itertuples():
        (folder := tmp_path / "site" / row.split / names[row.grade]).mkdir(parents=True, exist_ok=True)
        shutil.copy(fundus_phantoms / row.image, folder)
    model = run("train", dataset_dir=tmp_path / "site", head="fine_tune", epochs=1)
    assert list(wide(model)) == ["class=clear", "class=spots", "class=vessels"]
    np.testing.assert_allclose(wide(model).sum(axis=1), 1, atol=1e-5)
    assert "auroc" in scores(model, "class") and "qwk" not in scores(model, "class")
    (tmp_path / "site" / "test" / "spots").rename(tmp_path / "site" / "test" / "cataract")
    again = run("evaluate", model=model, dataset_dir=tmp_path / "site")
    assert "a class that the model does not know" in capsys.readouterr().out
    assert wide(again, "truth")["class=clear"].isna().sum() == wide(model, "truth")["class=spots"].sum()


def test_a_grade_that_was_not_trained_on_is_named_and_never_hidden_by_the_other_eye(run, site, capsys):
    folder = site(lambda table: table.assign(grade=table["grade"].mask(table["split"] == "train", table["grade"] % 4)))
    table = pd.read_csv(folder / "labels.csv")
    model = run("train", dataset_dir=folder, labels="grade", unit="patient")
    assert "No training image has grade=4." in capsys.readouterr().out
    assert "| Trained in | fp32 |" in (model / "docs/README.md").read_text()

    table.assign(grade=table["grade"] % 4).to_csv(folder / "labels.csv", index=False)
    model = run("train", dataset_dir=folder, labels="grade", unit="patient")
    test = table[table["split"] == "test"]
    table.loc[test.index, "grade"] = np.resize([0, 4, 1, 2], len(test))
    table.to_csv(folder / "labels.csv", index=False)
    truth = wide(run("evaluate", model=model, dataset_dir=folder), "truth", "patient")
    worse = table.groupby("patient")["grade"].max()[truth.index]
    assert set(worse) == {2, 4} and truth[worse == 4].isna().all(axis=None)
    assert (truth.loc[worse == 2, "grade=2"] == 1).all()


def test_a_patient_has_one_prediction_and_the_grade_of_the_worse_eye(graded, run, site):
    folder = site()
    model = run("train", dataset_dir=folder, labels="grade,referable", unit="patient")
    worse = pd.read_csv(folder / "labels.csv").query("split == 'test'").groupby("patient")["grade"].max()
    np.testing.assert_array_equal(wide(model, "truth", "patient")[GRADES].to_numpy().argmax(1), worse)
    expected = wide(model, index="patient")
    np.testing.assert_allclose(expected[GRADES[2:]].sum(axis=1), expected["referable"], atol=1e-5)
    assert wide(model).index[0] == "scan004.png | scan005.png"
    assert wide(model, "threshold")["referable"].iloc[0] != wide(graded, "threshold")["referable"].iloc[0]
    # A model that was trained for images is calibrated for patients too.
    for keys in ({"model": model}, {"model": graded, "unit": "patient"}):
        found = wide(run("inference", dataset_dir=folder, **keys), index="patient")
        np.testing.assert_allclose(found.loc[worse.index], expected, atol=1e-3)
    loaded = hma_monai.load_model(model)
    assert len(loaded.predict(folder)) == 80 * 6 and len(loaded.predict(folder / "scan000.png")) == 6
    with pytest.raises(InputError, match="has a known patient"):
        loaded.predict([folder / "scan000.png", folder / "scan001.png"])
    (folder / "labels.csv").write_text("image,grade\nscan000.png,nonsense\n")
    assert "patient" not in loaded.predict(folder, unit="image")


def test_a_patient_whose_eyes_differ_in_class_is_counted_and_not_scored(run, site, capsys):
    folder = site(lambda table: table.assign(finding=np.where(table.pop("grade") > 1, "spots", "pallor")))
    table = pd.read_csv(folder / "labels.csv")
    mixed = table.groupby("patient")["finding"].nunique() > 1
    truth = wide(run("train", dataset_dir=folder, labels="finding", unit="patient"), "truth", "patient")
    assert truth["finding=spots"].isna().tolist() == mixed[truth.index].tolist()
    assert f"differ in 'finding', and so are not calibrated or scored on it: {mixed.sum()}." in capsys.readouterr().out


def test_studies_are_units_and_are_named_in_predictions(run, site):
    folder = site(
        lambda table: table.assign(
            study=table["patient"] + 1000, patient=table["patient"] // 10 * 2 + (table["split"] == "test")
        )
    )
    model = run("train", dataset_dir=folder, unit="study")
    rows = pd.read_csv(model / "predictions.csv")
    assert len(rows) == rows["study"].nunique() == 24 and rows["patient"].nunique() == 8
    images = pd.read_csv(run("inference", model=model, dataset_dir=folder, unit="image") / "predictions.csv")
    ids = ["image", "patient", "study"]
    pd.testing.assert_frame_equal(images[ids], pd.read_csv(folder / "labels.csv")[ids])


def test_labels_that_hold_for_a_patient_make_that_the_unit(run, site):
    def per_patient(table):
        columns = {"left_fundus": ("image", "first"), "right_fundus": ("image", "last"), "grade": ("grade", "max")}
        return table.groupby("patient").agg(**columns, split=("split", "first")).reset_index()

    keys = {"dataset_dir": site(per_patient), "columns": {"image": ["left_fundus", "right_fundus"]}}
    rows = pd.read_csv(run("train", **keys) / "predictions.csv")
    assert len(rows) == rows["patient"].nunique() == 24
    with pytest.raises(InputError, match="for a patient's images together"):
        run("train", unit="image", **keys)


def test_every_patient_is_tested_once_by_a_fit_that_never_saw_them(run, site, fundus_phantoms_elsewhere, monkeypatch):
    folder, fits, fit = site(), [], Learner.fit
    for row in range(2, 20, 2):
        shutil.copy(folder / "scan000.png", folder / f"scan{row:03}.png")  # under other patients' ids
    monkeypatch.setattr(Learner, "fit", lambda *all, **keys: fits.append(all) or fit(*all, **keys))
    out = run("evaluate", dataset_dir=folder, cross_validate=3, ood_dirs=fundus_phantoms_elsewhere, report=True)
    rows = pd.read_csv(out / "predictions.csv", dtype={"patient": str}).query("setting == 'id'")
    assert sorted(rows["image"]) == [f"scan{row:03}.png" for row in range(160)] and len(fits) == 4
    copies = {f"scan{row:03}.png" for row in range(0, 20, 2)}
    for (learner, used, _), (_, test) in zip(fits, rows.groupby("fold"), strict=False):
        training = learner.training.manifest.select(used)
        assert set(training.patients) == set(rows["patient"]) - set(test["patient"])
        assert copies.isdisjoint(training.images) or copies.isdisjoint(test["image"])
    decided = rows[rows["abstained"].isna()]
    assert rows["threshold"].nunique() == 3 and decided.eval("positive == (probability >= threshold)").all()
    found = pd.read_csv(out / "metrics.csv").query("setting == 'id' and label == 'referable'").set_index("metric")
    assert found["value"]["sensitivity"] == pytest.approx(sk.recall_score(decided["truth"], decided["positive"]))
    assert found["value"]["ppv"] == pytest.approx(sk.precision_score(decided["truth"], decided["positive"]))
    assert found["value"]["auroc"] == pytest.approx(sk.roc_auc_score(rows["truth"], rows["logit"]))
    splits = pd.read_csv(out / "splits.csv").set_index("image")["split"]
    assert splits[rows["image"]].tolist() == [f"fold {fold:.0f}" for fold in rows["fold"]]
    assert "Each fold of site" in (out / "report.html").read_text()


def test_shuffled_labels_score_at_chance(run, site):
    """Each patient's two images are one picture with one label, so any leak of a patient would show."""
    labels = np.random.default_rng(0).permutation(np.arange(80) % 5).repeat(2)
    folder = site(lambda table: table.assign(grade=labels))
    for row in range(0, 160, 2):
        shutil.copy(folder / f"scan{row:03}.png", folder / f"scan{row + 1:03}.png")
    out = run("evaluate", dataset_dir=folder, cross_validate=4, labels="grade,referable", penalty=0.01)
    assert abs(scores(out, "grade")["qwk"]) < 0.2 and abs(scores(out, "referable")["auroc"] - 0.5) < 0.13


def test_backbones_are_compared_in_pairs_and_not_ensembled(run, tiny_backbone):
    other = tiny_backbone(1, "fundus", attention="softmax", image_size=16)
    keys = {"labels": "grade", "unit": "patient", "cross_validate": 2, "label_fractions": [0.5], "repeats": 2}
    both, alone = run("evaluate", compare=other, report=True, **keys), run("evaluate", backbone=other, **keys)
    table = pd.read_csv(both / "comparison.csv").query("label == 'grade' and setting == 'id'").set_index("metric")
    theirs = table[table["backbone"] == other.name]
    ours, expected = (scores(folder, "grade").groupby("metric").first() for folder in (both, alone))
    np.testing.assert_allclose(theirs["value"], expected[theirs.index])
    np.testing.assert_allclose(theirs["difference"], (expected - ours)[theirs.index], atol=1e-9)
    rows = pd.read_csv(both / "comparison_predictions.csv")
    np.testing.assert_allclose(rows["probability"], pd.read_csv(alone / "predictions.csv")["probability"])
    page = (both / "report.html").read_text()
    clear = theirs.loc["auroc", "difference_low"] > 0 or theirs.loc["auroc", "difference_high"] < 0
    assert f"the AUROC of {other.name} is {'clearly' if clear else 'not clearly'}" in page
    assert "These scores are cross-validated, in 2 folds." in page
    assert "Δ Kappa" in page and "Confusion matrix of grade" in page and str(other.parent) not in page
    (drawn,) = (both / "figures").glob("confusion_grade_*.svg")
    counts = [str(n) for n in pd.read_csv(both / "confusion.csv")["n"]]
    assert " ".join(counts) in " ".join(re.findall(r">(\d+)</text>", drawn.read_text()))
    assert any(other.name in path.read_text() for path in (both / "figures").glob("backbones_*.svg"))
    with pytest.raises(InputError, match="names a backbone twice"):
        run("evaluate", backbone=other, compare=other)


def test_a_sensitivity_is_refused_where_no_label_has_a_threshold(run):
    with pytest.raises(InputError, match="'sensitivity' does nothing"):
        run("train", labels="grade", sensitivity=0.95)
    with pytest.raises(InputError, match="'sensitivity' does nothing"):
        run("inference", model=run("train", labels="grade"), sensitivity=0.95)
