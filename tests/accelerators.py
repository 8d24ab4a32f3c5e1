"""Stands in for a GPU or a TPU: the CPU's devices, given the plans and the code that an accelerator would get."""

import dataclasses

import jax
import numpy as np

from xorjax.engine.devices import Hardware
from xorjax.engine.mapping import GroupCode, sharded_stage
from xorjax.engine.plan import Job
from xorjax.engine.running import call_arrays
from xorjax.training.planning import make_plan


@dataclasses.dataclass(frozen=True)
class Pretended(Hardware):
    kind: str = "gpu"

    @property
    def platform(self):
        return self.kind


def pretended(kind="gpu", devices=1, memory=2**35):
    return Pretended(tuple(jax.devices("cpu")[:1]) * devices, memory, kind=kind)


def planned(cells, hardware, seeds=3):
    return make_plan([Job(cell, np.arange(seeds, dtype=np.uint32)) for cell in cells], hardware)


def stage_of(program, stage, devices):
    return sharded_stage(stage, [GroupCode(plan.group, plan.lanes) for plan in program.plans], devices)


def lowered(cells, target, stage="advance"):
    """The plan of these cells on "cuda" or "tpu", and the StableHLO of one of its stages."""
    hardware = pretended("gpu" if target == "cuda" else target)
    (program,) = planned(cells, hardware)
    data, runs = call_arrays(program, 0)
    state = jax.eval_shape(stage_of(program, "start", hardware.devices), data, runs, None, ())
    rest = {"whole": (None, ()), "advance": (state, (np.int32(0), np.int32(1))), "finish": (state, ())}[stage]
    function = stage_of(program, stage, hardware.devices)
    return program, function.trace(data, runs, *rest).lower(lowering_platforms=(target,))
