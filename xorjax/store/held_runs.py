"""Holds every run of a sweep that has no folder, so that any of them can become a model."""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from xorjax.core.errors import CheckpointError
from xorjax.core.runs import Runs

_IN_MEMORY_BYTES = 64 * 2**20


class HeldRuns:
    """Keeps runs in memory, and once they are many, in a temporary file that goes when this object does."""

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
