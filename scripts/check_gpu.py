"""Check the CUDA path on phantoms, then print the GPU's benchmark rows.

python scripts/check_gpu.py [--nobenchmarks]

With --device cpu the same checks run without a GPU, over gloo and with no benchmarks, which tests this script.
"""

import json
import subprocess
import sys
import tempfile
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

    def train(name: str, **keys: Any) -> Path:
        run_bundle(BUNDLE, ["train", "smoke"], **common | keys, output_dir=scratch / name)
        return scratch / name

    def under_torchrun(name: str) -> Path:
        configs = [str(config_path(BUNDLE, config)) for config in ("train", "smoke", "multi_gpu_train")]
        torchrun = ["torch.distributed.run", "--nproc_per_node=1", "--rdzv_backend=c10d", "--local_addr=127.0.0.1"]
        options = [f"--{key}={value}" for key, value in (common | {"output_dir": scratch / name}).items()]
        command = [*torchrun, "--rdzv_endpoint=127.0.0.1:0", "-m", "monai.bundle", "run", f"--config_file={configs}"]
        subprocess.run([sys.executable, "-m", *command, *options], check=True)
        return scratch / name

    plain = losses(train("plain"))
    train("resumed", max_steps=7)
    checks = {
        "bf16 against fp32": (train("bf16", precision="bf16"), 0.05),
        "resumed against uninterrupted": (train("resumed"), 0.002),
        "one rank under torchrun against none": (under_torchrun("torchrun"), 0.002),
    }
    if device == "cuda":
        checks["this GPU against the CPU"] = (train("cpu", device="cpu"), 0.005)
        checks["compiled against eager"] = (train("compiled", compile=True), 0.005)
        checks["CUDA graphs against eager"] = (train("graphs", compile=True, cuda_graphs=True), 0.005)
    passed = []
    for name, (folder, tolerance) in checks.items():
        gap = float((losses(folder) - plain).abs().max())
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
