"""Which image a reader gets next, and the list from which to choose one."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..core.errors import InputError
from ..data.splits import patient_hashes
from .labels import LabelStore
from .leases import Leases

Mode = Literal["epistemic", "random", "blind", "second"]
Filter = Literal["all", "unlabelled", "labelled", "mine", "others", "disputed", "unsure", "drawn"]
PAGE = 50


class Worklist:
    """The blind draw takes whole patients in an order that is fixed by a hash, and so owes nothing to the model.

    The first `blind_share` of that order is reserved for it. Otherwise the hardest images would be seen with their
    suggestions first, and what was left to read blind would be easier than a random sample.
    """

    def __init__(self, labels: LabelStore, folder: Path, blind_share: float, seed: int) -> None:
        self.labels, self.studies, self.leases = labels, labels.studies, Leases(folder)
        studies, names = self.studies, self.studies.images.manifest.images
        lots = patient_hashes(np.where(studies.patients == names, studies.pictures, studies.patients), "blind")
        self._lots = lots[[studies.rows_of(picture)[0] for picture in studies.pictures]]
        self._order: list[int] = [row for row in self._lots.argsort(kind="stable").tolist() if not studies.is_copy[row]]
        self._share = self._lots < blind_share
        self._offers = np.zeros(len(names), int)
        self._rng = np.random.default_rng(seed)
        self._texts = [f"{image} {patient}".casefold() for image, patient in zip(names, studies.patients, strict=True)]

    def is_reserved(self, row: int) -> bool:
        return bool(self._share[row]) or self.studies.pictures[row] in self.labels.drawn

    def next(self, mode: Mode, priorities: np.ndarray, holder: str, reader: str, draws: bool = False) -> str | None:
        """An image that nobody else has open, which `holder` then holds. Only a client that `draws` can read blind."""
        with self.labels.lock:
            taken = self._mask(lease.picture for lease in self.leases.of_others(holder).values()) | self.studies.is_copy
            if mode == "blind":
                row = self._draw(taken, reader, self.leases.held_by(holder))
            elif mode == "second":
                read = (picture for picture, readers in self.labels.votes.readers.items() if reader in readers)
                row = self._first(
                    taken | ~self.labels.done | self._mask([*read, *self.labels.seen[reader]]), self._lots
                )
            else:
                ranks = self._rng.random(len(taken)) if mode == "random" else -priorities
                row = self._first(taken | self.labels.done, np.where(self._share, self._lots, ranks), self._share)
                if draws and row is not None and self._share[row]:
                    self.labels.note_drawn(self._order[: self._order.index(row) + 1])
            if row is None:
                return None
            self.leases.hold(holder, reader, self.studies.pictures[row])
            return self.studies.ids[row]

    def hold(self, image: str | None, holder: str, reader: str) -> list[str]:
        """Take or renew a lease, or give it up. Returns who else has the image open."""
        picture = image and self.studies.picture(image)
        with self.labels.lock:
            self.leases.hold(holder, reader, picture)
            return [lease.reader for lease in self.leases.of_others(holder).values() if lease.picture == picture]

    def search(self, words: str, show: Filter, reader: str, start: int) -> dict[str, Any]:
        """A page of the images whose name, patient or readers hold all the `words`. It gives no answer away."""
        labels, pictures = self.labels, self.studies.pictures
        with labels.lock:
            rows = np.flatnonzero(self._filter(show, reader)).tolist()
            for word in words.casefold().split():
                by_reader = {
                    each for each, readers in labels.votes.readers.items() if word in " ".join(readers).casefold()
                }
                rows = [row for row in rows if word in self._texts[row] or pictures[row] in by_reader]
            page = [
                {
                    "image": self.studies.ids[row],
                    "labelled": bool(labels.done[row]),
                    "readers": labels.votes.readers.get(pictures[row], []),
                    "disputed": pictures[row] in labels.votes.disputed,
                }
                for row in rows[start : start + PAGE]
            ]
        return {"total": len(rows), "start": start, "size": PAGE, "rows": page}

    def draw_counts(self) -> dict[str, int]:
        with self.labels.lock:
            drawn = [picture for picture in self.labels.drawn if self.studies.rows_of(picture)]
        return {"drawn": len(drawn), "read": sum(picture in self.labels.blind_votes.agreed for picture in drawn)}

    def _first(self, excluded: np.ndarray, *ranks: np.ndarray) -> int | None:
        """The last of the `ranks` counts most. An image that was passed over waits for all the others."""
        row = int(np.lexsort((*ranks, self._offers, excluded))[0])
        self._offers[row] += not excluded[row]
        return None if excluded[row] else row

    def _draw(self, taken: np.ndarray, reader: str, current: str | None) -> int | None:
        """The first of the order that lacks a blind answer. One that was passed over comes straight back."""
        labels, again = self.labels, None
        for place, row in enumerate(self._order):
            picture = self.studies.pictures[row]
            if taken[row] or all(labels.blind_votes.on(picture, question.name) for question in labels.questions):
                continue
            if picture in labels.seen[reader]:
                if picture in labels.drawn:
                    continue
                raise InputError(
                    f"The draw has reached {self.studies.ids[row]}, whose suggestions you have seen. Leaving it out "
                    "would bias the sample, so only another reader can go on."
                )
            if picture == current and picture in labels.drawn:
                again = row
                continue
            labels.note_drawn(self._order[: place + 1])
            return row
        labels.note_drawn(self._order)
        return again

    def _filter(self, show: Filter, reader: str) -> np.ndarray:
        labels, asked = self.labels, [question.name for question in self.labels.questions]
        filters: dict[Filter, Callable[[], np.ndarray]] = {
            "all": lambda: np.ones_like(labels.done),
            "unlabelled": lambda: ~labels.done,
            "labelled": lambda: labels.done,
            "mine": lambda: self._mask(each for each, readers in labels.votes.readers.items() if reader in readers),
            "others": lambda: self._mask(
                each for each, readers in labels.votes.readers.items() if reader not in readers
            ),
            "disputed": lambda: self._mask(labels.votes.disputed),
            "unsure": lambda: self._mask(
                each for each, agreed in labels.votes.agreed.items() if any(agreed.get(n, 0) is None for n in asked)
            ),
            "drawn": lambda: self._mask(labels.drawn),
        }
        return filters[show]()

    def _mask(self, pictures: Iterable[str]) -> np.ndarray:
        mask = np.zeros(len(self._offers), bool)
        mask[[row for picture in pictures for row in self.studies.rows_of(picture)]] = True
        return mask
