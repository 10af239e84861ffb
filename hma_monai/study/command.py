"""`hma-monai study`."""

import gc
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from ..core.distributed import on_main_rank, say, select_device
from ..core.errors import InputError
from ..core.files import read_json, write_json
from ..core.runs import claiming_output
from ..core.settings import RunSettings
from ..reporting.page import REPORT
from ..reporting.resamples import RESAMPLES
from ..reporting.wording import counted
from .inputs import fingerprints, write_synthetic_data
from .plan import Run, in_order, listing, plan
from .results import STUDY_FILES, write_results
from .settings import Study, read_study
from .tables import as_text

_FINISHED = "finished.json"


class _Folder(RunSettings):
    """A study may grow between two commands. Each of its runs guards its own results."""

    incidental: ClassVar[frozenset[str]] = frozenset(RunSettings.model_fields)


def study(file: str | Path, output_dir: str | Path | None = None, dry_run: bool = False, **overrides: Any) -> None:
    """Pretrain and evaluate each method with each seed, and compare them. The same command continues a study.

    Args:
        file: a study file, or a shipped one by name, such as phantoms, vit_s_chest, small_fundus or chexpert.
        output_dir: where the runs, tables and report go; by default runs/NAME.
        dry_run: check every run's keys and list the runs, but start none and write nothing.
        overrides: any key of the study file, such as --dataset_dir, --ood_dirs, --seeds 0,1 or --only hma.
    """
    where = {} if output_dir is None else {"output_dir": output_dir}
    settings = read_study(str(file), overrides | where | {"dry_run": dry_run})
    evaluations = plan(settings)
    chosen = [run for run in evaluations if not settings.only or run.method.name in settings.only]
    if settings.dry_run:
        say(listing(chosen))
        return
    if not settings.dataset_dir and not settings.is_synthetic:
        raise InputError(
            "The study names no data set: add --dataset_dir to the command, and --ood_dirs for other sites."
        )
    select_device(settings.device or "auto")  # under torchrun, this joins the ranks
    folder = _Folder(dataset_dir=settings.data_folders[0], output_dir=settings.output_dir)
    # Held only briefly, so that several jobs can share a study.
    claim = partial(claiming_output, folder, "study", {"study": settings.title}, STUDY_FILES, wait_seconds=600)
    with claim():
        if settings.is_synthetic:
            on_main_rank(lambda: write_synthetic_data(settings))
    hashes = dict(zip(evaluations, on_main_rank(lambda: fingerprints(evaluations)), strict=True))
    done = on_main_rank(lambda: [_is_finished(run, hashes) for run in chosen])
    if any(done):
        say(f"Finished before: {sum(done)} of {counted(len(chosen), 'evaluation')}.")
    failures = _run_all(in_order([run for run, finished in zip(chosen, done, strict=True) if not finished]), hashes)
    with claim():
        on_main_rank(lambda: _report(settings, hashes))
    if failures:
        raise InputError("\n".join(["Some runs did not finish. The same command tries them again.", *failures]))


def _run_all(runs: Sequence[Run], hashes: Mapping[Run, str]) -> list[str]:
    """Return what went wrong. One method that diverges must not hold up the others."""
    failures: dict[Run, str] = {}
    for number, run in enumerate(runs, 1):
        if any(member in failures for member in run.needs):
            continue
        say(f"\n[{number}/{len(runs)}] {run.name.capitalize()}")
        try:
            run.start()
            if run in hashes:
                on_main_rank(partial(write_json, run.folder / _FINISHED, hashes[run]))
        except InputError as error:
            failures[run] = f"The {run.name} stopped: {error}"
            say(failures[run])
        gc.collect()  # an engine and its handlers refer to each other, and would keep their GPU memory
    return list(failures.values())


def _is_finished(run: Run, hashes: Mapping[Run, str]) -> bool:
    present = all((run.folder / name).is_file() for name in (_FINISHED, RESAMPLES))
    return present and read_json(run.folder / _FINISHED) == hashes[run]


def _report(settings: Study, hashes: Mapping[Run, str]) -> None:
    if finished := [run for run in hashes if _is_finished(run, hashes)]:
        first, *_ = write_results(settings, finished, len(hashes))
        say(f"\n{as_text(first)}\n\nAll tables and charts are in {settings.output_dir / REPORT}")
