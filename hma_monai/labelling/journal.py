"""`answers.jsonl`: all that readers have answered and been shown, a line each. It only grows."""

import codecs
import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, StrictInt, ValidationError

from ..core.errors import InputError
from ..core.files import explaining_write_errors, write_text

FILE = "answers.jsonl"
_HEADER = {"format_version": 1}


class Entry(BaseModel):
    event: Literal["answered", "imported", "removed", "seen", "drawn"]
    """`seen`: the reader was given the image's suggestions. `drawn`: the random draw reached the image."""
    time: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    reader: str = ""
    image: str
    """The file's name at the time."""
    picture: str = ""
    """The SHA-256 of its content, which is what answers belong to. Empty while an imported label has no image."""
    answers: dict[str, StrictInt | str | None] = {}
    blind: bool = False


def create_journal(path: Path, entries: Sequence[Entry]) -> None:
    write_text(path, json.dumps(_HEADER) + "\n" + _lines(entries))


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._size = 0
        """Of the whole lines. What a crash or a full disk left beyond it was never acknowledged."""

    def read(self) -> list[Entry]:
        content = self.path.read_bytes()
        header, *lines = content.splitlines(keepends=True) or [b""]
        if header.removeprefix(codecs.BOM_UTF8).strip() != json.dumps(_HEADER).encode():
            raise InputError(f"{self.path} is damaged, or from a later release. Restore it, or upgrade hma-monai.")
        entries, self._size = [], len(content)
        for number, line in enumerate(lines, 2):
            try:
                entries += [Entry.model_validate_json(line)] if line.strip() else []
            except ValidationError:
                if line.endswith(b"\n"):
                    raise InputError(f"Line {number} of {self.path} is damaged. Mend or delete that line.") from None
                self._size -= len(line)
        if not content[: self._size].endswith(b"\n"):  # as some editors leave a file
            self._write("\n")
        return entries

    def append(self, entries: Sequence[Entry]) -> None:
        """They are on disk when this returns."""
        self._write(_lines(entries))

    def _write(self, text: str) -> None:
        with explaining_write_errors(self.path), self.path.open("r+b") as file:
            file.truncate(file.seek(self._size))
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
            self._size = file.tell()


def _lines(entries: Sequence[Entry]) -> str:
    return "".join(entry.model_dump_json() + "\n" for entry in entries)
