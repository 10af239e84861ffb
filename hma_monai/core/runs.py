"""An output folder belongs to one run: the same command may use it again, and no other may."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .. import __version__
from .distributed import on_main_rank
from .errors import InputError
from .files import PARTIAL, explaining_write_errors, read_json, write_json
from .settings import RunSettings

RECORD = "run.json"
SPLITS, SKIPPED = "splits.csv", "skipped.csv"
"""Any run may write these before it has a result. They are ours to replace only in a folder that we have used."""
UNFINISHED = ".unfinished"
"""What an interrupted inference goes on from, even under other keys."""
_FORMER_DEFAULTS = {"uncertain": "ones", "blank": "zeros", "grade_threshold": 2}
"""These keys are now null by default. Where that changes a run's labels, the fingerprint of its data shows it."""


@contextmanager
def claiming_output(
    settings: RunSettings, kind: str, inputs: Mapping[str, Any], writes: Sequence[str], wait_seconds: float = 0
) -> Iterator[None]:
    """Hold `settings.output_dir` for this run, and record the run in it. Every rank must call this.

    Args:
        kind: what the run does, such as "pretraining".
        inputs: fingerprints of the data and weights, which can change under an unchanged path.
        writes: the files and folders that hold the run's results. While none exists there is nothing to lose,
            so a command that failed early can be corrected and run again.
        wait_seconds: for a folder that jobs hold in turns.
    """
    record = {
        "kind": kind,
        "settings": settings.model_dump(mode="json", exclude=set(settings.incidental | settings.idle_keys)),
        "inputs": json.loads(json.dumps(inputs)),
        "writes": list(writes),
        "hma_monai_version": __version__,
    }
    with ExitStack() as held:
        on_main_rank(lambda: _claim(settings, record, held, wait_seconds))
        yield


def _claim(settings: RunSettings, record: dict[str, Any], held: ExitStack, wait_seconds: float) -> None:
    folder = settings.output_dir
    try:
        with explaining_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / ".lock", timeout=wait_seconds))
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait for it, or choose another output_dir.") from None
    if not (folder / RECORD).exists():
        if found := _existing(folder, [*record["writes"], SPLITS, SKIPPED]):
            raise InputError(
                f"{folder} already holds {found[0]}, which this run would overwrite. Choose another output_dir."
            )
    else:
        earlier = read_json(folder / RECORD)
        if not isinstance(earlier, dict) or "hma_monai_version" not in earlier:
            raise InputError(f"{folder} already holds another program's {RECORD}. Choose another output_dir.")
        changes = _changes(earlier, record, type(settings))
        results = {*record["writes"], *earlier["writes"]} - {SPLITS, SKIPPED}  # an earlier release listed these too
        if changes and _existing(folder, results):
            raise InputError(
                f"{folder} holds the results of a different run:\n" + "".join(f"  {line}\n" for line in changes)
                + "Choose another output_dir, or repeat that run's command to continue it."
            )  # fmt: skip
        for name in (SPLITS, SKIPPED) if changes else ():
            (folder / name).unlink(missing_ok=True)
        if earlier["kind"] != record["kind"]:
            shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
    _remove_partial_files(folder, record["writes"])
    write_json(folder / RECORD, record)


def _remove_partial_files(folder: Path, writes: Sequence[str]) -> None:
    """What a kill during a save left. Other folders within may be those of other runs, which are going on."""
    ours = {name.partition("/")[0] for name in writes}
    for path in [*folder.glob(".*"), *(path for name in ours for path in (folder / name).rglob(".*"))]:
        if PARTIAL.match(path.name):
            path.unlink()


def _existing(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if (folder / name).exists()]


def _changes(earlier: Mapping[str, Any], now: Mapping[str, Any], kind: type[RunSettings]) -> list[str]:
    if earlier["kind"] != now["kind"]:
        return [f"the job: {earlier['kind']} then, {now['kind']} now"]
    # A key that a later release added had its default in the earlier run.
    defaults = json.loads(json.dumps({key: field.default for key, field in kind.model_fields.items()}, default=str))
    before = defaults | earlier["settings"] | earlier["inputs"]
    after = now["settings"] | now["inputs"]
    if earlier["kind"] != "pretraining":  # only there would a run go on from what an earlier release did not record
        before = now["inputs"] | before
    before |= {key: None for key, was in _FORMER_DEFAULTS.items() if before.get(key) == was and not after.get(key, was)}
    return [
        f"{key}: {before.get(key)!r} then, {value!r} now" for key, value in after.items() if before.get(key) != value
    ]
