"""The block on a truth table, as the engine sees it."""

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

from xorjax.engine.family import Cost, Metrics, Outputs, Tree, for_each_seed, unit_draws
from xorjax.models import block, block_float64
from xorjax.models.block_config import NEUTRAL, TENSORS, Scoring
from xorjax.runs import Runs, make_runs
from xorjax.study.block_cell import BlockCell
from xorjax.tasks.truth_table import Row

_FORWARD_FLAGS = ("d_k", "positional_encoding", "softmax", "layer_norm")
_RECHECK_ELEMENTS = 2**21


@dataclasses.dataclass(frozen=True)
class BlockFamily:
    """A run's tensors lie end to end in one vector, each padded with zeros to `width`.

    One array makes Adam three kernels instead of thirty, which halves the compile time.
    """

    rows: tuple[Row, ...]
    scoring: Scoring
    steps: int
    width: int
    tensors: tuple[str, ...]
    fixed: tuple[tuple[str, Any], ...]
    """The flags on which all the cells agree, which therefore need no mask."""
    decays: bool

    average_last: ClassVar[int] = 1
    keeps_best: ClassVar[bool] = False
    team: ClassVar[int] = 1
    buckets: ClassVar[int] = 1
    broadcasts: ClassVar[bool] = True
    specialisable: ClassVar[tuple[str, ...]] = ("d_k", "softmax", "layer_norm")

    @classmethod
    def covering(cls, cells: Sequence[BlockCell]) -> Self:
        first = cells[0]
        values = {flag: {getattr(cell.model, flag) for cell in cells} for flag in _FORWARD_FLAGS}
        return cls(
            rows=first.table.rows,
            scoring=first.model.scoring,
            steps=first.train.steps,
            width=max(values["d_k"]),
            tensors=max((cell.model.tensors for cell in cells), key=len),
            fixed=tuple((flag, seen.pop()) for flag, seen in values.items() if len(seen) == 1),
            decays=any(cell.train.weight_decay for cell in cells),
        )

    @property
    def _activations(self) -> int:
        return len(self.rows) * len(self.rows[0]) * self.width

    @property
    def _size(self) -> int:
        return self.width * (len(self.tensors) - 1) + 1

    @property
    def cost(self) -> Cost:
        return Cost(
            seconds=self.steps * (self._activations + 8) * 6e-9,
            compile_seconds=1.0,
            working_bytes=4 * (12 * self._activations + 8 * self._size),
            param_bytes=4 * self._size,
            cpu_lanes=64,
        )

    def data(self) -> Tree:
        return ()

    def traced(self, cell: BlockCell, seeds: NDArray[np.uint32]) -> Tree:
        model, train, given = cell.model, cell.train, dict(cell.init)
        centre, spread, trains = np.zeros((3, len(self.tensors), self.width))
        for i, name in enumerate(self.tensors):
            real = i, slice(model.d_k)
            centre[real] = NEUTRAL[name]
            if name in model.trained:
                middle, half_width = model.initial_range(name)
                centre[real] = given.get(name, middle)
                if name not in given:
                    spread[real] = half_width * train.init_scale if half_width else train.init_noise
                trains[real] = 1
        draws = _feature_draws(seeds.tobytes(), self.width)[:, [TENSORS.index(name) for name in self.tensors]]
        # `head_b` is the last tensor and a scalar, so cutting the tail drops its padding.
        initial = (centre + spread * draws).reshape(len(seeds), -1)[:, : self._size]
        settings = {
            "trains": trains.ravel()[: self._size] > 0,
            "flags": {flag: np.asarray(getattr(model, flag)) for flag in _FORWARD_FLAGS},
            "signs": cell.table.signs.astype(np.float32),
            "learning_rate": np.array([train.learning_rate], np.float32),
            "weight_decay": np.array([train.weight_decay], np.float32),
        }
        return {"initial": initial.astype(np.float32), **for_each_seed(settings, seeds)}

    def optimiser(self, traced: Tree) -> optax.GradientTransformation:
        return optax.chain(
            optax.scale_by_adam(),
            optax.stateless(lambda updates, params: updates + traced["weight_decay"] * params)
            if self.decays
            else optax.identity(),
            optax.scale(-traced["learning_rate"]),
        )

    def bucket(self, step: Array) -> Array:
        return jnp.zeros_like(step)

    def batch(self, step: Array, traced: Tree, data: Tree, bucket: int = 0) -> Tree:
        return ()

    def pieces(self, batch: Tree) -> None:
        return None

    def loss(self, params: Array, batch: Tree, traced: Tree) -> Array:
        parts = jnp.split(params, [self.width * i for i in range(1, len(self.tensors))])
        masks = block.ComponentMasks(weights=True, bias=True, **(traced["flags"] | dict(self.fixed)))
        tokens = 2 * np.array(self.rows) - 1
        logits = block.forward(dict(zip(self.tensors, parts, strict=True)), tokens, self.scoring, masks)
        return _cross_entropy(logits * traced["signs"]).mean(0)

    def monitor(self, params: Array, traced: Tree, data: Tree) -> Metrics:
        return {"loss": self.loss(params, (), traced)}

    def evaluate(self, params: Array, traced: Tree, data: Tree) -> Metrics:
        # `records` computes the final figures in float64, so float32 noise can never solve a table.
        return {}

    def records(self, cell: BlockCell, seeds: NDArray[Any], outputs: Outputs) -> Runs:
        model, table = cell.model, cell.table
        starts = [self.width * self.tensors.index(name) for name in model.tensors]
        columns = np.add.outer(starts, np.arange(model.d_k)).ravel()
        params = outputs.params[:, columns[: len(columns) - model.d_k + 1]]
        diverged = ~np.isfinite(params).all(1) | ~np.isfinite(outputs.curves["loss"][:, -1])

        at_once = max(1, _RECHECK_ELEMENTS // self._activations)
        with np.errstate(all="ignore"):
            slices = (model.unflatten(params[i : i + at_once]) for i in range(0, len(params), at_once))
            logits = np.concatenate([block_float64.logits(model, part, table.tokens) for part in slices])
            margins = np.where(diverged[:, None], np.nan, logits * table.signs)
            row_losses = np.logaddexp(0, -margins)
        least_probability = np.exp(-row_losses.max(1))
        metrics = {
            "loss": row_losses.mean(1),
            "accuracy": np.where(diverged, np.nan, (margins > 0).mean(1)),
            "min_probability": least_probability,
        }
        return make_runs(
            {
                "seed": seeds,
                "diverged": diverged,
                "solved": least_probability >= cell.task.confidence,
                "score": -metrics["loss"],
                "metrics": metrics,
                "curves": outputs.curves,
                "params": params,
            }
        )


@functools.lru_cache(maxsize=4)
def _feature_draws(seeds: bytes, width: int) -> NDArray[np.float64]:
    """Of shape (seeds, tensors, width). A feature's draws do not depend on the width, so nor on padding."""
    draws = [unit_draws(seed, (width, len(TENSORS))) for seed in np.frombuffer(seeds, np.uint32).tolist()]
    return np.swapaxes(np.array(draws), 1, 2)


@jax.custom_jvp
def _cross_entropy(margins: Array) -> Array:
    return jax.nn.softplus(-margins)


@_cross_entropy.defjvp
def _cross_entropy_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # One exponential. The rule that JAX derives takes two and a logarithm.
    return _cross_entropy(*primals), -jax.nn.sigmoid(-primals[0]) * tangents[0]
