import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hma_monai import InputError
from hma_monai.core.stored import read_description
from hma_monai.study.command import study
from hma_monai.study.plan import Run, in_order, plan
from hma_monai.study.settings import read_study

SMALL = {
    "seeds": [0, 1],
    "overlays": ["smoke"],
    "pretraining": {"epochs": 1, "width": 24, "depth": 1, "image_size": 32, "local_size": 16, "monitor_images": 0},
    "evaluation": {"label_fractions": [0.5], "repeats": 1, "head": "sgd", "bootstrap_resamples": 50, "report": False},
    "methods": [{"name": "baseline", "pretraining": {"attention": "softmax"}}, {"name": "hma", "title": "HMA"}],
}


def study_file(folder, **keys):
    (folder / "mine.json").write_text(json.dumps(SMALL | keys))
    return folder / "mine.json"


@pytest.fixture
def started(monkeypatch):
    """The names of the runs that get started."""
    names, start = [], Run.start
    monkeypatch.setattr(Run, "start", lambda run: (names.append(run.name), start(run)))
    return names


def test_two_methods_by_two_seeds_then_resumed_then_extended(tmp_path, started, tiny_backbone):
    out, file = tmp_path / "out", study_file(tmp_path, phantoms=90)
    study(file, out, only="hma")
    assert "Only 2 of the study&#39;s 4 evaluations" in (out / "report.html").read_text()
    study(file, out)
    assert len(started) == len(set(started)) == 8

    def mean_auroc(method, seed):
        metrics = pd.read_csv(out / "runs" / method / f"seed_{seed}" / "evaluation" / "metrics.csv")
        return metrics.query("setting == 'id' and label == 'mean' and metric == 'auroc'")["value"].item()

    scores = np.array([[mean_auroc(method, seed) for seed in (0, 1)] for method in ("baseline", "hma")])
    table = pd.read_csv(out / "tables" / "6.1_id_auroc.csv")
    assert list(table["method"]) == ["baseline", "HMA"]
    np.testing.assert_allclose(table[["Mean AUROC", "Mean AUROC sd"]].T, [scores.mean(1), scores.std(1, ddof=1)])
    assert table["Mean AUROC sd"].all()
    assert table["Mean AUROC difference"][1] == pytest.approx(np.diff(scores.mean(1)).item())
    for method, attention in (("baseline", "softmax"), ("hma", "hma")):
        stored = read_description(out / "runs" / method / "seed_1" / "pretraining")
        assert stored["spec"]["architecture"]["attention"] == attention

    started.clear()
    fixed = str(tiny_backbone(width=24, depth=1, heads=3, patch_size=16))
    more = [
        {"name": "both", "ensemble": {"baseline": [0], "hma": [1]}},
        {"name": "fixed", "backbone": fixed, "seeds": [0]},
        {"name": "warm", "transfer": True, "seeds": [0], "pretraining": {"init_weights": fixed, "max_steps": 0}},
    ]
    study(study_file(tmp_path, phantoms=90, methods=SMALL["methods"] + more), out)
    assert [name.split()[2] for name in started if name.startswith("evaluation")] == ["fixed,", "warm,", "both,"]
    assert sorted(path.name[:3] + path.suffix for path in (out / "tables").iterdir()) == [
        f"6.{number}{suffix}" for number in range(1, 7) for suffix in (".csv", ".md", ".tex")
    ]
    assert list(pd.read_csv(out / "tables" / "6.1_id_auroc.csv")["method"]) == ["baseline", "HMA", "both", "fixed"]
    assert list(pd.read_csv(out / "tables" / "6.5_transfer_auroc.csv")["baseline"]) == ["baseline"]
    errors = pd.read_csv(out / "error_detection.csv").query("method == 'hma'")
    assert len(errors) == 4 and errors["entropy"].between(0, 1).all()
    assert "HMA" in (out / "figures" / "radar.svg").read_text()
    assert "synthetic" in (out / "report.html").read_text()

    # Changed keys neither pass for finished nor overwrite anything.
    before = mean_auroc("hma", 0)
    with pytest.raises(InputError, match=r"(?s)evaluation of hma, seed 0 stopped.*different run.*repeats"):
        study(study_file(tmp_path, phantoms=90), out, only="hma", seeds=0, evaluation={"repeats": 2})
    assert mean_auroc("hma", 0) == before


