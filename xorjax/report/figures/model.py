"""The figures of one trained model."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from xorjax.report.figures.canvas import (
    COLUMN,
    INK,
    LINE,
    MARGIN,
    MUTED,
    RULE,
    SMALL_TYPE,
    TEXT_WIDTH,
    blank,
    fitted,
    legend_below,
    line_count,
    mark,
    panel,
    shortened,
    text_width,
)
from xorjax.report.model_view import SURFACE_AXIS, AttentionMaps, Matrix, Surface

_GAP = 0.12
_SMALLEST_SIDE = 0.1
"""The inches of a square of a map, which a line of the smallest type just fits."""
_PAGE = 7.2
"""The inches down a page that the maps of one figure may take."""
_BAR = 0.9
_SIDE_WITH_NUMBERS = 0.4


class _Map(NamedTuple):
    name: str
    values: NDArray[np.float64]
    extent: float | None
    """The size of the largest entry, or None for shares from 0 to 1."""

    @property
    def title(self) -> str:
        return self.name + ("" if self.extent is None else f" (\N{PLUS-MINUS SIGN}{self.extent:.2g})")


class Strip(NamedTuple):
    """Maps that go side by side under one title: an attention's heads, or one head's weights and terms."""

    title: str
    queries: list[str]
    keys: list[str]
    maps: list[_Map]


class _Layout:
    """The sizes, in inches, at which these strips fit a width."""

    def __init__(self, strips: Sequence[Strip], width: float) -> None:
        keys = max(len(strip.keys) for strip in strips)
        self.room = width - 2 * MARGIN
        # A token's label gives way before the map does.
        self.letters = int(np.clip((self.room - keys * _SMALLEST_SIDE - 0.1) / 0.075, 4, 14))
        self.margin = max(text_width(self.labels(strip.queries), SMALL_TYPE) for strip in strips) + 0.06
        across = min(max(len(strip.maps) for strip in strips), int(self.room / 1.5))
        largest = 0.45 if all(len(strip.keys) * len(strip.queries) <= 32 for strip in strips) else 0.2
        self.side = float(np.clip(((self.room - self.margin) / across - _GAP) / keys, _SMALLEST_SIDE, largest))

    def labels(self, tokens: Sequence[str]) -> list[str]:
        return [shortened(token, self.letters) for token in tokens]

    def step(self, strip: Strip) -> float:
        """From one map's left edge to the next one's."""
        return max(self.side * len(strip.keys), text_width([shown.title for shown in strip.maps], SMALL_TYPE)) + _GAP

    def rows(self, strip: Strip) -> list[list[_Map]]:
        across = max(1, int((self.room - self.margin + _GAP) / self.step(strip) + 1e-6))
        return [strip.maps[first : first + across] for first in range(0, len(strip.maps), across)]

    def is_turned(self, label: str) -> bool:
        return text_width([label], SMALL_TYPE) > self.side

    def row_height(self, strip: Strip) -> float:
        """That of a row of maps, with their titles and their keys."""
        keys = text_width(list(filter(self.is_turned, self.labels(strip.keys))), SMALL_TYPE)
        return 0.16 + self.side * len(strip.queries) + 0.08 + max(LINE, keys)


def attention_parts(attentions: Sequence[AttentionMaps]) -> list[list[Strip]]:
    """Splits the maps into figures that each fit a page."""
    strips = [strip for attention in attentions for strip in _strips(attention)]
    if not strips:
        return []
    layout, parts, left = _Layout(strips, TEXT_WIDTH), [], 0.0
    for strip in strips:
        rows, high = layout.rows(strip), layout.row_height(strip)
        most = max(1, int((_PAGE - 0.22) / high))
        for own in (rows[first : first + most] for first in range(0, len(rows), most)):
            needed = 0.22 + high * len(own)
            if needed > left:
                parts.append(list[Strip]())
                left = _PAGE
            parts[-1].append(strip._replace(maps=list(itertools.chain(*own))))
            left -= needed
    return parts


def attention_figure(strips: Sequence[Strip], width: float) -> Figure:
    """Draws all the maps on one pair of axes, within `width` inches. A pair for each would take seconds."""
    layout, axes = _Layout(strips, width), blank(0.1, 0.1)
    left, top, bottom = 0.0, 0.0, 0.0
    for strip in strips:
        # The title is bold, and so wider than it is measured.
        rows, (title,) = layout.rows(strip), fitted([strip.title], layout.room / 1.15)
        needed = max(layout.margin + layout.step(strip) * len(rows[0]) - _GAP, 1.15 * text_width([title]))
        left, top = (left, top) if 0 < left <= layout.room - needed else (0.0, bottom)
        axes.text(left, top, title, weight="bold", va="top")
        reach = top + LINE * line_count([title]) + 0.03
        for maps in rows:
            _row(axes, layout, strip, maps, (left + layout.margin, reach + 0.16))
            reach += layout.row_height(strip)
        left, bottom = left + needed + 0.2, max(bottom, reach + 0.06)
    _colour_bars(axes, [shown for strip in strips for shown in strip.maps], bottom)
    return axes.figure  # type: ignore[return-value]


def _row(axes: Axes, layout: _Layout, strip: Strip, maps: Sequence[_Map], corner: tuple[float, float]) -> None:
    """Draws some of a strip's maps side by side, with the queries on their left and the keys under each."""
    (left, top), side = corner, layout.side
    for y, token in enumerate(layout.labels(strip.queries)):
        axes.text(left - 0.05, top + (y + 0.5) * side, token, size=SMALL_TYPE, ha="right", va="center")
    for shown in maps:
        axes.text(left, top - 0.05, shown.title, size=SMALL_TYPE, color=MUTED)
        _heat_map(axes, shown, left, top, side)
        for x, token in enumerate(layout.labels(strip.keys)):
            place = (left + (x + 0.5) * side, top + side * len(strip.queries) + 0.04)
            axes.text(*place, token, size=SMALL_TYPE, ha="center", va="top", rotation=90 * layout.is_turned(token))
        left += layout.step(strip)


