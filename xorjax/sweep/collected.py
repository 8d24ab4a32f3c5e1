"""The finished runs that a sweep holds in memory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from xorjax.analysis.verdicts import Trained
from xorjax.runs import STEP_LOSS, Runs, best_run, make_runs, merge_runs
from xorjax.store.shards import read_shards
from xorjax.study.kinds import Cell

KEPT_PARAM_BYTES = 4096


class Collected:
    """Large parameters, answers and dense curves would outgrow memory, so only a cell's best run keeps them."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Runs]] = defaultdict(list)
        self._bests: dict[str, Runs] = {}
        self.provenance: list[dict[str, Any]] = []
        self.damaged: list[Path] = []

    @classmethod
    def read(cls, store: Path | None, cells: Sequence[Cell], seeds: Sequence[int]) -> Self:
        collected = cls()
        for shard in read_shards(store, (cell.id for cell in cells), seeds) if store else ():
            collected.add(shard.runs)
            if shard.provenance is None:
                collected.damaged.append(shard.path)
            else:
                collected.provenance.append(shard.provenance)
        return collected

    def __len__(self) -> int:
        return sum(len(runs) for parts in self._parts.values() for runs in parts)

    def seeds(self, cell_id: str) -> NDArray[np.uint32]:
        return np.concatenate([np.zeros(0, np.uint32), *(runs["seed"] for runs in self._parts.get(cell_id, ()))])

    def add(self, finished: Mapping[str, Runs]) -> None:
        """Where a run comes twice, the older one counts."""
        for cell_id, runs in finished.items():
            if len(runs := runs[~np.isin(runs["seed"], self.seeds(cell_id))]):
                rivals = [self._bests[cell_id]] if cell_id in self._bests else []
                self._bests[cell_id] = best_run(merge_runs([*rivals, best_run(runs)]))
                self._parts[cell_id].append(_light(runs))

    def pop(self, cell: Cell) -> Trained:
        return Trained(cell, merge_runs(self._parts.pop(cell.id)), self._bests.pop(cell.id))


def _light(runs: Runs) -> Runs:
    heavy = {"answers"}
    heavy |= {"params"} if runs.dtype["params"].itemsize > KEPT_PARAM_BYTES else set()
    heavy |= {"curves"} if STEP_LOSS in (runs.dtype["curves"].names or ()) else set()
    return make_runs({name: runs[name] for name in runs.dtype.names or () if name not in heavy})
