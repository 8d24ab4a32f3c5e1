"""A trained block: it predicts, explains itself, and is saved and loaded."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xorjax.errors import InputError
from xorjax.models import block_float64
from xorjax.models.block_config import BlockConfig
from xorjax.report.explain import describe, equation_lines, prediction_lines, weight_lines
from xorjax.report.words import counted, printable
from xorjax.store.checkpoint import save_checkpoint
from xorjax.study.cell import BlockCell, BlockTrain, TableTask
from xorjax.sweep.options import PathLike, as_folder
from xorjax.tasks.truth_table import as_bits, named_table


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Model:
    """What `fit` and `load` return. It is not meant to be built directly."""

    _cell: BlockCell
    params: dict[str, NDArray[np.float32]]
    """Every tensor of the block's equations, the frozen ones included."""
    seed: int
    solved: bool
    losses: NDArray[np.float32]
    """`losses[i]` is the loss before step `loss_steps[i]`. From `fit`, that is before step `i`."""
    loss_steps: NDArray[np.int64]
    proved_minimal: bool
    """Whether a search chose this model and proved every cell with fewer parameters impossible."""
    note: str
    """How the model was found: why it is the smallest, or why it failed."""

    @property
    def config(self) -> dict[str, Any]:
        """The architecture, in the form that `fit(config=...)` takes."""
        config = self._cell.model
        return config.model_dump(mode="json", exclude={"kind"} if config.frozen else {"kind", "frozen"})

    @property
    def num_params(self) -> int:
        """The scalars that train."""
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

    def explain(self) -> str:
        """The weights, the equation with the numbers in, the predictions, and the note."""
        config = self._cell.model
        with np.errstate(invalid="ignore"):
            sections = {
                "Weights": weight_lines(config, self.params),
                "Equation": equation_lines(config, self.params),
                "Predictions": prediction_lines(config, self.params, self._cell.table),
            }
        blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items()]
        return printable("\n\n".join([self._headline(), *blocks, self.note]).rstrip())

    def save(self, path: PathLike) -> Path:
        """Writes a checkpoint to that folder. A model that is there is replaced, and other files are kept."""
        cell, folder = self._cell, as_folder(path)
        description = {
            "config": cell.model.model_dump(mode="json"),
            "task": {"name": cell.table.name, "table": cell.table.code, "confidence": cell.task.confidence},
            "train": cell.train.model_dump(mode="json"),
            **{name: getattr(self, name) for name in _DESCRIBED},
        }
        save_checkpoint(folder, description, {name: getattr(self, name) for name in _ARRAYS})
        return folder

    @classmethod
    def _restored(cls, description: dict[str, Any], arrays: dict[str, Any]) -> Self:
        task, config = description["task"], BlockConfig(**description["config"])
        table = dataclasses.replace(named_table(f"table:{task['table']}"), name=task["name"])
        settings = TableTask(name=task["name"], confidence=task["confidence"])
        cell = BlockCell(settings, config, BlockTrain(**description["train"]), table)
        arrays = arrays | {"params": {name: np.asarray(arrays["params"][name]) for name in config.tensors}}
        return cls(cell, **{name: description[name] for name in _DESCRIBED}, **arrays)

    def _headline(self) -> str:
        outcome = "solves" if self.solved else "does not solve"
        return (
            f"A block of {counted(self.num_params, 'parameter')} that {outcome} {self._cell.table.name}: "
            f"{describe(self._cell.model)} (seed {self.seed})"
        )

    def __repr__(self) -> str:
        return printable(self._headline() + ("" if self.solved else f"\n{self.note}"))


_DESCRIBED = ("seed", "solved", "proved_minimal", "note")
_ARRAYS = ("params", "losses", "loss_steps")
