"""Each reader's latest answers, and what they come to together."""

from collections import Counter
from collections.abc import Iterable

from .journal import Entry
from .questions import Answer, Answers


class Votes:
    def __init__(self) -> None:
        self._entries: dict[str, dict[str, list[Entry]]] = {}
        self.agreed: dict[str, Answers] = {}
        """By picture, the `majority` for each label that anyone has answered."""
        self.readers: dict[str, list[str]] = {}
        """By picture, whose answers stand."""
        self.disputed: set[str] = set()
        """The pictures on which two readers gave different answers, "cannot tell" aside."""

    def add(self, entry: Entry) -> None:
        """It replaces that reader's answer, and any without a name, which may well be the same person's.

        A blind reader has not seen that one, and so does not correct it. Imported answers replace nothing: two copies
        of a picture may have been labelled differently.
        """
        labels = self._entries.setdefault(entry.picture, {})
        replaced = () if entry.event == "imported" else (entry.reader,) if entry.blind else (entry.reader, "")
        for label in entry.answers:
            labels[label] = [*(each for each in labels.get(label, ()) if each.reader not in replaced), entry]
        given = {label: [each.answers[label] for each in entries] for label, entries in labels.items()}
        self.agreed[entry.picture] = {label: majority(answers) for label, answers in given.items()}
        self.readers[entry.picture] = sorted({each.reader for entries in labels.values() for each in entries})
        is_disputed = any(len(set(answers) - {None}) > 1 for answers in given.values())
        (self.disputed.add if is_disputed else self.disputed.discard)(entry.picture)

    def remove(self, picture: str) -> None:
        self._entries.pop(picture, None)
        self.agreed.pop(picture, None)
        self.readers.pop(picture, None)
        self.disputed.discard(picture)

    def on(self, picture: str, label: str) -> list[Entry]:
        """The entries whose answer for `label` stands."""
        return self._entries.get(picture, {}).get(label, [])


def majority(answers: Iterable[Answer]) -> Answer:
    """What more than half of those who could tell said. No tie is broken and no grades are averaged."""
    counts = Counter(answer for answer in answers if answer is not None)
    return next((answer for answer, count in counts.items() if 2 * count > counts.total()), None)
