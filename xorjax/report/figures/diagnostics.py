"""The figures of calibration and of a logit bias. Each has a panel for each title, within `width` inches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from xorjax.report.figures.canvas import (
    BLUE,
    COLUMN,
    LINE,
    MARGIN,
    MUTED,
    SERIES,
    SMALL_TYPE,
    fitted,
    legend_below,
    line_count,
    mark,
    panel,
)
from xorjax.stats.sensitivity import Response

_PANEL = 1.6
"""The least inches across a panel with its numbers."""
_BARS = "#c9d3df"
# A bin with fewer answers than this shows only noise.
_LEAST_COUNT = 10


def _panels(titles: Sequence[str], width: float, x_label: str, y_label: str) -> tuple[Figure, list[Axes]]:
    """Lays out panels in as many columns as fit. One or two of them take only a column's width."""
    across = min(len(titles), int(width / _PANEL))
    down, left, gap = -(-len(titles) // across), 0.55, 0.42
    total = min(width, COLUMN if across <= 2 else width) - 2 * MARGIN
    wide = (total - left - 0.1 - gap * (across - 1)) / across
    high = min(wide, 1.8)
    titles = fitted(titles, wide + 0.2, SMALL_TYPE, 5)
    step = high + 0.5 + LINE * line_count(titles)
    figure, panels = Figure((total, down * step)), []
    for i, title in enumerate(titles):
        row, column = divmod(i, across)
        axes = panel(figure, left + column * (wide + gap), (down - 1 - row) * step, wide, high)
        axes.text(0.5, 1 + 0.06 / high, title, size=SMALL_TYPE, ha="center", va="bottom", transform=axes.transAxes)
        axes.set_xlabel(x_label, size=SMALL_TYPE)
        axes.set_ylabel("" if column else fitted([y_label], high + 0.45, SMALL_TYPE, 1)[0], size=SMALL_TYPE, labelpad=2)
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter("{x:.3g}")
        axes.tick_params(length=2, pad=2)
        panels.append(axes)
    return figure, panels


def reliability_figure(titles: Sequence[str], bins: pd.DataFrame, width: float) -> Figure:
    """Plots accuracy against confidence. The index of `bins` is the cell, in the order of the titles."""
    figure, panels = _panels(titles, width, "confidence", "accuracy")
    for axes, (_, own) in zip(panels, bins.groupby(level=0, sort=False), strict=True):
        shown = own[own["count"] >= min(_LEAST_COUNT, own["count"].max())]
        axes.bar((own["bin"] - 0.5) / len(own), own["count"] / max(own["count"].sum(), 1), 0.9 / len(own), color=_BARS)
        axes.plot([0, 1], [0, 1], color=MUTED, linewidth=0.7, linestyle="--")
        axes.plot(shown["confidence"], shown["accuracy"], "o-", color=BLUE, markersize=2.5, linewidth=1, clip_on=False)
        axes.set(xlim=(0, 1), ylim=(0, 1), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    legend = {
        "accuracy in a bin": mark(BLUE, "o", "-", markersize=2.5),
        "calibrated": mark(MUTED, line="--", lw=0.7),
        "share of answers": Patch(color=_BARS),
    }
    legend_below(figure, legend, 0.42)
    return figure


def bias_parameters_figure(titles: Sequence[str], values: pd.DataFrame, width: float) -> Figure:
    """Plots a bias's parameters by layer. `values` has a row for each cell, seed, layer, parameter and head."""
    figure, panels = _panels(titles, width, "", "value")
    styles = dict(zip(values["parameter"].unique(), SERIES, strict=False))
    finite = np.append(values["value"][np.isfinite(values["value"])], 0)
    for axes, (_, own) in zip(panels, values.groupby(level=0, sort=False), strict=True):
        layers = list(own["layer"].unique())
        for i, (name, (colour, marker)) in enumerate(styles.items()):
            points = own[own["parameter"] == name]
            spread = (np.arange(len(points)) * 0.618 % 1 - 0.5) * 0.6
            x = points["layer"].map(layers.index) + (i + spread - (len(styles) - 1) / 2) * 0.8 / len(styles)
            axes.scatter(x, points["value"], 7, colour, marker=marker, alpha=0.6, linewidths=0)
        axes.axhline(0, color=MUTED, linewidth=0.7)
        margin = 0.05 * np.ptp(finite) + 1e-3
        axes.set(xlim=(-0.5, len(layers) - 0.5), ylim=(finite.min() - margin, finite.max() + margin))
        slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if len(layers) > 2 else {}
        axes.set_xticks(range(len(layers)), layers, **slant)
    legend_below(figure, {name: mark(*style) for name, style in styles.items()}, 0.5)
    return figure


def sensitivity_figure(responses: Sequence[Response], width: float) -> Figure:
    figure, panels = _panels(
        [response.term for response in responses], width, "beta", f"change in {responses[0].metric}"
    )
    legend: dict[str, Artist] = {"mean change": mark(BLUE, "o", "-", markersize=3)}
    for axes, response in zip(panels, responses, strict=True):
        axes.axhline(0, color=MUTED, linewidth=0.7)
        if response.lows != response.highs:
            legend["95% interval"] = axes.fill_between(
                response.betas, response.lows, response.highs, color=BLUE, alpha=0.15, linewidth=0
            )
        axes.plot(response.betas, response.changes, "o-", color=BLUE, markersize=3, linewidth=1.2)
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    legend_below(figure, legend, 0.42)
    return figure
