"""Other ways to train a cell that is neither solved nor proved impossible."""

import dataclasses
import itertools
from collections.abc import Sequence

from xorjax.study.block_cell import BlockCell
from xorjax.study.study import MAX_SEED

_LEARNING_RATES = (0.01, 0.03, 0.1)
# (init_scale, init_noise). Noise matters where weights are frozen: only the head is random there.
_STARTS = ((0.3, 0.1), (1.0, 0.0), (1.0, 1.0), (3.0, 3.0))
_MAX_SEEDS = 16


def retry_cells(cell: BlockCell) -> list[BlockCell]:
    """The same model, table and number of steps, from other starts and at other rates."""
    settings = (
        {"learning_rate": rate, "init_scale": scale, "init_noise": noise, "weight_decay": 0.0}
        for rate, (scale, noise) in itertools.product(_LEARNING_RATES, _STARTS)
    )
    return [dataclasses.replace(cell, train=cell.train.model_copy(update=update)) for update in settings]


def retry_seeds(seeds: Sequence[int]) -> list[int]:
    """Seeds that the table did not use. A study with few seeds asks for a quick answer, and gets as few."""
    used = set(seeds)
    unused = (seed for seed in range(MAX_SEED, 0, -1) if seed not in used)
    return sorted(itertools.islice(unused, min(len(seeds), _MAX_SEEDS)))
