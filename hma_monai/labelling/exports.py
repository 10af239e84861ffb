"""The readers' agreed answers in the forms that other programs read: label tables, and a JSON file for each image."""

import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from time import time_ns

import pandas as pd

from ..core.distributed import say
from ..core.errors import InputError
from ..core.files import explaining_write_errors, read_json, write_csv, write_json
from ..data.cache_files import file_identity
from ..data.names import GRADE, REFERABLE, listing
from .journal import Entry
from .questions import Answers, Question, parse_answers
from .studies import Studies

FOLDER, REPLACED = "labels", "replaced"
TABLE, BLIND_TABLE = "labels.csv", "blind.csv"
ByPicture = Mapping[str, Answers]


class Exports:
    """The journal decides what they say. A file that says anything else is moved to `replaced/`, not overwritten."""

    def __init__(self, folder: Path, questions: Sequence[Question], studies: Studies) -> None:
        self.folder, self.asked, self.studies = folder, {question.name: question for question in questions}, studies
        self._written: dict[Path, str] = {}

    def path(self, image: str) -> Path:
        return self.folder / FOLDER / f"{image}.json"

    def holds(self, image: str, answers: Answers) -> bool:
        try:
            return read_json(self.path(image)) == answers
        except InputError:
            return False

    def write(self, changed: Iterable[str], agreed: ByPicture, blind: ByPicture) -> None:
        """The files of the `changed` pictures, and both tables. Copies of a picture count once in the blind one."""
        for picture in changed:
            for row in self.studies.rows_of(picture):
                self._write_file(self.studies.ids[row], agreed.get(picture))
        for name, answers, most in ((TABLE, agreed, None), (BLIND_TABLE, blind, 1)):
            rows = {row: each for picture, each in answers.items() for row in self.studies.rows_of(picture)[:most]}
            if rows or (self.folder / name).exists():
                self._write_table(self.folder / name, self._table(rows))

    def mend_files(self, agreed: ByPicture) -> None:
        """After a kill, an edit or a change of names."""
        wanted = {self.studies.ids[row]: agreed[each] for each in agreed for row in self.studies.rows_of(each)}
        stale = []
        for image, path in self._files().items():
            if image in wanted and self.holds(image, wanted[image]):
                del wanted[image]
            elif image in self.studies:
                stale.append(str(self._move_aside(path)))
        for image, answers in wanted.items():
            self._write_file(image, answers)
        if stale:
            say(f"Moved aside, because they are not the answers for the picture of that name:{listing(stale)}")

    def earlier_labels(self) -> list[Entry]:
        """Those of a folder without a journal, which has only the JSON files. They have no reader or picture yet."""
        entries = []
        for image, path in self._files().items():
            given, time = read_json(path), datetime.fromtimestamp(int(path.stat().st_mtime), UTC)
            try:
                asked = (
                    [self.asked.get(name) or Question(name, ()) for name in given] if isinstance(given, dict) else ()
                )
                answers = parse_answers(asked, given, image)
            except InputError as error:
                raise InputError(f"{path} cannot be imported. {error}") from None
            entries.append(Entry(event="imported", time=time, image=image, answers=answers))
        return entries

    def _files(self) -> dict[str, Path]:
        folder = self.folder / FOLDER
        paths = sorted(folder.rglob("[!.]*.json"))
        return {path.relative_to(folder).as_posix().removesuffix(".json"): path for path in paths}

    def _move_aside(self, path: Path) -> Path:
        aside = (self.folder / REPLACED / path.relative_to(self.folder)).with_stem(f"{path.stem}-{time_ns()}")
        with explaining_write_errors(path):
            aside.parent.mkdir(parents=True, exist_ok=True)
            return path.replace(aside)

    def _write_table(self, path: Path, table: pd.DataFrame) -> None:
        if path.exists() and self._written.get(path) != file_identity(str(path)):  # someone may have edited it
            write_csv(fresh := path.with_name(f".partial-{path.name}"), table)
            if fresh.read_bytes() != path.read_bytes():
                say(f"{path.name} did not match the recorded answers, and is kept as {self._move_aside(path)}")
            fresh.unlink()
        write_csv(path, table)
        self._written[path] = file_identity(str(path))

    def _write_file(self, image: str, answers: Answers | None) -> None:
        if answers is None:
            self.path(image).unlink(missing_ok=True)
        else:
            write_json(self.path(image), answers)

    def _table(self, answers: Mapping[int, Answers]) -> pd.DataFrame:
        """A data set as it lies, which trains with the default settings."""
        rows = sorted(answers, key=self.studies.ids.__getitem__)
        way_back = Path(os.path.relpath(self.studies.root, self.folder)).as_posix()
        columns = {"image": [f"{way_back}/{self.studies.ids[row]}" for row in rows]}
        if any(map(self.studies.known_patient, rows)):
            columns["patient"] = self.studies.patients[rows].tolist()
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
