"""Makes what a study on sequences states take effect, and refuses what cannot."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from xorjax.core.errors import InputError, suggestion
from xorjax.core.runs import FINAL_STEP
from xorjax.core.tensors import TENSOR_KINDS, is_chosen
from xorjax.metrics import DIAGNOSTICS, METRICS
from xorjax.metrics.metric import Metric
from xorjax.plugins.finding import Part
from xorjax.study.sequences import SequenceSpec, plug_in_metrics, validated_metrics
from xorjax.study.spec import part_of

_OTHER_COLUMNS = (
    *("case", "cell", "task", "seed", "solved", "diverged", "parameters", "loss", "best_step"),
    *("macro_f1", "bleu", "bits_per_character", "asked", "answers", "reliability"),
)

OPTAX_NAMES = {"beta1": "b1", "beta2": "b2", "epsilon": "eps"}
UNUSED = {("sgd", "beta2"), ("sgd", "epsilon"), ("lion", "epsilon")}
"""The built-in optimisers that have no use for one of those keys."""


def optax_options(train: Mapping[str, Any], optimiser: Part) -> dict[str, Any]:
    """Hands a stated `beta2` to an optimiser that calls it `b2`, and likewise `beta1` and `epsilon`."""
    stated = ((key, option) for key, option in OPTAX_NAMES.items() if key in train)
    return {option: train[key] for key, option in stated if option in optimiser.options and not optimiser.takes(key)}


def check_goal(cell: SequenceSpec) -> None:
    """Refuses a metric that is not measured, and a threshold that no value of it can meet."""
    name, threshold = cell.task.metric, cell.task.threshold
    plug_ins = [metric.name for metric in plug_in_metrics(cell.train)]
    tested = (metric for metric in cell.metrics.values() if metric.split not in ("train", "validation"))
    known = [*(metric.column for metric in tested if metric.name not in plug_ins), *plug_ins]
    if name not in known:
        raise InputError(f"task: metric = {name!r}: choose from {', '.join(known)}")
    if threshold is None or name in plug_ins:
        return

    is_loss, (lowest, highest) = cell.metrics[name].direction < 0, cell.metrics[name].bounds
    if is_loss and "threshold" not in cell.task.model_fields_set:
        raise InputError(f"task: metric = {name!r} needs a threshold: the highest value that counts as solved")
    if not is_loss and lowest == 0 and not 0 < threshold <= highest:
        scale = "a share" if highest == 1 else "a score"
        raise InputError(f"task: threshold = {threshold}: {name} is {scale}, from 0 to {highest}")
    if not lowest <= threshold <= highest:
        limit = f"at least {lowest}" if threshold < lowest else f"at most {highest}"
        raise InputError(f"task: threshold = {threshold}: {name} is {limit}")


def check_stopping(cell: SequenceSpec) -> None:
    """Refuses `stop_when_solved` where the training cannot tell whether a run has solved its task."""
    if not cell.train.stop_when_solved:
        return
    if cell.task.threshold is None:
        raise InputError("train.stop_when_solved needs task.threshold, which says what counts as solved")
    usable = [column for column, source in validated_metrics(cell).items() if source in cell.data.kind.curves]
    if cell.task.metric not in usable:
        raise InputError(
            f"train.stop_when_solved reads the built-in curves on validation data, which lack {cell.task.metric}. "
            f"Set task.metric to one of {', '.join(usable)}"
        )


def check_metric_names(cell: SequenceSpec, keys: Iterable[str]) -> None:
    """Refuses a metric of the user's own whose column would have no name, or that of another column."""
    if not cell.train.metrics:
        return
    splits = ["test", *cell.task.further_tests, "validation"]
    built_in = (metric.name for metrics in (METRICS["generated"], cell.task.metrics, DIAGNOSTICS) for metric in metrics)
    taken = {Metric(name, 0).on(split).column for name in (*built_in, *_OTHER_COLUMNS) for split in splits}
    taken |= {key.partition(".")[2] for key in keys}
    taken |= {FINAL_STEP} if cell.train.stop_when_solved else set()
    for metric in plug_in_metrics(cell.train):
        columns = [metric.on(split).column for split in splits]
        if not metric.name.isidentifier() or taken.intersection(columns):
            raise InputError(f"metric {metric.name!r}: its column takes the function's name, so that must be a new one")
        taken.update(columns)


