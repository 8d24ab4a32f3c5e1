"""Makes a model of what a checkpoint or a store holds."""

from collections.abc import Mapping
from typing import Any

from xorjax.analyses.selection import model_of_run
from xorjax.core.runs import Runs
from xorjax.plugins.locator import Whereabouts
from xorjax.store.catalogue import Entry
from xorjax.study.families import family_of
from xorjax.trained.model import ARRAYS, DESCRIBED, Model


def saved_model(
    description: Mapping[str, Any], arrays: Mapping[str, Any], plug_ins: Mapping[str, Any], where: Whereabouts
) -> Model:
    model: Model = family_of(description).model(
        **arrays,
        **{name: description[name] for name in DESCRIBED},
        _description={section: description[section] for section in ("config", "task", "train")},
        _plug_ins=plug_ins,
        _where=where,
    )
    return model._judged_again(description["xorjax"]) if "xorjax" in description else model


def stored_model(entry: Entry, run: Runs, note: str, **fields: Any) -> Model:
    note += " It diverged." * bool(run["diverged"][0])
    return model_of_run(family_of(entry.description), entry, run[0], note=note, proved_minimal=False, **fields)


def shapes_of(description: Mapping[str, Any], where: Whereabouts) -> dict[str, tuple[int, ...]]:
    """Gives the tensors of a model so described, in the order in which a run stores them."""
    without_weights: dict[str, Any] = dict.fromkeys(ARRAYS) | {"params": {}}
    return saved_model({**description, **dict.fromkeys(DESCRIBED)}, without_weights, {}, where)._shapes()
