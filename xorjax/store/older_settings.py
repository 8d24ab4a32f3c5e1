"""Puts together the settings of a cell in a folder from 0.1.5 or earlier, which has no catalogue.

The manifest has the settings that all cells share, and `cells.csv` those that the study varied. A key that only some
cells take is in neither, but may be in a saved model.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from xorjax.study.document import parse_assignment
from xorjax.study.keys import flatten
from xorjax.study.spec import CASE, SECTIONS, TASK
from xorjax.trained.model import saved_parts

Values = dict[str, Any]
"""Settings by their dotted keys."""

_LAYOUT_KEYS = ("kind", "readout", "layout")


def varied_values(study: Mapping[str, Any], labels: Mapping[str, str]) -> Values:
    """Reads a row's labels, which are text. One that is empty stands for a default, or a key that the cell lacks."""
    tried = {key: list(values) for key, values in study["grid"].items()}
    for key, value in (item for case in study["case"] for item in case.items() if item[0] != "name"):
        tried.setdefault(key, []).append(value)
    texts = {key: labels.get(key, labels.get(key.partition(".")[2])) for key in tried}
    own_case: Values = next((case for case in study["case"] if case["name"] == labels.get(CASE)), {})
    from_labels = {key: _value_of(text, tried[key]) for key, text in texts.items() if text}
    return from_labels | {key: value for key, value in own_case.items() if key != "name"}


def recorded_values(study: Mapping[str, Any], varied: Values) -> Values:
    shared = dict(flatten({section: study[section] for section in SECTIONS}))
    by_task = study.get("when", {})
    values: Values = shared | by_task.get(str((shared | varied).get(TASK)), {}) | varied
    # Where only another task states its warm-up, this one had the default of those releases.
    is_default = any("train.warmup" in own for own in by_task.values()) and not values.get("model.preset")
    return {"train.warmup": 100} | values if is_default else values


def saved_values(descriptions: Sequence[Mapping[str, Any]], task_name: str) -> Values:
    """Gives what saved models know beside that: the keys of this task, and the options of their parts."""
    values: Values = {}
    for description in descriptions:
        if description["task"]["name"] == task_name:
            values |= flatten({"task": description["task"].get("settings", {})})
        for part in saved_parts(description).values():
            values |= flatten({"model": part["options"] | part["numbers"]})
        if "rope_base" in description["config"]:
            values["model.rope_base"] = description["config"]["rope_base"]
    return values


def keeps_data_and_parts(saved: Mapping[str, Any], varied: Values) -> bool:
    """Whether a saved model with these values in the place of its own would have the same data and the same parts."""
    parts, task = saved_parts(saved), saved["task"].get("settings", saved["task"])
    options = (name for part in parts.values() for name in part["options"] | part["numbers"])
    fixed = {f"model.{key}": saved["config"].get(key) for key in (*_LAYOUT_KEYS, *parts, *options)}
    fixed |= {key: task.get(key.removeprefix("task.")) for key in varied if key.startswith("task.")}
    return all(varied[key] == fixed[key] for key in varied.keys() & fixed)


def _value_of(text: str, tried: Sequence[Any]) -> Any:
    """Finds the value that a label was written from. A list of names may have been put in another order."""
    for arranged in (list, sorted):
        for value in tried:
            if arranged(_words(value)) == arranged(_words(text)):
                return value
    return parse_assignment(f"key={text}")[1]


def _words(value: Any) -> list[str]:
    words = []
    for word in re.findall(r"[^\s\[\],:'\"]+", str(value)):
        with suppress(ValueError):
            word = repr(float(word))
        words.append(word.lower() if word in ("True", "False") else word)
    return words
