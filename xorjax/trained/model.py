"""What every trained model has, whatever its family."""

import abc
import copy
import dataclasses
import json
from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import InputError, suggestion
from xorjax.core.formatting import aligned, counted, label_text, printable, visible, wrapped
from xorjax.core.paths import PathLike, as_folder
from xorjax.core.solving import counted_ties
from xorjax.plugins.locator import Whereabouts
from xorjax.report.model_view import MAX_ATTENTIONS, Attention, AttentionMaps, ModelView
from xorjax.store.checkpoint import save_checkpoint
from xorjax.store.files import replacing
from xorjax.study.document import Document
from xorjax.tasks.examples import as_rows

DESCRIBED = ("seed", "solved", "metrics", "proved_minimal", "note")
ARRAYS = ("params", "losses", "loss_steps")


def saved_parts(description: Mapping[str, Any]) -> dict[str, Any]:
    """Gives what a checkpoint says of each part that its model needs, by key."""
    task = description["task"]
    return ({"logit_bias": task["logit_bias"]} if task.get("logit_bias") else {}) | dict(task.get("plug_ins", {}))


def given_examples(X: Any, y: Any) -> tuple[Any, list[Any]]:
    """Gives the inputs and the outputs for `evaluate`, which also takes them as one tuple or as a list of pairs."""
    if y is None and isinstance(X, tuple) and len(X) == 2:
        X, y = X
    elif y is None and isinstance(X, list) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in X):
        X, y = [x for x, _ in X], [output for _, output in X]
    if not all(isinstance(side, Sized) and not isinstance(side, str) for side in (X, y)):
        raise InputError("evaluate takes a list of inputs and a list of their outputs, or nothing for the task's own")
    if len(X) != len(y) or not len(y):
        raise InputError(f"X has {len(X):,} entries and y has {len(y):,}; they need the same, above 0")
    return X, as_rows(y)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Model(abc.ABC):
    """A trained model, from `fit`, `load` or `Results.model`."""

    params: dict[str, NDArray[np.float32]]
    """Every tensor of the model, the frozen ones included."""
    seed: int
    solved: bool
    """Whether it meets its task's threshold on the test data. No lucky tie between logits helps it to."""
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
    searched: Any = None
    """From a search over sizes, a frame of the cells that it trained or that are smaller. No checkpoint holds it."""
    _plug_ins: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The user's code that it needs, by key. What is missing here is still to be found."""
    _where: Whereabouts = dataclasses.field(default_factory=Whereabouts)
    """Where to look for that code, and for its data."""
    _examples: Any = None
    """The data of its task, if that is at hand."""
    _replacements: tuple[Any, ...] = ()
    """Its interventions, in their order."""
    _device: str | None = None
    """The kind of device that it was told to train on, and so predicts on."""

    _freezable: ClassVar[tuple[str, ...]] = ()
    """The parts that its config's own `frozen` can keep at a trained model's values."""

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

    def encode(self, x: Any, y: Any = None) -> Any:
        """Gives one input as the Flax module reads it, with any right answer `y` where the model would read that.

        It is an array of token ids, or where the module's call takes more, a dict of that call's arguments.
        """
        raise NotImplementedError

    def logits(self, X: Any) -> NDArray[Any]:
        """Gives the logits for each input: at the label, or where the output has several tokens at every position."""
        raise NotImplementedError

    def evaluate(self, X: Any = None, y: Any = None) -> dict[str, float]:
        """Measures its `metrics` again, on its task's data. With inputs and their outputs, it tests on those.

        Raises:
            CheckpointError: If it needs a file that is missing or has changed.
        """
        raise NotImplementedError

    def activations(self, x: Any = None, y: Any = None) -> dict[str, NDArray[Any]]:
        """Gives every activation on one input by name, in the order in which they are computed.

        `y` is as for `encode`. With no input, it takes the first test example and its answer.
        """
        raise NotImplementedError

    def intervene(self, replacements: Mapping[str, Any]) -> Self:
        """Gives a model in which these activations are replaced. This one stays as it is.

        Args:
            replacements: By an activation's name, a function from one example's array to the new one, written with
                `jax.numpy`. A number or an array stands for the function that always gives it.
        """
        from xorjax.models.taps import Replacement

        if not isinstance(replacements, Mapping):
            raise InputError(f"intervene takes a dict from names to functions, not {type(replacements).__name__}")
        for name in replacements:
            self._check_replaceable(name)
        added = tuple(Replacement(name, new) for name, new in replacements.items())
        note = f"{self.note}\nReplaced since: {', '.join(replacements)}. Only `evaluate` gives the figures for that."
        return dataclasses.replace(self, note=note.lstrip(), _replacements=self._replacements + added)

    def to_flax(self) -> tuple[Any, Any]:
        """Gives the Flax module, and the variables to apply it with."""
        self._refuse_interventions("to_flax")
        return self._as_flax()

    def explain(self) -> str:
        """The model in words. For a block: its weights, its equation with the numbers in, and its predictions."""
        blocks = ["\n  ".join([title, *lines]) for title, lines in self._sections().items()]
        return printable("\n\n".join([self._headline(), *blocks, self.note]).rstrip())

    def save(self, path: PathLike) -> Path:
        """Writes a checkpoint to that folder. A model there is replaced, or set aside if edited. Other files stay."""
        self._refuse_interventions("save")
        folder, description = as_folder(path), self._description | {name: getattr(self, name) for name in DESCRIBED}
        save_checkpoint(folder, description, {name: getattr(self, name) for name in ARRAYS})
        return folder

    def to_numpy(self, path: PathLike | None = None) -> dict[str, NDArray[Any]]:
        """A copy of each tensor, and under "description" the config, task and training as JSON text.

        With a path, they are also written there as an `.npz` file, which `numpy.load` opens without xorjax.
        """
        self._refuse_interventions("to_numpy")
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

    @property
    def _has_diverged(self) -> bool:
        return bool(np.isnan(self.metrics.get("loss", 0)))

    def _judged_again(self, release: str) -> Self:
        """Takes `solved` from a model to which that release gave it for a tie."""
        if not (self.solved and counted_ties(release)) or (metrics := self._figures_that_miss()) is None:
            return self
        note = f"xorjax {release} called this model solved, but some of its answers only tie. Run its study again."
        return dataclasses.replace(
            self, solved=False, proved_minimal=False, metrics=metrics, note="\n".join(wrapped(note))
        )

    def _figures_that_miss(self) -> dict[str, float] | None:
        """Gives its metrics as they are measured today, if those are known to miss its task's threshold."""
        return None

    def _as_flax(self) -> tuple[Any, Any]:
        raise NotImplementedError

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that its description asks for, in the order in which a run stores them."""
        raise NotImplementedError

    def _as_study(self, task: Any, has_new_files: bool) -> Document:
        """Gives its own settings, as the study from which training goes on: on this task, or with None on its own."""
        raise NotImplementedError

    def _activation_names(self) -> list[str]:
        return list(self.activations())

    def _check_replaceable(self, name: Any) -> None:
        if name not in (names := self._activation_names()):
            whole, _, index = str(name).partition("[")
            of_one_head = f"Replace {whole!r}, as with `x.at[{index}.set(0)`"
            hint = of_one_head if whole in names else suggestion(str(name), names)
            raise InputError(f"this model has no activation {name!r}. {hint}")

    def _refuse_interventions(self, action: str) -> None:
        if self._replacements:
            raise InputError(f"{action} takes only weights, and would lose the interventions; use the original model")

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
        if self._replacements:
            outcome = "with replaced activations, trained on"
        size = counted(self.num_params, "parameter")
        return f"A {noun} of {size} {outcome} {task['name']}: {parts} (seed {self.seed})"

    def _repr_html_(self) -> str:
        from xorjax.report.page import model_html

        return model_html(self._view())

    def __repr__(self) -> str:
        return printable(self._headline() + ("" if self.solved else f"\n{self.note}"))
