"""The peak memory and the processor time of the inference command, on exports of several sizes. Unix only.

python scripts/benchmark_inference.py runs/chest [--files 5000,50000] [--side 64] [--unit study]
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import fire
import numpy as np
from pydicom import Dataset
from pydicom.uid import ComputedRadiographyImageStorage, generate_uid

from hma_monai.core.stored import INFERENCE


def write_export(folder: Path, files: int, side: int) -> None:
    """Noise, as two films to a study and two studies to a patient."""
    film = Dataset()
    film.SOPClassUID, film.Modality = ComputedRadiographyImageStorage, "CR"
    film.set_pixel_data(np.random.default_rng(0).integers(0, 4096, (side, side), np.uint16), "MONOCHROME2", 12)
    for number in range(files):
        patient, study = f"{number // 4:08}", f"{number // 2:08}"
        film.PatientID, film.AccessionNumber = patient, study
        film.StudyInstanceUID = generate_uid(entropy_srcs=[study])
        (folder / patient / study).mkdir(parents=True, exist_ok=True)
        film.save_as(folder / patient / study / f"IM{number:06}", enforce_file_format=True)


def main(model: str, files: int | Sequence[int] = (5000, 50_000), side: int = 64, unit: str = "image") -> None:
    """The memory is that of the largest process, and the time that of all of them."""
    for count in [files] if isinstance(files, int) else files:
        with tempfile.TemporaryDirectory() as scratch:
            folders = {name: Path(scratch, name) for name in ("dataset_dir", "output_dir", "cache_dir")}
            write_export(folders["dataset_dir"], count, side)
            keys = {"config_file": Path(model, INFERENCE), "unit": unit} | folders
            command = [sys.executable, "-m", "monai.bundle", "run", *(f"--{key}={keys[key]}" for key in keys)]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            if status:
                sys.exit("The command failed.")
            cached = sum(file.stat().st_size for file in folders["cache_dir"].rglob("*.*"))
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        seconds = usage.ru_utime + usage.ru_stime
        print(f"{count:,} files: {peak / 1e6:,.0f} MB, {seconds:.1f} CPU seconds, {cached / 1e6:.1f} MB cached")


if __name__ == "__main__":
    fire.Fire(main)
