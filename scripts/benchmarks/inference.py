"""The peak memory and the processor time of the inference command, on exports of several sizes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hma_monai.core.stored import INFERENCE

from .generated import write_export_film
from .measuring import peak_megabytes


def inference(model: str, files: int | Sequence[int] = (5000, 50_000), side: int = 64, unit: str = "image") -> None:
    """The memory is that of the largest process, and the time that of all of them."""
    noise = np.random.default_rng(0).integers(0, 4096, (side, side), np.uint16)
    for count in [files] if isinstance(files, int) else files:
        with tempfile.TemporaryDirectory() as scratch:
            folders = {name: Path(scratch, name) for name in ("dataset_dir", "output_dir", "cache_dir")}
            for number in range(count):
                write_export_film(folders["dataset_dir"], number, noise)
            keys = {"config_file": Path(model, INFERENCE), "unit": unit} | folders
            command = [sys.executable, "-m", "monai.bundle", "run", *(f"--{key}={keys[key]}" for key in keys)]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            if status:
                sys.exit("The command failed.")
            cached = sum(file.stat().st_size for file in folders["cache_dir"].rglob("*.*"))
        peak, seconds = peak_megabytes(usage), usage.ru_utime + usage.ru_stime
        print(f"{count:,} files: {peak:,.0f} MB, {seconds:.1f} CPU seconds, {cached / 1e6:.1f} MB cached")
