"""A cell: everything but the seed that decides a run's result."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from xorjax.fields import TRACED, Config
from xorjax.models.block_config import BlockConfig
from xorjax.tasks.truth_table import TruthTable

MAX_STEPS = 10_000_000


class TableTask(Config):
    """The `[task]` of a block study. The table that it names is kept beside it, in the cell."""

    name: Annotated[str, TRACED] = "xor"
    label: Annotated[str | None, TRACED] = None
    confidence: Annotated[float, TRACED, Field(gt=0.5, lt=1)] = 0.9
    """A run has solved the table when every row gives its true label at least this probability."""


class BlockTrain(Config):
    """The `[train]` of a block study: full-batch Adam."""

    steps: Annotated[int, Field(ge=1, le=MAX_STEPS)] = 1000
    learning_rate: Annotated[float, TRACED, Field(gt=0)] = 0.01
    weight_decay: Annotated[float, TRACED, Field(ge=0)] = 0.0
    init_scale: Annotated[float, TRACED, Field(ge=0)] = 1.0
    """Multiplies the range of the tensors that start at random."""
    init_noise: Annotated[float, TRACED, Field(ge=0)] = 0.0
    """Half-width of uniform noise on the trained tensors that start at zeros or ones."""


@dataclass(frozen=True)
class BlockCell:
    task: TableTask
    model: BlockConfig
    train: BlockTrain
    table: TruthTable
    init: tuple[tuple[str, tuple[float, ...]], ...] = ()
    """Initial values that the user gave, by tensor."""

    @cached_property
    def id(self) -> str:
        # Defaults are left out, so a field added later does not change the ids in existing stores.
        return digest(
            {
                "table": self.table.code,
                "task": self.task.model_dump(exclude_defaults=True, exclude={"name", "label"}),
                "model": self.model.model_dump(exclude_defaults=True),
                "train": self.train.model_dump(exclude_defaults=True),
                "init": self.init,
            }
        )

    @property
    def task_name(self) -> str:
        return self.table.name

    @property
    def data_digest(self) -> tuple[str, str]:
        return self.task.name + (f" ({self.task.label})" if self.task.label else ""), digest(self.table.code)

    @property
    def num_params(self) -> int:
        return self.model.num_params

    @property
    def static_key(self) -> tuple[Any, ...]:
        """Equal for the cells that can share compiled code. A table's labels are traced, its rows are not."""
        return self.table.rows, self.model.static_values(), self.train.static_values()


Cell = BlockCell


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]
