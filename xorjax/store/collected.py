"""The finished runs that a sweep holds outside its folder."""

import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import CheckpointError
from xorjax.core.runs import STEP_LOSS, Runs, columns_of, make_runs, merge_runs, runs_to_keep
from xorjax.core.tensors import unflatten
from xorjax.stats.verdicts import TrainedCell
from xorjax.store.legacy import TIES, WRONG_SUMS, Rescore, former_id, has_wrong_sums, without_lucky_ties
from xorjax.store.shards import read_shards
from xorjax.study.sequences import SequenceSpec, curve_names
from xorjax.study.spec import CellSpec
from xorjax.tasks.answers import answers_shape

_KEPT_PARAM_BYTES = 4096
_IN_MEMORY_BYTES = 64 * 2**20


class Collected:
    """Finished runs by cell. To save memory, only a cell's best keep large parameters, answers and dense curves."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Runs]] = defaultdict(list)
        self._kept: dict[str, Runs] = {}
        self.provenance: list[dict[str, Any]] = []
        self.damaged: list[Path] = []
        self.retraining_reasons: Counter[str] = Counter()
        """Counts the runs that the store holds only in a form that cannot be used, by why."""

    @classmethod
    def read(cls, store: Path | None, cells: Sequence[CellSpec], seeds: Sequence[int], rescore: Rescore) -> Self:
        """Reads the stored runs that can be reused, and notes why any others cannot."""
        collected, by_id = cls(), {cell.id: cell for cell in cells}
        former = {found[0]: (cell.id, found[1]) for cell in cells if store and (found := former_id(cell))}
        reasons: dict[tuple[str, int], str] = {}
        for shard in read_shards(store, by_id | former, seeds) if store else ():
            if shard.provenance is None:
                collected.damaged.append(shard.path)
                continue
            current: dict[str, Runs] = {}
            for key, runs in shard.runs.items():
                if key in by_id:
                    cell_id, new_runs = key, runs[~np.isin(runs["seed"], collected.seeds(key))]
                    current[key], reason = _reusable(by_id[key], new_runs, shard.provenance, rescore)
                else:
                    cell_id, reason = former[key]
                if len(current.get(key, ())) < len(runs):
                    reasons |= {(cell_id, seed): reason for seed in runs["seed"].tolist()}
            if collected.add(current):
                collected.provenance.append(shard.provenance)
        missing = (why for (cell_id, seed), why in reasons.items() if seed not in collected.seeds(cell_id))
        collected.retraining_reasons = Counter(missing)
        return collected

    def __len__(self) -> int:
        return sum(len(runs) for parts in self._parts.values() for runs in parts)

    def seeds(self, cell_id: str) -> NDArray[np.uint32]:
        return np.concatenate([np.zeros(0, np.uint32), *(runs["seed"] for runs in self._parts.get(cell_id, ()))])

    def add(self, finished: Mapping[str, Runs]) -> int:
        """Takes the runs that it does not have yet, and says how many those are."""
        added = 0
        for cell_id, runs in finished.items():
            if len(runs := runs[~np.isin(runs["seed"], self.seeds(cell_id))]):
                rivals = [self._kept[cell_id]] if cell_id in self._kept else []
                self._kept[cell_id] = runs_to_keep(merge_runs([*rivals, runs_to_keep(runs)]))
                self._parts[cell_id].append(_light(runs))
                added += len(runs)
        return added

    def pop(self, cell: CellSpec) -> TrainedCell:
        return TrainedCell(cell, merge_runs(self._parts.pop(cell.id)), self._kept.pop(cell.id))


def _reusable(cell: CellSpec, runs: Runs, provenance: Mapping[str, Any], rescore: Rescore) -> tuple[Runs, str]:
    """Gives the stored runs that can stand for new ones, and says why the others cannot."""
    if has_wrong_sums(provenance):
        return runs[:0], WRONG_SUMS
    if isinstance(cell, SequenceSpec) and len(runs):
        lacking = [name for name in curve_names(cell) if name not in columns_of(runs["curves"])]
        if all(answers_shape(cell.data.dataset)) and "answers" not in columns_of(runs):
            lacking.append("their answers to the test")
        if lacking:
            return runs[:0], f"they were stored without {lacking[0]}"
        runs = _with_new_metrics(cell, runs, rescore)
    return without_lucky_ties(cell, runs, provenance, rescore), TIES


def _with_new_metrics(cell: SequenceSpec, runs: Runs, rescore: Rescore) -> Runs:
    """Measures, on the stored weights, each built-in metric that was added after these runs were trained."""
    metrics = columns_of(runs["metrics"])
    if not (new := cell.metrics.keys() - metrics):
        return runs
    scores = [rescore(cell, unflatten(cell.tensors, params)) for params in runs["params"]]
    for name in new:
        metrics[name] = np.where(runs["diverged"], np.nan, [score[name] for score in scores]).astype(np.float32)
    return make_runs(columns_of(runs) | {"metrics": {name: metrics[name] for name in (*cell.metrics, *metrics)}})


def _light(runs: Runs) -> Runs:
    """Leaves out the columns that only a cell's best runs keep."""
    is_heavy = {
        "answers": True,
        "params": runs.dtype["params"].itemsize > _KEPT_PARAM_BYTES,
        "curves": STEP_LOSS in columns_of(runs["curves"]),
    }
    return make_runs({name: column for name, column in columns_of(runs).items() if not is_heavy.get(name)})


class HeldRuns:
    """Holds every run of a sweep that has no folder, so that any of them can become a model.

    They are in memory, and once they are many, in a temporary file that goes when this object does.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[str, list[tuple[Any, Any, int]]] = defaultdict(list)
        """By cell id, the seeds, the type and the offset of each batch of runs."""

    def add(self, finished: Mapping[str, Runs]) -> None:
        # A full disk must not cost the sweep its tables. `find` then says that the run is missing.
        with suppress(OSError):
            for cell_id, runs in finished.items():
                offset = self._file.seek(0, 2)
                self._file.write(runs.tobytes())
                self._places[cell_id].append((runs["seed"].copy(), runs.dtype, offset))

    def find(self, cell_id: str, seed: int) -> Runs:
        for seeds, dtype, offset in self._places[cell_id]:
            for index in np.flatnonzero(seeds == seed).tolist():
                self._file.seek(offset + index * dtype.itemsize)
                return np.frombuffer(self._file.read(dtype.itemsize), dtype)
        raise CheckpointError("the temporary folder had no room for this run; give the sweep a folder as `out`")

    def __getstate__(self) -> Any:
        self._file.seek(0)
        return self._file.read(), self._places

    def __setstate__(self, state: Any) -> None:
        HeldRuns.__init__(self)
        content, self._places = state
        self._file.write(content)
