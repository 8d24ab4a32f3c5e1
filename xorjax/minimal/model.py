"""What every trained model has, whatever its family."""

import abc
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.report.words import counted, printable
from xorjax.store.checkpoint import save_checkpoint
from xorjax.sweep.options import PathLike, as_folder

DESCRIBED = ("seed", "solved", "metrics", "proved_minimal", "note")
ARRAYS = ("params", "losses", "loss_steps")


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Model(abc.ABC):
    """What `fit` and `load` return."""

    params: dict[str, NDArray[np.float32]]
    """Every tensor of the model, the frozen ones included."""
    seed: int
    solved: bool
    metrics: dict[str, float]
    """This run's figures, as in `runs.csv`."""
    losses: NDArray[np.float32]
    """`losses[i]` is the loss before step `loss_steps[i]`. From `fit`, that is before step `i`."""
    loss_steps: NDArray[np.int64]
    proved_minimal: bool
    """Whether a search chose this model and proved every cell with fewer parameters impossible."""
    note: str
    """How the model was found: why it is the smallest, or why it failed."""

    @property
    @abc.abstractmethod
    def config(self) -> dict[str, Any]:
        """The architecture, in the form that `fit(config=...)` takes."""

    @property
    @abc.abstractmethod
    def num_params(self) -> int:
        """The scalars that train."""

    @abc.abstractmethod
    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """For a truth table, P(label 1) for each row."""

    @abc.abstractmethod
    def predict(self, X: Any) -> Any:
        """The likeliest output for each input."""

    @abc.abstractmethod
    def _sections(self) -> dict[str, list[str]]:
        """The titled parts of `explain`."""

    @abc.abstractmethod
    def _description(self) -> dict[str, Any]:
        """The checkpoint's `config`, `task` and `train`."""

    @abc.abstractmethod
    def _summary(self) -> tuple[str, str]:
        """What kind of thing the model is, and its parts."""

    def explain(self) -> str:
        """The model in words. For a block: its weights, its equation with the numbers in, and its predictions."""
        blocks = ["\n  ".join([title, *lines]) for title, lines in self._sections().items()]
        return printable("\n\n".join([self._headline(), *blocks, self.note]).rstrip())

    def save(self, path: PathLike) -> Path:
        """Writes a checkpoint to that folder. A model that is there is replaced, and other files are kept."""
        folder, description = as_folder(path), self._description() | {name: getattr(self, name) for name in DESCRIBED}
        save_checkpoint(folder, description, {name: getattr(self, name) for name in ARRAYS})
        return folder

    def _headline(self) -> str:
        (noun, parts), outcome = self._summary(), "solves" if self.solved else "does not solve"
        task = self._description()["task"]["name"]
        return f"A {noun} of {counted(self.num_params, 'parameter')} that {outcome} {task}: {parts} (seed {self.seed})"

    def __repr__(self) -> str:
        return printable(self._headline() + ("" if self.solved else f"\n{self.note}"))
