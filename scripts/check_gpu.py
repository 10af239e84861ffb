"""Check pretraining, classifiers and inference on this machine's GPU, and print a table to paste into a report.

python scripts/check_gpu.py [--device cuda] [--only REGEX] [--nobenchmarks]

The images are phantoms, and nothing is downloaded. With --device cpu the checks run without a GPU.
"""

import platform
import re
import sys
import tempfile
import traceback
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import fire
import torch
from gpu_checks import Check, Jobs, checks_for

import hma_monai
from hma_monai.core.devices import installed_cards, usable_device


class Row(NamedTuple):
    check: str
    result: str
    difference: str = ""
    allowed: str = ""


def run_checks(checks: Iterable[Check], jobs: Jobs, device: str) -> list[Row]:
    rows = []
    for check in checks:
        print(f"\n== {check.name}", flush=True)
        try:
            difference = check.difference(jobs, device)
        except Exception as error:  # the other checks still tell something
            traceback.print_exc()
            rows.append(Row(check.name, _failure(error)))
        else:
            result = "ok" if difference <= check.tolerance else "FAILED"
            rows.append(Row(check.name, result, f"{difference:.1e}", str(check.tolerance)))
    return rows


def _failure(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, hma_monai.InputError):  # MONAI wraps it
        error = error.__cause__
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:300]}"


def machine(device: torch.device | None) -> list[tuple[str, str]]:
    cards = installed_cards()
    facts = {
        "cards": ", ".join(card.name for card in cards) or "none listed by nvidia-smi",
        "driver": cards[0].driver if cards else "none",
        "device": str(device or "none"),
    }
    if device and device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        gigabytes, bf16 = torch.cuda.mem_get_info(device)[1] / 1e9, torch.cuda.is_bf16_supported(False)
        facts["device"] += f": {torch.cuda.get_device_name(device)}, compute capability {major}.{minor}"
        facts["device"] += f", {gigabytes:.0f} GB, {'with' if bf16 else 'without'} bf16"
    facts["system"] = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    facts["torch"] = f"{torch.__version__}, CUDA {torch.version.cuda}"
    return [
        *facts.items(),
        *((name, version(name)) for name in ("monai", "timm")),
        ("hma-monai", hma_monai.__version__),
    ]


def table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [titles := list(titles), ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "/") for cell in line) + " |" for line in lines)


def run_benchmarks(device: torch.device) -> None:
    from benchmarks.pretraining import SOURCES, pretraining  # Unix only

    for source in SOURCES:
        pretraining(source, device=str(device), rounds=1 if source == "fundus" else 3)


def check_device(name: str, only: str) -> tuple[torch.device | None, list[Row]]:
    try:
        device = usable_device(name)
    except hma_monai.InputError as error:
        return None, [Row("finding the device", _failure(error))]
    if not (checks := [check for check in checks_for(device) if re.search(only, check.name)]):
        sys.exit(f"No check has '{only}' in its name.")
    with tempfile.TemporaryDirectory() as scratch:
        return device, run_checks(checks, Jobs(Path(scratch)), str(device))


def main(device: str = "cuda", only: str = "", benchmarks: bool = True) -> None:
    """Exits with 1 unless every check passes.

    Args:
        only: a regular expression; the checks whose names hold it are run.
        benchmarks: on a GPU that passes, also measure its speed against the peers, which need the `benchmark` extra.
    """
    found, rows = check_device(device, only)
    passed = all(row.result == "ok" for row in rows)
    try:
        if benchmarks and passed and found and found.type == "cuda":
            run_benchmarks(found)
    finally:
        print("", table(["machine", ""], machine(found)), table(Row._fields, rows), sep="\n\n")
    if not passed:
        sys.exit(1)


if __name__ == "__main__":
    fire.Fire(main)
