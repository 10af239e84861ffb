"""The results of an inference run, kept chunk by chunk, so that an interrupted run goes on where it stopped."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..classifier.chunks import LeftOutFiles, Plan
from ..core.files import explaining_write_errors, fingerprint, read_json, replacing, write_json
from ..core.runs import UNFINISHED
from ..data.cache_files import file_identity
from ..data.manifest import Manifest

_TALLY = "tally.json"


class Unfinished:
    """A hidden folder for each chunk, laid out like `output_dir`. Nothing shows there until all are done."""

    def __init__(self, output_dir: Path, run: str, plan: Plan) -> None:
        """`run` is a hash of all but the images that decides the results."""
        self.output_dir = output_dir
        self.folders = [output_dir / UNFINISHED / _key(run, plan.images.select(rows)) for rows in plan.chunks]

    def is_done(self, chunk: int, *, skip_unreadable: bool) -> bool:
        """Unless they may be skipped, unreadable files are tried again: their disk may only have been away."""
        file = self.folders[chunk] / _TALLY
        return file.exists() and (skip_unreadable or not read_json(file)["left_out"]["unreadable"])

    def begin(self, chunk: int) -> Path:
        """The chunk's folder, without anything from an earlier attempt."""
        shutil.rmtree(self.folders[chunk], ignore_errors=True)
        return self.folders[chunk]

    def finish(self, chunk: int, counts: Mapping[str, int], left_out: LeftOutFiles) -> None:
        write_json(self.folders[chunk] / _TALLY, {"counts": counts, "left_out": left_out._asdict()})

    def total(self) -> tuple[Counter[str], LeftOutFiles]:
        counts, left_out = Counter[str](), LeftOutFiles({}, {})
        for tally in (read_json(folder / _TALLY) for folder in self.folders):
            counts.update(tally["counts"])
            left_out.add(LeftOutFiles(**tally["left_out"]))
        return counts, left_out

    def publish(self, tables: Sequence[str], folders: Mapping[str, str]) -> None:
        """Join the chunks' `tables`, and let their `folders` (each with its files' suffix) replace earlier results."""
        for name in tables:
            parts = [folder / name for folder in self.folders if (folder / name).exists()]
            with replacing(self.output_dir / name) as partial, partial.open("wb") as joined:
                for part in parts:
                    titles, _, rows = part.read_bytes().partition(b"\n")
                    joined.write(rows if joined.tell() else titles + b"\n" + rows)
        with explaining_write_errors(self.output_dir):
            for folder in self.folders if folders else ():  # once its files begin to leave, a chunk is not whole
                (folder / _TALLY).unlink()
            for name, suffix in folders.items():
                self._replace_files(name, suffix)
        shutil.rmtree(self.output_dir / UNFINISHED)

    def _replace_files(self, name: str, suffix: str) -> None:
        for stale in (self.output_dir / name).rglob(f"*{suffix}"):
            if not stale.is_dir():
                stale.unlink()
        for folder in self.folders:
            for file in filter(Path.is_file, (folder / name).rglob("*")):
                target = self.output_dir / file.relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
        for folder in sorted((self.output_dir / name).glob("**/"), reverse=True):
            with suppress(OSError):  # only those that are now empty
                folder.rmdir()


def _key(run: str, chunk: Manifest) -> str:
    facts = {name: values.tolist() for name, values in (chunk.ids | chunk.groups).items()}
    return fingerprint(run, chunk.images.tolist(), list(map(file_identity, chunk.paths())), facts)
