"""JAX is kept to the devices and the memory that the user has and has chosen."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xorjax
from tests.helpers import python, transformer_cells
from tests.planted import TINY
from xorjax.engine import cluster, compiler, devices, mapping
from xorjax.training.cost import step_flops
from xorjax.training.planning import make_group


@pytest.fixture
def no_cpu_backend(monkeypatch):
    """As under JAX_PLATFORMS=cuda. The default device stands for the GPU."""

    def refuse(process_index=None, backend=None, find=jax.local_devices):
        assert backend != "cpu"
        return find()

    monkeypatch.setattr(jax, "local_devices", refuse)
    monkeypatch.setattr(devices, "jax", SimpleNamespace(config=SimpleNamespace(values={"jax_platforms": "cuda"})))


def test_costs_and_predictions_do_without_the_cpu_backend(small_model, request):
    (cell,), rows = transformer_cells({"feed_forward": False}), [[0, 0], [0, 1]]
    flops, probabilities = step_flops(make_group([cell]), cell), small_model.predict_proba(rows)
    request.getfixturevalue("no_cpu_backend")
    assert step_flops(make_group([cell]), cell) == flops
    np.testing.assert_allclose(small_model.predict_proba(rows), probabilities, rtol=1e-12)


@pytest.mark.slow
def test_with_device_cpu_nothing_is_computed_on_the_default_device(tmp_path):
    seen = []

    def watching(x):
        seen.append(jax.config.values["jax_default_device"])
        return jnp.tanh(x)

    accelerator = jax.devices()[1]
    with jax.default_device(accelerator):
        settings = {"activation": watching, "feed_forward": True, "diagnostics": True}
        results = xorjax.sweep.run(TINY, settings=settings, seeds=2, steps=2, device="cpu", out=tmp_path, quiet=True)
        (model,), in_sweep = results.models.values(), len(seen)
        model.predict(["1 1 1"])
        model.attention("1 1")
    assert 0 < in_sweep < len(seen)
    assert accelerator not in seen


PRINTS_SETTINGS = """
import atexit, os
from xorjax.cli import sweep_main
atexit.register(lambda: print(os.environ.get("JAX_PLATFORMS"), os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE")))
sweep_main()
"""


@pytest.mark.slow
def test_the_flags_keep_jax_off_the_gpu_or_from_taking_most_of_its_memory(tmp_path):
    def settings(*flags, **variables):
        environment = {name: value for name, value in os.environ.items() if "XLA_" not in name} | variables
        result = python("-c", PRINTS_SETTINGS, "xor-reference", "--dry-run", *flags, env=environment, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()[-1].split()

    assert settings("--device", "cpu", JAX_PLATFORMS="cuda") == ["cpu", "None"]
    assert settings("--memory", "1G")[1] == "false"


@pytest.mark.parametrize(
    ("environment", "owns_all"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, True),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_NODES": "2"}, False),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_NODES": "2", "SLURM_GPUS_PER_TASK": "1"}, True),
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2", "JAX_LOCAL_DEVICE_IDS": "1"}, False),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, True),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, False),
        ({}, False),
    ],
)
def test_a_process_takes_all_its_gpus_unless_others_share_them(environment, owns_all):
    assert cluster.owns_visible_gpus(environment) == owns_all


@pytest.mark.parametrize("process_id", [0, 1])
def test_process_0_leads_and_is_heard_whatever_the_topology_calls_it(process_id, monkeypatch):
    sources = []
    monkeypatch.setattr(cluster, "is_joined", lambda: True)
    monkeypatch.setattr(cluster, "_distributed", lambda: SimpleNamespace(process_id=process_id))
    monkeypatch.setattr(jax, "process_index", lambda: 1 - process_id)
    monkeypatch.setattr(
        cluster.multihost_utils, "broadcast_one_to_all", lambda x, is_source: sources.append(is_source) or x
    )
    assert cluster.is_leader() == (process_id == 0)
    if process_id == 0:
        assert (cluster.from_leader("plan"), sources) == ("plan", [True, True])


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 3000}),
        ("0::/job/step", {"job/memory.max": 3000, "job/step/memory.max": "max"}),
        ("0::/job/step", {"job/memory.max": 9000, "job/step/memory.max": 3000}),
        ("5:cpu,cpuacct:/job\n4:memory:/job/step", {"memory/job/memory.limit_in_bytes": 3000}),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": 3000}),
    ],
    ids=["container", "above", "nested", "version 1", "version 1 in a container"],
)
def test_the_default_budget_is_just_under_half_of_the_tightest_cgroup(membership, files, tmp_path, monkeypatch):
    for name, mebibytes in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{mebibytes if mebibytes == 'max' else mebibytes << 20}\n")
    (tmp_path / "own").write_text(membership + "\n")
    monkeypatch.setattr(devices, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    assert devices.find_hardware("cpu").memory == 1408 << 20


def test_only_a_cluster_needs_the_private_parts_of_jax():
    private = re.compile(r"^(from|import) jax\._src", re.M)
    assert not [file.name for file in Path(xorjax.__file__).parent.rglob("*.py") if private.search(file.read_text())]


@pytest.mark.slow
def test_a_fresh_sweep_takes_no_program_from_memory_or_from_the_disk(tmp_path, monkeypatch):
    study = {"seeds": 2, "second_try": False, "train": {"steps": 5}, "model": {"d_k": 1}}
    xorjax.sweep.run(study, quiet=True)
    caching, trace = [], mapping.sharded_stage

    def traced(*arguments):
        caching.append(jax.config.values["jax_enable_compilation_cache"])
        return trace(*arguments)

    monkeypatch.setattr(mapping, "sharded_stage", traced)
    monkeypatch.setattr(compiler, "turn_cache_on", lambda: None)
    jax.config.update("jax_enable_compilation_cache", True)
    try:
        xorjax.sweep.run(study, quiet=True, fresh=True)
        assert (caching, jax.config.values["jax_enable_compilation_cache"]) == ([False], True)
    finally:
        jax.config.update("jax_enable_compilation_cache", False)
