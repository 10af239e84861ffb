import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from hma_monai.core.files import write_csv
from hma_monai.metrics.prediction_rows import prediction_table
from hma_monai.metrics.predictions import Predictions, Provenance
from hma_monai.metrics.settings import MetricSettings
from hma_monai.reporting.console import headline
from hma_monai.reporting.evaluation import EVALUATION_FILES, write_evaluation
from hma_monai.reporting.resamples import read_resamples
from hma_monai.reporting.wording import MAIN_METRICS

LABELS = ("Edema", "<b>Mass</b> & $x_{1$", "=1+1", "胸水")
SETTINGS = MetricSettings(bootstrap_resamples=50)
ABOUT = Provenance(
    title="Chest <i>X-rays</i>",
    facts={"Head": "linear probe"},
    weights={"Backbone": "ab" * 32},
    notes=("Calibration was skipped.",),
    settings={"dataset_dir": Path("/home/secret/nih"), "backbone": ("/home/secret/run",), "seed": 0},
)


def predictions(labels=LABELS, images=90, noise=0, **fields):
    """With every optional output. The last of several labels has no positive image."""
    shape = (images, len(labels))
    truth = np.random.default_rng(0).integers(2, size=shape) * (np.arange(len(labels)) != max(len(labels) - 1, 1))
    rng = np.random.default_rng([1, noise])
    logits = (2 * truth - 1 + rng.normal(0, 1.5, shape)).astype(np.float32)
    outputs = {
        "images": np.array([f"secret_{row}.png" for row in range(images)]),
        "patients": np.array([f"secret{row // 2}" for row in range(images)]),
        "dataset": "home",
        "logits": logits,
        "truth": truth.astype(np.float32),
        "groups": {"sex": np.resize(["female", "female", "male", "male"], images)},
        "thresholds": np.full(len(labels), 0.3),
        "conformal_sets": np.stack([logits < 1, logits > -1], -1),
        "novelty": rng.random(images),
        "novel": rng.random(images) < 0.2,
    } | {f"{kind}_uncertainty": rng.random(shape) for kind in ("total", "data", "model")}
    return Predictions(labels=tuple(labels), **outputs | fields)


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluation")
    results = [predictions(), predictions(LABELS[:1], 40, setting="ood", dataset="<site>")]
    results += [predictions(noise=1 + n, repeat=n, setting="semi_supervised", label_fraction=0.1) for n in range(2)]
    results.append(predictions(noise=3, setting="transfer"))
    return folder, write_evaluation(folder, results, ABOUT, SETTINGS)


def test_the_files_and_their_public_columns(evaluation):
    folder, returned = evaluation
    of_other_runs = {"classes.csv", "confusion.csv", "folds.csv", "comparison.csv", "comparison_predictions.csv"}
    assert {path.name for path in folder.iterdir()} == set(EVALUATION_FILES) - {"mistakes.html"} - of_other_runs
    header = "setting,dataset,label_fraction,label,metric,value,ci_low,ci_high,n_images,"
    text = (folder / "metrics.csv").read_text()
    assert text.startswith(header)
    assert "id,home,1.0,胸水,auroc,,,,90," in text
    metrics, rows = (pd.read_csv(folder / name) for name in ("metrics.csv", "predictions.csv"))
    np.testing.assert_allclose(metrics["value"], returned["value"])
    assert not metrics.duplicated(["setting", "dataset", "label_fraction", "label", "metric"]).any()
    assert list(rows.columns[:3]) == ["image", "label", "probability"]
    assert len(rows.drop_duplicates(["setting", "dataset", "label_fraction", "image", "label"])) == len(rows) == 1120
    assert "'=1+1" in set(rows["label"]) & set(metrics["label"])


def test_the_metrics_can_be_recomputed_from_the_predictions(evaluation):
    folder, metrics = evaluation
    first, later = (pd.read_csv(folder / name) for name in ("predictions.csv", "repeat_predictions.csv"))
    key = ["setting", "dataset", "label_fraction", "image", "label"]
    rows = pd.concat([first, later.merge(first[[*key, "truth"]], on=key)]).query("label == 'Edema'")
    single = rows.groupby(["setting", "repeat"]).apply(lambda part: roc_auc_score(part["truth"], part["probability"]))
    reported = metrics.query("label == 'Edema' and metric == 'auroc'").set_index("setting")["value"]
    assert single.groupby("setting").mean().to_dict() == pytest.approx(reported.to_dict())
    sensitivity = metrics.query("label == 'Edema' and metric == 'sensitivity' and setting == 'id'")["value"].item()
    assert rows.query("setting == 'id' and truth == 1")["positive"].mean() == pytest.approx(sensitivity)


def test_the_resamples_give_back_the_intervals(evaluation):
    folder, metrics = evaluation
    stored = read_resamples(folder)
    assert list(stored["label"]) == list(metrics["label"])
    np.testing.assert_allclose([one.interval()[1] for one in stored["estimate"]], metrics["ci_high"], atol=1e-6)
    pairings = stored.groupby("setting")["pairing"].first()
    assert pairings["id"] == pairings["transfer"] != pairings["ood"]


