"""The pictures of one trained model, for the report and for a notebook."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from xorjax.core.formatting import sentences
from xorjax.report.figures.model import Strip, attention_figure, attention_parts, surface_figure
from xorjax.report.model_view import SURFACE_AXIS, ModelView
from xorjax.report.picture import Picture, part_name, wide_and_narrow


def attention_pictures(view: ModelView) -> Iterator[Picture]:
    """Pictures the attention maps, in as many parts as they need pages."""
    parts = attention_parts(view.attention)
    for number, strips in enumerate(parts, 1):
        place = f"This is part {number} of {len(parts)}." if len(parts) > 1 else ""
        yield Picture(
            part_name("attention", number),
            "",
            sentences(f"{view.headline}.", view.attention_note, place),
            explanation=view.explanation if number == len(parts) else "",
            numbers=_attention_numbers(strips),
            **wide_and_narrow(attention_figure, strips),
        )


def _attention_numbers(strips: Sequence[Strip]) -> pd.DataFrame:
    rows = [
        (strip.title, shown.name, y, strip.queries[y], x, strip.keys[x], value)
        for strip in strips
        for shown in strip.maps
        for (y, x), value in np.ndenumerate(shown.values)
    ]
    return pd.DataFrame(rows, columns=["attention", "map", "row", "query", "column", "key", "value"])


def surface_pictures(view: ModelView) -> Iterator[Picture]:
    if view.surface:
        caption = (
            f"{view.headline}. Its probability of label 1, on inputs between and beyond -1 and +1. "
            "The marks are the table's rows, with their labels."
        )
        x_1, x_2 = np.meshgrid(SURFACE_AXIS.round(6), SURFACE_AXIS.round(6))
        numbers = pd.DataFrame({"x_1": x_1.ravel(), "x_2": x_2.ravel()})
        numbers["probability"] = np.ravel(view.surface.probabilities)
        yield Picture("surface", "", caption, partial(surface_figure, view.surface), numbers=numbers)
