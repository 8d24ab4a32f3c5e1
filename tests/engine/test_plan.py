from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import all_configs, block_cell
from xorjax import InputError
from xorjax.engine.cost import Lanes
from xorjax.engine.devices import Hardware, find_hardware
from xorjax.engine.plan import Job
from xorjax.training.planning import make_plan

CELLS = [block_cell(config) for config in all_configs()]


def hardware(platform="cpu", devices=2, memory=2**32):
    return Hardware((SimpleNamespace(platform=platform),) * devices, memory, Lanes(16))


def jobs(seeds, cells=CELLS):
    return [Job(cell, np.arange(seeds, dtype=np.uint32)) for cell in cells]


@given(
    st.sampled_from(["cpu", "gpu", "tpu"]),
    st.integers(1, 8),
    st.integers(17, 32),
    st.lists(st.integers(0, 300), min_size=1, max_size=9),
    st.sampled_from([10, 1000, 300_000]),
)
def test_a_plan_holds_each_run_once_within_the_budget(platform, devices, log_memory, counts, steps):
    configs = all_configs()[::29]
    wanted = [
        Job(block_cell(c, steps=steps), np.arange(n, dtype=np.uint32)) for c, n in zip(configs, counts, strict=False)
    ]
    planned = []
    for program in make_plan(wanted, hardware(platform, devices, 2**log_memory)):
        assert program.bytes_per_call <= 2**log_memory
        for index in range(program.calls):
            for plan, group in zip(program.plans, program.jobs_of_call(index), strict=True):
                assert 0 < sum(len(job.seeds) for job in group) <= devices * plan.chunks * plan.lanes
                planned += [(job.cell.id, seed) for job in group for seed in job.seeds]
    assert sorted(planned) == sorted((job.cell.id, seed) for job in wanted for seed in job.seeds)


def test_the_table_is_one_call_and_more_runs_get_more_specialised_code():
    (few,), many = make_plan(jobs(64), hardware()), make_plan(jobs(2048), hardware())
    assert (len(few.plans), few.calls) == (2, 1)
    assert sum(len(program.plans) for program in many) == 8


def test_cores_stay_idle_where_memory_cannot_hold_a_run_for_each():
    (program,) = make_plan(jobs(1, CELLS[-1:]), hardware(devices=64, memory=20_000))
    assert 1 <= program.mesh_rows < 64
    assert program.bytes_per_call <= 20_000


def test_a_run_that_cannot_fit_is_refused():
    with pytest.raises(InputError, match="raise --memory"):
        make_plan(jobs(1), hardware(memory=100))


def test_an_absent_device_is_an_error():
    absent = "gpu" if jax.default_backend() == "tpu" else "tpu"
    with pytest.raises(InputError, match=f"finds no {absent.upper()}"):
        find_hardware(absent)
