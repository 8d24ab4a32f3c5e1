"""The XOR table in PyTorch, on one thread. Usage: xor_torch.py vmap|single SEEDS FIRST_SEED.

`vmap` trains every cell with `torch.func.vmap`. `single` trains a sample of eight cells one model at a time.
Prints the seconds, the runs and the runs that solved.
"""

import itertools
import math
import sys
import time
from functools import partial

import torch

TOKENS = torch.tensor([[-1.0, -1], [-1, 1], [1, -1], [1, 1]])
SIGNS = torch.tensor([-1.0, 1, 1, -1])
POSITIONS = torch.arange(2.0).sin()
SHAPES = list(itertools.product(["dot", "featurewise"], [1, 2, 3, 4]))
SWITCHES = list(itertools.product([False, True], repeat=5))


def choose(flag, part, otherwise):
    if isinstance(flag, bool):
        return part() if flag else otherwise
    return torch.where(flag, part(), otherwise)


def margins(scoring, p, switches):
    weights, bias, position, softmax, norm = switches
    x = choose(position, lambda: TOKENS + POSITIONS, TOKENS)[..., None]
    ones = torch.ones_like(p["head_w"])

    def project(name):
        scaled = x * choose(weights, lambda: p[f"w_{name}"], ones)
        return choose(bias, lambda: scaled + p[f"b_{name}"], scaled)

    q, k, v = map(project, "qkv")
    scores = q[:, :1] * k / math.sqrt(len(ones))
    scores, axis = (scores.sum(-1, keepdim=True), 1) if scoring == "dot" else (scores, 2)
    y = (choose(softmax, lambda: scores.softmax(axis), scores) * v).sum(1)
    y = choose(norm, lambda: torch.nn.functional.layer_norm(y, ones.shape) * p["gain"] + p["offset"], y)
    return ((y * p["head_w"]).sum(-1) + p["head_b"]) * SIGNS


def train(forward, runs, width):
    def uniform(limit, *shape):
        return (2 * torch.rand(runs + shape) - 1) * limit

    p = {f"w_{name}": uniform(math.sqrt(6 / (1 + width)), width) for name in "qkv"}
    p |= {name: uniform(0, width) + (name == "gain") for name in ("b_q", "b_k", "b_v", "gain", "offset")}
    p |= {"head_w": uniform(width**-0.5, width), "head_b": uniform(width**-0.5)}
    optimiser = torch.optim.Adam([tensor.requires_grad_() for tensor in p.values()], 0.01, fused=True)
    for _ in range(1000):
        optimiser.zero_grad()
        torch.nn.functional.softplus(-forward(p)).mean(-1).sum().backward()
        optimiser.step()
    return int((forward(p).amin(-1) >= math.log(9)).sum())


def main(mode, seeds, first_seed):
    torch.set_num_threads(1)
    torch.manual_seed(first_seed)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # its lazy imports are not training time
    start, solved = time.perf_counter(), 0
    for i, (scoring, width) in enumerate(SHAPES):
        if mode == "single":
            solved += train(partial(margins, scoring, switches=SWITCHES[(13 * i + first_seed) % 32]), (), width)
        else:
            flags = torch.tensor(SWITCHES).repeat(seeds, 1).unbind(1)
            batched = torch.func.vmap(partial(margins, scoring))
            solved += train(lambda p, batched=batched, flags=flags: batched(p, flags), (32 * seeds,), width)
    print(time.perf_counter() - start, len(SHAPES) * (1 if mode == "single" else 32 * seeds), solved)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
