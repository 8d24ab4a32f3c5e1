"""Has XLA's GPU compiler build the training for an H100, with no GPU present, and reads what it made. Nothing runs.

Usage: python -m benchmarks.gpu_code, in an environment with the `cuda` extra.
"""

import os
import re
import time

import jax
import numpy as np
from jax.experimental import topologies

from xorjax.engine.compiler import OPTIONS
from xorjax.engine.devices import Hardware
from xorjax.engine.loop import burst_steps, example_arguments
from xorjax.engine.mapping import GroupCode, Types, sharded_stage
from xorjax.engine.plan import Job
from xorjax.engine.running import call_arrays
from xorjax.runner.options import load_study
from xorjax.training.planning import make_plan

H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_block_limit: 1024 threads_per_core_limit: 2048 threads_per_warp: 32
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 84978434048 memory_bandwidth: 3352320000000
}
"""


def transformer(length=16, precision="highest", batch_size=32, **model):
    task = {"name": "reverse", "length": length, "train_size": 256, "test_size": 8}
    train = {"precision": precision, "batch_size": batch_size}
    return {"seeds": 8, "task": task, "model": {"kind": "encoder"} | model, "train": train}


STUDIES = {
    "The XOR table": "xor-all",
    "1 layer": transformer(layers=1),
    "3 layers, dropout, bfloat16": transformer(precision="bfloat16", layers=3, dropout=0.1, positions="learned"),
    "1 layer, 2,048 tokens": transformer(2048, batch_size=8, layers=1),
}


def compiled_training(program, gpus):
    data, runs = call_arrays(program, 0)
    runs = jax.tree.map(lambda array: array[:1], runs)

    def lowered(stage, *rest):
        codes = [GroupCode(plan.group, plan.lanes) for plan in program.plans]
        return sharded_stage(stage, codes, gpus).lower(*Types.of((data, runs, *rest)).tree)

    state = lowered("start", None, ()).out_info
    return lowered("advance", state, example_arguments("advance", program.plans[0].group)).compile(OPTIONS["gpu"])


def kernels_of_a_step(text, burst):
    """Counts the kernels in each loop with the trip count of a burst, and in the loops within it."""
    bodies = dict(re.findall(r"^%?([\w.-]+) .*?\{\n(.*?)^\}", text, re.S | re.M))
    loop = r' while\(.*body=%?([\w.-]+).*"known_trip_count":\{"n":"(\d+)"'

    def kernels(name):
        inner = sum(int(count) * kernels(body) for body, count in re.findall(loop, bodies[name]))
        return inner + len(re.findall(r" (?:fusion|custom-call|copy|sort)\(", bodies[name]))

    return [kernels(body) for body, count in re.findall(loop, text) if int(count) == burst]


if __name__ == "__main__":
    # The plug-in would otherwise look for a card before it loads.
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    gpus = tuple(topologies.get_topology_desc("one", "cuda", target_config=H100, topology="1x1x1").devices)
    print("| Study | Runs side by side | Steps in a burst | Kernels a step (planned) | MiB (planned) | Compile, s |")
    print("| --- " * 6 + "|")
    for name, given in STUDIES.items():
        study = load_study(given, None)
        jobs = [Job(cell, np.array(study.seeds, np.uint32)) for cell in study.cells]
        (program,) = make_plan(jobs, Hardware(gpus, 40 * 2**30))
        start, compiled = time.perf_counter(), compiled_training(program, gpus)
        seconds, plan, memory = time.perf_counter() - start, program.plans[0], compiled.memory_analysis()
        burst, planned = burst_steps(plan.group), plan.group.cost.launches // plan.group.loop.steps
        kernels = " + ".join(map(str, kernels_of_a_step(compiled.as_text(), burst)))
        used = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
        sizes = f"{used >> 20:,} ({program.bytes_per_call >> 20:,})"
        print(f"| {name} | {plan.lanes:,} | {burst} | {kernels} ({planned}) | {sizes} | {seconds:.0f} |", flush=True)
