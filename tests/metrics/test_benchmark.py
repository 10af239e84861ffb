import runpy
from pathlib import Path


def test_the_benchmark_runs_and_agrees_with_its_peer(capsys):
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "benchmark_metrics.py"))
    script["main"](images=200, labels=2, patients=80, peer_resamples=3)
    assert "with equal values" in capsys.readouterr().out
