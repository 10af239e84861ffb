"""Radar charts of a method against a baseline (the thesis's Figures 17 and 18)."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ..metrics.estimates import rows_of
from ..reporting.drawing import COLOURS, as_svg, house_style, panel
from ..reporting.page import Chart, Charts
from .layouts import Column

_INNERMOST = 0.15
_COLOURS = COLOURS[1], COLOURS[0]


@house_style()
def radar_charts(
    summary: pd.DataFrame, spokes: Sequence[Column], pairs: Sequence[tuple[str, str]], titles: Mapping[str, str]
) -> Charts:
    """A spoke spans the intervals of all methods shown, so that a gap within the noise also looks small."""
    methods = list(dict.fromkeys(name for pair in pairs for name in pair))
    columns = ["value", "ci_low", "ci_high"]
    scores = np.stack(
        [rows_of(summary, **spoke.score).set_index("method").reindex(methods)[columns] for spoke in spokes]
    )
    low, high = np.fmin.reduce(scores, (1, 2), keepdims=True), np.fmax.reduce(scores, (1, 2), keepdims=True)
    radii = _INNERMOST + (1 - _INNERMOST) * (scores - low) / np.maximum(high - low, 1e-9)  # (spokes, methods, 3)
    angles = np.linspace(0, 2 * np.pi, len(spokes), endpoint=False)
    names = [
        f"{spoke.title}\n" + ("undefined" if np.isnan(start) else f"{start:.3f} to {end:.3f}")
        for spoke, start, end in zip(spokes, low.flat, high.flat, strict=True)
    ]
    charts = []
    for pair in pairs:
        legend = {titles[name]: {"color": colour, "marker": "o"} for name, colour in zip(pair, _COLOURS, strict=True)}
        figure, axes = panel("", legend, (2.6, 2.6), (1.3, 0.85, 1.3, 0.8), polar=True)
        axes.set(theta_offset=np.pi / 2, theta_direction=-1, ylim=(0, 1.03), yticks=[_INNERMOST], yticklabels=[])
        axes.set_xticks(angles, names, fontsize=8)
        axes.tick_params("x", pad=26)
        for name, colour, offset in zip(pair, _COLOURS, (0.025, -0.025), strict=True):
            value, *ends = radii[:, methods.index(name)].T
            axes.plot(np.append(angles, 0), np.append(value, value[0]), "o-", color=colour)
            axes.vlines(angles + offset, *ends, color=colour, alpha=0.35, linewidth=3)
        charts.append(Chart(name="radar", svg=as_svg(figure), caption=" against ".join(legend)))
    caption = (
        "Radar charts of means over seeds, with bars for their 95% intervals over patients. Each spoke runs outwards "
        "over the range under its name, so further out is better for ↑ and worse for ↓."
    )
    return Charts(charts, caption)
