"""A study's tables, each as CSV, Markdown and LaTeX."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..core.files import write_csv, write_text
from ..metrics.estimates import rows_of
from ..metrics.scores import METRICS
from ..reporting.page import Cell, Table
from ..reporting.wording import number, signed
from .layouts import Column, Layout

_DIFFERENCE = {
    "difference": "difference",
    "ci_low": "difference low",
    "ci_high": "difference high",
    "seeds_ci_low": "difference low with seeds",
    "seeds_ci_high": "difference high with seeds",
}
_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": "$<$", ">": "$>$", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$", "−": "$-$", "×": r"$\times$"}
    | {"Δ": r"$\Delta$", "τ": r"$\tau$", "₁": "$_1$", "₂": "$_2$"}
)


def write_layout(
    folder: Path, layout: Layout, summary: pd.DataFrame, differences: pd.DataFrame, titles: Mapping[str, str]
) -> Table | None:
    """Write the table's three files and return it for the report; nothing if no run has its setting."""
    if not (columns := layout.columns(summary)):
        for suffix in ("csv", "md", "tex"):  # from when the study had other methods
            (folder / f"{layout.name}.{suffix}").unlink(missing_ok=True)
        return None
    seeds = rows_of(summary, setting=layout.setting).groupby("method", sort=False)["n_seeds"].max()
    numbers = {"method": seeds.index.map(titles), "seeds": seeds}
    cells = [
        [Cell("Method"), *(Cell(titles[name]) for name in seeds.index)],
        [Cell("Seeds"), *map(Cell, map(str, seeds))],
    ]
    for column in columns:
        scores = _by_method(summary, column, seeds.index)
        numbers |= {column.title: scores["value"], f"{column.title} sd": scores["seed_sd"]}
        cells.append([Cell(column.title), *_score_cells(scores, column)])
    for column in (column for column in columns if column.paired and len(rows_of(differences, **column.score))):
        gaps = _by_method(differences, column, seeds.index)
        numbers["baseline"] = gaps["baseline"].map(titles)
        numbers |= {f"{column.title} {title}": gaps[name] for name, title in _DIFFERENCE.items()}
        heading = Cell(f"Δ {column.title}", "(over patients)\n[with seeds]")
        cells.append([heading, *map(_difference_cell, gaps.to_dict("records"))])
    caption = f"{layout.caption} ({', '.join(dict.fromkeys(column.score['dataset'] for column in columns))})"
    if len(baselines := numbers.get("baseline", pd.Series()).dropna().unique()) == 1:
        caption += f"; Δ is against {baselines[0]}"
    elif len(baselines):
        cells.append([Cell("Δ is against"), *map(Cell, numbers["baseline"].fillna(""))])
    header, *rows = zip(*cells, strict=True)
    table = Table(caption=caption, header=header, rows=rows)
    write_csv(folder / f"{layout.name}.csv", pd.DataFrame(numbers, index=seeds.index))
    write_text(folder / f"{layout.name}.md", as_markdown(table))
    write_text(folder / f"{layout.name}.tex", as_latex(table))
    return table


def _by_method(table: pd.DataFrame, column: Column, methods: pd.Index) -> pd.DataFrame:
    return rows_of(table, **column.score).set_index("method").reindex(methods)


def _score_cells(scores: pd.DataFrame, column: Column) -> list[Cell]:
    """Mean ± standard deviation over seeds, with the best in bold. Means of fewer labels say so, and do not compete."""
    labels = scores["n_labels"].max()
    comparable = scores["value"][scores["n_labels"] == labels]
    best = comparable.max() if METRICS[column.score["metric"]].better == "higher" else comparable.min()
    winner = number(best) if comparable.count() > 1 else None  # as printed, so that no hidden digit decides
    cells = []
    for row in scores.to_dict("records"):
        details = [f"± {row['seed_sd']:.3f}"] if row["n_seeds"] > 1 else []
        if 0 < row["n_labels"] < labels:
            details.append(f"({row['n_labels']:.0f} of {labels:.0f} labels)")
        text = "" if np.isnan(row["n_seeds"]) else number(row["value"])
        cells.append(Cell(text, " ".join(details), strong=row["n_labels"] == labels and text == winner))
    return cells


def _difference_cell(row: Mapping[str, Any]) -> Cell:
    intervals = [
        form.format(signed(row[f"{kind}_low"]), signed(row[f"{kind}_high"]))
        for kind, form in (("ci", "({}, {})"), ("seeds_ci", "[{}, {}]"))
        if not np.isnan(row[f"{kind}_low"])
    ]
    return Cell("" if np.isnan(row["difference"]) else signed(row["difference"]), "\n".join(intervals))


def _plain(cell: Cell) -> str:
    return " ".join(f"{cell.text} {cell.detail}".split())


def as_text(table: Table) -> str:
    header, *rows = ([_plain(cell) for cell in row] for row in (table.header, *table.rows))
    lines = pd.DataFrame([row[1:] for row in rows], [row[0] for row in rows], header[1:])
    return f"{table.caption}\n{lines.to_string()}"


def as_markdown(table: Table) -> str:
    def text(cell: Cell) -> str:
        escaped = re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", _plain(cell))
        return f"**{escaped}**" if cell.strong else escaped

    header, *rows = (f"| {' | '.join(map(text, row))} |" for row in (table.header, *table.rows))
    rule = "|:--|" + "--:|" * (len(table.header) - 1)
    return "\n".join([text(Cell(table.caption, strong=True)), "", header, rule, *rows, ""])


def as_latex(table: Table) -> str:
    """A `table` environment, for a document that loads booktabs and graphicx."""

    def line(cells: Sequence[Cell]) -> str:
        texts = [(_plain(cell).translate(_LATEX), cell.strong) for cell in cells]
        return " & ".join(rf"\textbf{{{text}}}" if strong else text for text, strong in texts) + r" \\"

    return "\n".join([
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{table.caption.translate(_LATEX)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
        "",
    ])  # fmt: skip