def test_a_run_that_diverges_does_not_hold_up_the_others(tmp_path, fundus_phantoms, fundus_phantoms_elsewhere):
    methods = [{"name": "wild", "pretraining": {"learning_rate": 1e30}}, {"name": "tame"}]
    file = study_file(tmp_path, methods=methods, modality="fundus", seeds=[0])
    with pytest.raises(InputError, match=r"pretraining of wild, seed 0 stopped.*NaN"):
        study(file, tmp_path / "out", dataset_dir=fundus_phantoms, ood_dirs=fundus_phantoms_elsewhere)
    for name in ("6.7_id", "6.8_ood", "6.9_semi_supervised"):
        assert list(pd.read_csv(tmp_path / "out" / "tables" / f"{name}.csv")["method"]) == ["tame"]


def test_under_torchrun(tmp_path):
    file = study_file(tmp_path, phantoms=60, seeds=[0])
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2", "--no-python"]
    command = [Path(sys.executable).with_name("hma-monai"), "study", file, "--output_dir", tmp_path / "out"]
    done = subprocess.run([*launch, *command, "--device", "cpu"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("over 2 × cpu") == 2
    assert done.stdout.count("All tables and charts") == 1
    assert len(pd.read_csv(tmp_path / "out" / "tables" / "6.1_id_auroc.csv")) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"seed": 1}, "mine.json: Unknown key 'seed'. Did you mean 'seeds'"),
        ({"seeds": [1, 1]}, "each seed may occur once"),
        ({"methods": []}, "needs a list of methods"),
        ({"methods": [{"name": "../up"}]}, "'name' cannot be '../up'"),
        ({"methods": [{"name": "a"}, {"name": "a"}]}, "Two methods are called 'a'"),
        ({"methods": [{"name": "a", "attention": "hma"}]}, "method a: Unknown key 'attention'"),
        ({"methods": [{"name": "a"}, {"name": "b", "pretraining": {"epoch": 2}}]}, "of b, seed 0: Unknown key 'epoch'"),
        ({"methods": [{"name": "a"}, {"name": "b", "evaluation": {"head": "x"}}]}, "evaluation of b.*'head' cannot"),
        ({"methods": [{"name": "a", "overlays": ["smok"]}]}, "Did you mean 'smoke'"),
        ({"methods": [{"name": "a", "pretraining": {"split_seed": 1}}]}, "the same for all runs"),
        ({"methods": [{"name": "a", "transfer": True}]}, "needs 'init_weights'"),
        ({"methods": [{"name": "a", "backbone": "b", "overlays": ["smoke"]}]}, "only one of"),
        ({"methods": [{"name": "a", "ensemble": {"a": [0, 1]}}]}, "cannot be in an ensemble"),
        ({"methods": [{"name": "a"}, {"name": "b", "backbone": "gone.pt"}]}, "no file or folder gone.pt"),
        ({"baseline": "basline"}, "Did you mean 'baseline'"),
        ({"dataset_dir": None}, "add --dataset_dir"),
        ({"ood_dirs": ["gone"]}, "gone"),
        ({"evaluation": {"labels": ["Edemma"]}}, "Edema"),
    ],
)
def test_a_mistake_is_found_before_the_first_run(tmp_path, chest_phantoms, started, keys, message):
    with pytest.raises(InputError, match=message):
        study(study_file(tmp_path, **{"dataset_dir": str(chest_phantoms), "seeds": [0]} | keys), tmp_path / "out")
    assert not started


def test_another_runs_report_is_not_overwritten(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match=r"already holds report\.html"):
        study("phantoms", tmp_path)


