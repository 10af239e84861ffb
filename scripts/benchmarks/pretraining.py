"""The thesis recipe on our trainer beside lightly + timm: images a second, and peak memory."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from .generated import SOURCES, write_images
from .measuring import in_own_process, peak_megabytes, timed, wall_clock

if TYPE_CHECKING:
    from .peer import Setting


class Job(NamedTuple):
    folder: Path
    scratch: Path
    modality: str
    device: str
    batch_size: int
    rounds: int
    keys: dict[str, Any]

    @property
    def on_gpu(self) -> bool:
        return torch.device(self.device).type == "cuda"

    @property
    def steps_per_round(self) -> int:
        """On a GPU a round must outlast the batches that the loaders have ready, as these arrive in bursts."""
        return 32 if self.on_gpu else 1


def rate(job: Job, times: list[float]) -> float:
    """Images a second in the median round. `times` are the rounds' ends; the first two rounds are warm-up."""
    return job.batch_size * job.steps_per_round / statistics.median(np.diff(times[1:]))


def time_steps(job: Job, step: Callable[[], object]) -> float:
    times = []
    for _ in range(2 + job.rounds):
        for _ in range(job.steps_per_round):
            step()
        times.append(wall_clock())
    return rate(job, times)


def peak_gigabytes(job: Job) -> float:
    """On a CPU, of the training process without the peer's loader processes."""
    return torch.cuda.max_memory_allocated(job.device) / 1e9 if job.on_gpu else peak_megabytes() / 1e3


def measure_ours(job: Job) -> dict[str, float]:
    from ignite.engine import Events

    from hma_monai.pretraining.dataset import PretrainingData
    from hma_monai.pretraining.dino import MultiCropInferer
    from hma_monai.pretraining.settings import PretrainingSettings
    from hma_monai.pretraining.trainer import DinoTrainer

    steps = (2 + job.rounds) * job.steps_per_round
    settings = PretrainingSettings.parse(
        {"dataset_dir": job.folder, "output_dir": job.scratch / "run", "cache_dir": job.scratch / "cache"}
        | {"modality": job.modality, "device": job.device, "batch_size": job.batch_size, "max_steps": steps}
        | {"epochs": max(100, 2 * steps), "mask_probability": 0.25, "mask_decay": 0}  # the mean h_p of the recipe
        | {"freeze_prototypes_epochs": 0}
        | job.keys
    )
    dataset = PretrainingData(settings)
    images, cache_seconds = timed(lambda: len(dataset))
    trainer, times = DinoTrainer(settings, dataset, MultiCropInferer(), settings.epochs), []
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=job.steps_per_round), lambda: times.append(wall_clock()))
    trainer.run()
    loaded = [trainer.step_batches[step].map(lambda tensor: tensor.to(job.device)) for step in range(8)]
    counter = count()
    return {
        "with loading": rate(job, times),
        "step alone": time_steps(job, lambda: trainer.step(steps, loaded[next(counter) % len(loaded)])),
        "peak GB": peak_gigabytes(job),
        "cached a second": images / cache_seconds,
    }


def measure_peer(setting: "Setting", job: Job) -> dict[str, float]:
    from hma_monai.core.distributed import select_device
    from hma_monai.data.datasets import list_images

    from .peer import Peer, view_loader

    peer = Peer(select_device(job.device), job.keys.get("arch", "vit_small"), setting)
    files = [job.folder / name for name in list_images(job.folder).images]
    batches: Iterator[list[torch.Tensor]] = iter(view_loader(files, job.batch_size, job.on_gpu))
    with_loading = time_steps(job, lambda: peer.step(next(batches)))
    views = [view.to(job.device) for view in next(batches)]
    batches = iter(())  # stops the loader processes
    return {
        "with loading": with_loading,
        "step alone": time_steps(job, lambda: peer.step(views)),
        "peak GB": peak_gigabytes(job),
    }


def pretraining(
    source: str = "jpeg",
    dataset_dir: str | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    rounds: int = 3,
    compile: bool = True,
    **keys: Any,
) -> None:
    """Time our side, and the peer in each of its settings, each in a fresh process.

    Args:
        source: The kind of generated file: 390×320 JPEG, 1024² PNG or 3888×2592 fundus JPEG.
        dataset_dir: Your own PNGs or JPEGs of that modality, in place of generated ones.
        batch_size: By default 16 on a CPU and 64 on a GPU.
        rounds: Timed rounds after two of warm-up; the median counts.
        compile: Also try the peer compiled, which takes minutes.
        keys: Pretraining keys for our side, such as --micro_batch_size. The peer follows --arch.
    """
    from .peer import Setting, fastest  # not at the top, or lightly would count in our memory

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    batch_size = batch_size or (16 if device == "cpu" else 64)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folder = Path(dataset_dir) if dataset_dir else write_images(scratch, source, 16 * batch_size)
        job = Job(folder, scratch, SOURCES[source][0], device, batch_size, rounds, keys)
        ours, peers = in_own_process(partial(measure_ours, job), "spawn"), {}

        def measure(setting: Setting) -> float:
            peers[setting] = in_own_process(partial(measure_peer, setting, job), "spawn")
            return peers[setting]["with loading"]

        setting, _ = fastest(measure, torch.device(device), compile)
    hardware = torch.cuda.get_device_name(device) if job.on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"\n{hardware}, torch {torch.__version__}, batch {batch_size}, {dataset_dir or source}")
    print(f"The peer at its best: {setting}")
    print(f"{'':24}{'hma-monai':>12}{'lightly + timm':>16}{'ratio':>8}")
    for row, value in peers[setting].items():
        label = row if row == "peak GB" else f"images/s, {row}"
        print(f"{label:24}{ours[row]:12.2f}{value:16.2f}{ours[row] / value:8.2f}")
    print(f"The cache was built, once, at {ours['cached a second']:.0f} images/s.")
