"""Chooses each variant's own value of the tuned fields, without looking at test data."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xorjax.analysis.verdicts import Trained
from xorjax.study.block_cell import BlockCell
from xorjax.study.study import Study, Variant


@dataclass(frozen=True)
class Choice:
    """One variant at each value that was tried."""

    candidates: tuple[tuple[Variant, Trained], ...]
    chosen: Variant
    edges: tuple[tuple[str, str], ...]
    """Each tuned field whose chosen value is the "lowest" or "highest" that was tried."""


def choose(study: Study, trained: Mapping[str, Trained]) -> list[Choice]:
    groups: dict[tuple[Any, ...], list[Variant]] = defaultdict(list)
    for variant in study.variants:
        groups[tuple(v for column, v in variant.labels.items() if column not in study.tuned)].append(variant)
    choices = []
    for group in groups.values():
        candidates = tuple((variant, trained[variant.cell.id]) for variant in group)
        chosen, runs = max(candidates, key=lambda candidate: _merit(candidate[1]))
        # A block that no value solves is most often impossible, and other values would not help it.
        columns = () if isinstance(chosen.cell, BlockCell) and not runs.solved_seeds else study.tuned
        edges = ((column, _edge(chosen.labels[column], [v.labels[column] for v in group])) for column in columns)
        choices.append(Choice(candidates, chosen, tuple(edge for edge in edges if edge[1])))
    return choices


def _merit(trained: Trained) -> tuple[float, ...]:
    # A Transformer's `solved` comes from test data. The block has none: its tuning seeds are what is held out.
    return (trained.solved_seeds if isinstance(trained.cell, BlockCell) else 0, *trained.standing)


def _edge(value: Any, tried: Sequence[Any]) -> str:
    """Nothing lies below zero, so a rate that is best at zero is at no edge."""
    if len(set(tried)) < 2 or not all(type(each) in (int, float) for each in tried) or value == 0:
        return ""
    return "lowest" if value == min(tried) else "highest" if value == max(tried) else ""
