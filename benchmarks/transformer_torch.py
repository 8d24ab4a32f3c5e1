"""The benchmark's encoder in PyTorch, with fused Adam.

Usage: python -m benchmarks.transformer_torch PLATFORM WIDTH LAYERS HEADS LENGTH BATCH SET_UPS SECONDS NUMBER. SET_UPS
is a JSON list of pairs: the runs that `torch.func.vmap` batches, and the attention, `fused` or `plain`. Prints the
steps a second of each set-up, over all its runs, as JSON.
"""

import json
import sys

import torch
from torch.nn import functional

from benchmarks.torch_peer import set_up, steps_a_second
from benchmarks.transformer import SYMBOLS


def training_step(width, layers, heads, length, batch, runs, attention, device):
    """A function that trains that many runs for one step."""
    lead = (runs,) if runs > 1 else ()
    p = {"embedding": torch.randn(*lead, SYMBOLS, width) * width**-0.5}
    for layer in range(layers):
        for name, (rows, columns) in {"qkv": (3, 1), "o": (1, 1), "in": (4, 1), "out": (1, 4)}.items():
            p[f"{layer}{name}"] = torch.randn(*lead, rows * width, columns * width) * (columns * width) ** -0.5
            p[f"{layer}{name}b"] = torch.zeros(*lead, rows * width)
        for name in ("first", "second"):
            p[f"{layer}{name}"], p[f"{layer}{name}b"] = torch.ones(*lead, width), torch.zeros(*lead, width)
    p = {name: tensor.to(device) for name, tensor in p.items()}
    angles = torch.outer(torch.arange(length), 10_000 ** (-torch.arange(0, width, 2) / width))
    positions = torch.stack([angles.sin(), angles.cos()], -1).flatten(1).to(device)

    def loss(p, tokens):
        def dense(name, x):
            return functional.linear(x, p[name], p[f"{name}b"])

        def norm(name, x):
            return functional.layer_norm(x, (width,), p[name], p[f"{name}b"])

        x = functional.embedding(tokens, p["embedding"]) * width**0.5 + positions
        for layer in range(layers):
            q, k, v = dense(f"{layer}qkv", x).view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
            if attention == "fused":
                mixed = functional.scaled_dot_product_attention(q, k, v)
            else:
                mixed = ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v
            x = norm(f"{layer}first", x + dense(f"{layer}o", mixed.transpose(1, 2).flatten(2)))
            x = norm(f"{layer}second", x + dense(f"{layer}out", dense(f"{layer}in", x).relu()))
        return functional.cross_entropy((x @ p["embedding"].T).flatten(0, 1), tokens.flip(1).flatten())

    forward = torch.func.vmap(loss) if runs > 1 else loss
    optimiser = torch.optim.Adam([tensor.requires_grad_() for tensor in p.values()], 1e-3, fused=True)
    data = torch.randint(SYMBOLS, (20_000, length), device=device)

    def step():
        optimiser.zero_grad()
        forward(p, data[torch.randint(len(data), (*lead, batch), device=device)]).sum().backward()
        optimiser.step()

    return step


def main(platform, width, layers, heads, length, batch, set_ups, seconds, number):
    device = set_up(platform, number)
    speeds = []
    for runs, attention in set_ups:
        step = training_step(width, layers, heads, length, batch, runs, attention, device)
        speeds.append(runs * steps_a_second(step, seconds, device))
    print(json.dumps(speeds))


if __name__ == "__main__":
    main(sys.argv[1], *map(json.loads, sys.argv[2:]))
