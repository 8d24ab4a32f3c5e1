"""Advances a chunk in short stretches, so that it shows progress, can be stopped, and is saved now and then."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from xorjax.engine.cluster import from_leader, is_joined, to_host
from xorjax.engine.compiling import placed
from xorjax.engine.group import Tree
from xorjax.store.array_file import ArrayFile

# Where the stretches end changes no bit of the result, so unlike the plan they may follow the clock.
_STRETCH_SECONDS = 1.0
_SAVE_SECONDS = 30.0
# Saving a large model must not take more than a twentieth of the time.
_WORK_PER_SAVE = 20

Advance = Callable[[Tree, tuple[np.int32, np.int32]], Tree]
"""Takes a state from one step up to another, and returns when that is done."""


@dataclass
class Driver:
    """Drives the chunks of one program, and learns from each how many steps make a stretch."""

    end: int
    mesh: Any
    stretch: int = 1

    def drive(
        self, advance: Advance, state: Tree, saved: ArrayFile | None, report: Callable[[float], None]
    ) -> tuple[Tree, int]:
        """Advances from the saved state, or else from this one. Gives the last state, and the step it went on from."""
        state, first = self._resumed(state, saved)
        done, save_at = first, time.monotonic() + _SAVE_SECONDS
        while done < self.end:
            start, stop = time.monotonic(), min(done + self.stretch, self.end)
            try:
                state = advance(state, (np.int32(done), np.int32(stop)))
            except KeyboardInterrupt:
                # Saving takes every process of a cluster, and the others may not be stopping yet.
                if done > first and not is_joined():
                    _save(state, done, saved)
                raise
            now = time.monotonic()
            fitting = int((stop - done) * _STRETCH_SECONDS / max(now - start, 1e-6))
            self.stretch, is_due = from_leader((max(1, min(fitting, 10 * self.stretch)), now >= save_at))
            done = stop
            report((done - first) / (self.end - first))
            if is_due and done < self.end:
                _save(state, done, saved)
                save_at = time.monotonic() + max(_SAVE_SECONDS, _WORK_PER_SAVE * (time.monotonic() - now))
        return state, first

    def _resumed(self, state: Tree, saved: ArrayFile | None) -> tuple[Tree, int]:
        if (arrays := from_leader(saved.load() if saved else None)) is None:
            return state, 0
        leaves, structure = jax.tree.flatten(state)
        loaded = placed([arrays[f"state.{i}"] for i in range(len(leaves))], self.mesh, is_split=True)
        restored = [_wrapped_like(leaf, array) for leaf, array in zip(leaves, loaded, strict=True)]
        return jax.tree.unflatten(structure, restored), int(arrays["step"])


def _save(state: Tree, step: int, saved: ArrayFile | None) -> None:
    leaves = [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in jax.tree.leaves(state)]
    arrays = {f"state.{i}": leaf for i, leaf in enumerate(to_host(leaves))}
    if saved:
        saved.save({"step": np.array(step), **arrays})


def _is_key(leaf: Any) -> bool:
    """Whether it is a random key, such as an optimiser may keep. A file holds its bits."""
    return bool(jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _wrapped_like(leaf: Any, array: Any) -> Any:
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array
