"""Runs a function of one run as generated code, and on XLA."""

import jax
import numpy as np
import pytest

from xorjax.engine.devices import widest_lanes
from xorjax.engine.simd.kernel import RunsInLanes

_LANES = widest_lanes()
needs_generated_code = pytest.mark.skipif(not _LANES.width and not _LANES.is_fault, reason=_LANES.why_none)


def kernel_of(function, *per_run, shared=()):
    """`per_run` has the runs on its first axis. The function gets `shared` and then one run's arguments."""
    one_run = [argument[0] for argument in per_run]
    return RunsInLanes(lambda shared, per_run: function(*shared, *per_run), shared, one_run, lanes=len(per_run[0]))


def compiled(function, *per_run, shared=()):
    """Gives generated code that takes the shared arguments and those of each run, and gives NumPy arrays."""
    kernel = kernel_of(function, *per_run, shared=shared)
    kernel.load()
    jitted = jax.jit(kernel)
    return lambda *per_run, shared=(): jax.tree.map(np.asarray, jitted(shared, per_run))


def generated(function, *per_run, shared=()):
    return compiled(function, *per_run, shared=shared)(*per_run, shared=shared)


def assert_same_as_xla(function, *per_run, shared=(), rtol=1e-5, atol=1e-5):
    expected = jax.jit(jax.vmap(lambda *per_run: function(*shared, *per_run)))(*per_run)
    found = generated(function, *per_run, shared=shared)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype == np.float32:
            np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(ours, theirs)