def test_the_dry_run_lists_the_runs_and_writes_nothing(tmp_path, capsys):
    study("phantoms", tmp_path / "out", dry_run=True)
    lines = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"pretraining +baseline +seed 0 +smoke attention=softmax epochs=\d+", lines[0])
    assert "backbone=baseline/seed_0+baseline/seed_1" in lines[-2]
    assert lines[-1] == "6 pretraining runs and 7 evaluations."
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "methods", "epochs"), [("chexpert", 28, {100, 300}), ("eyepacs", 13, {300, 800, 2400})]
)
def test_the_shipped_grids_follow_the_thesis(name, methods, epochs):
    evaluations = plan(read_study(name, {"seeds": 0}))
    assert len(evaluations) == methods
    assert {(run.settings.head, run.settings.epochs, run.settings.calibrate) for run in evaluations} == {
        ("sgd", 10, False)
    }
    pretrainings = [run for run in in_order(evaluations) if run.stage == "pretraining"]
    assert {run.settings.epochs for run in pretrainings} == epochs
    transfers = [run for run in pretrainings if run.method.transfer]
    assert transfers
    for run in transfers:
        baseline = next(other for other in pretrainings if other.method.name == (run.method.baseline or "baseline"))
        ours, theirs = run.settings.model_dump(), baseline.settings.model_dump()
        assert {key for key in ours if ours[key] != theirs[key]} == {"init_weights", "output_dir"}
        assert ours["attention"] == "softmax"


@pytest.mark.parametrize("name", ["small_chest", "small_fundus"])
def test_the_small_studies_differ_from_their_baseline_only_in_attention(name):
    runs = [run for run in in_order(plan(read_study(name, {}))) if run.stage == "pretraining"]
    trained = [run.settings for run in runs if run.method.name not in ("random", "transfer")]
    assert len({settings.attention for settings in trained}) == 6
    assert len({settings.model_dump_json(exclude={"attention", "seed", "output_dir"}) for settings in trained}) == 1


@pytest.mark.parametrize(("name", "key"), [("vit_s_chest", "head_masks"), ("vit_s_fundus", "attention")])
def test_the_vit_s_studies_differ_from_their_baseline_only_in_the_masks(name, key):
    runs = in_order(plan(read_study(name, {"seeds": 0})))
    ours, theirs = (
        next(r for r in runs if r.method.name == name).settings.model_dump() for name in ("hma", "baseline")
    )
    assert {name for name in ours if ours[name] != theirs[name]} == {key, "output_dir"}


def test_the_documented_study_file_is_valid(tmp_path, capsys):
    page = (Path(__file__).parents[2] / "docs" / "studies.md").read_text(encoding="utf-8")
    (tmp_path / "mine.json").write_text(re.search(r"```json(.*?)```", page, re.DOTALL)[1])
    study(tmp_path / "mine.json", dry_run=True, seeds=(0, 1), pretraining={"epochs": 20})
    lines = capsys.readouterr().out.splitlines()
    assert "small_data attention=softmax epochs=20" in lines[0]
    assert lines[-1] == "9 pretraining runs and 11 evaluations."


def test_grades_per_patient_are_compared_by_kappa(tmp_path, fundus_phantoms, tiny_backbone):
    methods = [{"name": name, "backbone": str(tiny_backbone(seed, "fundus"))} for seed, name in enumerate("ab")]
    keys = SMALL["evaluation"] | {"labels": "grade", "unit": "patient", "label_fractions": [], "head": "linear"}
    file = study_file(tmp_path, modality="fundus", seeds=[0], methods=methods, evaluation=keys)
    study(file, tmp_path / "out", dataset_dir=fundus_phantoms)
    runs = [pd.read_csv(tmp_path / "out/runs" / name / "seed_0/evaluation/metrics.csv") for name in "ab"]
    kappas = [run.query("label == 'grade' and metric == 'qwk'")["value"].item() for run in runs]
    table = pd.read_csv(tmp_path / "out/tables/6.7_id.csv")
    assert [*table["Kappa"], table["Kappa difference"][1]] == pytest.approx([*kappas, kappas[1] - kappas[0]])
