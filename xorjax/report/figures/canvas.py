"""The style that all figures share, and their export as SVG and PDF."""

import functools
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.lines import Line2D
from matplotlib.text import Text
from rich.cells import cell_len, set_cell_size

INK, MUTED, RULE = "#10161d", "#6b7280", "#d5d8dd"
BLUE, ORANGE = "#114c8c", "#c8610a"
# From Okabe and Ito's set for colour-blind readers. Markers and dashes tell lines apart in grey too.
SERIES = tuple(zip(("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"), "os^Dv*", strict=True))

COLUMN, TEXT_WIDTH = 3.3, 6.8
"""The inches of a paper's column, and of both its columns. An exported figure fits one, with its labels."""
TYPE, SMALL_TYPE = 8, 7
"""The points of the usual type, and of the smallest."""
MARGIN = 0.04
"""The inches that the export adds on each side."""
LINE = 0.125
"""The inches from one line of text to the next."""

_FONT = "DejaVu Sans"
_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
_BOUNDARIES = ("(?<=, )|(?=\N{MULTIPLICATION SIGN} )", "(?<= )", "(?<=_)")
"""Where a label breaks best: between its factors, between words, and within a key."""
_STYLE: dict[Any, Any] = {
    "font.size": TYPE,
    "text.parse_math": False,
    "text.color": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "axes.titlesize": TYPE,
    "axes.titley": 1.0,
    "grid.color": RULE,
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "xtick.labelsize": SMALL_TYPE,
    "ytick.labelsize": SMALL_TYPE,
    "svg.fonttype": "none",
    "svg.hashsalt": "xorjax",
}


def rendered(draw: Callable[[], Figure], formats: Sequence[str]) -> dict[str, bytes]:
    """The figure in each format, with the same bytes every time, and whatever the user's own Matplotlib settings."""
    defaults = {key: value for key, value in mpl.rcParamsDefault.items() if "backend" not in key}
    with mpl.rc_context(defaults | _STYLE), warnings.catch_warnings():
        # Where no installed font has a character, the PDF shows a box. The SVG still holds the text.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = draw()
        texts = figure.findobj(Text) if any(not text.isascii() for text in _users_texts(figure)) else []
        fallbacks = _fallback_fonts(frozenset("".join(text.get_text() for text in texts)) - {"\n"})
        for text in texts if fallbacks else ():
            text.set_fontfamily([_FONT, *fallbacks, "sans-serif"])
        # Publishers ask for TrueType, but fallback fonts are often of a kind that only Type 3 can embed.
        mpl.rcParams["pdf.fonttype"] = 3 if fallbacks else 42
        box, files = figure.get_tightbbox().padded(MARGIN), {}
        for kind in formats:
            undated = {"Date" if kind == "svg" else "CreationDate": None, "Creator": None}
            file = io.BytesIO()
            figure.savefig(file, format=kind, bbox_inches=box, metadata=undated)
            files[kind] = file.getvalue()
    return files


def _users_texts(figure: Figure) -> list[str]:
    """Lists the labels that may hold a user's text. It skips the ticks, since visiting those would create them all."""
    legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
    owners: list[Any] = [figure, *figure.axes, *legends]
    titles = [title for axes in figure.axes for title in (axes.get_title(), axes.get_xlabel(), axes.get_ylabel())]
    return [*titles, *(text.get_text() for owner in owners for text in owner.texts)]


@functools.cache
def _fallback_fonts(characters: frozenset[str]) -> tuple[str, ...]:
    """Installed fonts for the characters that the usual one lacks."""

    def lacking(path: str, codes: set[int]) -> set[int]:
        try:
            font = FT2Font(path)
        except (OSError, RuntimeError):
            return codes
        return {code for code in codes if not font.get_char_index(code)}

    missing = lacking(font_manager.findfont(_FONT), set(map(ord, characters)))
    names: list[str] = []
    regular = (font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400))
    for font in sorted(regular, key=lambda font: ("Sans" not in font.name, "Mono" in font.name, font.name)):
        if missing and "Last Resort" not in font.name and (rest := lacking(font.fname, missing)) != missing:
            missing, names = rest, [*names, font.name]
    return tuple(names)