def _colour_bars(axes: Axes, maps: Sequence[_Map], top: float) -> None:
    """Draws the legend of each colour scale that the maps use."""
    scales = [
        (True, "weight", "Blues", "0", "1"),
        (False, "value (range in each title)", "RdBu", "\N{MINUS SIGN}", "+"),
    ]
    left, steps = 0.12, np.linspace(0, 1, 30)
    for are_shares, title, name, low, high in scales:
        if any((shown.extent is None) == are_shares for shown in maps):
            edges = np.linspace(left, left + _BAR, len(steps) + 1)
            axes.pcolormesh(edges, [top + 0.16, top + 0.25], steps[None], cmap=name, clip_on=False)
            axes.text(left, top + 0.11, title, size=SMALL_TYPE, color=MUTED)
            axes.text(left - 0.04, top + 0.21, low, size=SMALL_TYPE, ha="right", va="center")
            axes.text(left + _BAR + 0.04, top + 0.21, high, size=SMALL_TYPE, va="center")
            left += _BAR + 0.45


def _strips(attention: AttentionMaps) -> Iterator[Strip]:
    def named(name: str, matrix: Matrix, may_be_shares: bool) -> _Map:
        values = np.array(matrix)
        finite = values[np.isfinite(values)]
        are_shares = may_be_shares and ((finite >= 0) & (finite <= 1 + 1e-6)).all()
        return _Map(name, values, None if are_shares else float(np.abs(finite).max(initial=0)))

    if not attention.terms:
        heads = [named(f"head {i + 1}", matrix, True) for i, matrix in enumerate(attention.weights)]
        yield Strip(attention.name, attention.queries, attention.keys, heads)
        return
    for head, weights in enumerate(attention.weights):
        terms = (named(shortened(name, 20), maps[head], False) for name, maps in attention.terms.items())
        own = [named("weights", weights, True), *terms]
        yield Strip(f"{attention.name}, head {head + 1}", attention.queries, attention.keys, own)


def _heat_map(axes: Axes, shown: _Map, left: float, top: float, side: float) -> None:
    rows, columns = shown.values.shape
    depth = np.ma.masked_invalid(shown.values) / (shown.extent or 1)
    colours = mpl.colormaps["Blues"](depth) if shown.extent is None else mpl.colormaps["RdBu"](0.5 + depth / 2)
    extent = (left, left + columns * side, top + rows * side, top)
    axes.imshow(colours, extent=extent, interpolation="none", aspect="auto", clip_on=False)
    axes.plot(np.take(extent, [0, 1, 1, 0, 0]), np.take(extent, [2, 2, 3, 3, 2]), color=RULE, lw=0.6, clip_on=False)
    for y, x in np.argwhere(np.isfinite(shown.values)) if side >= _SIDE_WITH_NUMBERS else ():
        place, colour = (left + (x + 0.5) * side, top + (y + 0.5) * side), "white" if abs(depth[y, x]) > 0.6 else INK
        axes.text(
            *place, f"{round(shown.values[y, x], 2) + 0:.3g}", size=SMALL_TYPE, color=colour, ha="center", va="center"
        )


def surface_figure(surface: Surface) -> Figure:
    figure, ones = Figure((COLUMN - 2 * MARGIN, 2.1)), np.ma.masked_invalid(surface.probabilities)
    axes = panel(figure, 0.42, 0, 2.1, 2.1)
    filled = axes.contourf(SURFACE_AXIS, SURFACE_AXIS, ones, np.linspace(0, 1, 11), cmap="RdBu", vmin=-0.3, vmax=1.3)
    legend = {"a row of label 0": mark(INK, "o", mfc="white"), "a row of label 1": mark(INK, "s", mfc="white")}
    if ones.min() < 0.5 < ones.max():
        legend["P = 0.5"] = mark(INK, line="-", lw=0.9)
        axes.contour(SURFACE_AXIS, SURFACE_AXIS, ones, [0.5], colors=INK, linewidths=0.9)
    for x_1, x_2, label in surface.points:
        shape = {"boxstyle": "square" if label else "circle", "facecolor": "white", "edgecolor": INK}
        axes.text(x_1, x_2, str(label), ha="center", va="center", bbox=shape)
    axes.set(xlabel="x_1", ylabel="x_2", xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    figure.colorbar(filled, panel(figure, 2.62, 0, 0.1, 2.1), label="P(label 1)", ticks=[0, 0.5, 1])
    legend_below(figure, legend, 0.45)
    return figure
