"""What every trained model has, whatever its family."""

import abc
import copy
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import InputError
from xorjax.core.formatting import aligned, counted, label_text, printable, visible
from xorjax.core.paths import PathLike, as_folder
from xorjax.report.model_view import MAX_ATTENTIONS, Attention, AttentionMaps, ModelView
from xorjax.store.checkpoint import save_checkpoint
from xorjax.store.files import replacing

DESCRIBED = ("seed", "solved", "metrics", "proved_minimal", "note")
ARRAYS = ("params", "losses", "loss_steps")


def saved_parts(description: Mapping[str, Any]) -> dict[str, Any]:
    """Gives what a checkpoint says of each part that its model needs, by key."""
    task = description["task"]
    return ({"logit_bias": task["logit_bias"]} if task.get("logit_bias") else {}) | dict(task.get("plug_ins", {}))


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
    _description: dict[str, Any]
    """The checkpoint's `config`, `task` and `train`."""
    _plug_ins: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The user's code that it needs, by key. What is missing here is still to be found."""
    _folder: Path | None = None
    """Where it was loaded from."""
    _device: str | None = None
    """The kind of device that it was told to train on, and so predicts on."""

    @property
    def config(self) -> dict[str, Any]:
        """The architecture, in the form that `fit(config=...)` takes."""
        return copy.deepcopy(dict(self._description["config"]))

    @property
    def num_params(self) -> int:
        """The scalars that train."""
        return int(self._task["num_params"])

    @abc.abstractmethod
    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Gives the probability of each label. For a truth table, that is P(label 1) for each row."""

    @abc.abstractmethod
    def predict(self, X: Any) -> Any:
        """The likeliest output for each input."""

    def attention(self, x: Any = None) -> dict[str, Attention]:
        """Gives each attention's q, k, v and weights by name, on one input or else on an example of the task."""
        return {}

    def explain(self) -> str:
        """The model in words. For a block: its weights, its equation with the numbers in, and its predictions."""
        blocks = ["\n  ".join([title, *lines]) for title, lines in self._sections().items()]
        return printable("\n\n".join([self._headline(), *blocks, self.note]).rstrip())

    def save(self, path: PathLike) -> Path:
        """Writes a checkpoint to that folder. A model that is there is replaced, and other files are kept."""
        folder, description = as_folder(path), self._description | {name: getattr(self, name) for name in DESCRIBED}
        save_checkpoint(folder, description, {name: getattr(self, name) for name in ARRAYS})
        return folder

    def to_numpy(self, path: PathLike | None = None) -> dict[str, NDArray[Any]]:
        """A copy of each tensor, and under "description" the config, task and training as JSON text.

        With a path, they are also written there as an `.npz` file, which `numpy.load` opens without xorjax.
        """
        arrays: dict[str, Any] = {name: np.array(tensor) for name, tensor in self.params.items()}
        arrays["description"] = np.array(json.dumps(self._description))
        if path is not None:
            try:
                with replacing(as_folder(path)) as file:
                    np.savez(file, **arrays)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None
        return arrays

    @property
    def _task(self) -> dict[str, Any]:
        return dict(self._description["task"])

    def _sections(self) -> dict[str, list[str]]:
        """The titled parts of `explain`."""
        return {"Metrics": aligned([(name, f"{value:.4f}") for name, value in self.metrics.items()], "<>")}

    def _summary(self) -> tuple[str, str]:
        """What kind of thing the model is, and its parts."""
        return "model", ", ".join(f"{key} = {label_text(value)}" for key, value in self.config.items())

    def _shown_attention(self) -> dict[str, Attention]:
        """Gives as much of `attention()` as the report shows, or more."""
        return self.attention()

    def _view(self) -> ModelView:
        attentions = self._shown_attention()
        maps = [AttentionMaps.of(name, attentions[name]) for name in list(attentions)[:MAX_ATTENTIONS]]
        note = "Its attention on the first test example: each row is a query, and each column a key."
        if len(maps) < len(attentions) or any(shown.is_cut for shown in maps):
            note += " Capped at the first layers, heads and tokens; model.attention() has them all."
        return ModelView(visible(self._headline()), self.explain(), maps, note, None)

    def _headline(self) -> str:
        (noun, parts), task = self._summary(), self._task
        is_judged = task.get("settings", {}).get("threshold", 0) is not None
        unsolved = "that does not solve" if is_judged else "trained on"
        outcome = "that solves" if self.solved else unsolved
        size = counted(self.num_params, "parameter")
        return f"A {noun} of {size} {outcome} {task['name']}: {parts} (seed {self.seed})"

    def _repr_html_(self) -> str:
        from xorjax.report.page import model_html

        return model_html(self._view())

    def __repr__(self) -> str:
        return printable(self._headline() + ("" if self.solved else f"\n{self.note}"))
