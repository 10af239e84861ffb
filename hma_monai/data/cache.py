"""The pixel cache: each image is decoded once for a given preprocessing, whichever data set or subset asks for it.

A store is two files that only grow: `pixels`, with an image and its signature in each slot, and `index`, with a record
for each slot. A record is written after its slot is on disk, so readers need no lock and an interrupted build keeps
its work. Its checksum covers both; an image that fails it is stored anew, and a key's last record counts.
"""

import hashlib
import mmap
import os
import shutil
import struct
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import imagecodecs
import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from ..core.errors import InputError
from ..core.files import explaining_write_errors, private_opener
from .cache_files import file_identity, use_folder
from .images.levels import windowed
from .images.reader import UnreadableImage, as_picture
from .images.signature import SIGNATURE, file_signature, is_blank, signature
from .workers import map_files

if TYPE_CHECKING:
    import torch

Prepared = tuple[np.ndarray, float]
"""(channels, size, size), and the picture's width / height before it was squared."""
Prepare = Callable[[str], Prepared | tuple[np.ndarray, float, Image.Image]]
"""From a path. It may add the picture as `read_picture` gave it, which saves decoding it again for its signature."""
_RECORD = np.dtype([("key", "<u8"), ("aspect", "<f8"), ("blank", "?"), ("checksum", "<u4")])
_SECONDS_BETWEEN_COMMITS = 1.0
_SIGNATURES_AT_ONCE = 512


@dataclass(frozen=True, kw_only=True, eq=False)
class Pixels:
    """Preprocessed images, read from the cache on demand."""

    keys: np.ndarray
    """uint64: changes with an image's file, its preprocessing or its size."""
    aspects: np.ndarray
    """Each picture's width / height before it was squared."""
    blank: np.ndarray
    """Whether each picture, before any preprocessing, is all one shade."""
    shape: tuple[int, int, int]
    slots: np.ndarray
    memory: mmap.mmap | bytes
    dtype: type = np.uint8
    """uint8 for levels from 0 to 255; float32 for whatever a user's own transforms give."""

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, rows: np.ndarray | slice) -> "torch.Tensor":
        """(rows, channels, size, size), as stored. Any thread may call this."""
        import torch

        return torch.from_numpy(self._read("image", rows))

    def signatures(self) -> np.ndarray:
        """float16 (images, 256), for `find_copies`."""
        found = np.empty(len(self), SIGNATURE)
        for start in range(0, len(self), _SIGNATURES_AT_ONCE):
            rows = slice(start, start + _SIGNATURES_AT_ONCE)
            found[rows] = self._read("signature", rows)
        return found

    def select(self, rows: np.ndarray | Sequence[int] | slice) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in ("keys", "aspects", "blank", "slots")})

    def _read(self, part: str, rows: np.ndarray | slice) -> np.ndarray:
        values: np.ndarray = np.frombuffer(self.memory, _slot(self.shape, self.dtype))[part][self.slots[rows]]
        if sys.platform == "linux" and isinstance(self.memory, mmap.mmap):
            # The system keeps the pages cached, but they no longer count as ours, however many images we have read.
            self.memory.madvise(mmap.MADV_DONTNEED)
        return values


