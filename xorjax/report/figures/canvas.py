"""The style that all figures share, and their export as SVG and PDF."""

import functools
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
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

_FONT = "DejaVu Sans"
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
        box, files = figure.get_tightbbox().padded(0.08), {}
        for kind in formats:
            undated = {"Date" if kind == "svg" else "CreationDate": None, "Creator": None}
            file = io.BytesIO()
            figure.savefig(file, format=kind, bbox_inches=box, metadata=undated)
            files[kind] = file.getvalue()
    return files


def _users_texts(figure: Figure) -> list[str]:
    """Lists the labels that may hold a user's text. It skips the ticks, since visiting those would create them all."""
    owners: list[Any] = [*figure.axes, *filter(None, (axes.get_legend() for axes in figure.axes))]
    return [text.get_text() for owner in owners for text in owner.texts]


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


def shortened(text: str, most: int) -> str:
    return text if cell_len(text) <= most else set_cell_size(text, most - 1).rstrip() + "\N{HORIZONTAL ELLIPSIS}"


def text_width(texts: Sequence[str], size: float = TYPE) -> float:
    """Inches that hold the longest of these, by a generous estimate."""
    return max(map(cell_len, texts), default=0) * 0.62 * size / 72