def test_what_may_be_shared_names_no_image_patient_or_folder(evaluation):
    folder, _ = evaluation
    for path in folder.rglob("*.*"):
        assert (b"secret" in path.read_bytes()) == path.name.endswith("predictions.csv"), path.name


def test_figures_show_labels_as_they_were_written(evaluation):
    figures = evaluation[0] / "figures"
    names = ["edema", "b_mass_b_x__1", "1_1"]
    expected = {f"{kind}_{name}" for kind in ("roc", "reliability") for name in names}
    expected |= {f"referral_{name}" for name in ("auroc", "accuracy", "nll")}
    assert {path.stem for path in figures.iterdir()} == expected | {f"label_efficiency_{m}" for m in MAIN_METRICS}
    for label, name in zip(LABELS, names, strict=False):
        assert label in {text.strip() for text in ElementTree.parse(figures / f"roc_{name}.svg").getroot().itertext()}


def test_the_report_renders_in_a_browser(evaluation, browser):
    folder, metrics = evaluation
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    requests, messages = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.goto((folder / "report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert not messages
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 300)") == [True] * 12
    overflowing = "[...document.querySelectorAll('html, .scroll')].filter(box => box.scrollWidth > box.clientWidth)"
    assert page.evaluate(f"{overflowing}.length") == 0
    assert page.locator("b, i, script").count() == 0
    assert page.inner_text("h1") == ABOUT.title
    mean = metrics.query("setting == 'id' and label == 'mean' and metric == 'auroc'").iloc[0]
    cell = page.locator("tbody tr").first.locator("td").nth(1).inner_text()
    assert cell.split("\n") == [f"{mean.value:.3f}", f"{mean.ci_low:.3f}–{mean.ci_high:.3f}", "3 of 4 labels"]
    text = page.inner_text("body")
    assert all(part in text for part in (LABELS[1], "undefined", "ab" * 32, "15 bins", ABOUT.notes[0], "Coverage"))
    share = predictions().truth.mean(0)
    assert f"accuracy of {np.maximum(share, 1 - share).mean():.3f} on home" in text
    assert "90 †" in text
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fitted", [True, False])
def test_a_report_of_one_label_and_no_optional_output(tmp_path, fitted):
    full = predictions(["referable"], 6)
    logits = full.logits if fitted else np.full((6, 1), np.nan)
    bare = Predictions(labels=full.labels, images=full.images, logits=logits, truth=full.truth, dataset="home")
    write_evaluation(tmp_path, [bare], Provenance(title="Fundus"), SETTINGS)
    page = (tmp_path / "report.html").read_text()
    assert re.findall("<h2>(.*)</h2>", page) == [
        "Verdict", "Summary", *["ROC curves"] * fitted, "Operating thresholds", "Calibration", "Referral",
        "Definitions", "How this was made",
    ]  # fmt: skip
    assert not re.search(r"\bnan\b", re.sub('src=".*?"', "", page))


def test_the_report_can_be_turned_off(tmp_path):
    write_evaluation(tmp_path, [predictions()], ABOUT, SETTINGS.model_copy(update={"report": False}))
    assert (tmp_path / "metrics.csv").exists()
    assert not (tmp_path / "report.html").exists()


def test_the_headline(evaluation):
    _, metrics = evaluation
    titles, first, *others = headline(metrics).splitlines()
    assert titles.split() == ["AUROC", "ECE", "NLL", "Abstained"]
    assert re.match(r"home +0\.\d{3} \(0\.\d{3}–0\.\d{3}, 3 of 4 labels\) ", first)
    assert len(others) == 3


def test_inference_keeps_probability_threshold_and_uncertainty_apart(tmp_path):
    result = predictions(["a", "b"], 2, truth=None, patients=None, novel=np.array([True, False]))
    sets = np.array([[[True, True], [True, True]], [[True, False], [True, True]]])
    result = replace(result, logits=np.array([[0, np.nan], [-2, np.nan]]), conformal_sets=sets)
    write_csv(tmp_path / "p.csv", prediction_table(result))
    table = pd.read_csv(tmp_path / "p.csv", keep_default_na=False, dtype=str)
    assert table[["image", "label", "threshold", "positive", "conformal_set", "novel"]].to_numpy().tolist() == [
        ["secret_0.png", "a", "0.3", "1", "either", "1"],
        ["secret_0.png", "b", "0.3", "", "", "1"],
        ["secret_1.png", "a", "0.3", "0", "negative", "0"],
        ["secret_1.png", "b", "0.3", "", "", "0"],
    ]
    assert list(table["probability"][:2]) == ["0.5", ""]
    np.testing.assert_allclose(table["model_uncertainty"].astype(float), result.model_uncertainty.ravel())
