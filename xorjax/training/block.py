"""Trains a group of block cells on their truth tables."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import NDArray

from xorjax.core.runs import Runs, make_runs
from xorjax.engine.cost import Cost, PlanHints
from xorjax.engine.group import (
    Group,
    Learner,
    LoopConfig,
    Metrics,
    Outputs,
    ParamLayout,
    Params,
    Placement,
    Run,
    Tree,
    unit_draws,
)
from xorjax.models.block import float64
from xorjax.models.block.config import TENSORS, BlockConfig
from xorjax.models.block.module import AttentionBlock, ComponentMasks
from xorjax.study.block import BlockSpec
from xorjax.tasks.truth_table import Bits

_MASKED_FLAGS = ("d_k", "positional_encoding", "softmax", "layer_norm")
_RECHECK_ELEMENTS = 2**21
_LAUNCHES_OF_A_STEP = 25


def block_group(cells: Sequence[BlockSpec], platform: str, keeps_step_losses: bool) -> "BlockGroup":
    values, train = {flag: {getattr(cell.model, flag) for cell in cells} for flag in _MASKED_FLAGS}, cells[0].train
    config = BlockConfig(scoring=cells[0].model.scoring, d_k=max(values["d_k"]), layer_norm=any(values["layer_norm"]))
    return BlockGroup(
        layout=ParamLayout(tuple((name, config.shape(name)) for name in config.tensors)),
        loop=LoopConfig(steps=train.steps, precision=train.precision, keeps_step_losses=keeps_step_losses),
        placement=Placement(platform),
        config=config,
        rows=cells[0].data.rows,
        fixed=tuple((flag, seen.pop()) for flag, seen in values.items() if len(seen) == 1),
        decays=any(cell.train.weight_decay for cell in cells),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockGroup(Group):
    """The module is as wide as the widest cell. The others' tensors are padded with zeros."""

    config: BlockConfig
    rows: tuple[Bits, ...]
    fixed: tuple[tuple[str, Any], ...]
    """The flags on which all the cells agree, which therefore need no mask."""
    decays: bool

    @property
    def _activations(self) -> int:
        return len(self.rows) * len(self.rows[0]) * self.config.d_k

    @property
    def cost(self) -> Cost:
        work = self.loop.steps * (self._activations + 8)
        return Cost(
            seconds=work * 5e-8,
            vector_seconds=work * 3e-8,
            launches=self.loop.steps * _LAUNCHES_OF_A_STEP,
            compile_seconds=1.0,
            working_bytes=4 * (12 * self._activations + 8 * self.layout.size),
            param_bytes=4 * self.layout.size,
            cpu_lanes=64,
        )

    @property
    def hints(self) -> PlanHints:
        return PlanHints(("model.d_k", "model.softmax", "model.layer_norm"), always_generated=True)

    def data(self) -> Tree:
        return ()

    def runs(self, cell: BlockSpec, seeds: NDArray[np.uint32]) -> Run:
        train, given, draws = cell.train, dict(cell.init), _feature_draws(seeds.tobytes(), self.config.d_k)
        initial = np.zeros((len(seeds), self.layout.size), np.float32)
        for name in self.config.tensors:
            tensor = cell.model.declared(name)
            spread = tensor.spread * train.init_scale if tensor.spread else train.init_noise * tensor.trains
            drawn = tensor.centre + spread * draws[:, : tensor.size, TENSORS.index(name)]
            initial[:, self.layout.place(name, tensor)] = given.get(name, drawn)
        settings = {
            "flags": {flag: getattr(cell.model, flag) for flag in _MASKED_FLAGS},
            "signs": cell.data.signs,
            "learning_rate": float(train.learning_rate),
            "weight_decay": float(train.weight_decay),
        }
        return self.layout.runs(cell, seeds, initial, settings)

    def learner(self, run: Run, data: Tree) -> "BlockLearner":
        return BlockLearner(self, run.settings)

    def records(self, cell: BlockSpec, seeds: NDArray[np.uint32], outputs: Outputs) -> Runs:
        """Computes the final metrics in float64, so that float32 noise can never solve a table."""
        model, table = cell.model, cell.data
        params, diverged = self.layout.trained_params(cell, outputs)
        at_once = max(1, _RECHECK_ELEMENTS // self._activations)
        with np.errstate(all="ignore"):
            slices = (model.unflatten(params[i : i + at_once]) for i in range(0, len(params), at_once))
            logits = np.concatenate([float64.logits(model, part, table.tokens) for part in slices])
            metrics = float64.metrics(np.where(diverged[:, None], np.nan, logits * table.signs))
        solved = cell.goal.is_met_by(metrics["min_probability"])
        outcome = {"seed": seeds, "diverged": diverged, "solved": solved, "score": -metrics["loss"]}
        return make_runs(outcome | {"metrics": metrics, "curves": outputs.curves, "params": params})

    def for_training(self) -> Self:
        return self


@dataclasses.dataclass(frozen=True)
class BlockLearner(Learner):
    """Every step takes the whole table, so there are no batches. The evaluation is left to the host."""

    group: BlockGroup
    settings: Tree

    def optimiser(self) -> optax.GradientTransformation:
        decay = self.settings["weight_decay"] if self.group.decays else 0.0
        return optax.flatten(optax.adamw(self.settings["learning_rate"], weight_decay=decay))

    def loss(self, params: Params, batch: Tree) -> Array:
        group = self.group
        masks = ComponentMasks(weights=True, bias=True, **(self.settings["flags"] | dict(group.fixed)))
        block = AttentionBlock(group.config, True, group.placement.platform == "gpu", parent=None)
        logits = block.apply({"params": params}, 2 * np.array(group.rows) - 1, masks)
        return _cross_entropy(logits * self.settings["signs"]).mean()

    def observe(self, params: Params, curves: tuple[str, ...]) -> Metrics:
        return {"loss": self.loss(params, ())}

    def bucket(self, step: Array) -> Array:
        return jnp.zeros_like(step)

    def batch(self, step: Array, bucket: int) -> Tree:
        return ()

    def microbatches(self, batch: Tree) -> None:
        return None

    def evaluate(self, params: Params, index: Array | None) -> Tree:
        return ()

    def summarise(self, scores: Tree) -> Metrics:
        return {}


@functools.lru_cache(maxsize=4)
def _feature_draws(seeds: bytes, width: int) -> NDArray[np.float64]:
    """Draws an array (seeds, width, tensors). A feature's draws do not depend on the width, so nor on padding."""
    draws = [unit_draws(seed, (width, len(TENSORS))) for seed in np.frombuffer(seeds, np.uint32).tolist()]
    return np.array(draws)


@jax.custom_jvp
def _cross_entropy(margins: Array) -> Array:
    return optax.sigmoid_binary_cross_entropy(margins, jnp.ones_like(margins))


@_cross_entropy.defjvp
def _cross_entropy_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # One exponential. The rule that JAX derives takes two and a logarithm.
    return _cross_entropy(*primals), -jax.nn.sigmoid(-primals[0]) * tangents[0]
