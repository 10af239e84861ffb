"""What all figures share. They are laid out by fixed margins, since measuring text would double their cost."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's
GUIDE: dict[str, Any] = {"color": "#9aa3ad", "linewidth": 0.8, "linestyle": ":"}
_STYLE = {
    "text.parse_math": False,  # a label may hold dollar signs
    "svg.fonttype": "none",  # text stays text: the viewer's fonts cover every script
    "svg.hashsalt": "",  # the same results give the same file
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.titlesize": 10,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 4.5,
}
_GAP = (0.75, 0.95)  # inches beside and between rows of panels, for ticks and titles
_LEGEND_LINE = 0.22


@contextmanager
def house_style() -> Iterator[None]:
    """Figures are made and saved within this, whatever the user's own matplotlib settings. Also a decorator."""
    from matplotlib import style

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def panels(
    titles: Sequence[str],
    legend: Mapping[str, Mapping[str, Any]],
    size: tuple[float, float],
    columns: int,
    gap: tuple[float, float] = _GAP,
    **kind: Any,
) -> tuple["Figure", list["Axes"]]:
    """A panel of `size` inches for each title, under a legend of names and their line styles."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    rows = math.ceil(len(titles) / columns)
    columns = math.ceil(len(titles) / rows)
    entry_width = 0.7 + 0.075 * max(map(len, legend), default=0)
    width = max(columns * (size[0] + gap[0]) + gap[0] / 2, entry_width + gap[0])
    side_by_side = max(int((width - gap[0]) / entry_width), 1)
    height = rows * (size[1] + gap[1]) + math.ceil(len(legend) / side_by_side) * _LEGEND_LINE + 0.1
    figure = Figure((width, height))
    axes = []
    for index, title in enumerate(titles):
        row, column = divmod(index, columns)
        left, bottom = gap[0] * 0.9 + column * (size[0] + gap[0]), 0.5 + (rows - 1 - row) * (size[1] + gap[1])
        axes.append(figure.add_axes((left / width, bottom / height, size[0] / width, size[1] / height), **kind))
        axes[-1].set_title(textwrap.fill(title, int(13 * size[0]), max_lines=2, placeholder="…"))
    handles = [Line2D([], [], **style) for style in legend.values()]
    figure.legend(handles, list(legend), loc="upper left", ncols=side_by_side, borderaxespad=0)
    return figure, axes


def label_axes(axes: "Axes", x: str, y: str, width: float) -> None:
    """Name both axes of a panel that is `width` inches wide."""
    axes.set(xlabel=x, ylabel=y)
    axes.xaxis.set_label_coords(0.5, -0.28 / width)
    axes.yaxis.set_label_coords(-0.45 / width, 0.5)


def as_svg(figure: "Figure") -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()
