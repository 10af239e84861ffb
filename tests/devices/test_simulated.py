"""The CUDA and mps branches, without either device."""

import json
import subprocess
import sys
from pathlib import Path

import check_gpu
import pytest
import torch

HERE = Path(__file__).parent


def test_every_job_keeps_to_one_device_and_agrees_with_the_cpu(tiny_encoder, tmp_path):
    subprocess.run([sys.executable, HERE / "check_simulated.py", tmp_path, tiny_encoder()], check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert [(card, *row) for card, result in results.items() for row in result["rows"] if row[1] != "ok"] == []
    assert {card: len(result["rows"]) for card, result in results.items()} == {"bf16": 27, "fp16": 5, "mps": 8}
    assert {card: result["products"] for card, result in results.items()} == {
        "bf16": ["torch.bfloat16", "torch.float32"],
        "fp16": ["torch.float16", "torch.float32"],
        "mps": ["torch.float32"],
    }


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("cuda", lambda there: there + torch.ones(2)),
        ("cuda", lambda there: torch.cat([there[:1] * 2, torch.ones(2)])),
        ("cuda", lambda there: torch.nn.Linear(2, 2)(there)),
        ("cuda", lambda there: torch.nn.Linear(2, 2).to(there.device)(there.cpu())),
        ("cuda", lambda there: torch.ones(2)[there.long()]),
        ("cuda", lambda there: torch.zeros(()).add_(there.sum())),
        ("cuda", lambda there: there.numpy()),
        ("cuda", lambda there: torch.rand(2, device=there.device, generator=torch.Generator())),
        ("mps", lambda there: there.double()),
    ],
)
def test_the_simulation_refuses_what_a_gpu_refuses(kind, mistake, monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    from simulated_gpu import SimulatedGpu

    with SimulatedGpu(kind):
        there = torch.ones(2).to(kind)
        assert there.device.type == kind and (there * torch.tensor(2))[torch.tensor([1])].cpu().numpy() == 2
        with pytest.raises((RuntimeError, TypeError), match=kind):
            mistake(there)


def test_check_gpu_ends_in_a_table(capsys):
    check_gpu.main("cpu", only="resumed|inference, fp32")
    *_, machine, checks = capsys.readouterr().out.split("\n\n")
    assert "| driver |" in machine and f"| torch | {torch.__version__}" in machine
    assert checks.splitlines()[2:] == [
        "| pretraining resumed, auto | ok | 0.0e+00 | 0.005 |",
        "| inference, fp32 | ok | 0.0e+00 | 0.005 |",
    ]


def test_check_gpu_reports_each_failure_and_goes_on(capsys, monkeypatch):
    answers = iter([1.0, 1.5, torch.nan, 1.0])
    checks = [
        check_gpu.Check("broken", lambda jobs, **keys: 1 / 0, 0.1),
        *(check_gpu.Check(name, lambda jobs, **keys: next(answers), 0.1) for name in ("far", "NaN")),
    ]
    monkeypatch.setattr(check_gpu, "checks_for", lambda device: checks)
    with pytest.raises(SystemExit, match="1"):
        check_gpu.main("cpu")
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "| broken | FAILED: ZeroDivisionError: division by zero |  |  |",
        "| far | FAILED | 5.0e-01 | 0.1 |",
        "| NaN | FAILED | nan | 0.1 |",
    ]
    with pytest.raises(SystemExit, match="1"):
        check_gpu.main("cuda:99")
    assert "| finding the device | FAILED: InputError" in capsys.readouterr().out
