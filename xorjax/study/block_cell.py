"""A cell of a block study: everything but the seed that decides a run's result."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from xorjax.fields import TRACED, Config, digest
from xorjax.models.block_config import BlockConfig
from xorjax.revisions import revised
from xorjax.runs import MAX_STEPS
from xorjax.study.text import FileFormat
from xorjax.tasks.truth_table import TruthTable


class TableTask(FileFormat):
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
                "task": self.task.model_dump(
                    exclude_defaults=True, exclude={"name", "label", *FileFormat.model_fields}
                ),
                "model": self.model.model_dump(exclude_defaults=True),
                "train": self.train.model_dump(exclude_defaults=True),
                "init": self.init,
                **revised("block"),
            }
        )

    @property
    def notes(self) -> tuple[str, ...]:
        return self.table.notes

    @property
    def read_as(self) -> str:
        return self.table.read_as

    @property
    def task_name(self) -> str:
        return self.table.name

    @property
    def goal(self) -> tuple[Any, ...]:
        """Equal for the cells that compete at the same thing."""
        return self.table, self.task.confidence

    @property
    def data_digest(self) -> str:
        return digest(self.table.code)

    @property
    def num_params(self) -> int:
        return self.model.num_params

    def unflatten(self, flat: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
        return self.model.unflatten(flat)

    @property
    def static_key(self) -> tuple[Any, ...]:
        """Equal for the cells that can share compiled code. A table's labels are traced, its rows are not."""
        return self.table.rows, self.model.static_values(), self.train.static_values()
