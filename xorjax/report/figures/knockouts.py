"""The figures of one cell's knock-outs."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xorjax.core.formatting import number
from xorjax.report.figures.canvas import (
    BLUE,
    COLUMN,
    INK,
    LINE,
    MARGIN,
    MUTED,
    ORANGE,
    RULE,
    SMALL_TYPE,
    blank,
    fitted,
    panel,
    text_width,
)

_HARM = LinearSegmentedColormap.from_list("harm", ["#3f86c9", "#f6f6f4", "#e07b1f"]).with_extremes(bad=RULE)
_WIDEST_TILE, _GAP, _BAR = 0.42, 0.08, 1.3
_ROW = 0.19
_SMALL: dict[str, Any] = {"size": SMALL_TYPE, "va": "center"}


def heads_figure(heads: pd.DataFrame, metric: str, direction: int, width: float) -> Figure:
    """Draws a heat map with a row for each seed and a column for each head, within `width` inches."""
    runs = heads.drop_duplicates("seed")
    seeds = [
        f"seed {seed}" + ("" if status == "ok" else f", {status}") for seed, status in runs[["seed", "status"]].values
    ]
    left = text_width(seeds, SMALL_TYPE) + 0.08
    layers = list(heads["layer"].unique())
    columns = len(heads) // len(runs)
    room = width - 2 * MARGIN - left
    gap = min(_GAP, 0.2 * room / len(layers))
    tile = min(_WIDEST_TILE, (room - gap * (len(layers) - 1)) / columns)
    effects = heads["effect"].to_numpy(np.float64)
    extent = np.abs(effects[np.isfinite(effects)]).max(initial=0) or 1

    axes, rows = blank(0.1, 0.1), LINE * np.arange(len(seeds) + 1)
    for y, seed in zip(rows, seeds, strict=False):
        axes.text(left - 0.05, y + LINE / 2, seed, ha="right", **_SMALL)
    wide = tile * columns / len(layers)
    is_turned = text_width(layers, SMALL_TYPE) > wide + gap / 2
    for place, layer in enumerate(layers):
        own, start = heads[heads["layer"] == layer], left + place * (wide + gap)
        _tiles(axes, own, -direction / extent, start + tile * np.arange(columns // len(layers) + 1), rows)
        # Where even turned names would touch, only some layers get theirs.
        if place % int(np.ceil(LINE / (wide + gap))) == 0:
            axes.text(
                start + wide / 2, -0.19, layer, size=SMALL_TYPE, ha="center", va="bottom", rotation=90 * is_turned
            )
    _colour_bar(axes, f"change in {metric}", direction * extent, (left, rows[-1] + 0.26))
    return axes.figure  # type: ignore[return-value]


def _tiles(axes: Axes, heads: pd.DataFrame, to_harm: float, columns: Any, rows: Any) -> None:
    """Draws one layer's heads, between these edges. `to_harm` scales an effect to 1 for the worst."""
    shape, tile = (len(rows) - 1, len(columns) - 1), columns[1] - columns[0]
    harm = np.clip(heads["effect"].to_numpy(np.float64).reshape(shape) * to_harm, -1, 1)
    lines: dict[str, Any] = {"edgecolors": "white", "linewidth": 0.4 * (tile > 0.06)}
    axes.pcolormesh(columns, rows, harm, cmap=_HARM, vmin=-1, vmax=1, clip_on=False, **lines)
    down, across = np.nonzero(heads["in_set"].fillna(False).to_numpy(bool).reshape(shape))
    dot = min(3, 50 * tile)
    axes.plot(columns[across] + tile / 2, rows[down] + LINE / 2, "o", color=INK, ms=dot, mew=0, clip_on=False)
    labels = [f"[{head}]" for head in range(shape[1])]
    step = int(np.ceil((text_width(labels, SMALL_TYPE) + 0.02) / tile))
    for x, label in list(zip(columns, labels, strict=False))[: shape[1] - step + 1 : step]:
        axes.text(x + tile / 2, -0.09, label, ha="center", color=MUTED, **_SMALL)


def _colour_bar(axes: Axes, title: str, best: float, corner: tuple[float, float]) -> None:
    """Draws the scale from the worst change to the `best`."""
    (left, top), harm = corner, np.linspace(1, -1, 31)
    edges = np.linspace(left, left + _BAR, len(harm) + 1)
    axes.pcolormesh(edges, [top, top + 0.09], harm[None], cmap=_HARM, clip_on=False)
    axes.text(left, top - 0.09, fitted([title], 2, SMALL_TYPE, 1)[0], color=MUTED, **_SMALL)
    axes.text(left, top + 0.23, f"{number(-best, '+')}\nworse", **_SMALL)
    axes.text(left + _BAR, top + 0.23, f"{number(best, '+')}\nbetter", ha="right", **_SMALL)


def effects_figure(effects: pd.DataFrame, runs: pd.DataFrame, title: str) -> Figure:
    """Plots a line for each of `effects`, with its interval and with each seed's own effect from `runs`."""
    places = list(zip(effects["layer"], effects["rank"].fillna(0), strict=True))
    labels = [f"{layer}, rank {rank}" if rank else layer for layer, rank in places]
    left, high = text_width(labels, SMALL_TYPE) + 0.1, _ROW * len(labels) + 0.06
    figure = Figure((COLUMN - 2 * MARGIN, high))
    axes = panel(figure, left, 0, COLUMN - 2 * MARGIN - left - 0.2, high)
    by_place = runs.groupby(["layer", runs["rank"].fillna(0)])["effect"]
    for y, place in enumerate(places):
        own = by_place.get_group(place).to_numpy()[:256] if place in by_place.groups else np.zeros(0)
        jitter = (np.arange(len(own)) * 0.618 % 1 - 0.5) * 0.6
        axes.plot(own, y + jitter, "o", color=ORANGE, alpha=0.5, ms=2, mew=0)
        if y and place[1] == 1:
            axes.axhline(y - 0.5, color=RULE, linewidth=0.5)
    lines = np.arange(len(labels))
    axes.axvline(0, color=MUTED, linewidth=0.7)
    axes.hlines(lines, effects["low"], effects["high"], color=BLUE, linewidth=1.2, zorder=3)
    axes.plot(effects["effect"], lines, "o", color=BLUE, markersize=4, zorder=3)
    axes.set_yticks(lines, labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.set_xlabel(fitted([title], 2, SMALL_TYPE, 2)[0], size=SMALL_TYPE)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:.3g}")
    axes.tick_params(length=2, pad=2)
    return figure
