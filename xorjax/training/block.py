"""Trains a group of block cells on their truth tables."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import NDArray

from xorjax.core.runs import Runs, make_runs
from xorjax.engine.group import Cost, Group, Outputs, Params, Run, Tree, unit_draws
from xorjax.models.block import float64
from xorjax.models.block.config import TENSORS, BlockConfig
from xorjax.models.block.module import AttentionBlock, ComponentMasks
from xorjax.study.block import BlockSpec
from xorjax.tasks.truth_table import Bits

_FORWARD_FLAGS = ("d_k", "positional_encoding", "softmax", "layer_norm")
_RECHECK_ELEMENTS = 2**21
_LAUNCHES_OF_A_STEP = 25


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockGroup(Group):
    """The module is as wide as the widest cell. The others' tensors are padded with zeros."""

    config: BlockConfig
    rows: tuple[Bits, ...]
    fixed: tuple[tuple[str, Any], ...]
    """The flags on which all the cells agree, which therefore need no mask."""
    decays: bool

    always_generated: ClassVar[bool] = True

    @classmethod
    def covering(cls, cells: Sequence[BlockSpec]) -> Self:
        values = {flag: {getattr(cell.model, flag) for cell in cells} for flag in _FORWARD_FLAGS}
        config = BlockConfig(
            scoring=cells[0].model.scoring, d_k=max(values["d_k"]), layer_norm=any(values["layer_norm"])
        )
        return cls(
            steps=cells[0].train.steps,
            shapes=tuple((name, config.shape(name)) for name in config.tensors),
            config=config,
            rows=cells[0].data.rows,
            fixed=tuple((flag, seen.pop()) for flag, seen in values.items() if len(seen) == 1),
            decays=any(cell.train.weight_decay for cell in cells),
        )

    @property
    def specialisable(self) -> tuple[str, ...]:
        return "model.d_k", "model.softmax", "model.layer_norm"

    @property
    def _activations(self) -> int:
        return len(self.rows) * len(self.rows[0]) * self.config.d_k

    @property
    def cost(self) -> Cost:
        work = self.steps * (self._activations + 8)
        return Cost(
            seconds=work * 5e-8,
            vector_seconds=work * 3e-8,
            launches=self.steps * _LAUNCHES_OF_A_STEP,
            compile_seconds=1.0,
            working_bytes=4 * (12 * self._activations + 8 * self.size),
            param_bytes=4 * self.size,
            cpu_lanes=64,
        )

    def initial(self, cell: BlockSpec, seeds: NDArray[np.uint32]) -> NDArray[np.float32]:
        train, given, draws = cell.train, dict(cell.init), _feature_draws(seeds.tobytes(), self.config.d_k)
        initial = np.zeros((len(seeds), self.size), np.float32)
        for name in self.config.tensors:
            tensor = cell.model.declared(name)
            spread = tensor.spread * train.init_scale if tensor.spread else train.init_noise * tensor.trains
            drawn = tensor.centre + spread * draws[:, : tensor.size, TENSORS.index(name)]
            initial[:, self.place(name, tensor)] = given.get(name, drawn)
        return initial

    def settings(self, cell: BlockSpec) -> Tree:
        return {
            "flags": {flag: getattr(cell.model, flag) for flag in _FORWARD_FLAGS},
            "signs": cell.data.signs,
            "learning_rate": float(cell.train.learning_rate),
            "weight_decay": float(cell.train.weight_decay),
        }

    def optimiser(self, run: Run) -> optax.GradientTransformation:
        decay = run.settings["weight_decay"] if self.decays else 0.0
        return optax.flatten(optax.adamw(run.settings["learning_rate"], weight_decay=decay))

    def loss(self, params: Params, batch: Tree, run: Run) -> Array:
        masks = ComponentMasks(weights=True, bias=True, **(run.settings["flags"] | dict(self.fixed)))
        block = AttentionBlock(self.config, True, self.platform == "gpu", parent=None)
        logits = block.apply({"params": params}, 2 * np.array(self.rows) - 1, masks)
        return _cross_entropy(logits * run.settings["signs"]).mean()

    def records(self, cell: BlockSpec, seeds: NDArray[Any], outputs: Outputs) -> Runs:
        """Computes the final figures in float64, so that float32 noise can never solve a table."""
        model, table = cell.model, cell.data
        params, diverged = self.own_params(cell, outputs)
        at_once = max(1, _RECHECK_ELEMENTS // self._activations)
        with np.errstate(all="ignore"):
            slices = (model.unflatten(params[i : i + at_once]) for i in range(0, len(params), at_once))
            logits = np.concatenate([float64.logits(model, part, table.tokens) for part in slices])
            metrics = float64.metrics(np.where(diverged[:, None], np.nan, logits * table.signs))
        solved = cell.goal.is_met_by(metrics["min_probability"])
        outcome = {"seed": seeds, "diverged": diverged, "solved": solved, "score": -metrics["loss"]}
        return make_runs(outcome | {"metrics": metrics, "curves": outputs.curves, "params": params})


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
