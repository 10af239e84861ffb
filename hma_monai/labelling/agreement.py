"""How well each two readers agree, on the images that both have read."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np

from .labels import LabelStore
from .questions import Question


def agreement(labels: LabelStore) -> list[dict[str, Any]]:
    """A row for each label and pair. A reader's blind answer counts, if there is one; "cannot tell" does not."""
    with labels.lock:
        pictures = [
            each for each, names in labels.votes.readers.items() if len(names) > 1 and labels.studies.rows_of(each)
        ]
        return [row for question in labels.questions for row in _rows(labels, question, pictures)]


def _rows(labels: LabelStore, question: Question, pictures: list[str]) -> Iterator[dict[str, Any]]:
    name, options = question.name, question.options
    pairs = defaultdict(list)
    for picture in pictures:
        entries = {
            each.reader: each for votes in (labels.votes, labels.blind_votes) for each in votes.on(picture, name)
        }
        readers = sorted(reader for reader, entry in entries.items() if reader and entry.answers[name] in options)
        for pair in combinations(readers, 2):
            places = [options.index(entries[reader].answers[name]) for reader in pair]
            pairs[pair].append([*places, all(entries[reader].blind for reader in pair)])
    for pair, rows in sorted(pairs.items()):
        first, second, blind = np.array(rows).T
        yield {
            "label": name,
            "readers": pair,
            "images": len(rows),
            "both_blind": int(blind.sum()),
            "agreement": float((first == second).mean()),
            "kappa": cohens_kappa(first, second, question.ordinal),
        }


def cohens_kappa(first: np.ndarray, second: np.ndarray, quadratic: bool) -> float | None:
    """Of two readers' class numbers. None if both always gave the same one, so that chance explains all."""
    places = np.arange(max(first.max(), second.max()) + 1)
    weights = (places[:, None] - places) ** 2 if quadratic else 1 - np.eye(len(places))
    shares = [np.bincount(answers, minlength=len(places)) / len(answers) for answers in (first, second)]
    by_chance = shares[0] @ weights @ shares[1]
    return float(1 - weights[first, second].mean() / by_chance) if by_chance else None
