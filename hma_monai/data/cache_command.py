"""`hma-monai cache`: what the caches hold, and making them smaller."""

import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from ..core.errors import InputError
from ..core.settings import Settings, UserPath, default_cache_dir
from .cache_entries import Entry, entries_in

_CRITERIA = "--unused_days N, --max_gb N or --all"


class _Options(Settings):
    action: Literal["show", "prune"]
    cache_dir: UserPath = Field(default_factory=default_cache_dir)
    unused_days: NonNegativeFloat | None = None
    max_gb: NonNegativeFloat | None = None
    all: bool
    dry_run: bool

    @model_validator(mode="after")
    def _check_action(self) -> Self:
        has_criterion = self.all or self.unused_days is not None or self.max_gb is not None
        if self.action == "prune" and not has_criterion:
            raise ValueError(f"Say what to remove: {_CRITERIA}.")
        if self.action == "show" and (has_criterion or self.dry_run):
            raise ValueError("These options are for `hma-monai cache prune`.")
        return self


def cache(
    action: str = "show",
    *,
    cache_dir: str | Path | None = None,
    unused_days: float | None = None,
    max_gb: float | None = None,
    all: bool = False,
    dry_run: bool = False,
) -> None:
    """Show the caches of pixels, features, DICOM headers and file hashes, or prune them.

    Whatever is removed is computed again when it is needed. What a running job uses is kept, and so is every other
    file in the folder.

    Args:
        action: show or prune.
        cache_dir: as in the bundles; by default `hma-monai` in the user's cache folder.
        unused_days: remove what has not been used for so many days.
        max_gb: remove what was used longest ago, until no more than this is left.
        all: remove everything.
        dry_run: only say what would be removed.
    """
    options = _Options.parse(locals())
    if cache_dir is not None and not options.cache_dir.is_dir():
        raise InputError(f"There is no folder {options.cache_dir}.")
    if not (entries := entries_in(options.cache_dir)):
        print(f"Nothing is cached in {options.cache_dir}.")
    elif options.action == "show":
        print(f"{_table(entries)}\n\n{_size(entries)} in {options.cache_dir}")
        print(f"To free space: hma-monai cache prune with {_CRITERIA}.")
    else:
        _prune(entries, options)


def _prune(entries: Sequence[Entry], options: _Options) -> None:
    used_before = 0 if options.unused_days is None else time.time() - options.unused_days * 86_400
    excess = 0 if options.max_gb is None else sum(entry.bytes for entry in entries) - options.max_gb * 1e9
    removed, kept = [], []
    for entry in sorted(entries, key=lambda entry: entry.last_used):
        if options.all or entry.last_used < used_before or excess > 0:
            if not entry.is_in_use if options.dry_run else entry.remove():
                removed.append(entry)
                excess -= entry.bytes
            else:
                kept.append(entry)
    if removed:
        print(f"{_table(removed)}\n")
    verb, left = "Would remove" if options.dry_run else "Removed", set(entries) - set(removed)
    print(f"{verb} {_size(removed)}, which leaves {_size(list(left))} in {options.cache_dir}")
    if kept:
        print(f"Kept {_size(kept)} that a running job uses, or that you may not delete.")


def _table(entries: Sequence[Entry]) -> str:
    lines = [f"{'content':34}{'entries':>8}{'size':>11}  last used"]
    for content in dict.fromkeys(entry.content for entry in entries):
        group = [entry for entry in entries if entry.content == content]
        last = datetime.fromtimestamp(max(entry.last_used for entry in group))
        when = "in use" if any(entry.is_in_use for entry in group) else f"{last:%Y-%m-%d %H:%M}"
        lines.append(f"{content:34}{len(group):8,}{_size(group):>11}  {when}")
    return "\n".join(lines)


def _size(entries: Sequence[Entry]) -> str:
    size = sum(entry.bytes for entry in entries)
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:,.1f} {unit}"
