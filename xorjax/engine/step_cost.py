"""What one training step of a Transformer costs on one device."""

import functools
import time

import jax
import numpy as np

from xorjax.engine.batches import batch_shapes
from xorjax.engine.compiling import compile_stage, mesh_of, placed
from xorjax.engine.devices import Hardware
from xorjax.engine.plan import Job, Program, Shape
from xorjax.engine.running import arguments
from xorjax.engine.transformer_family import TransformerFamily
from xorjax.study.transformer_cell import TransformerCell

_ROUNDS, _ROUND_SECONDS = 5, 0.05


def step_flops(cell: TransformerCell) -> float:
    """XLA's count for the loss and its gradient on an average batch. It counts the body of a loop once."""
    family = TransformerFamily.covering([cell])
    traced = jax.tree.map(lambda x: x[0], family.traced(cell, np.zeros(1, np.uint32)))
    flops = 0.0
    for bucket, (*_, share) in enumerate(batch_shapes(cell.data, family.batch_size)):
        batch = jax.eval_shape(functools.partial(family.batch, bucket=bucket), np.int32(0), traced, family.data())
        gradient = jax.jit(lambda p, batch, traced: jax.grad(family.loss)(p, batch._replace(part=0), traced))
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            counts = gradient.lower(traced["initial"], batch, traced).cost_analysis() or {}
        flops += share * counts.get("flops", np.nan)
    return flops


def step_seconds(cell: TransformerCell, hardware: Hardware) -> float:
    """The least of a few rounds, for one run alone. Every device runs a copy, as in a sweep."""
    devices = tuple(device for device in hardware.devices if device.process_index == jax.process_index())
    shapes = (Shape(TransformerFamily.covering([cell]), every_step=False, lanes=1, chunks=1, is_long=True),)
    data, runs = arguments(Program(shapes, ((Job(cell, np.zeros(1, np.uint32)),),), len(devices), 1, 0), 0)
    mesh = mesh_of(shapes, devices)
    inputs = placed(data, mesh, is_split=False), placed(runs, mesh, is_split=True)
    state, _ = compile_stage(shapes, devices, "start", (*inputs, None, ()))(*inputs, None, ())
    advance = compile_stage(shapes, devices, "advance", (*inputs, state, (np.int32(0), np.int32(0))))

    def timed(steps: int) -> float:
        start = time.perf_counter()
        jax.block_until_ready(advance(*inputs, state, (np.int32(0), np.int32(steps))))
        return (time.perf_counter() - start) / steps

    timed(1)
    steps = max(2 * shapes[0].family.buckets, int(_ROUND_SECONDS / timed(2)))
    return min(timed(steps) for _ in range(_ROUNDS))
