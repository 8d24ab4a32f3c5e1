"""A figure of the report, before it is drawn."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from xorjax.core.formatting import counted
from xorjax.report.figures.canvas import COLUMN, TEXT_WIDTH
from xorjax.report.grid import Grid
from xorjax.report.task_view import TaskView
from xorjax.stats.paired import MIN_SEEDS


@dataclass(frozen=True, eq=False)
class Picture:
    name: str
    task: str
    """Empty in a study of one task."""
    caption: str
    """It goes into a paper with the figure, so it names the metric, any baseline, the seeds and any interval."""
    draw: Callable[[], Figure]
    """With its labels and legend, it fits `canvas.COLUMN`, or with several panels `canvas.TEXT_WIDTH`."""
    grid: Grid | None = None
    """What the page shows in the figure's place, since a table can say more of each cell."""
    explanation: str = ""
    _: KW_ONLY
    numbers: pd.DataFrame | None = None
    """What is plotted, for the figure's CSV file. The index is not written."""
    draw_narrow: Callable[[], Figure] | None = None
    """A wide figure laid out again to fit `canvas.COLUMN`, for phones. Without it, the figure scrolls sideways."""


def subject(task: TaskView, what: str) -> str:
    """Writes a caption's first sentence, such as "Mean accuracy on parity, from 8 seeds."."""
    return f"{what} on {task.name}, from {counted(task.data.seeds, 'seed')}."


def part_name(name: str, number: int) -> str:
    """Names one of the parts of a figure that is too large for a page. They count from 1."""
    return name if number == 1 else f"{name}-part{number}"


def wide_and_narrow(draw: Callable[..., Figure], *arguments: Any) -> dict[str, Any]:
    """Gives a `Picture`'s `draw` and `draw_narrow`, from a function whose last argument is the width in inches."""
    return {"draw": partial(draw, *arguments, TEXT_WIDTH), "draw_narrow": partial(draw, *arguments, COLUMN)}


def has_intervals(task: TaskView) -> bool:
    """Whether there are enough seeds for an interval. With fewer, nothing on the page may speak of one."""
    return task.data.seeds >= MIN_SEEDS