def panel(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Axes at a place given in inches. Labels may lie outside the figure: the export takes in all that is drawn."""
    across, up = figure.get_size_inches()
    return figure.add_axes((left / across, bottom / up, width / across, height / up))


def blank(width: float, height: float) -> Axes:
    """A figure to draw on in inches, from its top left corner."""
    axes = panel(Figure((width, height)), 0, 0, width, height)
    axes.set(xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    axes.set_axis_off()
    return axes


def mark(colour: str, marker: str = "", line: str = "", **style: Any) -> Line2D:
    """A sample of a marker or a line, for a legend."""
    usual: dict[str, Any] = {"color": colour, "marker": marker, "linestyle": line, "markersize": 4.5, "lw": 1.2}
    return Line2D([], [], **(usual | style))


def legend_below(figure: Figure, entries: Mapping[str, Artist], drop: float) -> None:
    """Adds a legend `drop` inches under the figure, in as many columns as fit its width."""
    width, height = figure.get_size_inches()
    sample = 0.42
    labels = fitted(list(entries), width - sample, SMALL_TYPE)
    columns = max(1, int(width / (text_width(labels, SMALL_TYPE) + sample)))
    spacing: dict[str, Any] = {"borderpad": 0, "borderaxespad": 0, "handlelength": 1.6, "columnspacing": 1.5}
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0, -drop / height), "ncols": columns}
    legend = figure.legend(list(entries.values()), ["entry"] * len(labels), fontsize=SMALL_TYPE, **place, **spacing)
    # Set afterwards, since a legend drops labels that start with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def shortened(text: str, most: int) -> str:
    return text if cell_len(text) <= most else set_cell_size(text, most - 1).rstrip() + _ELLIPSIS


def text_width(texts: Sequence[str], size: float = TYPE) -> float:
    """Gives the inches that hold the longest line of these."""
    lines = (line for text in texts for line in text.split("\n"))
    return max((sum(map(_advance, line)) for line in lines), default=0) * size / 72


@functools.cache
def _advance(character: str) -> float:
    """A character's width, as a share of the size of the type."""
    font = _usual_font()
    if not font.get_char_index(ord(character)):
        return 0.62 * cell_len(character)
    # A long dash is as wide as the type is large.
    return font.load_char(ord(character)).linearHoriAdvance / font.load_char(ord("\N{EM DASH}")).linearHoriAdvance


@functools.cache
def _usual_font() -> FT2Font:
    font = FT2Font(font_manager.findfont(_FONT))
    font.set_size(100, 72)
    return font


def fitted(texts: Sequence[str], inches: float, size: float = TYPE, most_lines: int = 4) -> list[str]:
    """Wraps labels to a width. One that needs more lines loses its middle, yet labels that differ still differ."""
    labels = {}
    for text in dict.fromkeys(texts):
        lines = _lines(text, inches, size)
        if len(lines) > most_lines:
            lines = _lines(text, inches, size, ["(?<=[ _])"])
        if len(lines) > most_lines:
            lines = [*lines[: most_lines - 1], _ELLIPSIS + _lines(text[::-1], inches - 0.35, size)[0][::-1]]
        labels[text] = "\n".join(lines)
    counts = Counter(labels.values())
    for number, (text, label) in enumerate(labels.items(), 1):
        labels[text] += f" #{number}" if counts[label] > 1 else ""
    return [labels[text] for text in texts]


def _lines(text: str, inches: float, size: float, boundaries: Sequence[str] = _BOUNDARIES) -> list[str]:
    """Breaks a text at the first kind of boundary that is enough, or else anywhere."""

    def fits(piece: str) -> bool:
        return text_width([piece.rstrip()], size) <= inches + 1e-6

    pieces = [text]
    for boundary in (*boundaries, ""):
        pieces = [part for piece in pieces for part in ([piece] if fits(piece) else re.split(boundary, piece))]
    lines = [""]
    for piece in pieces:
        if lines[-1] and not fits(lines[-1] + piece):
            lines.append("")
        lines[-1] += piece
    return [line.rstrip() for line in lines]


def line_count(texts: Sequence[str]) -> int:
    """The lines of the tallest of these."""
    return max((text.count("\n") + 1 for text in texts), default=0)
