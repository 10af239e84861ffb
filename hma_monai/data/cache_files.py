"""What the caches share: knowing that a file has changed, noting their use, and keeping patients' data private."""

import io
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from ..core import in_use
from ..core.files import PARTIAL
from .images.archives import file_behind

_LONGEST_WRITE_SECONDS = 3600


def file_identity(path: str) -> str:
    """Unlike the modification time, the change time also moves when a copy keeps the old file's dates."""
    try:
        status = os.stat(file_behind(path))  # noqa: PTH116
    except OSError:
        return "absent"  # decoding it gives the reason
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def use_folder(folder: Path) -> IO[bytes]:
    """Until the result is closed, `hma-monai cache` leaves `cache_dir/KIND/NAME` alone."""
    with suppress(OSError):  # a cache that cannot be written can still be read
        make_private_folder(folder.parents[1], folder.parent.name)
        _remove_abandoned_files(folder)
        return in_use.use(folder)
    return io.BytesIO()


def use_file(file: Path) -> None:
    """Note the use of `cache_dir/KIND/NAME`. It is read at one go, and so may be removed at any time."""
    with suppress(OSError):
        _remove_abandoned_files(file.parent)
        os.utime(file)


def abandoned_files(folder: Path) -> list[Path]:
    """What killed runs were writing. Runs share a cache, so only its age shows that no one is still at it."""
    found = []
    for path in folder.glob(".*"):
        with suppress(FileNotFoundError):
            if PARTIAL.match(path.name) and time.time() - path.stat().st_mtime > _LONGEST_WRITE_SECONDS:
                found.append(path)
    return found


def _remove_abandoned_files(folder: Path) -> None:
    for path in abandoned_files(folder):
        path.unlink(missing_ok=True)


def make_private_folder(cache_dir: Path, kind: str) -> None:
    for folder in (cache_dir, cache_dir / kind):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
