"""The XOR table in PyTorch, with `torch.func.vmap` over the switches and seeds of each shape, and fused Adam.

Usage: python -m benchmarks.xor_torch PLATFORM SEEDS STEPS NUMBER. Prints the seconds and the solved runs, as JSON.
"""

import itertools
import json
import math
import sys
from functools import partial

import torch

from benchmarks.torch_peer import clock, set_up

SHAPES = list(itertools.product(["dot", "featurewise"], [1, 2, 3, 4]))
SWITCHES = list(itertools.product([False, True], repeat=5))


def margins(scoring, tokens, positions, signs, p, switches):
    weights, bias, position, softmax, norm = switches
    x = torch.where(position, tokens + positions, tokens)[..., None]
    ones = torch.ones_like(p["head_w"])

    def project(name):
        scaled = x * torch.where(weights, p[f"w_{name}"], ones)
        return torch.where(bias, scaled + p[f"b_{name}"], scaled)

    q, k, v = map(project, "qkv")
    scores = q[:, :1] * k / math.sqrt(len(ones))
    scores, axis = (scores.sum(-1, keepdim=True), 1) if scoring == "dot" else (scores, 2)
    y = (torch.where(softmax, scores.softmax(axis), scores) * v).sum(1)
    y = torch.where(norm, torch.nn.functional.layer_norm(y, ones.shape) * p["gain"] + p["offset"], y)
    return ((y * p["head_w"]).sum(-1) + p["head_b"]) * signs


def train(scoring, width, seeds, steps, device):
    """Trains the 32 cells of one shape, and counts the runs that solved."""
    tokens = torch.tensor([[-1.0, -1], [-1, 1], [1, -1], [1, 1]], device=device)
    positions = torch.arange(2.0, device=device).sin()
    signs = torch.tensor([-1.0, 1, 1, -1], device=device)
    switches = torch.tensor(SWITCHES, device=device).repeat(seeds, 1).unbind(1)
    forward = torch.func.vmap(partial(margins, scoring, tokens, positions, signs))

    def uniform(limit, *shape):
        return (2 * torch.rand(len(SWITCHES) * seeds, *shape, device=device) - 1) * limit

    p = {f"w_{name}": uniform(math.sqrt(6 / (1 + width)), width) for name in "qkv"}
    p |= {name: uniform(0, width) + (name == "gain") for name in ("b_q", "b_k", "b_v", "gain", "offset")}
    p |= {"head_w": uniform(width**-0.5, width), "head_b": uniform(width**-0.5)}
    optimiser = torch.optim.Adam([tensor.requires_grad_() for tensor in p.values()], 0.01, fused=True)
    for _ in range(steps):
        optimiser.zero_grad()
        torch.nn.functional.softplus(-forward(p, switches)).mean(-1).sum().backward()
        optimiser.step()
    return int((forward(p, switches).amin(-1) >= math.log(9)).sum())


def main(platform, seeds, steps, number):
    device = set_up(platform, number)
    for shape in SHAPES:
        # Lazy imports and the loading of kernels are not training time.
        train(*shape, seeds, 2, device)
    start = clock(device)
    solved = sum(train(*shape, seeds, steps, device) for shape in SHAPES)
    print(json.dumps([clock(device) - start, solved]))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
