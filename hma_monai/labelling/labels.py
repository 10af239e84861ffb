"""The labels that people have given. Each is on disk, with its reader and time, before it is acknowledged."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from threading import RLock
from typing import Any

import numpy as np

from ..core.distributed import say
from ..core.errors import InputError
from ..data.names import listing
from . import journal
from .exports import Exports
from .journal import Entry, Journal, create_journal
from .questions import Answers, Question, parse_answers
from .studies import Studies
from .votes import Votes

_LONGEST_NAME = 64


class Conflict(InputError):
    """The answers were given for another picture, or without knowing of a later save."""

    def __init__(self, message: str, revision: int | None = None) -> None:
        super().__init__(message)
        self.revision = revision


def require_picture(studies: Studies, image: str, picture: str | None) -> None:
    if picture not in (None, studies.picture(image)):
        raise Conflict(f"On the server, {image} is now a different picture from the one that you opened.")


class LabelStore:
    """The journal, and what follows from it. Hold `lock` while reading more than one value.

    Answers are kept by the label's name, and none is dropped, so the folder serves a model of other labels too.
    """

    def __init__(self, folder: Path, questions: Sequence[Question], studies: Studies) -> None:
        self.questions, self.studies, self.lock = questions, studies, RLock()
        self.votes, self.blind_votes = Votes(), Votes()
        self.drawn: set[str] = set()
        self.seen: defaultdict[str, set[str]] = defaultdict(set)
        """By reader, the pictures that they can no longer read blind."""
        self.revisions: Counter[str] = Counter()
        self.done = np.zeros(len(studies.ids), bool)
        """Whether each image has an answer to every question."""
        self._last: dict[str, Entry] = {}
        self._spellings: dict[str, str] = {}
        self._waiting: dict[str, Entry] = {}
        """By name, the imported answers whose image has not come yet. Deleting their file gives them up."""
        self._journal, self.exports = Journal(folder / journal.FILE), Exports(folder, questions, studies)
        self._open()

    def reader(self, name: Any) -> str:
        """The first spelling of a name, so that Anna and anna are one reader. None is a client that gave none."""
        tidy = " ".join(unicodedata.normalize("NFC", "" if name is None else str(name)).split())
        if len(tidy) > _LONGEST_NAME or not tidy.isprintable():
            raise InputError(f"A reader's name must be plain text of up to {_LONGEST_NAME} characters.")
        return self._spellings.setdefault(tidy.casefold(), tidy)

    def answers(self, image: str) -> Answers:
        """What the readers agree on, which may be for some of the labels only."""
        return self.votes.agreed.get(self.studies.picture(image), {})

    def version(self, image: str) -> dict[str, Any]:
        """What a save sends back, to show which picture and which state of its answers it is based on."""
        picture = self.studies.picture(image)
        return {"picture": picture, "revision": self.revisions[picture]}

    def labelled(self) -> dict[str, Answers]:
        with self.lock:
            return {image: self.answers(image) for image in self.studies.images.manifest.images[self.done].tolist()}

    def blind_sample(self) -> dict[str, Answers]:
        """By picture, the answers that were given blind on images drawn at random."""
        return {picture: answers for picture, answers in self.blind_votes.agreed.items() if picture in self.drawn}

    def save(
        self, image: str, given: Any, reader: str, picture: str | None, revision: int | None, may_be_blind: bool
    ) -> str:
        """Returns a warning if the answers are kept, but a table could not be written.

        Args:
            picture, revision: as they were when the reader opened the image, if the client says so.
            may_be_blind: whether the client shows nothing but what `note_seen` was told of.
        """
        actual = self.studies.picture(image)
        require_picture(self.studies, image, picture)
        answers = parse_answers(self.questions, given, image)
        with self.lock:
            last = self._last.get(actual)
            if last and revision not in (None, self.revisions[actual]):
                if (last.reader, last.answers) == (reader, answers):
                    return ""  # a retry, after the acknowledgement was lost
                who = last.reader or "A client without a name"
                raise Conflict(f"{who} changed the answers for {image} while you had it open.", self.revisions[actual])
            blind = may_be_blind and actual not in self.seen[reader]
            self._record(
                [Entry(event="answered", reader=reader, image=image, picture=actual, answers=answers, blind=blind)]
            )
            return self._export([actual])

    def remove(self, image: str) -> None:
        """Withdraw every reader's answers. The journal keeps them."""
        with self.lock:
            self._record([Entry(event="removed", image=image, picture=(picture := self.studies.picture(image)))])
            self._export([picture])

    def note_seen(self, image: str, reader: str) -> None:
        """Call this before the reader is given anything that the model or another reader says of the image."""
        with self.lock:
            if reader and (picture := self.studies.picture(image)) not in self.seen[reader]:
                self._record([Entry(event="seen", reader=reader, image=image, picture=picture)])

    def note_drawn(self, rows: Iterable[int]) -> None:
        with self.lock:
            new = {picture: row for row in rows if (picture := self.studies.pictures[row]) not in self.drawn}
            self._record([Entry(event="drawn", image=self.studies.ids[row], picture=each) for each, row in new.items()])
            if not self.blind_votes.agreed.keys().isdisjoint(new):
                self._export([])

    def table(self, name: str) -> bytes:
        """One of the label tables, which is never given out of date."""
        with self.lock:
            self.exports.write([], self.votes.agreed, self.blind_sample())
            if not (path := self.exports.folder / name).exists():
                raise InputError(f"There are no answers for {name} yet.")
            return path.read_bytes()

    def _open(self) -> None:
        if not self._journal.path.exists():
            create_journal(self._journal.path, self.exports.earlier_labels())
        for entry in self._journal.read():
            self._apply(entry)
        self._waiting = {name: each for name, each in self._waiting.items() if self.exports.holds(name, each.answers)}
        found = [entry for image, entry in self._waiting.items() if image in self.studies]
        self._record([entry.model_copy(update={"picture": self.studies.picture(entry.image)}) for entry in found])
        gone = [self._last[picture].image for picture in self.votes.agreed if not self.studies.rows_of(picture)]
        if gone := sorted([*gone, *self._waiting]):
            say(f"Answers are kept but not used, because their pictures are gone or unreadable:{listing(gone)}")
        self.exports.mend_files(self.votes.agreed)
        if self.revisions:
            self._export([])  # a kill may have come between the journal and the tables

    def _record(self, entries: Sequence[Entry]) -> None:
        if entries:
            self._journal.append(entries)
        for entry in entries:
            self._apply(entry)

    def _apply(self, entry: Entry) -> None:
        picture = entry.picture
        self._spellings.setdefault(entry.reader.casefold(), entry.reader)
        if not picture:
            self._waiting[entry.image] = entry
        elif entry.event == "drawn":
            self.drawn.add(picture)
        elif entry.event == "seen":
            self.seen[entry.reader].add(picture)
        else:
            self._apply_change(entry)
            self._last[picture] = entry
            self.revisions[picture] += 1
            agreed = self.votes.agreed.get(picture, {})
            self.done[self.studies.rows_of(picture)] = all(question.name in agreed for question in self.questions)

    def _apply_change(self, entry: Entry) -> None:
        if entry.event == "removed":
            self.votes.remove(entry.picture)
            self.blind_votes.remove(entry.picture)
            return
        self._waiting.pop(entry.image, None)
        self.votes.add(entry)
        if entry.blind:
            self.blind_votes.add(entry)
        else:
            self.seen[entry.reader].add(entry.picture)

    def _export(self, changed: Iterable[str]) -> str:
        try:
            self.exports.write(changed, self.votes.agreed, self.blind_sample())
        except InputError as error:  # such as a table that a spreadsheet holds open
            say(warning := f"The answers are kept in {journal.FILE}, but the tables are out of date. {error}")
            return warning
        return ""
