"""A trained block."""

import dataclasses
import functools
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from xorjax.core.errors import InputError
from xorjax.core.formatting import visible
from xorjax.data.truth_table import TruthTable, as_bits, named_table, row_text
from xorjax.engine.devices import host_device
from xorjax.families.block import float64
from xorjax.families.block.config import BlockConfig
from xorjax.families.block.explain import describe, equation_lines, prediction_lines, weight_lines
from xorjax.families.block.module import AttentionBlock
from xorjax.families.model import Model
from xorjax.report.model_view import MAX_SHOWN_TOKENS, SURFACE_AXIS, Attention, AttentionMaps, ModelView, Surface

# It is under `jax.experimental` until JAX 0.8, and Colab has 0.7.
_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


@functools.partial(jax.jit, static_argnums=0)
def _probabilities(config: BlockConfig, params: dict[str, Any], tokens: NDArray[np.float64]) -> jax.Array:
    return jax.nn.sigmoid(jnp.asarray(AttentionBlock(config).apply({"params": params}, tokens)))


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class BlockModel(Model):
    def __post_init__(self) -> None:
        # A checkpoint gives the tensors in the order of their names.
        object.__setattr__(self, "params", {name: np.asarray(self.params[name]) for name in self._config.tensors})

    @functools.cached_property
    def _config(self) -> BlockConfig:
        return BlockConfig(**self._description["config"])

    @functools.cached_property
    def _table(self) -> TruthTable:
        return named_table(f"table:{self._task['table']}")

    @property
    def config(self) -> dict[str, Any]:
        return self._config.model_dump(mode="json", exclude={"kind"} if self._config.frozen else {"kind", "frozen"})

    @property
    def num_params(self) -> int:
        return self._config.num_params

    @property
    def num_inputs(self) -> int:
        return self._table.num_inputs

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """P(label 1) for each row of bits, which may be 0/1, -1/1 or booleans."""
        bits = as_bits(X, "X")
        if bits.ndim != 2 or bits.shape[1] != self.num_inputs:
            raise InputError(f"expected X of shape (rows, {self.num_inputs}), got {bits.shape}")
        # In float64, like the check that gave the verdict. A TPU lacks that type, so it is done on the host.
        if (cpu := host_device()) is None:
            return float64.probabilities(self._config, self.params, 2.0 * bits - 1)
        with _enable_x64(True), jax.default_device(cpu):
            params = {name: tensor.astype(np.float64) for name, tensor in self.params.items()}
            reads_all = self._config.training_only(self._config.tensors)
            return np.array(_probabilities(reads_all, params, 2.0 * bits - 1))

    def predict(self, X: ArrayLike) -> NDArray[np.int64]:
        """The likelier label, 0 or 1, for each row."""
        return (self.predict_proba(X) > 0.5).astype(np.int64)

    def attention(self, x: ArrayLike | None = None) -> dict[str, Attention]:
        """Its one attention, named "block", on a row of bits, or with none on the table's first row.

        Only the first token asks. Under `featurewise` scoring each feature has weights of its own, and so is a head.
        """
        config, bits = self._config, as_bits(self._table.rows[0] if x is None else x, "x")
        if bits.shape != (self.num_inputs,):
            raise InputError(f"expected x of shape ({self.num_inputs},), got {bits.shape}")
        with np.errstate(all="ignore"):
            arrays = float64.attention(config, self.params, [2.0 * bits - 1])
            q, k, v, a = (array[0].astype(np.float32) for array in arrays)
        q, k, v = (array[None] if config.scoring == "dot" else array.T[:, :, None] for array in (q, k, v))
        names = list(map(str, bits))
        return {"block": Attention(names[:1], names, q, k, v, a.T[:, None])}

    def _view(self) -> ModelView:
        config, table = self._config, self._table
        rows = table.rows[:MAX_SHOWN_TOKENS]
        each = [self.attention(row)["block"] for row in rows]
        stacked = dataclasses.replace(
            each[0],
            queries=list(map(row_text, rows)),
            keys=[f"x_{j + 1}" for j in range(self.num_inputs)],
            weights=np.concatenate([attention.weights for attention in each], 1),
        )
        maps = AttentionMaps.of("attention weights a_j", stacked)
        note = "Each row is one input, and each column the weight that the first token gives to a token of it."
        note += " Each feature has weights of its own, shown as a head." * (config.scoring == "featurewise")
        note += " Capped at the first rows and features." * (maps.is_cut or len(rows) < len(table.rows))
        surface = None
        if self.num_inputs == 2:
            points = np.stack(np.meshgrid(SURFACE_AXIS, SURFACE_AXIS), -1)
            with np.errstate(all="ignore"):
                ones = float64.probabilities(config, self.params, points.reshape(-1, 2)).reshape(points.shape[:2])
            marks = [(x_1, x_2, label) for (x_1, x_2), label in zip(table.tokens.tolist(), table.labels, strict=True)]
            surface = Surface([row.tolist() for row in ones.round(4)], marks)
        return ModelView(visible(self._headline()), self.explain(), [maps], note, surface)

    def _sections(self) -> dict[str, list[str]]:
        config = self._config
        with np.errstate(invalid="ignore"):
            return {
                "Weights": weight_lines(config, self.params),
                "Equation": equation_lines(config, self.params),
                "Predictions": prediction_lines(config, self.params, self._table),
            }

    def _summary(self) -> tuple[str, str]:
        return "block", describe(self._config)
