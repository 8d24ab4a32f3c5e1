"""The searches for a smallest model. This file has the cells among which the search over sizes chooses by default."""

from fractions import Fraction
from typing import Any

from xorjax.core.errors import InputError
from xorjax.models.transformer.presets import PRESETS
from xorjax.plugins.finding import name_for
from xorjax.plugins.patterns import pattern_of
from xorjax.study.document import Document, Misfit, Settings
from xorjax.study.sequences import validated_metrics

_TRAINING = {"steps": 2000, "learning_rate": 0.01}
_GRID = {
    "layers": [1, 2],
    "d_model": [2, 4, 6, 8, 12, 16, 24, 32],
    "heads": [1, 2],
    # Shares of what these are when they are left unset.
    "d_k": [Fraction(1, 2), Fraction(1)],
    "d_ff": [Fraction(1, 4), Fraction(1)],
    "feed_forward": [False, True],
    "norm": ["none", "pre"],
    "positions": ["sinusoidal", "rope", "learned"],
}


def size_space(settings: Settings) -> Document:
    """Gives the study that the user's settings then override."""
    # A decoder does every form of task with one stack. Own data has a default kind for each task.
    model = {"bias": False} | ({} if settings.has_own_data else {"kind": "decoder"})
    grid = {f"model.{key}": values for key, values in _GRID.items()}
    content = {"seeds": 8, "model": model, "train": _TRAINING, "grid": grid}
    return Document("fit", "fit", content, complete=_completed)


def check_goal(cell: Any) -> None:
    """Refuses a task on which validation data cannot say whether a size is enough."""
    metric, usable = cell.goal.metric.column, validated_metrics(cell)
    if cell.goal.threshold is None:
        raise InputError(f"the search needs to know what counts as solved: set threshold, the {metric} to reach")
    if metric not in usable:
        raise InputError(
            f"the search chooses on validation data, where {metric} is not measured; "
            f"set metric to one of {', '.join(usable)}"
        )


def _completed(point: dict[str, Any]) -> dict[str, Any]:
    """Turns the shares at one point of the grid into sizes.

    Raises:
        Misfit: If its sizes do not go together.
    """
    width, heads = point["model.d_model"], point["model.heads"]
    shared_heads = point.get("model.kv_heads", 1)
    if not all(type(size) is int and size > 0 for size in (width, heads, shared_heads)):
        # The config will name the bad value.
        return {key: value for key, value in point.items() if not isinstance(value, Fraction)}

    d_k = _size(point["model.d_k"], width // heads)
    if width % heads and isinstance(point["model.d_k"], Fraction):
        raise Misfit(f"heads = {heads} does not divide d_model = {width}; change one, or set d_k")
    if heads % shared_heads:
        raise Misfit(f"kv_heads = {shared_heads} does not divide heads = {heads}")
    mixer = point.get("model.mixer", PRESETS.get(str(point.get("model.preset")), {}).get("mixer", "attention"))
    if type(point["model.layers"]) is int and 0 < point["model.layers"] < len(pattern_of(mixer)):
        raise Misfit(f"mixer = {name_for(mixer)!r} needs at least {len(pattern_of(mixer))} layers")
    if point["model.positions"] == "rope" and "attention" not in pattern_of(mixer):
        # Recurrent mixers usually do without positions, and have no keys for these to turn.
        point = point | {"model.positions": "none"}
    if point["model.positions"] == "rope" and d_k == 1:
        raise Misfit("positions = 'rope' needs a d_k of at least 2")

    # Without the layer its width does not matter, so all those points become one cell.
    d_ff = Fraction(1) if point["model.feed_forward"] is False else point["model.d_ff"]
    return point | {"model.d_k": d_k, "model.d_ff": _size(d_ff, 4 * width)}


def _size(value: Any, usual: int) -> Any:
    return max(1, int(value * usual)) if isinstance(value, Fraction) else value
