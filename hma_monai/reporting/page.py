"""A self-contained page of sections, each of paragraphs, tables and charts. All text in them is escaped."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .. import __version__
from ..core.files import write_text
from ..metrics.predictions import Provenance

REPORT = "report.html"
FIGURES = "figures"


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""
    """A smaller second line, such as an interval."""
    strong: bool = False
    faint: bool = False


@dataclass(frozen=True, kw_only=True)
class Table:
    caption: str = ""
    header: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    """The first cell of each names the row."""
    note: str = ""
    folded: bool = False
    """Show only the caption until it is clicked."""


@dataclass(frozen=True, kw_only=True)
class Chart:
    name: str
    """The file's name in `figures`, without its extension."""
    svg: str
    caption: str

    @property
    def address(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg.encode()).decode()


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[str | Table | Chart | Mapping[str, str]]
    """A mapping is a list of terms and their meanings. A section without blocks is left out."""


def write_page(output_dir: Path, provenance: Provenance, sections: Sequence[Section]) -> None:
    """Write `report.html`, ending with how the run was made, and save each chart in `figures` too."""
    sections = [section for section in (*sections, _provenance_section(provenance)) if section.blocks]
    for chart in (block for section in sections for block in section.blocks if isinstance(block, Chart)):
        write_text(output_dir / FIGURES / f"{chart.name}.svg", chart.svg)
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.tests["chart"] = lambda block: isinstance(block, Chart)
    write_text(output_dir / REPORT, templates.get_template("page.html").render(about=provenance, sections=sections))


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
