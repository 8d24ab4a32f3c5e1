import itertools
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np

from xorjax.core.progress import Progress
from xorjax.core.runs import make_runs
from xorjax.engine.devices import Hardware
from xorjax.metrics.metric import Prediction
from xorjax.metrics.tokens import TOKEN_F1
from xorjax.models import BlockConfig
from xorjax.models.block.config import SWITCHES, BlockTrain, TableTask
from xorjax.runner.options import load_study
from xorjax.study.block import BlockSpec
from xorjax.tasks.token_scoring import cross_entropy
from xorjax.tasks.truth_table import named_table
from xorjax.trained.opening import trained_model
from xorjax.training.trainer import Trainer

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
    return BlockSpec(TableTask(name=task), model, BlockTrain(**train), named_table(task), init=init)


def model_with(cell, params):
    """A model of a cell with these weights, which takes no training."""
    blank = np.zeros(1)
    fields = {
        "seed": blank,
        "solved": blank,
        "metrics": dict.fromkeys(cell.metrics, blank),
        "curves": {"loss": np.zeros((1, len(cell.train.curve_steps)))},
        "params": np.concatenate([np.ravel(params[name]) for name in cell.tensors])[None].astype(np.float32),
    }
    return trained_model(cell, make_runs(fields))


def token_losses(logits, targets, ids, smoothing=0.0, rare_id=None):
    dataset = SimpleNamespace(layout=SimpleNamespace(output_ids=ids), rare_id=rare_id)
    return cross_entropy(logits, targets, dataset, smoothing)


def token_f1(predicted, targets, ids):
    return TOKEN_F1.measure(Prediction(predicted, targets, targets != 0, word_ids=range(4, ids.stop)))[0]


def one_run(group, cell, seed=0):
    return jax.tree.map(lambda x: x[0], group.runs(cell, np.array([seed], np.uint32)))


def one_learner(group, cell, seed=0):
    return group.learner(one_run(group, cell, seed), group.data())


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
    return loss, trained, np.broadcast_to(run.trains, group.layout.size).sum()


def _unjitted(group, run):
    learner = group.learner(run, group.data())
    return jax.value_and_grad(learner.loss)(group.layout.split(run.initial), learner.batch(np.int32(3)))


_loss_and_gradient = jax.jit(_unjitted, static_argnums=0)
