"""Writing files so that a crash or a full disk never leaves half of one, and a spreadsheet runs nothing in them."""

import errno
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import InputError

if TYPE_CHECKING:
    import pandas as pd

PARTIAL = re.compile(r"\.partial-[0-9a-f]{32}\b")
"""How the name of a file begins while `replacing` writes it."""


@contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write at `path` into an `InputError`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise InputError(f"The disk is full at {path}. Free some space and run the same command again.") from error
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another folder.") from error
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    with explaining_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("r+b") as written:
                os.fsync(written.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def private_opener(path: str, flags: int) -> int:
    """For `open`: a new file is only its owner's to read."""
    return os.open(path, flags, 0o600)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def write_csv(path: Path, table: "pd.DataFrame") -> None:
    """Write `table`, with an apostrophe before any text that a spreadsheet would take for a formula."""
    safe = table.copy(deep=False)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        safe[name] = table[name].astype(object).map({cell: _as_text(cell) for cell in table[name].unique()})
    with replacing(path) as partial:
        safe.rename(columns=_as_text).to_csv(partial, index=False, lineterminator="\n")


def read_csv(path: Path, dtypes: Mapping[str, Any]) -> "pd.DataFrame":
    """The table that `write_csv` was given. In the columns of type `str`, ids such as 007 and NA stay as they are."""
    import pandas as pd

    table = pd.read_csv(path, dtype=dict(dtypes), keep_default_na=False, na_values=[""])
    for name in table.columns.intersection([name for name, kind in dtypes.items() if kind is str]):
        table[name] = table[name].fillna("").str.replace(r"^'(?=[=+\-@\t\r])", "", regex=True)
    return table


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def save_tensors(path: Path, content: Any) -> None:
    """`torch.save`, atomically."""
    import torch

    with replacing(path) as partial, partial.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch reports a failed write as its own error while closing the archive
            raise error.__context__ or error from None


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(*parts: Any) -> str:
    """A short hash of JSON-like values, for cache keys and run records."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]
