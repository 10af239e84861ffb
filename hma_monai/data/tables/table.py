"""A label table as people and spreadsheets save it, read as text with its row numbers."""

import csv
import gzip
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes

from ...core.errors import InputError
from ..images.reader import SUFFIXES as IMAGE_SUFFIXES
from ..names import composed, plain

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".xlsx", ".txt")
MAX_ROWS = 5_000_000
MAX_BYTES = 1_000_000_000
_LINES_TO_FIND_HEADER = 50
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""The first that fits is right: almost any bytes are valid Windows-1252."""


@dataclass(frozen=True)
class Column:
    """Most columns hold a few distinct texts, so each text is kept, and parsed, once."""

    path: Path
    title: str
    rows: np.ndarray
    """Row numbers as a spreadsheet shows them."""
    codes: np.ndarray
    texts: list[str]
    cut_row: int | None
    """The first row that ends before this column. That is a mistake only if the column is read."""

    def parse(self, meaning: Callable[[str], Any], dtype: Any = object) -> np.ndarray:
        """`meaning` of each cell. A `ValueError` from it completes the sentence "'cell' …" in the message."""
        if self.cut_row:
            raise InputError(
                f"{self.path}, row {self.cut_row} ends before the column '{self.title}'. If the file was cut off, "
                "fetch it again. If the last cells are meant to be empty, add their delimiters."
            )
        meanings = []
        for code, text in enumerate(self.texts):
            try:
                meanings.append(meaning(text))
            except ValueError as error:
                row = self.rows[np.argmax(self.codes == code)]
                cell = f"'{text[:100]}'" if text else "an empty cell"
                raise InputError(f"{self.path}, row {row}, column '{self.title}': {cell} {error}.") from None
        return np.array(meanings, dtype)[self.codes]

    def share(self, test: Callable[[str], object]) -> float:
        """Of the filled cells, how many pass `test`; 0 if none is filled."""
        counts = np.bincount(self.codes).tolist()
        filled = [(bool(test(text)), count) for text, count in zip(self.texts, counts, strict=True) if text]
        return sum(count for passes, count in filled if passes) / max(1, sum(count for _, count in filled))


@dataclass(frozen=True)
class Table:
    path: Path
    rows: np.ndarray
    columns: dict[str, Column]
    """By `plain` title. Without a header they are called "column 1", "column 2" and so on."""

    def find(self, *titles: str) -> Column | None:
        """The column with the first of `titles` that the table has."""
        return next((self.columns[plain(title)] for title in titles if plain(title) in self.columns), None)

    def require(self, *titles: str) -> Column:
        if column := self.find(*titles):
            return column
        found = ", ".join(column.title for column in self.columns.values())
        raise InputError(f"{self.path} has no column '{titles[0]}'. Its columns are: {found}.")


@dataclass(frozen=True)
class _Header:
    delimiter: str
    above: int
    """How many rows lie above it."""
    sample: list[list[str]]
    """The file's first rows."""

    @property
    def cells(self) -> list[str]:
        return [cell.strip() for cell in self.sample[self.above] if cell.strip()]


def read_table(path: Path, *titles: Sequence[str]) -> Table:
    """The table in `path`. Its header is the row with one of the first `titles`, or of the next, or the fullest."""
    wanted = [{plain(title) for title in group} for group in titles]
    try:
        content = _sheet_as_csv(path, wanted) if path.suffix.lower() == ".xlsx" else _text(path)
        if not (header := _titled_header(content, wanted)) and path.suffix.lower() == ".txt":
            content = _with_tabs(content)
        cells, lengths = _read_cells(content, header or _fullest_row(content), titled=bool(header))
    except ImportError:  # a packed bundle may lack openpyxl, which is no fault of the table's to pass over
        raise
    except Exception as error:  # a damaged workbook can fail in almost any way
        reason = str(error).strip().removeprefix("Error tokenizing data. C error: ").rstrip(".")
        raise InputError(f"Cannot read the table {path}: {reason}.") from error
    return _tidy(path, cells, lengths)


def check_limits(rows: int = 0, size: int = 0) -> None:
    if rows > MAX_ROWS + 1:
        raise ValueError(f"it is over the limit of {MAX_ROWS:,} rows")
    if size > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES / 1e9:g} GB")


def _text(path: Path) -> bytes:
    """As UTF-8."""
    check_limits(size=path.stat().st_size)
    pieces, size = [], 0
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        while piece := file.read(1 << 24):
            check_limits(size=(size := size + len(piece)))
            pieces.append(piece)
    fitting = from_bytes(b"".join(pieces), cp_isolation=_ENCODINGS, threshold=np.inf, preemptive_behaviour=False)
    match = min(fitting, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match):
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252. Save it as 'CSV UTF-8' or as .xlsx")
    content = str(match).encode()
    check_limits(rows=max(content.count(b"\n"), content.count(b"\r")))
    return content


def _with_tabs(content: bytes) -> bytes:
    """A list without delimiters has a file name on each line, perhaps with numbers after it. Names may hold spaces."""
    if re.search(rb"[\t,;]", content[:1000]):
        return content
    rows = []
    for line in content.splitlines():
        words = line.strip().split(b" ")
        numbers: list[bytes] = []
        while len(words) > 1 and re.fullmatch(rb"-?[\d.]*", words[-1]):
            numbers.insert(0, words.pop())
        rows.append(b"\t".join([b" ".join(words), *filter(None, numbers)]))
    return b"\n".join(rows)


