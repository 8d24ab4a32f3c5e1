"""Drives a call that is too long to leave alone: in short stretches, with its state saved now and then."""

import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import numpy as np
from numpy.typing import NDArray

from xorjax.engine.cluster import from_leader, to_host
from xorjax.engine.compiling import placed
from xorjax.engine.family import Family, Outputs, Tree
from xorjax.engine.training import average_shares
from xorjax.runs import curve_steps

# Where the stretches end changes no bit of the result, so unlike the plan they may follow the clock.
_STRETCH_SECONDS = 2.0
_SAVE_SECONDS = 30.0

Snapshot = dict[str, NDArray[Any]]


class Snapshots(Protocol):
    """The place where one call keeps its state."""

    def load(self) -> Snapshot | None: ...

    def save(self, snapshot: Snapshot) -> None: ...


def drive(
    stages: Mapping[str, Any],
    family: Family,
    mesh: Any,
    inputs: tuple[Tree, Tree],
    snapshots: Snapshots | None,
    report: Callable[[float], None],
) -> tuple[Outputs, int]:
    """The outputs, and the step from which this call went on."""
    points, shares = curve_steps(family.steps), average_shares(family)
    state, _ = stages["start"](*inputs, None, ())
    done = 0
    curves: list[Tree] = []
    if (snapshot := from_leader(snapshots.load() if snapshots else None)) is not None:
        done, state, curves = _restored(snapshot, state, mesh)
    first, stretch, save_at = done, 1, time.monotonic() + _SAVE_SECONDS

    while len(curves) < len(points):
        if done == points[len(curves)]:
            state, (point,) = stages["observe"](*inputs, state, (shares[len(curves)],))
            curves.append(to_host(point))
            continue
        start, stop = time.monotonic(), min(done + stretch, int(points[len(curves)]))
        state, _ = jax.block_until_ready(stages["advance"](*inputs, state, (np.int32(done), np.int32(stop))))
        now = time.monotonic()
        fitting = int((stop - done) * _STRETCH_SECONDS / max(now - start, 1e-6))
        stretch, is_due = from_leader((max(1, min(fitting, 10 * stretch)), now >= save_at))
        done = stop
        report((done - first) / (family.steps - first))
        if is_due:
            snapshot = _snapshot(done, to_host(state), curves)
            if snapshots:
                snapshots.save(snapshot)
            # Saving a large model must not take more than a twentieth of the time.
            save_at = time.monotonic() + max(_SAVE_SECONDS, 20 * (time.monotonic() - now))

    (outputs,) = to_host(stages["finish"](*inputs, state, ())[1])
    return outputs._replace(curves=_stacked(curves) | outputs.curves), first


def _stacked(curves: list[Tree]) -> Tree:
    return jax.tree.map(lambda *points: np.stack(points, -1), *curves)


def _snapshot(done: int, state: Tree, curves: list[Tree]) -> Snapshot:
    leaves = {f"state.{i}": leaf for i, leaf in enumerate(jax.tree.leaves(state))}
    return {"step": np.array(done), **leaves, **{f"curve.{name}": c for name, c in _stacked(curves).items()}}


def _restored(snapshot: Snapshot, fresh: Tree, mesh: Any) -> tuple[int, Tree, list[Tree]]:
    leaves, structure = jax.tree.flatten(fresh)
    state = jax.tree.unflatten(structure, [snapshot[f"state.{i}"] for i in range(len(leaves))])
    curves = {name.removeprefix("curve."): c for name, c in snapshot.items() if name.startswith("curve.")}
    points = [{name: curve[..., i] for name, curve in curves.items()} for i in range(curves["loss"].shape[-1])]
    return int(snapshot["step"]), placed(state, mesh, is_split=True), points
