"""The names under which a study's own metrics appear in its tables."""

from collections.abc import Iterable
from typing import Any

from xorjax.core.config import Config
from xorjax.core.errors import InputError
from xorjax.metrics.names import BITS
from xorjax.study.train_config import DIRECTIONS, SequenceTrain
from xorjax.tasks.settings import METRICS

DIAGNOSTICS = (
    "ece",
    "noisy_accuracy",
    "attention_entropy",
    "attention_sparsity",
    "long_range_share",
    "head_redundancy",
    "cluster_persistence",
)
_COLUMNS = ("case", "cell", "task", "seed", "solved", "diverged", "parameters", "loss", "best_step", "macro_f1", "bleu")
_TAKEN = (*METRICS, BITS, *DIAGNOSTICS, *_COLUMNS, "asked", "answers", "reliability")


def column_of(part_name: str) -> str:
    return part_name.rpartition(":")[2]


def directions_of(train: SequenceTrain) -> dict[str, int]:
    return {column_of(name): DIRECTIONS[better] for name, better in train.metrics}


def columns_of(name: str, task: Any) -> list[str]:
    """Names a metric on the test data, at each test length, and on the validation data."""
    return [name, *(f"{name}_at_{length}" for length in getattr(task, "test_lengths", ())), f"validation_{name}"]


def check_names(train: SequenceTrain, task: Any, keys: Iterable[type[Config]]) -> None:
    """Refuses a metric whose column would have no name, or that of another."""
    if not train.metrics:
        return
    taken = {column for name in (*_TAKEN, *task.metrics) for column in columns_of(name, task)}
    taken |= {key for cls in keys for key in cls.model_fields}
    for name in (column_of(name) for name, _ in train.metrics):
        if not name.isidentifier() or taken.intersection(columns_of(name, task)):
            raise InputError(f"metric {name!r}: its column takes the function's name, so that must be a new one")
        taken.update(columns_of(name, task))
