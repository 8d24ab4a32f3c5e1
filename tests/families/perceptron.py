"""A whole family in one file: a perceptron with one hidden layer, on truth tables. docs/contributing.md explains it."""

import dataclasses
from typing import Annotated, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from xorjax.core.config import TRACED, Config
from xorjax.core.runs import make_runs
from xorjax.core.tensors import Tensor
from xorjax.engine.group import Group
from xorjax.plugins.parameters import param
from xorjax.study.builder import CellBuilder
from xorjax.study.spec import Cell, Family
from xorjax.tasks.truth_table import TruthTable, named_table
from xorjax.trained.model import Model


class Task(Config):
    name: str = "xor"


class Dimensions(Config):
    kind: Literal["perceptron"]
    hidden: int = 8
    nonlinear: Annotated[bool, TRACED] = True


class Training(Config):
    steps: int = 200
    learning_rate: Annotated[float, TRACED] = 0.05


def tensors_of(inputs, hidden):
    return {"w": Tensor((inputs, hidden), spread=1.0), "b": Tensor((1, hidden)), "head": Tensor((hidden,), spread=1.0)}


class Perceptron(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, x, nonlinear):
        w, b, head = (param(self, *declared) for declared in tensors_of(x.shape[1], self.hidden).items())
        hidden = x @ w + b
        return jnp.where(nonlinear, jnp.tanh(hidden), hidden) @ head


class PerceptronCell(Cell):
    @property
    def tensors(self):
        return tensors_of(named_table(self.task.name).num_inputs, self.model.hidden)

    @property
    def goal_text(self):
        return "every row gets its label"


class PerceptronBuilder(CellBuilder):
    classes = {"task": Task, "model": Dimensions, "train": Training}  # noqa: RUF012

    def cell(self, task, model, train):
        return PerceptronCell(self.family, *self.validated(task, model, train))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerceptronGroup(Group):
    module: Perceptron
    table: TruthTable

    @classmethod
    def covering(cls, cells):
        """Makes the group of cells that differ only in their traced fields."""
        cell = cells[0]
        shapes = tuple((name, tensor.shape) for name, tensor in cell.tensors.items())
        module, table = Perceptron(cell.model.hidden), named_table(cell.task.name)
        return cls(steps=cell.train.steps, shapes=shapes, module=module, table=table)

    def settings(self, cell):
        """Gives the traced fields, which the other methods find in `run.settings`."""
        return {"nonlinear": cell.model.nonlinear, "learning_rate": cell.train.learning_rate}

    def optimiser(self, run):
        return optax.adam(run.settings["learning_rate"])

    def loss(self, params, batch, run):
        return optax.sigmoid_binary_cross_entropy(self._logits(params, run), np.array(self.table.labels)).mean()

    def evaluate(self, params, run, data):
        return {"accuracy": jnp.mean(self._logits(params, run) * self.table.signs > 0.1)}

    def records(self, cell, seeds, outputs):
        """Gives what is stored of each run. The highest `score` marks the run to save as a model."""
        params, diverged = self.own_params(cell, outputs)
        metrics = {"loss": outputs.curves["loss"][:, -1], **outputs.metrics}
        outcome = {"seed": seeds, "diverged": diverged, "solved": metrics["accuracy"] == 1, "score": -metrics["loss"]}
        return make_runs(outcome | {"metrics": metrics, "curves": outputs.curves, "params": params})

    def _logits(self, params, run):
        return self.module.apply({"params": params}, self.table.tokens, run.settings["nonlinear"])


class PerceptronModel(Model):
    @property
    def num_inputs(self):
        return len(self.params["w"])

    def predict_proba(self, X):
        module = Perceptron(self.config["hidden"])
        logits = module.apply({"params": self.params}, 2.0 * np.array(X) - 1, self.config["nonlinear"])
        return np.asarray(jax.nn.sigmoid(logits))

    def predict(self, X):
        return (self.predict_proba(X) > 0.5).astype(int)


PERCEPTRON = Family(
    name="the perceptron",
    kinds=("perceptron",),
    builder=PerceptronBuilder,
    group=PerceptronGroup.covering,
    model=PerceptronModel,
)
