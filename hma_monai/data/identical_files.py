"""Which files have the same bytes."""

# ruff: noqa: PTH118, PTH123, PTH202

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path


def identical_files(root: Path, files: Iterable[str]) -> list[list[str]]:
    """The groups of `files` that have the same bytes. Only files that agree in size and in a sample are read whole."""
    groups = [sorted(set(files))]
    for trait in (os.path.getsize, _middle, _digest):
        groups = [alike for group in groups for alike in _alike(root, group, trait)]
    return groups


def _alike(root: Path, files: list[str], trait: Callable[[str], Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for file in files:
        try:
            groups[trait(os.path.join(root, file))].append(file)
        except OSError:
            continue  # it is reported, with the others, when it is decoded
    return [group for group in groups.values() if len(group) > 1]


def _middle(path: str) -> int:
    with open(path, "rb") as file:
        file.seek(os.path.getsize(path) // 2)
        return hash(file.read(4096))


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
