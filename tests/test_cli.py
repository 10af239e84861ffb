import sys

import pandas as pd
import pytest

from hma_monai import InputError, __version__
from hma_monai.cli import COMMANDS, main
from hma_monai.core.bundles import BUNDLES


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
