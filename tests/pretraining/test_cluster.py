"""The documented commands in real processes: signals, kills, a full disk, and two ranks under torchrun."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hma_monai import InputError, load_backbone
from hma_monai.core.bundles import config_path

FAULT_STEP = 8  # in the second epoch


@pytest.fixture
def launch(tiny_keys, run, tmp_path):
    """Runs the command to its end. That needs every rank to have exited, as they hold its output open."""

    def command(fault=None, ranks=1, on_rank=0, **keys):
        configs = [config_path("hma_dino_pretraining", name) for name in ["train", "multi_gpu_train"][:ranks]]
        handler = {"_target_": "faults.Fault", "kind": fault, "step": FAULT_STEP, "on_rank": on_rank}
        configs.append(tmp_path / "fault.json")
        configs[-1].write_text(json.dumps({"+train#handlers": [handler] if fault else []}))
        torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", str(ranks), "--rdzv_backend", "c10d"]
        torchrun += ["--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1"]
        options = tiny_keys | {"output_dir": run.folder, "checkpoint_minutes": 0} | keys
        return subprocess.run(
            [sys.executable, *(torchrun if ranks > 1 else []), "-m", "monai.bundle", "run", "training"]
            + ["--config_file", str([str(path) for path in configs])]
            + [f"--{key}={value}" for key, value in options.items()],
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parent), "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            timeout=300,
        )

    return command


@pytest.mark.parametrize("fault", ["sigkill", "sigkill_during_save"])
def test_a_killed_run_continues_to_the_same_bits(launch, pretrain, run, reference, fault):
    assert launch(fault).returncode == -signal.SIGKILL
    assert run.checkpoint["progress"]["step"] == FAULT_STEP - 1
    pretrain(run.folder).assert_equals(reference)
    assert not list(run.folder.glob(".partial*"))


@pytest.mark.parametrize(("fault", "status"), [("sigterm", 143), ("ctrl_c", 130)])
def test_a_signal_saves_first(pretrain, run, reference, monkeypatch, fault, status):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    handlers = json.loads(config_path("hma_dino_pretraining", "train").read_text())["train"]["handlers"]
    handlers.append({"_target_": "faults.Fault", "kind": fault, "step": FAULT_STEP})
    before = signal.getsignal(signal.SIGINT)
    pretrain(run.folder, max_steps=1)
    with pytest.raises(SystemExit, match=str(status)):
        pretrain(run.folder, **{"train#handlers": handlers})
    assert signal.getsignal(signal.SIGINT) == before
    with pytest.raises(InputError, match="has not finished"):  # the first step's weights are no longer on offer
        load_backbone(run.folder)
    assert run.checkpoint["progress"]["step"] == FAULT_STEP - 1
    pretrain(run.folder).assert_equals(reference)


def test_a_mistyped_key_is_one_line_without_a_traceback(launch):
    result = launch(epoch=3)
    assert result.returncode == 1
    assert result.stderr.endswith("error: Unknown key 'epoch'. Did you mean 'epochs'?\n")
    assert "Traceback" not in result.stderr


def test_two_ranks_with_uneven_shares_match_one_process_and_synchronise_once_a_step(launch, pretrain, run):
    pretrain(run.folder, batch_size=31, max_steps=2)  # begun on one rank
    result = launch("count_synchronisations", ranks=2, batch_size=31, micro_batch_size=5)
    assert result.returncode == 0, result.stderr
    run.assert_equals(pretrain(batch_size=31), tolerance=2e-4)
    assert result.stdout.count("synchronised") == run.log[-1]["step"] - FAULT_STEP + 1


@pytest.mark.parametrize(
    ("fault", "on_rank", "saved", "message"),
    [
        ("sigkill", 1, FAULT_STEP - 1, "SIGKILL"),
        ("sigterm", 1, FAULT_STEP, "Run the same command to continue"),
        ("nan", 1, FAULT_STEP - 1, "NaN"),
        ("full_disk", 0, FAULT_STEP - 1, "disk is full"),
    ],
)
def test_trouble_on_one_rank_ends_all_and_leaves_a_checkpoint(
    launch, pretrain, run, reference, fault, on_rank, saved, message
):
    result = launch(fault, ranks=2, on_rank=on_rank)
    assert result.returncode != 0
    assert message in result.stdout + result.stderr
    assert run.checkpoint["progress"]["step"] == saved
    pretrain(run.folder).assert_equals(reference, tolerance=2e-4)


def test_two_ranks_share_whole_groups_of_the_contrastive_term(launch, pretrain, run):
    keys = {"contrast_weight": 5, "contrast_group": 8, "batch_size": 24, "learning_rate": 0.002, "epochs": 2}
    result = launch(ranks=2, **keys)
    assert result.returncode == 0, result.stderr
    run.assert_equals(pretrain(**keys), tolerance=5e-4)
