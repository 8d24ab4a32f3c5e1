"""A cell of a study of the block, and what builds those."""

import dataclasses
from collections.abc import Hashable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from xorjax.core.config import digest
from xorjax.core.errors import InputError, suggestion
from xorjax.core.formatting import counted
from xorjax.core.runs import Runs
from xorjax.core.tensors import Start, Tensor
from xorjax.models.block.config import NEUTRAL, TENSORS, BlockConfig, BlockTrain, TableTask
from xorjax.plugins.revisions import revised
from xorjax.study.builder import CellBuilder
from xorjax.study.spec import Cell
from xorjax.tasks.files.in_memory import InMemory
from xorjax.tasks.files.settings import OWN_TASKS
from xorjax.tasks.files.table_file import load_table
from xorjax.tasks.generated import TASKS
from xorjax.tasks.truth_table import TruthTable, is_table_name
from xorjax.trained.block_explanation import describe

if TYPE_CHECKING:
    from xorjax.stats.verdicts import JudgedCell, TrainedCell

_NAME_PARTS = {"positional_encoding": "position", "layer_norm": "norm"}
_SCORING_ADVICE = (
    "This config names no scoring, so it used 'dot'. The reference study's figures used 'featurewise': "
    'add "scoring": "featurewise" to reproduce them.'
)


@dataclasses.dataclass(frozen=True)
class BlockCell(Cell):
    task: TableTask
    model: BlockConfig
    train: BlockTrain
    table: TruthTable
    init: tuple[tuple[str, tuple[float, ...]], ...] = ()
    """Initial values that the user gave, by tensor."""

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: self.model.declared(name) for name in self.model.tensors}

    @property
    def num_params(self) -> int:
        return super().num_params if self.start else self.model.num_params

    @cached_property
    def id(self) -> str:
        task = self.task.model_dump(exclude_defaults=True, include={"confidence"})
        model, train = (config.model_dump(exclude_defaults=True) for config in (self.model, self.train))
        settings = {"table": self.table.code, "task": task, "model": model, "train": train, "init": self.init}
        return digest(settings | revised("block"))

    @property
    def data_digest(self) -> str:
        return digest(self.table.code)

    @property
    def static_key(self) -> Hashable:
        # A table's labels are traced, and its rows are not.
        return self.table.rows, self.model.static_values(), self.train.static_values()

    def with_initial_weights(self, init: Any) -> Self:
        if not isinstance(init, Mapping):
            raise InputError(f"init must be a dict from tensor names to values, not {type(init).__name__}")
        model, given = self.model, {}
        for name, value in init.items():
            if name not in TENSORS:
                raise InputError(f"init: unknown tensor {name!r}. {suggestion(str(name), TENSORS)}")
            try:
                values = np.asarray(value, np.float64)
            except (TypeError, ValueError):
                raise InputError(f"init[{name!r}] must hold numbers") from None
            if values.squeeze().shape != np.empty(model.shape(name)).squeeze().shape:
                raise InputError(f"init[{name!r}]: expected shape {model.shape(name)}, got {values.shape}")
            if not (np.abs(values) <= np.finfo(np.float32).max).all():
                raise InputError(f"init[{name!r}] must be finite in float32")
            if name in model.trained:
                given[name] = tuple(values.ravel().tolist())
            elif (values != NEUTRAL[name]).any():
                raise InputError(f"init[{name!r}]: this config does not train {name}, which stays at {NEUTRAL[name]:g}")
        return dataclasses.replace(self, init=tuple(sorted(given.items())))

    def starting_from(self, start: Start) -> Self:
        # This refuses values for a tensor that the config fixes, which the proofs rely on.
        return dataclasses.replace(self.with_initial_weights(start.values), start=start)

    @property
    def goal(self) -> Hashable:
        return self.table, self.task.confidence

    @property
    def goal_text(self) -> str:
        return f"every row gives its label a probability of at least {self.task.confidence:g}"

    def may_rest_on_ties(self, runs: Runs) -> NDArray[np.bool_]:
        return np.logical_and(runs["solved"], ~self.task.is_met_by(runs["metrics"]["min_probability"]))

    def simplicity(self, success_rate: float, best_score: float) -> tuple[Any, ...]:
        extras = self.model.positional_encoding + self.model.softmax + self.model.layer_norm
        # Scoring before success: at width 1 the two can be one function, whose rates differ only by rounding.
        return extras, self.model.scoring, -success_rate, self.model.d_k

    @property
    def task_name(self) -> str:
        return self.table.name

    @property
    def notes(self) -> tuple[str, ...]:
        return self.table.notes

    @property
    def asked(self) -> list[str]:
        rows, inputs = len(self.table.rows), len(self.table.rows[0])
        return [
            f"The task is the truth table {self.table.name}, of {counted(inputs, 'input')}.",
            f"Each run trains on all its {counted(rows, 'row')} and is judged on the same: nothing is held out.",
        ]

    @property
    def advice(self) -> str:
        return "" if "scoring" in self.model.model_fields_set else _SCORING_ADVICE

    @property
    def read_as(self) -> str:
        return self.table.read_as

    @property
    def model_text(self) -> str:
        return describe(self.model)

    @property
    def folder_name(self) -> str:
        model, task = self.model, self.task_slug
        parts = "-".join(_NAME_PARTS.get(name, name) for name in model.switches_on) or "bare"
        has_defaults = (self.train, self.task.confidence) == (BlockTrain(), TableTask().confidence)
        is_told_by_name = is_table_name(self.task.name) and len(task) < 24 and has_defaults and not model.frozen
        return f"{task}-{model.scoring}-d{model.d_k}-{parts}" + ("" if is_told_by_name else f"-{self.id[:8]}")

    @property
    def description(self) -> dict[str, Any]:
        task = {"name": self.table.name, "table": self.table.code, "confidence": self.task.confidence}
        return super().description | {"task": task | ({"num_params": self.num_params} if self.start else {})}

    @property
    def run_bytes(self) -> int:
        return 250 + 4 * self.num_params


def block_of(judged: "JudgedCell | TrainedCell") -> BlockCell:
    return cast(BlockCell, judged.cell)


class BlockBuilder(CellBuilder):
    classes = MappingProxyType({"task": TableTask, "model": BlockConfig, "train": BlockTrain})

    def cell(self, task: Mapping[str, Any], model: Mapping[str, Any], train: Mapping[str, Any]) -> BlockCell:
        name = task.get("name")
        is_named = isinstance(name, str) and (name in TASKS.built_in or name in OWN_TASKS or ".py:" in name)
        if (is_named and not is_table_name(str(name))) or callable(name) or isinstance(name, InMemory):
            kinds = "encoder, decoder, encoder_decoder"
            raise InputError(f"the block takes truth tables only; for this task set kind to one of {kinds}")
        own, config, training = self.validated(task, model, train)
        table = self.settings.once(own, lambda: load_table(own.name, own.label, self.settings.folder, own))
        return BlockCell(self.family, own, config, training, table)
