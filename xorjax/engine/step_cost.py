"""What one training step costs on one device."""

import dataclasses
import functools

import jax
import numpy as np

from xorjax.engine.devices import Hardware
from xorjax.engine.flops import count_flops
from xorjax.engine.plan import Job, Program, Shape, covering, group_of
from xorjax.engine.running import CompiledProgram
from xorjax.study.spec import CellSpec


def gradient_flops(cell: CellSpec, bucket: int) -> float:
    """Counts the operations in the loss and its gradient on a batch of that bucket."""
    group = covering([cell])
    run = jax.tree.map(lambda x: x[0], group.runs(cell, np.zeros(1, np.uint32)))
    batch = jax.eval_shape(functools.partial(group.batch, bucket=bucket), np.int32(0), run, group.data())
    traced = jax.make_jaxpr(lambda batch, run: jax.grad(group.loss)(group.split(run.initial), batch, run))(batch, run)
    return float(count_flops(traced.jaxpr))


def step_seconds(cell: CellSpec, hardware: Hardware) -> float:
    """Compiles and times a step of one run alone, on XLA. Each of this process's devices runs a copy, as in a sweep."""
    devices = tuple(device for device in hardware.devices if device.process_index == jax.process_index())
    shape = Shape(
        group_of([cell], hardware), every_step=False, lanes=1, chunks=1, is_long=True, why_xla="it is one run"
    )
    program = Program((shape,), ((Job(cell, np.zeros(1, np.uint32)),),), len(devices), 1, 0)
    return CompiledProgram(program, dataclasses.replace(hardware, devices=devices)).step_seconds()
