"""The readers' agreed answers in the forms that other programs read: label tables, and a JSON file for each image."""

import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from ..core.distributed import say
from ..core.errors import InputError
from ..core.files import read_json, write_csv, write_json
from ..data.names import GRADE, REFERABLE, listing
from .journal import Entry
from .questions import Answers, Question
from .studies import Studies

FOLDER = "labels"
TABLE, BLIND_TABLE = "labels.csv", "blind.csv"
ByPicture = Mapping[str, Answers]


class Exports:
    def __init__(self, folder: Path, questions: Sequence[Question], studies: Studies) -> None:
        self.folder, self.asked, self.studies = folder, {question.name: question for question in questions}, studies

    def path(self, image: str) -> Path:
        return self.folder / FOLDER / f"{image}.json"

    def write(self, changed: Iterable[str], agreed: ByPicture, blind: ByPicture) -> None:
        """The files of the `changed` pictures, and both tables. Copies of a picture count once in the blind one."""
        for picture in changed:
            for row in self.studies.rows_of(picture):
                self._write_file(self.studies.ids[row], agreed.get(picture))
        for name, answers, most in ((TABLE, agreed, None), (BLIND_TABLE, blind, 1)):
            rows = {row: each for picture, each in answers.items() for row in self.studies.rows_of(picture)[:most]}
            if rows or (self.folder / name).exists():
                write_csv(self.folder / name, self._table(rows))

    def mend_files(self, agreed: ByPicture) -> None:
        """After a kill, an edit or a change of names. A file that says anything else is moved aside, not lost."""
        wanted = {self.studies.ids[row]: agreed[each] for each in agreed for row in self.studies.rows_of(each)}
        stale = []
        for image, path in _files(self.folder).items():
            if image in wanted and _holds(path, wanted[image]):
                del wanted[image]
            elif image in self.studies:
                stale.append(str(path.replace(path.with_suffix(f".old-{path.stat().st_mtime_ns}"))))
        for image, answers in wanted.items():
            self._write_file(image, answers)
        if stale:
            say(f"Moved aside, because they are not the answers for the picture of that name:{listing(stale)}")

    def _write_file(self, image: str, answers: Answers | None) -> None:
        if answers is None:
            self.path(image).unlink(missing_ok=True)
        else:
            write_json(self.path(image), answers)

    def _table(self, answers: Mapping[int, Answers]) -> pd.DataFrame:
        """A data set as it lies, which trains with the default settings."""
        rows = sorted(answers, key=self.studies.ids.__getitem__)
        images = [self.studies.ids[row] for row in rows]
        way_back = Path(os.path.relpath(self.studies.root, self.folder)).as_posix()
        columns = {"image": [f"{way_back}/{image}" for image in images]}
        if (patients := self.studies.patients[rows].tolist()) != images:
            columns["patient"] = patients
        found = self.studies.images.manifest  # what only the folder's own table says would be lost to this one
        if (self.studies.study_ids != found.studies).any():
            columns["study"] = self.studies.study_ids[rows].tolist()
        if (self.studies.views != found.groups.get("view", "unknown")).any():
            columns["view"] = self.studies.views[rows].tolist()
        names = dict.fromkeys(name for row in rows for name in answers[row])
        if GRADE in names and REFERABLE in names:  # in a table with grades, `referable` is read off them
            del names[REFERABLE if GRADE in self.asked else GRADE]
        for name in names:
            cells = [answers[row].get(name) for row in rows]
            has_classes = (
                name == GRADE or str in set(map(type, cells)) or (name in self.asked and self.asked[name].classes)
            )
            unknown = "" if has_classes else "cannot tell"  # training may take an empty binary cell for a no
            columns[name] = [unknown if cell is None else str(cell) for cell in cells]
        return pd.DataFrame(columns, dtype=object)


def earlier_labels(folder: Path) -> list[Entry]:
    """Those of a folder without a journal, which has only the JSON files. They have no reader, and no picture yet."""
    entries = []
    for image, path in _files(folder).items():
        given = read_json(path)
        if not isinstance(given, dict) or not all(
            each in (0, 1, None) or isinstance(each, str) for each in given.values()
        ):
            raise InputError(f'{path} must be JSON such as {{"Edema": 1}}, with 1, 0 or null for each name.')
        answers = {name: int(each) if each in (0, 1) else each for name, each in given.items()}
        time = datetime.fromtimestamp(int(path.stat().st_mtime), UTC)
        entries.append(Entry(event="imported", time=time, image=image, answers=answers))
    return entries


def _files(folder: Path) -> dict[str, Path]:
    paths = sorted((folder / FOLDER).rglob("[!.]*.json"))
    return {path.relative_to(folder / FOLDER).as_posix().removesuffix(".json"): path for path in paths}


def _holds(path: Path, answers: Answers) -> bool:
    try:
        return read_json(path) == answers
    except InputError:
        return False
