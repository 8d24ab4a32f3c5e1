"""The benchmark's encoder in PyTorch, on one thread with fused Adam.

Usage: transformer_torch.py WIDTH LAYERS HEADS LENGTH BATCH RUNS ATTENTION SECONDS SEED. With RUNS above 1 the runs
are batched by `torch.func.vmap`. ATTENTION is `fused` or `plain`. Prints the steps a second, over all the runs.
"""

import sys
import time

import torch
from torch.nn import functional

SYMBOLS = 10


def main(width, layers, heads, length, batch, runs, attention, seconds, seed):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    lead = (runs,) if runs > 1 else ()
    p = {"embedding": torch.randn(*lead, SYMBOLS, width) * width**-0.5}
    for layer in range(layers):
        for name, (rows, columns) in {"qkv": (3, 1), "o": (1, 1), "in": (4, 1), "out": (1, 4)}.items():
            p[f"{layer}{name}"] = torch.randn(*lead, rows * width, columns * width) * (columns * width) ** -0.5
            p[f"{layer}{name}b"] = torch.zeros(*lead, rows * width)
        for name in ("first", "second"):
            p[f"{layer}{name}"], p[f"{layer}{name}b"] = torch.ones(*lead, width), torch.zeros(*lead, width)
    angles = torch.outer(torch.arange(length), 10_000 ** (-torch.arange(0, width, 2) / width))
    positions = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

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
    data = torch.randint(SYMBOLS, (20_000, length))

    def step():
        optimiser.zero_grad()
        forward(p, data[torch.randint(len(data), (*lead, batch))]).sum().backward()
        optimiser.step()

    for _ in range(3):
        step()
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        step()
        steps += 1
    print(steps * runs / (time.perf_counter() - start))


if __name__ == "__main__":
    main(*(int(word) if word.isdigit() else word for word in sys.argv[1:]))
