"""Who has which picture open, so that it is not handed out twice. It is kept on disk, to outlast a restart."""

import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..core.errors import InputError
from ..core.files import read_json, write_json

FILE = ".leases.json"
SECONDS = 600
"""An open page renews its lease every minute."""


class Lease(NamedTuple):
    picture: str
    reader: str
    until: float


class Leases:
    """A *holder* is a browser's tab or a client. Each holds one picture at most."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._held: dict[str, Lease] = {}
        with suppress(InputError):  # without leases an image may come twice, but no answer is lost
            self._held = {holder: Lease(*lease) for holder, lease in read_json(self._path).items()}

    def held_by(self, holder: str) -> str | None:
        return self._held[holder].picture if holder in self._held else None

    def of_others(self, holder: str) -> dict[str, Lease]:
        return {other: lease for other, lease in self._held.items() if other != holder and lease.until > time.time()}

    def hold(self, holder: str, reader: str, picture: str | None) -> None:
        """In place of whatever the holder had."""
        own = {holder: Lease(picture, reader, time.time() + SECONDS)} if picture else {}
        self._held = self.of_others(holder) | own
        with suppress(InputError):
            write_json(self._path, self._held)
