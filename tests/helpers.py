import itertools
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from xorjax.core.progress import Progress
from xorjax.engine.devices import Hardware
from xorjax.models import BlockConfig
from xorjax.models.block.config import SWITCHES, BlockTrain, TableTask
from xorjax.runner.options import load_study
from xorjax.training.trainer import Trainer
from xorjax.study.block import BlockCell
from xorjax.study.family_block import BLOCK
from xorjax.tasks.truth_table import named_table

RELEASED = Path(__file__).parent / "data" / "format-1"
XOR_TOKENS = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]], np.float64)
XOR_LABELS = np.array([0, 1, 1, 0])
FIVE_PARAMETERS = {"d_k": 1, "weights": False, "positional_encoding": False, "softmax": False, "layer_norm": False}


def all_configs():
    return [
        BlockConfig(scoring=scoring, d_k=d_k, **dict(zip(SWITCHES, switches, strict=True)))
        for scoring in ("dot", "featurewise")
        for d_k in (1, 2, 3, 4)
        for switches in itertools.product((False, True), repeat=5)
    ]


def block_cell(model, task="xor", init=(), **train):
    return BlockCell(BLOCK, TableTask(name=task), model, BlockTrain(**train), named_table(task), init)


def one_run(group, cell, seed=0):
    return jax.tree.map(lambda x: x[0], group.runs(cell, np.array([seed], np.uint32)))


def cpu_trainer(devices=2, memory=2**32, every_step=False, store=None):
    return Trainer(Hardware(tuple(jax.devices("cpu")[:devices]), memory), Progress(quiet=True), store, every_step)


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


def contents(folder):
    """Everything in a folder, with its time of change, to show that nothing has written there."""
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def module_cells(kind, model=(), train=(), task=(), **grid):
    """A tiny study's cells, with a Flax module of the test's own."""
    return _cells({"kind": kind} | dict(model), train, task, grid)


def transformer_cells(model=(), train=(), task=(), **grid):
    """A tiny study's cells."""
    return _cells(
        {"kind": "encoder", "layers": 1, "d_model": 8, "heads": 2, "d_ff": 16} | dict(model), train, task, grid
    )


def _cells(model, train, task, grid):
    study = {
        "task": {"name": "reverse", "min_length": 2, "length": 4, "train_size": 200, "test_size": 20} | dict(task),
        "model": model,
        "train": {"steps": 20, "batch_size": 8, "warmup": 2} | dict(train),
        "grid": grid,
    }
    return load_study(study, None).cells


def loss_and_gradient(group, cell):
    """A first run's loss in this group, the gradients of what it trains, and how many numbers those are."""
    run = one_run(group, cell)
    loss, grads = _loss_and_gradient(group, run)
    trained = {name: grads[name] for name, tensor in cell.tensors.items() if tensor.trains}
    return loss, trained, np.broadcast_to(run.trains, group.size).sum()


def _unjitted(group, run):
    return jax.value_and_grad(group.loss)(group.split(run.initial), group.batch(np.int32(3), run, group.data()), run)


_loss_and_gradient = jax.jit(_unjitted, static_argnums=0)
