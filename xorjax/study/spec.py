"""The two interfaces through which xorjax knows a kind of model: its `Family`, and its `Cell`."""

import abc
import pkgutil
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from xorjax.core.config import Config, digest
from xorjax.core.errors import InputError
from xorjax.core.runs import Runs, curve_steps
from xorjax.core.tensors import Start, Tensor, count_params
from xorjax.metrics.names import SOLVED

SECTIONS = ("task", "model", "train")
CASE = "case"
TASK = "task.name"


def lazy(name: str) -> Callable[..., Any]:
    """Stands in for `module:function`, which it imports at the first call. So bad input answers before JAX loads."""
    return lambda *args, **kwargs: pkgutil.resolve_name(name)(*args, **kwargs)


@dataclass(frozen=True)
class SizeSearch:
    """How `fit` searches a family's sizes."""

    space: Callable[..., Any]
    """Gives the `Document` of the cells to choose among, from the user's `Settings`."""
    check: Callable[..., None]
    """Refuses a cell whose goal cannot be searched for."""
    search: Callable[..., Any]
    """Gives the `Model`, from the study, a trainer, a budget in seconds, and a function to show its table so far."""


@dataclass(frozen=True, eq=False)
class Family:
    """All that is particular to one kind of model. Only the first five fields are needed."""

    name: str
    kinds: tuple[str, ...]
    """The values of `model.kind` that choose it."""
    builder: Callable[..., Any]
    """Makes a study's `CellBuilder`, from this family and the study's `Settings`."""
    group: Callable[..., Any]
    """Makes the engine's `Group` that trains these cells together."""
    model: Callable[..., Any]
    """Makes a `Model`, from the fields of that class."""

    takes_plug_ins: bool = False
    """Whether `model.kind` may instead be a class of the user's, or `file.py:Class`."""
    tasks: str | None = None
    """Names the tasks that it trains on. Families that name the same ones may meet in one study."""
    validates: bool = False
    """Whether a run's score is minus its cell's `chosen_by`, which then chooses best models and tuned values."""
    writes_curves: bool = True
    fit_seeds: int = 4
    is_implied_by: Callable[..., bool] = lambda settings: False
    """Whether a study that names no kind is one of this family."""
    key_owners: Callable[[], Mapping[str, Sequence[type[Config]]]] = dict
    """Its configs by what they set, to tell a user whose key it is that no cell takes."""
    comparison: Callable[..., tuple[str, list[str]]] = lambda cells: (SOLVED, [])
    """The metric by which to compare one task's cells, and the cautions that go with it."""
    tables: Callable[..., Mapping[str, Any]] = lambda outcome, trainer: {}
    """Further tables for the folder and the report, by file name. A frame's index is the row in `cells.csv`."""
    judge: Callable[..., Any] | None = None
    """Judges trained cells by more than their runs, as with proofs."""
    minimal_sets: Callable[..., Any] = lambda judged, solved: ()
    search: Callable[..., Any] | None = None
    """What `fit` does when it has no config. Without this, it tries the study's cells from the smallest up."""
    sizes: SizeSearch | None = None
    screen: Callable[..., list[str]] | None = None
    """The body of the closing screen, in place of the usual table of cells."""
    knock_out: Callable[..., Any] | None = None
    """Scores its trained runs without each of their heads and layers, for `xorjax knockout`."""


