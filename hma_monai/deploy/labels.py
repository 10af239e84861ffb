"""The labels that people have given. Each is on disk before it is acknowledged."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import InputError, did_you_mean
from ..core.files import read_json, write_csv, write_json

FOLDER = "labels"
TABLE = "labels.csv"
Answers = dict[str, int | None]
"""For each label name 1, 0, or None for "cannot tell"."""


class LabelStore:
    """A JSON file for each labelled image, and the same as one table.

    Answers are kept by name, and none is dropped, so the folder can be used again with a model of other labels.
    """

    def __init__(self, folder: Path, names: Sequence[str], images: Iterable[str]) -> None:
        self.folder, self.names = folder, tuple(names)
        self._lock = Lock()
        self._answers = {image: self._read(image) for image in images if self.path(image).is_file()}
        if self._answers:
            self._write_table()  # a kill may have come between a label's file and the table

    def path(self, image: str) -> Path:
        return self.folder / FOLDER / f"{image}.json"

    def labelled(self) -> dict[str, Answers]:
        """The images that have an answer for every label."""
        with self._lock:
            return {image: answers for image, answers in self._answers.items() if answers.keys() >= set(self.names)}

    def examples(self) -> tuple[list[str], np.ndarray]:
        """The images with a yes or a no, and their float32 targets (images, labels), which are NaN for the rest."""
        with self._lock:
            table = self._table().reindex(columns=self.names).replace(-1, np.nan).dropna(how="all")
        return table.index.tolist(), table.to_numpy(np.float32, copy=True)

    def save(self, image: str, given: Any) -> None:
        answers = _checked(given, f"The label of {image}")
        for name in answers.keys() - set(self.names):
            raise InputError(f"The model has no label '{name}'.{did_you_mean(name, self.names)}")
        if missing := [name for name in self.names if name not in answers]:
            raise InputError(f"The label of {image} has no answer for {', '.join(missing)}. Give 1, 0 or null.")
        with self._lock:
            answers = self._answers.get(image, {}) | answers
            write_json(self.path(image), answers)
            self._answers[image] = answers
            self._write_table()

    def remove(self, image: str) -> None:
        with self._lock:
            self.path(image).unlink(missing_ok=True)
            self._answers.pop(image, None)
            self._write_table()

    def _read(self, image: str) -> Answers:
        return _checked(read_json(self.path(image)), str(self.path(image)))

    def _table(self) -> pd.DataFrame:
        """With −1 for "cannot tell", which is how label tables mark an uncertain label."""
        images = sorted(self._answers)
        rows = [{name: -1 if answer is None else answer for name, answer in self._answers[i].items()} for i in images]
        return pd.DataFrame(rows, pd.Index(images, name="image"), dtype=float)

    def _write_table(self) -> None:
        write_csv(self.folder / TABLE, self._table().fillna(-1).astype(int).reset_index())


def _checked(given: Any, what: str) -> Answers:
    if not isinstance(given, dict) or any(answer not in (0, 1, None) for answer in given.values()):
        raise InputError(
            f'{what} must be JSON such as {{"Edema": 1}}, with 1, 0 or null ("cannot tell") for each name.'
        )
    return {name: None if answer is None else int(answer) for name, answer in given.items()}