class PixelStore:
    """The cached images of one preprocessing.

    Args:
        recipe: a name that changes whenever `prepare` would give other pixels.
        prepare: from a path to pixels of `shape` and `dtype`.
        may_fork: whether `prepare` can run in forked processes. It must then pickle, and use no torch.
    """

    def __init__(
        self,
        cache_dir: Path,
        recipe: str,
        shape: tuple[int, int, int],
        prepare: Prepare,
        dtype: type = np.uint8,
        may_fork: bool = True,
    ) -> None:
        self.folder = cache_dir / "pixels" / recipe
        self.recipe, self.shape, self.prepare = recipe, shape, prepare
        self.dtype, self.may_fork, self._slot_bytes = dtype, may_fork, _slot(shape, dtype).itemsize
        self._pixels, self._index = self.folder / "pixels", self.folder / "index"

    def fetch(self, paths: Sequence[str]) -> tuple[Pixels, dict[int, str]]:
        """The pixels of those `paths` that can be read, and the position of each other one with the reason."""
        keys = np.frombuffer(b"".join(map(self._key, paths)), "<u8")
        reasons: dict[int, str] = {}
        with explaining_write_errors(self.folder), ExitStack() as in_use:
            in_use.enter_context(use_folder(self.folder))
            slots = self._intact_slots(keys, records := self._records())
            if len(absent := np.flatnonzero(slots < 0)):
                with self._locked():
                    slots[absent] = self._intact_slots(keys[absent], records := self._records())  # another run's work
                    absent = absent[slots[absent] < 0]
                    if damaged := (_slots(keys[absent], records) >= 0).sum():
                        print(f"Damaged images in {self.folder}: {damaged:,}. Decoding them again.", file=sys.stderr)
                    reasons = self._add({paths[row]: int(keys[row]) for row in absent.tolist()})
                    added = absent[~np.isin(keys[absent], np.array(list(reasons), "<u8"))]
                    slots[added] = _slots(keys[added], records := self._records())
            found = slots >= 0
            pixels = Pixels(
                keys=keys[found],
                aspects=records["aspect"][slots[found]],
                blank=records["blank"][slots[found]],
                shape=self.shape,
                slots=slots[found],
                memory=self._mapped(len(records)),
                dtype=self.dtype,
            )
            if isinstance(pixels.memory, mmap.mmap):  # the store is in use for as long as anything can read from it
                weakref.finalize(pixels.memory, in_use.pop_all().close)
        return pixels, {int(row): reasons[int(keys[row])] for row in np.flatnonzero(~found)}

    def _key(self, path: str) -> bytes:
        return hashlib.blake2b(os.fsencode(f"{self.recipe} {file_identity(path)} {path}"), digest_size=8).digest()

    def _records(self) -> np.ndarray:
        """The records that are whole, and whose pixels are."""
        if not (self._index.exists() and self._pixels.exists()):
            return np.empty(0, _RECORD)
        index = self._index.read_bytes()
        whole = min(len(index) // _RECORD.itemsize, self._pixels.stat().st_size // self._slot_bytes)
        return np.frombuffer(index, _RECORD, whole)

    def _intact_slots(self, keys: np.ndarray, records: np.ndarray) -> np.ndarray:
        """`_slots`, with −1 also for those that fail their checksum."""
        slots = _slots(keys, records)
        if not len(stored := np.unique(slots[slots >= 0])):
            return slots
        damaged, content = [], bytearray(self._slot_bytes)
        with self._pixels.open("rb", buffering=0) as file:
            for slot in stored.tolist():
                *fields, checksum = records[slot].item()
                file.seek(slot * self._slot_bytes)
                if file.readinto(content) < len(content) or _checksum(fields, content) != checksum:
                    damaged.append(slot)
        return np.where(np.isin(slots, damaged), -1, slots)

    def _mapped(self, slots: int) -> mmap.mmap | bytes:
        if not slots:
            return b""
        with self._pixels.open("rb") as file:
            return mmap.mmap(file.fileno(), slots * self._slot_bytes, access=mmap.ACCESS_READ)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FileLock(self.folder / "lock")
        try:
            lock.acquire(timeout=5)
        except Timeout:
            print(f"Waiting for another process, which is decoding images into {self.folder}.", file=sys.stderr)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _add(self, keys: dict[str, int]) -> dict[int, str]:
        """Decode and store the image at each path. Returns, by key, why any could not be read."""
        needed, free = len(keys) * self._slot_bytes, shutil.disk_usage(self.folder).free
        if needed > free:
            raise InputError(
                f"The disk is too full for the pixel cache at {self.folder}: it needs {needed / 1e6:,.0f} MB more, and "
                f"{free / 1e6:,.0f} MB are free. Free some space, or choose another cache_dir."
            )
        paths = sorted(keys)  # the order in which disks and archives are quickest
        reasons = {}

        def readable() -> Iterator[tuple[int, float, bool, bytes]]:
            fill = partial(_filled_slot, self.prepare, _slot(self.shape, self.dtype))
            for result, path in zip(map_files(fill, paths, "Decoding images", self.may_fork), paths, strict=True):
                if isinstance(result, UnreadableImage):
                    reasons[keys[path]] = result.reason
                else:
                    yield keys[path], *result

        self._append(readable())
        return reasons

    def _append(self, images: Iterable[tuple[int, float, bool, bytes]]) -> None:
        """Plain writes, not a memory map: on a full disk those raise an error, where a map would kill the process."""
        whole = len(self._records())
        with (
            open(self._pixels, "ab", opener=private_opener) as pixels,
            open(self._index, "ab", opener=private_opener) as index,
        ):
            # What an interruption or damage left without a record stays, under empty ones: a run may be reading it.
            slots = -(-pixels.tell() // self._slot_bytes)
            index.truncate(whole * _RECORD.itemsize)
            index.truncate(slots * _RECORD.itemsize)
            pixels.truncate(slots * self._slot_bytes)
            records: list[tuple] = []

            def commit() -> None:
                pixels.flush()
                os.fsync(pixels.fileno())
                content = np.array(records, _RECORD).tobytes()
                records.clear()
                index.write(content)
                index.flush()

            due = time.monotonic() + _SECONDS_BETWEEN_COMMITS
            try:
                for *fields, content in images:
                    pixels.write(content)
                    records.append((*fields, _checksum(fields, content)))
                    if time.monotonic() > due:
                        commit()
                        due = time.monotonic() + _SECONDS_BETWEEN_COMMITS
            finally:
                commit()


def _slot(shape: tuple[int, int, int], dtype: type) -> np.dtype:
    return np.dtype([("signature", SIGNATURE), ("image", dtype, shape)])


def _filled_slot(prepare: Prepare, layout: np.dtype, path: str) -> tuple[float, bool, bytes]:
    """A picture's aspect, whether it is blank, and the content of its slot."""
    image, aspect, *picture = prepare(path)
    slot = np.empty((), layout)
    slot["image"] = image
    try:
        slot["signature"] = signature(*picture) if picture else file_signature(path)
    except UnreadableImage:  # a format that only the user's own reader knows
        slot["signature"] = signature(as_picture(windowed(np.nan_to_num(image)).mean(axis=0, keepdims=True)))
    return float(aspect), bool(is_blank(slot["signature"])), slot.tobytes()


def _checksum(fields: Sequence[object], content: bytes | bytearray) -> int:
    """Of a record's other fields and its slot. libdeflate's CRC-32 is several times as fast as zlib's."""
    return imagecodecs.deflate_crc32(content, imagecodecs.deflate_crc32(struct.pack("<Qd?", *fields)))


def _slots(keys: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Where each key's image was last stored, or −1."""
    if not len(records):
        return np.full(len(keys), -1)
    order = records["key"].argsort(kind="stable")
    last = order[np.searchsorted(records["key"][order], keys, side="right") - 1]
    return np.where(records["key"][last] == keys, last, -1)
