"""Measures the most that one core can do: a large float32 matrix product, in NumPy, PyTorch and XLA.

As a command, it prints each library's floating-point operations a second, as JSON.
"""

import importlib.util
import json
import os
import time

from benchmarks.processes import module, timed

SIZES = (512, 1024, 2048)
SECONDS_A_SIZE = 0.5


def best_products():
    """Gives each library's floating-point operations a second, from a fresh process."""
    output, *_ = timed(*module("best_product"))
    return json.loads(output)


def in_numpy(matrix):
    import numpy as np

    other, result = matrix.copy(), matrix.copy()
    return lambda: np.matmul(matrix, other, out=result)


def in_torch(matrix):
    import torch

    from benchmarks.torch_peer import set_up

    set_up("cpu", 0)
    left, right, result = (torch.tensor(matrix) for _ in range(3))
    return lambda: torch.mm(left, right, out=result)


def in_xla(matrix):
    import jax

    left, right = jax.device_put((matrix, matrix.copy()))
    multiply = jax.jit(lambda left, right: jax.numpy.matmul(left, right, precision="highest"))
    return lambda: multiply(left, right).block_until_ready()


def least_seconds(product):
    """Counts the processor time of all the threads, so a library gains nothing by using a second core."""
    product()
    times = []
    while sum(times) < SECONDS_A_SIZE:
        began = time.process_time()
        product()
        times.append(time.process_time() - began)
    return min(times)


def main():
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    # A library counts the cores as it loads, so none is imported before this point.
    import numpy as np

    libraries = {"NumPy": in_numpy, "XLA": in_xla}
    if importlib.util.find_spec("torch"):
        libraries["PyTorch"] = in_torch
    matrices = [np.random.default_rng(0).random((size, size), np.float32) for size in SIZES]

    def best_speed(library):
        return max(2 * len(matrix) ** 3 / least_seconds(library(matrix)) for matrix in matrices)

    print(json.dumps({name: best_speed(library) for name, library in libraries.items()}))


if __name__ == "__main__":
    main()