def check_stated(cells: Sequence[SequenceSpec]) -> None:
    """Checks a whole study, since a key or a name may be meant for only some of its cells."""
    for cell in cells:
        _check_default_steps(cell)
    for key in OPTAX_NAMES:
        stating = [cell for cell in cells if key in cell.train.model_fields_set]
        in_effect = {getattr(cell.train, key) for cell in stating if uses(cell, key)}
        for cell in stating:
            _check_in_effect(cell, key, in_effect)
    _check_tensor_names(cells)


def uses(cell: SequenceSpec, key: str) -> bool:
    """Whether a cell's optimiser works with the value of `beta1`, `beta2` or `epsilon`."""
    optimiser = part_of(cell, "optimiser")
    if optimiser is None:
        return (cell.train.optimiser, key) not in UNUSED
    return optimiser.bound.part.takes(key) or dict(optimiser.options).get(OPTAX_NAMES[key]) == getattr(cell.train, key)


def _check_in_effect(cell: SequenceSpec, key: str, in_effect: set[float]) -> None:
    value, optimiser, option = getattr(cell.train, key), part_of(cell, "optimiser"), OPTAX_NAMES[key]
    # A plug-in that takes it by neither name may well have a value of its own inside.
    if optimiser and not optimiser.bound.part.takes(key, option):
        raise InputError(
            f"train.{key} = {value} would not reach {optimiser.bound.part}. "
            f"Give that function the argument `{key}`, or set {key} only in the cases that it is meant for"
        )
    if value not in in_effect:
        cause = f"has {option} = {dict(optimiser.options).get(option)}" if optimiser else "has no use for it"
        raise InputError(
            f"train.{key} = {value} would have no effect, since optimiser {cell.train.optimiser!r} {cause}. "
            f"Leave {key} out"
        )


def _check_default_steps(cell: SequenceSpec) -> None:
    """Refuses a warm-up or a curriculum that only the default length of the training would cut short."""
    train = cell.train
    for key, step in {"warmup": train.warmup - 1, "curriculum": max(train.curriculum, default=(0,))[0]}.items():
        if "steps" not in train.model_fields_set and step >= train.steps:
            raise InputError(f"train.{key} needs more than the default of {train.steps:,} steps. Set train.steps")


def _check_tensor_names(cells: Sequence[SequenceSpec]) -> None:
    candidates: dict[tuple[str, str], set[str]] = {}
    for cell in cells:
        for key, name, of_cell in _tensor_names(cell):
            candidates.setdefault((key, name), set()).update(of_cell)
    for (key, name), tensors in candidates.items():
        if name not in TENSOR_KINDS and not any(is_chosen(tensor, "", [name]) for tensor in tensors):
            known = [*TENSOR_KINDS, *sorted({*tensors, *(word for tensor in tensors for word in tensor.split("."))})]
            raise InputError(f"train.{key}: {name!r} names no tensor that it could apply to. {suggestion(name, known)}")


def _tensor_names(cell: SequenceSpec) -> Iterator[tuple[str, str, list[str]]]:
    """Yields each key that lists tensors, each name in it, and the tensors that this name may mean."""
    optimiser = part_of(cell, "optimiser")
    options = dict(optimiser.options) if optimiser and optimiser.is_built_in else {}
    named = [("no_decay", name) for name in cell.train.no_decay]
    named += [(key, str(name)) for key in ("muon_tensors", "no_muon") for name in options.get(key, ())]
    for key, name in named:
        axes = 2 if key == "muon_tensors" else 0
        yield key, name, [full for full, tensor in cell.tensors.items() if tensor.trains and len(tensor.shape) >= axes]
