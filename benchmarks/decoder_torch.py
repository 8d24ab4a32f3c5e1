"""The benchmark's decoders in PyTorch, with fused Adam, on one core.

Usage: python -m benchmarks.decoder_torch SHAPE SET_UPS SECONDS CACHE NUMBER. SHAPE is a `Shape` and SET_UPS a list of
`SetUp`s, both as JSON lists. CACHE is the folder in which `torch.compile` keeps its code. Prints a `Timing` for each
set-up as JSON, or null for one that could not be compiled.
"""

import ctypes
import json
import os
import platform
import random
import sys
import time

import torch
from torch import nn
from torch.nn import functional

from benchmarks.decoder import SetUp, Timing
from benchmarks.mixers_torch import MIXERS, at
from benchmarks.shapes import Shape
from benchmarks.torch_peer import set_up, steps_a_second
from xorjax.tasks.generated.mqar import mqar

# xorjax keeps the first ids for padding and the like. The symbols that can be a target come next.
RESERVED_IDS = 4
EXAMPLES = 4096
# These are the numbers of two options of glibc's allocator.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


class Layer(nn.Module):
    def __init__(self, shape, form):
        super().__init__()
        width = shape.width
        self.norm = nn.LayerNorm(width)
        self.mixer = MIXERS[shape.mixer](shape, form)
        self.feed_forward = None
        if shape.feed_forward:
            parts = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
            self.feed_forward = nn.Sequential(*parts)

    def forward(self, x, asked):
        x = at(asked, x) + self.mixer(self.norm(x), asked)
        return x if self.feed_forward is None else x + self.feed_forward(x)


class Decoder(nn.Module):
    """A pre-norm decoder with learned positions and tied embeddings."""

    def __init__(self, shape, form):
        super().__init__()
        self.outputs = slice(RESERVED_IDS, RESERVED_IDS + shape.outputs)
        self.embedding = nn.Parameter(torch.randn(RESERVED_IDS + shape.symbols, shape.width) * shape.width**-0.5)
        self.positions = nn.Parameter(torch.randn(shape.length, shape.width) * 0.5**0.5)
        self.layers = nn.ModuleList(Layer(shape, form) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, tokens, targets, asked=None):
        """Gives the mean loss. The last layer works only at the `asked` positions, which by default are all."""
        x = functional.embedding(tokens, self.embedding) + self.positions
        for layer in self.layers:
            x = layer(x, asked if layer is self.layers[-1] else None)
        logits = functional.linear(self.norm(x), self.embedding[self.outputs])
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten() - RESERVED_IDS)


def examples_for(shape):
    """Makes the arguments of a `Decoder` for all the training examples."""
    if not shape.pairs:
        text = RESERVED_IDS + torch.randint(shape.symbols, (EXAMPLES, shape.length + 1))
        return text[:, :-1], text[:, 1:]

    def ids(symbols):
        return RESERVED_IDS + (torch.tensor(symbols) + shape.outputs) % shape.symbols

    rng = random.Random(0)
    tokens, targets = zip(*(mqar(rng, shape.length, shape.pairs, shape.symbols) for _ in range(EXAMPLES)), strict=True)
    values = [[value for value in row if value is not None] for row in targets]
    asked = [[place for place, value in enumerate(row) if value is not None] for row in targets]
    return ids(tokens), ids(values), torch.tensor(asked)


def training_step(model, examples, batch, way):
    """A function that trains the model for one step, in which the gradients of the micro-batches add up."""
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    loss = torch.compile(model, fullgraph=True, dynamic=False) if way.is_compiled else model

    def step():
        optimiser.zero_grad()
        for rows in torch.randint(EXAMPLES, (batch,)).split(way.micro_batch):
            (loss(*(tensor[rows] for tensor in examples)) * (len(rows) / batch)).backward()
        optimiser.step()

    return step


def timing(shape, examples, way, seconds, device):
    model = Decoder(shape, way.form)
    step = training_step(model, examples, shape.batch, way)
    began = time.perf_counter()
    try:
        step()
    except torch._dynamo.exc.TorchDynamoException as error:
        print(f"torch.compile failed: {error}", file=sys.stderr)
        return None
    compile_seconds = time.perf_counter() - began if way.is_compiled else 0
    parameters = sum(tensor.numel() for tensor in model.parameters())
    return Timing(steps_a_second(step, seconds, device), compile_seconds, parameters)


def keep_freed_memory():
    """Stops glibc from handing large tensors' memory back to the system, which would clear it again at every step."""
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(M_MMAP_MAX, 0)
        set_option(M_TRIM_THRESHOLD, -1)


def main(shape, set_ups, seconds, cache, number):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    # Otherwise the compiler starts workers, which would take time from the cores while they are measured.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    keep_freed_memory()
    device = set_up("cpu", number)
    shape = Shape(*shape)
    examples = examples_for(shape)
    print(json.dumps([timing(shape, examples, SetUp(*way), seconds, device) for way in set_ups]))


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
