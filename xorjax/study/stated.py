"""Makes what a study states under `[train]` take effect, and refuses what cannot."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from xorjax.core.errors import InputError, suggestion
from xorjax.core.tensors import TENSOR_KINDS, is_chosen
from xorjax.plugins.finding import Part

if TYPE_CHECKING:
    from xorjax.study.sequence_cell import SequenceCell

OPTAX_NAMES = {"beta1": "b1", "beta2": "b2", "epsilon": "eps"}
UNUSED = {("sgd", "beta2"), ("sgd", "epsilon"), ("lion", "epsilon")}
"""The built-in optimisers that have no use for one of those keys."""


def with_optax_names(train: Mapping[str, Any], parts: Sequence[Part]) -> dict[str, Any]:
    """Hands a stated `beta2` to an optimiser that calls it `b2`, unless that is stated too. And so for the others."""
    renamed = {
        option: train[key]
        for part in parts
        for key, option in OPTAX_NAMES.items()
        if part.kind.key == "optimiser" and key in train and option in part.options and not part.takes(key)
    }
    return renamed | dict(train)


def check_stated(cells: Sequence["SequenceCell"]) -> None:
    """Checks a whole study, since a key or a name may be meant for only some of its cells."""
    for cell in cells:
        _check_default_steps(cell)
    for key in OPTAX_NAMES:
        stating = [cell for cell in cells if key in cell.train.model_fields_set]
        in_effect = {getattr(cell.train, key) for cell in stating if uses(cell, key)}
        for cell in stating:
            _check_in_effect(cell, key, in_effect)
    _check_tensor_names(cells)


def uses(cell: "SequenceCell", key: str) -> bool:
    """Whether a cell's optimiser works with the value of `beta1`, `beta2` or `epsilon`."""
    optimiser = cell.part("optimiser")
    if optimiser is None:
        return (cell.train.optimiser, key) not in UNUSED
    return optimiser.part.takes(key) or optimiser.options.get(OPTAX_NAMES[key]) == getattr(cell.train, key)


def _check_in_effect(cell: "SequenceCell", key: str, in_effect: set[float]) -> None:
    value, optimiser, option = getattr(cell.train, key), cell.part("optimiser"), OPTAX_NAMES[key]
    # A plug-in that takes it by neither name may well have a value of its own inside.
    if optimiser and not optimiser.part.takes(key, option):
        raise InputError(
            f"train.{key} = {value} would not reach {optimiser.part}. "
            f"Give that function the argument `{key}`, or set {key} only in the cases that it is meant for"
        )
    if value not in in_effect:
        cause = f"has {option} = {optimiser.options.get(option)}" if optimiser else "has no use for it"
        raise InputError(
            f"train.{key} = {value} would have no effect, since optimiser {cell.train.optimiser!r} {cause}. "
            f"Leave {key} out"
        )


def _check_default_steps(cell: "SequenceCell") -> None:
    """Refuses a warm-up or a curriculum that only the default length of the training would cut short."""
    train = cell.train
    for key, step in {"warmup": train.warmup - 1, "curriculum": max(cell.curriculum, default=(0,))[0]}.items():
        if "steps" not in train.model_fields_set and step >= train.steps:
            raise InputError(f"train.{key} needs more than the default of {train.steps:,} steps. Set train.steps")


def _check_tensor_names(cells: Sequence["SequenceCell"]) -> None:
    candidates: dict[tuple[str, str], set[str]] = {}
    for cell in cells:
        for key, name, of_cell in _tensor_names(cell):
            candidates.setdefault((key, name), set()).update(of_cell)
    for (key, name), tensors in candidates.items():
        if name not in TENSOR_KINDS and not any(is_chosen(tensor, "", [name]) for tensor in tensors):
            known = [*TENSOR_KINDS, *sorted({*tensors, *(word for tensor in tensors for word in tensor.split("."))})]
            raise InputError(f"train.{key}: {name!r} names no tensor that it could apply to. {suggestion(name, known)}")


def _tensor_names(cell: "SequenceCell") -> Iterator[tuple[str, str, list[str]]]:
    """Yields each key that lists tensors, each name in it, and the tensors that this name may mean."""
    optimiser = cell.part("optimiser")
    options = optimiser.options if optimiser and optimiser.part.is_built_in else {}
    named = [("no_decay", name) for name in cell.train.no_decay]
    named += [(key, str(name)) for key in ("muon_tensors", "no_muon") for name in options.get(key, ())]
    for key, name in named:
        axes = 2 if key == "muon_tensors" else 0
        yield key, name, [own for own, tensor in cell.tensors.items() if tensor.trains and len(tensor.shape) >= axes]
