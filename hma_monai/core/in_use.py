"""Marking a folder as in use, so that it is cleared only when no process needs it. A mark ends with its process."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from .files import private_opener

MARK = ".in-use"
"""Each user holds a shared lock on this file. Its date is that of the last use."""
_ATTEMPTS = 5  # another process may clear a folder between our making and our marking it


def use(folder: Path) -> IO[bytes]:
    """Make `folder` if need be. It is in use until the returned file is closed."""
    for _ in range(_ATTEMPTS):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            mark = _open_mark(folder)
            with suppress(OSError):  # a file system without locks, where nothing is ever cleared
                _lock(mark, shared=True)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(mark.fileno()), (folder / MARK).stat()):
                    (folder / MARK).touch()
                    return mark
            mark.close()
    raise OSError(errno.EBUSY, "it is being cleared", str(folder))


def is_in_use(folder: Path) -> bool:
    try:
        with (folder / MARK).open("r+b") as mark:
            _lock(mark, shared=False)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


@contextmanager
def clearing(folder: Path) -> Iterator[None]:
    """Keep users out while files are deleted, then remove `folder` if it is empty. Raises `OSError` if it is in use."""
    with _open_mark(folder) as mark:
        _lock(mark, shared=False)
        yield
        with suppress(OSError):
            (folder / MARK).unlink()
    with suppress(OSError):
        folder.rmdir()


def _open_mark(folder: Path) -> IO[bytes]:
    return open(folder / MARK, "a+b", opener=private_opener)


def _lock(mark: IO[bytes], *, shared: bool) -> None:
    """filelock has no shared `flock`. Windows needs none, as it deletes no file that is open."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(mark, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
