"""Finding files: all the images of a folder, and the one that a table's row means.

Paths are plain text here. With hundreds of thousands of them, `Path` objects would cost more than the disk does.
"""

# ruff: noqa: PTH113

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from ..core.errors import InputError
from .images.reader import SUFFIXES, is_dicom
from .names import composed, split_in_name

_NOT_DATA = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "DICOMDIR"})
_MASK = re.compile(
    r"(?:(?<![a-z])|left|right|lung|manual)(?:masks?/|segmentations?/[^/]+$)|[_ -](?:mask|seg)\.[a-z.]+$"
)
_MAY_NAME_A_SPLIT = re.compile("train|val|test|dev|tun|h[eo]ld", re.IGNORECASE)
_MOST_NAMESAKES = 100
"""More files than this of one name, such as a PACS's IM000001, are not worth telling apart."""
_ABSOLUTE = re.compile(r"/|[a-z]:/")


def walk(root: Path, depth: float = math.inf) -> Iterator[str]:
    """Every file under `root` with up to `depth` parts in its path, but for hidden files and our own runs' output."""
    pending = [("", frozenset({os.path.realpath(root)}))]
    while pending:
        folder, followed = pending.pop()
        try:
            entries = {entry.name: entry for entry in os.scandir(f"{root}/{folder}")}
        except OSError as error:
            raise InputError(f"Cannot list {root / folder}: {error.strerror}.") from error
        if folder and "run.json" in entries and ".lock" in entries:
            continue
        for name, entry in entries.items():
            if is_stray(name):
                continue
            if not entry.is_dir():
                yield folder + name
            elif folder.count("/") + 1 >= depth:
                continue
            elif not entry.is_symlink():
                pending.append((f"{folder}{name}/", followed))
            elif (target := os.path.realpath(entry)) not in followed and not _holds(target, f"{root}/{folder}"):
                pending.append((f"{folder}{name}/", followed | {target}))


def _holds(outer: str, inner: str) -> bool:
    return Path(inner).resolve().is_relative_to(outer)


def is_stray(name: str) -> bool:
    """Left by a system or an open spreadsheet."""
    return name.startswith((".", "~$")) or name in _NOT_DATA


def is_image(root: Path, file: str) -> bool:
    if file.lower().endswith(SUFFIXES):
        return True
    path = f"{root}/{file}"
    return os.path.isfile(path) and os.access(path, os.R_OK) and is_dicom(path)


def stem(name: str) -> str:
    """Without an image's extension. Other dots are part of the name, as in DICOM's 1.2.840.…"""
    return name.removesuffix(".gz").rpartition(".")[0] if name.endswith(SUFFIXES) else name


def is_mask(file: str) -> bool:
    """By its folder or its name, as in ManualMask/leftMask/a.png and a_mask.png."""
    lower = file.lower()
    return ("mask" in lower or "seg" in lower) and bool(_MASK.search(lower))


@lru_cache(maxsize=4096)
def split_of_folder(folder: str) -> str:
    """The split that the innermost folder with such a name gives, as in Evaluation_Set/Validation; or ""."""
    return next(filter(None, (_split_of_part(part) for part in reversed(folder.split("/")))), "")


@lru_cache(maxsize=4096)
def _split_of_part(name: str) -> str:
    return split_in_name(name, alone=True) if _MAY_NAME_A_SPLIT.search(name) else ""


def split_of_file(file: str) -> str:
    return split_of_folder(file.rpartition("/")[0])


class Index:
    """Files by the last few parts of their paths."""

    def __init__(self, root: Path, files: Iterable[str]) -> None:
        self.root = root
        self.files = sorted(files)
        self.by_depth: dict[int, dict[str, list[str]]] = {}

    def fitting(self, name: str, preferences: Sequence[Callable[[str], object]] = ()) -> list[str]:
        """The files that `name` may mean, narrowed by each of `preferences` that some of them meet.

        A name may leave out leading folders, or differ from its file in extension, case or the encoding of accents.
        """
        folded = _folded(name)
        found = self._ending_in(folded)
        parts = folded.split("/")
        # The table may start its paths above the data set: at its folder, or at the root of another machine.
        for start in range(1, len(parts)):
            if not found and (_ABSOLUTE.match(folded) or parts[start - 1] == _folded(self.root.name)):
                rest = "/".join(parts[start:])
                found = [file for file in self._ending_in(rest) if file.count("/") == rest.count("/")]
        if 1 < len(found) <= _MOST_NAMESAKES:
            base = name.rpartition("/")[2]
            for better in (
                lambda file: is_image(self.root, file),
                lambda file: not is_mask(file),
                *preferences,
                lambda file: _folded(file).rpartition("/")[2] == parts[-1],
                lambda file: file.rpartition("/")[2] == base,
            ):
                found = list(filter(better, found)) or found
        return found

    def _ending_in(self, name: str) -> list[str]:
        depth = name.count("/") + 1
        if depth not in self.by_depth:
            self.by_depth[depth] = defaultdict(list)
            for file in self.files:
                self.by_depth[depth]["/".join(stem(_folded(file)).split("/")[-depth:])].append(file)
        return self.by_depth[depth].get(stem(name), [])


def _folded(name: str) -> str:
    return composed(name).lower()
