"""A trained block."""

import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xorjax.errors import InputError
from xorjax.minimal.inspection import Attention
from xorjax.minimal.model import Model
from xorjax.models import block_float64
from xorjax.models.block_config import BlockConfig
from xorjax.report.exhibit import MAX_TOKENS, SURFACE_AXIS, AttentionMaps, Exhibit, Surface
from xorjax.report.explain import describe, equation_lines, prediction_lines, weight_lines
from xorjax.report.words import visible
from xorjax.study.block_cell import BlockCell, BlockTrain, TableTask
from xorjax.tasks.truth_table import as_bits, named_table, row_text


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class BlockModel(Model):
    _cell: BlockCell

    @classmethod
    def _restored(cls, description: dict[str, Any], params: dict[str, Any], **shared: Any) -> Self:
        task, config = description["task"], BlockConfig(**description["config"])
        table = dataclasses.replace(named_table(f"table:{task['table']}"), name=task["name"])
        settings = TableTask(name=task["name"], confidence=task["confidence"])
        cell = BlockCell(settings, config, BlockTrain(**description["train"]), table)
        return cls(_cell=cell, params={name: np.asarray(params[name]) for name in config.tensors}, **shared)

    def _description(self) -> dict[str, Any]:
        cell = self._cell
        return {
            "config": cell.model.model_dump(mode="json"),
            "task": {"name": cell.table.name, "table": cell.table.code, "confidence": cell.task.confidence},
            "train": cell.train.model_dump(mode="json"),
        }

    @property
    def config(self) -> dict[str, Any]:
        config = self._cell.model
        return config.model_dump(mode="json", exclude={"kind"} if config.frozen else {"kind", "frozen"})

    @property
    def num_params(self) -> int:
        return self._cell.num_params

    @property
    def num_inputs(self) -> int:
        return self._cell.table.num_inputs

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """P(label 1) for each row of bits, which may be 0/1, -1/1 or booleans."""
        bits = as_bits(X, "X")
        if bits.ndim != 2 or bits.shape[1] != self.num_inputs:
            raise InputError(f"expected X of shape (rows, {self.num_inputs}), got {bits.shape}")
        with np.errstate(invalid="ignore"):
            return block_float64.probabilities(self._cell.model, self.params, 2.0 * bits - 1)

    def predict(self, X: ArrayLike) -> NDArray[np.int64]:
        """The likelier label, 0 or 1, for each row."""
        return (self.predict_proba(X) > 0.5).astype(np.int64)

    def attention(self, x: ArrayLike | None = None) -> dict[str, Attention]:
        """Its one attention, named "block", on a row of bits, or with none on the table's first row.

        Only the first token asks. Under `featurewise` scoring each feature has weights of its own, and so is a head.
        """
        config, bits = self._cell.model, as_bits(self._cell.table.rows[0] if x is None else x, "x")
        if bits.shape != (self.num_inputs,):
            raise InputError(f"expected x of shape ({self.num_inputs},), got {bits.shape}")
        with np.errstate(all="ignore"):
            q, k, v, a = (
                row.astype(np.float32) for (row,) in block_float64.attention(config, self.params, [2.0 * bits - 1])
            )
        q, k, v = (array[None] if config.scoring == "dot" else array.T[:, :, None] for array in (q, k, v))
        names = list(map(str, bits))
        return {"block": Attention(names[:1], names, q, k, v, a.T[:, None])}

    def _exhibit(self) -> Exhibit:
        config, table = self._cell.model, self._cell.table
        rows = table.rows[:MAX_TOKENS]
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
                ones = block_float64.probabilities(config, self.params, points.reshape(-1, 2)).reshape(points.shape[:2])
            marks = [(x_1, x_2, label) for (x_1, x_2), label in zip(table.tokens.tolist(), table.labels, strict=True)]
            surface = Surface([row.tolist() for row in ones.round(4)], marks)
        return Exhibit(visible(self._headline()), self.explain(), [maps], note, surface)

    def _sections(self) -> dict[str, list[str]]:
        config = self._cell.model
        with np.errstate(invalid="ignore"):
            return {
                "Weights": weight_lines(config, self.params),
                "Equation": equation_lines(config, self.params),
                "Predictions": prediction_lines(config, self.params, self._cell.table),
            }

    def _summary(self) -> tuple[str, str]:
        return "block", describe(self._cell.model)
