"""Every job, as a command and from Python, on few and on many phantoms.

The backbone is the `smoke` recipe's, so the times show what a job costs beside a large network's passes. `--real`
times training and prediction with the default encoder instead, on PNG and DICOM files.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from importlib import import_module
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from hma_monai import load_model, run_bundle
from hma_monai.cli import COMMANDS
from hma_monai.core.bundles import config_path
from hma_monai.data.phantoms import write_phantoms

from .generated import write_film
from .measuring import seconds

PRETRAINING, CHEST, ZERO_SHOT = "hma_dino_pretraining", "chest_xray_classification", "chest_xray_zero_shot"


class Job(NamedTuple):
    command: Sequence[object]
    call: Callable[[], object]


def cli_job(name: str, *arguments: Path) -> Job:
    function = getattr(import_module(f"hma_monai.{COMMANDS[name][0]}"), name)
    return Job([Path(sys.executable).with_name("hma-monai"), name, *arguments], partial(function, *arguments))


def bundle_job(data: Path, scratch: Path, folder: str, bundle: str, *configs: str, **keys: Any) -> Job:
    keys = {"dataset_dir": data, "output_dir": scratch / folder, "cache_dir": scratch / f"{folder}_cache"} | keys
    files = str([str(config_path(bundle, config)) for config in configs])
    options = [f"--{key}={value}" for key, value in keys.items()]
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", files, *options]
    return Job(command, partial(run_bundle, bundle, configs, **keys))


def write_dicom(data: Path) -> None:
    """The phantoms as films of 2048² pixels."""
    for number, path in enumerate(sorted((data / "images").iterdir())):
        pixels = np.asarray(Image.open(path).resize((2048, 2048))).astype(np.uint16) << 4
        write_film(data.with_name("dicom") / f"IM{number:06}", pixels, PatientID=str(number))


def list_real_jobs(data: Path, scratch: Path) -> dict[str, Job]:
    def in_python(images: Path) -> Job:
        code = "import sys, hma_monai; hma_monai.load_model(sys.argv[1]).predict(sys.argv[2])"
        return Job(
            [sys.executable, "-c", code, scratch / "model", images],
            lambda: load_model(scratch / "model").predict(images),
        )

    job, dicom = partial(bundle_job, data, scratch), data.with_name("dicom")
    predict = partial(job, model=scratch / "model")
    return {
        "train a classifier": job("model", CHEST, "train"),
        "predict PNG": predict("png", CHEST, "inference"),
        "predict DICOM": predict("dicom", CHEST, "inference", dataset_dir=dicom),
        "load_model, predict PNG": in_python(data),
        "load_model, predict DICOM": in_python(dicom),
        "load_model, predict one DICOM": in_python(min(dicom.iterdir())),
    }


def list_jobs(data: Path, scratch: Path, text_encoder: str | None) -> dict[str, Job]:
    """In an order in which each job finds what it needs. Each starts from an empty cache, unless it says otherwise."""
    job = partial(bundle_job, data, scratch)
    on_backbone = partial(job, backbone=scratch / "backbone")
    predict = partial(job, model=scratch / "model")
    jobs = {
        "inspect": cli_job("inspect", data),
        "pretrain for one epoch": job("backbone", PRETRAINING, "train", "smoke", epochs=1),
        "embed": on_backbone("embeddings", PRETRAINING, "inference"),
        "train a classifier": on_backbone("model", CHEST, "train"),
        "the same without sampled masks": on_backbone("unsampled", CHEST, "train", sample_masks=False),
        "fine-tune for one epoch": on_backbone("tuned", CHEST, "train", head="fine_tune", epochs=1),
        "evaluate": on_backbone("evaluation", CHEST, "evaluate"),
        "the same from the cache": on_backbone("again", CHEST, "evaluate", cache_dir=scratch / "evaluation_cache"),
        "predict one image": predict("one", CHEST, "inference", dataset_dir=min((data / "images").iterdir())),
        "predict all": predict("all", CHEST, "inference"),
        "pack": cli_job("pack", scratch / "model", scratch / "model.zip"),
    }
    if text_encoder:
        jobs["train zero-shot"] = on_backbone("zero_shot", ZERO_SHOT, "train", text_encoder=text_encoder)
    return jobs


def command_seconds(command: Sequence[object]) -> float:
    return seconds(partial(subprocess.run, list(map(str, command)), check=True, capture_output=True))


def call_seconds(call: Callable[[], object]) -> float:
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        return seconds(call)


def commands(images: int | Sequence[int] = (200, 5000), text_encoder: str | None = None, real: bool = False) -> None:
    """Wall seconds. A command includes its start-up; from Python, only the first job pays for imports.

    Args:
        images: The sizes of the data sets, which are 256² PNGs.
        text_encoder: Also time zero-shot training, with this hub name or folder.
        real: Time the default encoder.
    """
    columns = {}
    for count in [images] if isinstance(images, int) else images:
        with tempfile.TemporaryDirectory() as scratch:
            data = write_phantoms(Path(scratch, "data"), "chest_xray", images=count, size=256)
            if real:
                write_dicom(data)
            for interface in ("command", "Python"):
                folder = Path(scratch, interface)
                jobs = list_real_jobs(data, folder) if real else list_jobs(data, folder, text_encoder)
                columns[count, interface] = {
                    name: command_seconds(job.command) if interface == "command" else call_seconds(job.call)
                    for name, job in jobs.items()
                }
    print(pd.DataFrame(columns).round(2).to_string())
    for start in (["-m", "monai.bundle", "--help"], ["-c", "import hma_monai"]):
        print(f"python {' '.join(start)}: {command_seconds([sys.executable, *start]):.2f}")
