"""Finding what we have cached in a folder that may also hold a user's own files.

A file is ours only if its place, its name and its first bytes are all as we write them. A link never is.
"""

import re
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..core import in_use
from ..core.files import PARTIAL
from .cache_files import abandoned_files

_HASH = "[0-9a-f]{24}"


class _Cache(NamedTuple):
    content: str
    """For the user. It may refer to the groups of `folder`."""
    folder: str | None
    """The pattern of an entry's name; None if each file is an entry."""
    file: str
    start: bytes = b""


_CACHES = {
    "pixels": _Cache(r"pixels: \1 at \2", r"(chest_xray|fundus)-(\d+)-[0-9a-f]{8,24}(-\d+-\d+)?", "pixels|index|lock"),
    "features": _Cache("features", _HASH, rf"{_HASH}\.npz", rb"PK.{28}keys\.npy"),
    "headers": _Cache("DICOM headers", None, rf"{_HASH}\.json\.gz", rb"\x1f\x8b"),
    "hashes": _Cache("file hashes", None, rf"{_HASH}\.json", rb'\{\s+"[0-9a-f]{24}": "[0-9a-f]{64}"'),
}


@dataclass(frozen=True, eq=False)
class Entry:
    """What is removed as a whole: the pixels of one preprocessing, the features of one encoder, or one file."""

    content: str
    files: list[Path]
    bytes: int
    last_used: float
    folder: Path | None
    is_in_use: bool

    def remove(self) -> bool:
        """False if it is in use, or not the user's to delete."""
        with suppress(OSError), in_use.clearing(self.folder) if self.folder else nullcontext():
            for file in self.files:  # in order of name: an index goes before its pixels
                file.unlink(missing_ok=True)
            return True
        return False


def entries_in(cache_dir: Path) -> list[Entry]:
    return [entry for name, cache in _CACHES.items() for entry in _entries(cache_dir / name, cache)]


def _entries(parent: Path, cache: _Cache) -> Iterator[Entry]:
    abandoned = abandoned_files(parent)
    for path in sorted(parent.glob("*")):
        with suppress(OSError):  # another user's, or removed just now
            if cache.folder is None:
                if path in abandoned or _is_ours(path, cache):
                    yield Entry(cache.content, [path], path.stat().st_size, path.stat().st_mtime, None, False)
            elif (name := re.fullmatch(cache.folder, path.name)) and not path.is_symlink():
                files = [file for file in sorted(path.iterdir()) if PARTIAL.match(file.name) or _is_ours(file, cache)]
                if found := [file.stat() for file in (*files, *path.glob(in_use.MARK))]:
                    size, last_used = sum(file.st_size for file in found), max(file.st_mtime for file in found)
                    yield Entry(name.expand(cache.content), files, size, last_used, path, in_use.is_in_use(path))


def _is_ours(path: Path, cache: _Cache) -> bool:
    if not re.fullmatch(cache.file, path.name) or path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(cache.start, file.read(128), re.DOTALL) is not None