def _read_cells(content: bytes, header: _Header, *, titled: bool) -> tuple[pd.DataFrame, np.ndarray]:
    """Every cell from the header down, as text, indexed by row number; and how many cells each row really has."""
    above = header.above
    # As a category, a column of a few distinct texts takes a byte a cell. Columns of ids would only be slowed, and
    # pandas makes numbers of a category that has no title in letters.
    columns = list(itertools.zip_longest(*header.sample, fillvalue=""))
    kinds = {
        place: "category" if titled and len(set(column[above:])) < 8 and column[above][:1].isalpha() else object
        for place, column in enumerate(columns)
    }
    cells = pd.read_csv(
        io.BytesIO(content), sep=header.delimiter, header=None, names=range(len(columns)), dtype=kinds,
        na_filter=False, skip_blank_lines=False, skipinitialspace=True, encoding="utf-8-sig",
    )  # fmt: skip
    cells.index += 1
    rows = _rows(content, header.delimiter)
    lengths = np.fromiter(map(len, rows), np.int32, len(cells))  # pandas pads short rows
    cells, lengths = cells.iloc[above:], lengths[above:]
    if not titled and _is_data(header.cells):
        numbered = pd.DataFrame([[f"column {place + 1}" for place in cells.columns]], [0])
        return pd.concat([numbered, cells.astype(object)]), np.concatenate([[len(columns)], lengths])
    return cells, lengths


def _is_data(cells: list[str]) -> bool:
    """Whether a first row is already an image's, and not a header."""
    is_number = re.compile(r"-?[\d.]+").fullmatch
    return any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells) or all(map(is_number, cells[1:]))


def _rows(content: bytes, delimiter: str, lines: int | None = None) -> Iterator[list[str]]:
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig")
    return csv.reader(itertools.islice(text, lines), delimiter=delimiter, skipinitialspace=True)


def _first_rows(content: bytes) -> dict[str, list[_Header]]:
    """For each delimiter, the rows that might be the header."""
    samples = {delimiter: list(_rows(content, delimiter, _LINES_TO_FIND_HEADER)) for delimiter in "\t,;|"}
    return {
        delimiter: [row for above in range(len(sample)) if (row := _Header(delimiter, above, sample)).cells]
        for delimiter, sample in samples.items()
    }


def _titled_header(content: bytes, wanted: Sequence[set[str]]) -> _Header | None:
    rows = [row for rows in _first_rows(content).values() for row in rows]
    for titles in wanted:
        if found := [row for row in rows if titles & set(map(plain, row.cells))]:
            return max(found, key=lambda row: len(row.cells))  # a title may say "Image" too, but fills fewer cells
    return None


def _fullest_row(content: bytes) -> _Header:
    """The first row that is about as full as any, by the delimiter that gives most rows one length."""

    def evenness(rows: list[_Header]) -> tuple[int, int]:
        lengths = Counter(len(row.sample[row.above]) for row in rows)
        return max(((count, length) for length, count in lengths.items() if length > 1), default=(0, 0))

    if not (rows := max(_first_rows(content).values(), key=evenness)):
        raise ValueError("it is empty")
    most = max(len(row.cells) for row in rows)
    return next(row for row in rows if len(row.cells) >= max(most - 1, min(most, 2)))


def _sheet_as_csv(path: Path, wanted: Sequence[set[str]]) -> bytes:
    from .workbooks import sheets_as_csv  # openpyxl is slow to import

    texts = sheets_as_csv(path, check_limits)
    for titles in wanted:
        tables = [name for name, text in texts.items() if _titled_header(text, [titles])]
        if len(tables) > 1:
            raise ValueError(f"the sheets '{tables[0]}' and '{tables[1]}' both list images. Put all rows on one sheet")
        if tables:
            return texts[tables[0]]
    return max(texts.values(), key=len, default=b"")


def _tidy(path: Path, cells: pd.DataFrame, lengths: np.ndarray) -> Table:
    """Trim the cells, and drop empty rows, repeats of the header and columns without a title."""
    titles = [composed(title.strip()) for title in cells.iloc[0]]
    coded = []
    filled, like_header = np.zeros(len(cells), bool), np.ones(len(cells), bool)
    for place, title in enumerate(titles):
        codes, distinct = pd.factorize(cells.pop(place))
        texts = np.array([composed(text.strip()) for text in distinct.tolist()], object)
        filled |= (texts != "")[codes]
        like_header &= (texts == title)[codes]
        coded.append((codes.astype(np.int32), texts))
    keep = filled & ~like_header
    rows, lengths = cells.index.to_numpy()[keep], lengths[keep]
    if not len(rows):
        raise InputError(f"{path} has a header but no rows.")
    columns: dict[str, Column] = {}
    for place, (title, (codes, texts)) in enumerate(zip(titles, coded, strict=True)):
        codes, used = pd.factorize(codes[keep])
        cut_row = next(iter(rows[lengths <= place]), None) if title else None
        column = Column(path, title or str(place + 1), rows, codes.astype(np.int32), texts[used].tolist(), cut_row)
        if plain(title) in columns:
            raise InputError(f"{path} has two columns called '{title}'. Remove or rename one.")
        if title:
            columns[plain(title)] = column
        elif place and any(titles[:place]):  # an untitled first column is a row counter
            column.parse(_nothing)
    return Table(path, rows, columns)


def _nothing(text: str) -> None:
    if text:
        raise ValueError("has no title above it. Name the column, or put quotes round cells that hold the delimiter")
