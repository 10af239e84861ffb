"""A self-contained page of sections, each of paragraphs, tables and charts. All text in them is escaped."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from enum import Enum
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .. import __version__
from ..core.files import write_text
from ..data.names import FOR_EXAMPLE
from ..metrics.predictions import Provenance

REPORT = "report.html"
FIGURES = "figures"
_LONGEST_NAME = 48  # characters of up to four bytes, in a file name of up to 255


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""
    """A smaller second line, such as an interval."""
    strong: bool = False
    faint: bool = False
    alert: bool = False
    """Marks a failure."""


@dataclass(frozen=True, kw_only=True)
class Table:
    caption: str = ""
    header: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    """The first cell of each names the row."""
    note: str = ""
    folded: bool = False
    """Show only the caption until it is clicked. A print always has the table."""


@dataclass(frozen=True, kw_only=True)
class Chart:
    name: str
    """Of its file in `figures`. Any text will do: `write_page` makes it a safe and distinct name."""
    svg: str
    caption: str

    @property
    def address(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg.encode()).decode()


@dataclass(frozen=True)
class Charts:
    """Figures of one kind, side by side under one caption. Their own captions are for those who cannot see them."""

    charts: Sequence[Chart]
    caption: str


@dataclass(frozen=True)
class Notes:
    """Warnings about the blocks beside them."""

    texts: Sequence[str]


@dataclass(frozen=True)
class Link:
    """A paragraph that ends with a link to a file beside the page."""

    text: str
    file: str


class Status(Enum):
    """From the worst to the best."""

    FAILS = "No"
    WEAK = "Only in part"
    UNCLEAR = "Cannot tell"
    HOLDS = "Yes"

    @property
    def rank(self) -> int:
        return list(Status).index(self)


@dataclass(frozen=True)
class Statement:
    status: Status
    text: str
    rest: str = ""
    """What follows `text` without its emphasis."""

    def __str__(self) -> str:
        return f"{self.text} {self.rest}".strip()


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Statements under the questions that they answer. Without a title it is the page's opening."""

    title: str = ""
    detail: str = ""
    answers: Mapping[str, Sequence[Statement]]
    notes: Sequence[str] = ()


Block = str | Table | Chart | Charts | Notes | Link | Verdict | Mapping[str, str]


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    """A mapping is a list of terms and their meanings. A section without blocks is left out."""


def write_page(output_dir: Path, provenance: Provenance, sections: Sequence[Section]) -> None:
    """Write `report.html`, ending with how the run was made, and save each chart in `figures` too.

    The notes of `provenance` follow the first block, which is the page's conclusion.
    """
    first, *rest = [section for section in (*sections, _provenance_section(provenance)) if section.blocks]
    first = replace(first, blocks=[first.blocks[0], Notes(provenance.notes), *first.blocks[1:]])
    files: dict[Chart, str] = {}
    _remove_figures(output_dir)
    for block in (block for section in (first, *rest) for block in section.blocks):
        for chart in block.charts if isinstance(block, Charts) else [block] if isinstance(block, Chart) else []:
            files[chart] = _free_name(chart.name, list(files.values()))
            write_text(output_dir / files[chart], chart.svg)
    page = render("page.html", output_dir, title=provenance.title, sections=[first, *rest], files=files)
    write_text(output_dir / REPORT, page)


def _remove_figures(output_dir: Path) -> None:
    """Those of the report that is being replaced, and so none of the user's own."""
    if (output_dir / REPORT).exists():
        earlier = (output_dir / REPORT).read_text(encoding="utf-8", errors="replace")
        for name in re.findall(rf"<figcaption>({FIGURES}/\w*\.svg)<", earlier):
            (output_dir / name).unlink(missing_ok=True)


def render(template: str, output_dir: Path, **content: Any) -> str:
    """A page of this package, headed by the run's name and today's date."""
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.tests["a"] = lambda block, kind: type(block).__name__ == kind
    templates.filters["shareable"] = lambda note: note.partition(FOR_EXAMPLE)[0]
    return templates.get_template(template).render(run=output_dir.resolve().name, date=date.today(), **content)


def _free_name(name: str, taken: Sequence[str]) -> str:
    stem = re.sub(r"\W+", "_", name.lower())[:_LONGEST_NAME].strip("_")
    names = (f"{FIGURES}/{stem}{f'_{number}' * (number > 1)}.svg" for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def _provenance_section(provenance: Provenance) -> Section:
    weights = {f"{name} weights": f"SHA-256 {sha256}" for name, sha256 in provenance.weights.items()}
    software = f"hma-monai {__version__}, MONAI {version('monai')}, PyTorch {version('torch')}"
    blocks: list[Any] = [{**provenance.facts, **weights, "Software": software}]
    if rows := [[Cell(key), Cell(_shown(value))] for key, value in provenance.settings.items()]:
        blocks.append(Table(caption="All settings", header=[Cell("Key"), Cell("Value")], rows=rows, folded=True))
    return Section("How this was made", blocks)


def _shown(value: Any) -> str:
    """A setting's value. Folders above the last can name people, so they are left out."""
    if isinstance(value, list | tuple):
        return ", ".join(map(_shown, value)) or "none"
    if isinstance(value, PurePath) or (isinstance(value, str) and (Path(value).is_absolute() or Path(value).exists())):
        return PurePath(value).name
    return "none" if value is None else str(value)
