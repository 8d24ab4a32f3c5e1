"""A trained model as the report and a notebook show it: plain values, which need no JAX to draw."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from xorjax.report.words import visible

if TYPE_CHECKING:
    from xorjax.minimal.inspection import Attention

MAX_ATTENTIONS = 6
MAX_HEADS = 8
MAX_TOKENS = 24
SURFACE_AXIS = np.linspace(-1.6, 1.6, 81)

Matrix = list[list[float]]


@dataclass(frozen=True)
class AttentionMaps:
    name: str
    queries: list[str]
    keys: list[str]
    weights: list[Matrix]
    """A matrix for each head."""
    terms: dict[str, list[Matrix]]
    """The parts of the logits, where there are several, and what a bias shows besides."""
    is_cut: bool

    @classmethod
    def of(cls, name: str, attention: "Attention") -> "AttentionMaps":
        terms = (attention.terms if len(attention.terms) > 1 else {}) | attention.maps
        # Each head then takes a row of maps, and not one map.
        shown = np.s_[: 2 if terms else MAX_HEADS, :MAX_TOKENS, :MAX_TOKENS]
        queries, keys = (list(map(_token, tokens[:MAX_TOKENS])) for tokens in (attention.queries, attention.keys))
        weights, parts = attention.weights[shown], {visible(term): x[shown].tolist() for term, x in terms.items()}
        return cls(name, queries, keys, weights.tolist(), parts, weights.shape != attention.weights.shape)


def _token(text: str) -> str:
    return visible(text) if text.strip(" ") else "\N{OPEN BOX}" * len(text)


@dataclass(frozen=True)
class Surface:
    probabilities: Matrix
    """P(label 1), with x_2 down the rows and x_1 along them, both at `SURFACE_AXIS`."""
    points: list[tuple[float, float, int]]
    """The table's rows: x_1, x_2 and the label."""


@dataclass(frozen=True)
class Exhibit:
    headline: str
    explanation: str
    attention: list[AttentionMaps]
    attention_note: str
    """What the maps' rows and columns are."""
    surface: Surface | None
