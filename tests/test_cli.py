import re
import sys

import pandas as pd
import pytest

from hma_monai import InputError, __version__, run_bundle
from hma_monai.classifier.model import BUNDLES as CLASSIFIERS
from hma_monai.cli import COMMANDS, main
from hma_monai.core.bundles import BUNDLES
from hma_monai.data.phantoms import write_phantoms
from hma_monai.demo import PRETRAINING
from hma_monai.reporting.wording import signed


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hma-monai", *map(str, arguments)])
        main()
        return capsys.readouterr().out

    return run


def test_help_lists_every_command(command):
    assert all(f"\n  {name} " in command() for name in COMMANDS)


def test_version(command):
    assert command("--version") == f"{__version__}\n"


def test_bundles_prints_where_they_are(command):
    assert command("bundles") == f"{BUNDLES}\n"


@pytest.mark.parametrize(("arguments", "nearest"), [(["dmeo"], "demo"), (["demo", "--epoch", "1"], "epochs")])
def test_a_slip_is_refused_before_any_work(command, arguments, nearest):
    with pytest.raises(InputError, match=f"Did you mean '{nearest}'"):
        command(*arguments)


def test_the_demo_learns_both_tasks_and_says_that_its_data_are_synthetic(command, tmp_path):
    printed = command("demo", "--output_dir", tmp_path, "--images", 240, "--epochs", 1)
    assert "synthetic" in printed.splitlines()[0]
    for modality in ("chest_xray", "fundus"):
        metrics = pd.read_csv(tmp_path / modality / "evaluation" / "metrics.csv")
        auroc = metrics.query("metric == 'auroc' and label == 'mean'").groupby("setting").value.max()
        assert set(auroc.index) == {"id", "ood", "semi_supervised"}
        assert auroc["id"] > 0.75
        assert f"{auroc['id']:.3f}" in printed
        assert "synthetic phantoms" in (tmp_path / modality / "evaluation" / "report.html").read_text()
        assert str(tmp_path / modality / "evaluation" / "report.html") in printed
        adapted = pd.read_csv(tmp_path / modality / "adapted" / "adaptation.csv").query("label == 'mean'")
        scores = adapted.pivot_table("value", "model", "metric")
        assert scores["nll"]["after"] < scores["nll"]["before"] < 2 and scores["abstained"]["after"] < 0.15
        compared = pd.read_csv(tmp_path / modality / "evaluation" / "comparison.csv")
        both = compared.query("metric == 'auroc' and label == 'mean' and label_fraction == 0.01")
        before, after = both.set_index("backbone").value[["random_start", "backbone"]]
        assert re.search(
            rf"1% of training labels +{before:.3f} +{after:.3f} +{re.escape(signed(after - before))} ", printed
        )


@pytest.mark.parametrize(("modality", "seed"), [("chest_xray", 1), ("fundus", 2)])
def test_the_demos_pretraining_beats_its_random_start(modality, seed, tmp_path):
    common = dict(dataset_dir=write_phantoms(tmp_path / "home", modality, images=1000), seed=seed)
    start, backbone, evaluation = (tmp_path / name for name in ("start", "backbone", "evaluation"))
    run_bundle(*PRETRAINING, **common, output_dir=start, modality=modality, monitor_images=0, max_steps=0)
    run_bundle(*PRETRAINING, **common, output_dir=backbone, modality=modality, monitor_images=0, epochs=10)
    few = dict(label_fractions=0.01, report=False, bootstrap_resamples=100)
    run_bundle(
        CLASSIFIERS[modality], "evaluate", **common, **few, output_dir=evaluation, backbone=start, compare=backbone
    )
    gain = pd.read_csv(evaluation / "comparison.csv").query("metric == 'auroc' and label == 'mean'").iloc[-1]
    assert (gain["backbone"], gain["label_fraction"]) == ("backbone", 0.01)
    assert gain["difference_low"] > 0.01
    last = pd.read_json(backbone / "log.jsonl", lines=True).iloc[-1]
    assert last["batch_entropy"] - last["teacher_entropy"] > 0.3  # the teacher's output depends on the image
