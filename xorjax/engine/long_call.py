"""Takes a call through short stretches of work, so that it shows progress, can be stopped, and is saved on the way."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from xorjax.core.tracing import is_key, with_key_as_bits
from xorjax.engine.cluster import from_leader, is_joined, to_host
from xorjax.engine.compiling import placed
from xorjax.engine.group import Tree
from xorjax.store.array_file import ArrayFile

# Where the stretches end changes no bit of the result, so unlike the plan they may follow the clock.
_STRETCH_SECONDS = 1.0
# A kill must lose under 30 seconds, and a save waits for the end of the stretch that is under way.
_SAVE_SECONDS = 20.0

Advance = Callable[[Tree, tuple[np.int32, np.int32]], Tree]
"""Takes a state from one step up to another, and returns when that is done."""


class SavedWork:
    """What a call has done so far, as trees of arrays by name. It starts with what an earlier attempt saved.

    It goes to the file every few seconds, and as a context manager also when the call is interrupted.
    """

    def __init__(self, file: ArrayFile | None) -> None:
        self._file = file
        self._leaves: dict[str, list[Any]] = defaultdict(list)
        for key, array in (from_leader(file.load() if file else None) or {}).items():
            self._leaves[key.rpartition(".")[0]].append(array)
        self._has_news = False
        self._save_at = time.monotonic() + _SAVE_SECONDS

    def __enter__(self) -> "SavedWork":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        # Saving takes every process of a cluster, and the others may not be stopping yet.
        if kind is KeyboardInterrupt and self._has_news and not is_joined():
            self._save()

    def __contains__(self, name: str) -> bool:
        return name in self._leaves

    def get(self, name: str, like: Tree) -> Tree:
        """Gives the tree of that name, which has the structure of `like`."""
        return jax.tree.unflatten(jax.tree.structure(like), self._leaves[name])

    def drop(self, *names: str) -> None:
        """Forgets pieces of work that later ones have made needless."""
        for name in names:
            del self._leaves[name]

    def keep(self, name: str, tree: Tree) -> None:
        """Notes a piece of work, and saves all of them if that is due."""
        self._leaves[name] = jax.tree.leaves(tree)
        self._has_news = True
        if from_leader(time.monotonic() >= self._save_at):
            self._save()

    def _save(self) -> None:
        arrays = {f"{name}.{i}": leaf for name, leaves in self._leaves.items() for i, leaf in enumerate(leaves)}
        on_device = {key: with_key_as_bits(leaf) for key, leaf in arrays.items() if isinstance(leaf, jax.Array)}
        arrays |= to_host(on_device)
        if self._file:
            self._file.save(arrays)
        self._has_news = False
        self._save_at = time.monotonic() + _SAVE_SECONDS


@dataclass
class Driver:
    """Drives the chunks of one program, and learns from each how many steps make a stretch."""

    end: int
    mesh: Any
    stretch: int = 1

    def drive(
        self, advance: Advance, state: Tree, saved: SavedWork, name: str, report: Callable[[float], None]
    ) -> tuple[Tree, int]:
        """Advances from the state saved under that name, or else from this one.

        It gives the last state, and the step that it went on from.
        """
        first = 0
        if name in saved:
            step, arrays = saved.get(name, like=(first, state))
            first, state = int(step), jax.tree.map(self._restored, state, arrays)
        done = first
        while done < self.end:
            start, stop = time.monotonic(), min(done + self.stretch, self.end)
            state = advance(state, (np.int32(done), np.int32(stop)))
            fitting = int((stop - done) * _STRETCH_SECONDS / max(time.monotonic() - start, 1e-6))
            self.stretch = from_leader(max(1, min(fitting, 10 * self.stretch)))
            done = stop
            saved.keep(name, (np.array(done), state))
            report((done - first) / (self.end - first))
        return state, first

    def _restored(self, like: Any, array: Any) -> Any:
        if is_key(like):
            return jax.random.wrap_key_data(placed(array, self.mesh, is_split=True), impl=jax.random.key_impl(like))
        # A file gives a type that NumPy lacks, such as bfloat16, as plain bytes.
        return placed(array.view(like.dtype), self.mesh, is_split=True)
