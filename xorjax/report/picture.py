"""A figure of the report, before it is drawn."""

from collections.abc import Callable
from dataclasses import dataclass

from matplotlib.figure import Figure

from xorjax.report.grid import Grid


@dataclass(frozen=True)
class Picture:
    name: str
    task: str
    """Empty in a study of one task."""
    caption: str
    draw: Callable[[], Figure]
    grid: Grid | None = None
    """What the page shows in the figure's place, since a table can say more of each cell."""
    explanation: str = ""