@dataclass(frozen=True)
class Cell(abc.ABC):
    """Everything but the seed that decides the result of a run. A subclass need only give `tensors`."""

    family: Family = field(repr=False)
    task: Any
    model: Any
    train: Any
    start: Start | None = field(default=None, kw_only=True)
    """Only `fit` sets it. That stores no runs, so it is no part of the id."""

    # What decides the result.

    @property
    @abc.abstractmethod
    def tensors(self) -> Mapping[str, Tensor]:
        """The model's tensors, in the order in which a run stores them."""

    @property
    def num_params(self) -> int:
        held = self.start.held if self.start else ()
        return count_params({name: tensor for name, tensor in self.tensors.items() if name not in held})

    @cached_property
    def id(self) -> str:
        """Names its runs in a store. Defaults are left out, so a field that is added later changes no id."""
        settings = [getattr(self, section).model_dump(exclude_defaults=True) for section in SECTIONS]
        return digest([self.family.name, self.data_digest, *settings])

    @property
    def data_digest(self) -> str:
        return digest(self.task.model_dump())

    @property
    def static_key(self) -> Hashable:
        """Equal for the cells that can share compiled code."""
        return tuple(getattr(self, section).static_values() for section in SECTIONS)

    @property
    def precision(self) -> str:
        """That of a training step."""
        return getattr(self.train, "precision", "highest")

    @property
    def curve_steps(self) -> NDArray[np.int64]:
        """The step at each point of its runs' curves."""
        return curve_steps(self.train.steps)

    def for_tuning(self) -> Self:
        """Gives this cell without the work that tuning does not need, such as diagnostics."""
        return self

    def with_initial_weights(self, init: Any) -> Self:
        raise InputError("init takes a trained model; a dict of values is for the block only")

    def starting_from(self, start: Start) -> Self:
        return replace(self, start=start)

    def takes(self, section: str, key: str) -> bool:
        """Whether it has this key. In a study of several tasks or parts, some keys are for the other cells."""
        return key in type(getattr(self, section)).model_fields

    # How it is judged.

    @property
    def goal(self) -> Hashable:
        """Equal for the cells that compete at the same thing."""
        return self.task

    @property
    def goal_text(self) -> str:
        """Says what counts as solved. It is empty where nothing does."""
        return "the task is solved"

    def solved_steps(self, runs: Runs) -> NDArray[np.float64] | None:
        """Gives the step at which each run first met the goal, or infinity. It is None if the curves do not tell."""
        return None

    @property
    def chosen_by(self) -> str:
        """The loss on validation data by which its runs are ranked, if its family `validates`."""
        return "validation_nll"

    @property
    def validation_size(self) -> int:
        """How many answers its validation data asks for, or 0 if it has none apart from its training data."""
        return 0

    def simplicity(self, success_rate: float, best_score: float) -> tuple[Any, ...]:
        """Orders the successful cells of one size, the simplest first."""
        return -success_rate, -best_score

    def unit_of(self, metric: str) -> Hashable:
        """Equal for the cells in which the metric can be compared."""
        return None

    @property
    def directions(self) -> Mapping[str, int]:
        """For each metric whose name does not say it: 1 if higher is better, and -1 if lower is."""
        return {}

    # What the user is told.

    @property
    def task_name(self) -> str:
        return str(self.task.name)

    @property
    def notes(self) -> Sequence[str]:
        """What the user must be warned of."""
        return ()

    @property
    def checks(self) -> Sequence[str]:
        """What the checks of its plug-ins found."""
        return ()

    @property
    def advice(self) -> str:
        """What `fit` suggests if this cell was asked for and is not solved."""
        return ""

    @property
    def asked(self) -> Sequence[str]:
        """Sentences on what its task is, and on how many examples its figures rest."""
        return ()

    @property
    def idle_keys(self) -> Collection[str]:
        """The dotted keys whose values make no difference to this cell."""
        return ()

    @property
    def trained_lengths(self) -> tuple[int, int] | None:
        """The shortest and the longest length that it trains on, if its task has lengths."""
        return None

    @property
    def gives_classes(self) -> bool:
        """Whether each answer is one label out of a fixed set."""
        return False

    def test_answers(self, run: Runs) -> Mapping[str, Sequence[Any]]:
        """Gives the `input`, `truth`, `prediction` and `correct` of one run's test, unless `predictions.csv` does."""
        return {}

    @property
    def read_as(self) -> str:
        """Says which columns of a file became the inputs and the output."""
        return ""

    @property
    def model_text(self) -> str:
        """Names its model, if that can be done better than by the study's labels."""
        return ""

    @property
    def added_part(self) -> str:
        """Names what it adds to the plain model, such as "a logit bias". The best cell with one is saved too."""
        return ""

    @property
    def screen_metrics(self) -> Sequence[str]:
        return ("loss",)

    # What is stored.

    @property
    def task_slug(self) -> str:
        return _slug(self.task_name)

    @property
    def folder_name(self) -> str:
        """Names its saved model. No two cells share one, so a later study in the same folder replaces no other's."""
        return f"{self.task_slug}-{_slug(self.model.kind)}-{self.num_params}-{self.id[:8]}"

    @property
    def description(self) -> dict[str, Any]:
        """All that its checkpoint must remember."""
        task, model, train = (getattr(self, section).model_dump(mode="json") for section in SECTIONS)
        return {"config": model, "task": task | {"num_params": self.num_params}, "train": train}

    @property
    def parts(self) -> Sequence[Any]:
        """Its plug-ins, and the built-in parts that are written as such."""
        return ()

    @property
    def plug_ins(self) -> Mapping[str, Any]:
        """The code that its model needs, which a checkpoint cannot hold, by key."""
        return {}

    @property
    def examples(self) -> Any:
        """The data that its model is evaluated on, which a checkpoint does not hold."""
        return None

    @property
    def contents(self) -> Mapping[str, str]:
        """A digest of each thing that it reads, to tell a rerun what has changed."""
        return {self.task_name: self.data_digest}

    @property
    def provenance(self) -> Mapping[str, str]:
        """What the manifest must add for others to repeat its figures."""
        return {}

    @property
    def outdated(self) -> tuple[str, str] | None:
        """The id under which an earlier release stored runs that cannot be trusted, and why they cannot."""
        return None

    def may_rest_on_ties(self, runs: Runs) -> NDArray[np.bool_]:
        """Marks those runs of 0.1.6 or earlier that must be trained again, since a tie may have counted as right."""
        return np.zeros(len(runs), bool)

    def up_to_date(self, runs: Runs) -> Runs:
        """Adds to stored runs the metrics that an earlier release did not record."""
        return runs

    @property
    def run_bytes(self) -> int:
        """About what one of its finished runs takes in memory."""
        return 6096


@dataclass(frozen=True)
class Variant:
    """A row of a study: a cell, and the values of the varied fields that name it."""

    labels: Mapping[str, Any]
    cell: Cell
    lacks: frozenset[str] = frozenset()
    """The varied fields that the cell does not take."""


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9_-]+", "", name.rpartition(".py:")[2].lower())[:24]
