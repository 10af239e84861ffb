"""Check the CUDA path on phantoms, then print the GPU's benchmark rows.

python scripts/check_gpu.py [--nobenchmarks]

With --device cpu the same checks run without a GPU, over gloo and with no benchmarks, which tests this script.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import benchmark
import fire
import torch

from hma_monai.core.bundles import config_path, run_bundle
from hma_monai.data.phantoms import write_phantoms

BUNDLE = "hma_dino_pretraining"


def losses(folder: Path) -> torch.Tensor:
    return torch.tensor([json.loads(line)["loss"] for line in (folder / "log.jsonl").read_text().splitlines()])


def run_checks(scratch: Path, device: str) -> bool:
    """Each check is a short run whose losses, epoch by epoch, must stay near those of a plain fp32 run."""
    common = {"dataset_dir": write_phantoms(scratch / "phantoms", "chest_xray", images=120, size=64), "device": device}
    common |= {"cache_dir": scratch / "cache", "epochs": 3, "batch_size": 16, "micro_batch_size": 8, "depth": 2}
    common |= {"precision": "fp32", "compile": False, "mask_probability": 0.7, "monitor_images": 32}
    if device == "cuda":
        common["prototypes"] = 131072  # more than one of DistributedDataParallel's buckets, where it splits the graph

    def train(name: str, **keys: Any) -> Path:
        run_bundle(BUNDLE, ["train", "smoke"], **common | keys, output_dir=scratch / name)
        return scratch / name

    def resume(name: str) -> Path:
        train(name, max_steps=7)
        return train(name)

    def under_torchrun(name: str, ranks: int, **keys: Any) -> Path:
        configs = [str(config_path(BUNDLE, config)) for config in ("train", "smoke", "multi_gpu_train")]
        torchrun = [
            "torch.distributed.run",
            f"--nproc_per_node={ranks}",
            "--rdzv_backend=c10d",
            "--local_addr=127.0.0.1",
        ]
        options = [f"--{key}={value}" for key, value in (common | keys | {"output_dir": scratch / name}).items()]
        command = [*torchrun, "--rdzv_endpoint=127.0.0.1:0", "-m", "monai.bundle", "run", f"--config_file={configs}"]
        subprocess.run([sys.executable, "-m", *command, *options], check=True)
        return scratch / name

    checks: dict[str, tuple[Callable[[str], Path], float]] = {
        "bf16 against fp32": (partial(train, precision="bf16"), 0.05),
        "resumed against uninterrupted": (resume, 0.002),
        "one rank under torchrun against none": (partial(under_torchrun, ranks=1), 0.002),
    }
    if device == "cuda":
        ranks = min(2, torch.cuda.device_count())
        checks |= {
            "the CPU against this GPU": (partial(train, device="cpu"), 0.005),
            "compiled against eager": (partial(train, compile=True), 0.005),
            "CUDA graphs against eager": (partial(train, compile=True, cuda_graphs=True), 0.005),
            "the defaults under torchrun": (partial(under_torchrun, ranks=ranks, compile=True, precision="auto"), 0.05),
        }
    plain, passed = losses(train("plain")), []
    references = dict.fromkeys(checks, plain)
    if device == "cuda":
        contrasted = partial(train, contrast_weight=5, contrast_group=8)
        name = "compiled bf16 against eager fp32 with the contrastive term"
        checks[name] = partial(contrasted, compile=True, precision="bf16"), 0.05
        references[name] = losses(contrasted("contrasted"))
    for name, (check, tolerance) in checks.items():
        gap = float((losses(check(name.replace(" ", "_"))) - references[name]).abs().max())
        passed.append(gap <= tolerance)
        print(f"{'ok' if passed[-1] else 'FAILED':7}{name}: losses differ by {gap:.1e}, of {tolerance} allowed")
    return all(passed)


def main(device: str = "cuda", benchmarks: bool = True) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if not run_checks(Path(scratch), device):
            sys.exit(1)
    if benchmarks and device == "cuda":
        for source in benchmark.SOURCES:
            benchmark.main(source, device=device, rounds=1 if source == "fundus" else 3)


if __name__ == "__main__":
    fire.Fire(main)
