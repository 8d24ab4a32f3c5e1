"""Makes again the data that a saved model was trained on, and checks that it is the same."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from xorjax.core.config import validated
from xorjax.core.errors import CheckpointError, InputError
from xorjax.plugins.locator import Whereabouts, content_digest
from xorjax.tasks.encoding import Dataset, Layout, encode
from xorjax.tasks.files.doubts import guessing
from xorjax.tasks.files.in_memory import InMemory
from xorjax.tasks.files.regression import scaled_as
from xorjax.tasks.files.settings import FILE_KEYS, OWN_TASKS
from xorjax.tasks.files.text import EncodingError
from xorjax.tasks.generated import TASKS
from xorjax.tasks.scaling import Scaling
from xorjax.tasks.settings import SCORING
from xorjax.tasks.source import find_task
from xorjax.tasks.truth_table import is_table_name

_HOW_TEXT_IS_CUT = ("tokens", "lowercase", "vocabulary", "length", "max_length", "too_long")
_GUESSED_ENCODINGS = ("cp1252", "latin_1", "utf_16_le", "utf_16_be")
"""What 0.1.6 and earlier took a file for that is now refused for its encoding."""


def restored_dataset(description: Mapping[str, Any], where: Whereabouts) -> Dataset:
    """Raises `CheckpointError` if a file is missing, or if the examples are no longer those of the training."""
    task = description["task"]
    return where.once(("data", task["digest"]), lambda: _made(task, description["train"], where))


def located_task(settings: Mapping[str, Any], records: Mapping[str, Any], where: Whereabouts) -> dict[str, Any]:
    """Gives a task's settings with each file where it is now. `records` say where they were, by name."""

    def found(name: str) -> str:
        return str(where.data_file(name, records.get(name, {})))

    name = settings["name"]
    if name in OWN_TASKS:
        if not settings["train_file"]:
            raise CheckpointError("this model's examples were given from Python; give them again, to evaluate or fit")
        return {**settings, **{key: list(map(found, settings[key])) for key in FILE_KEYS if key in settings}}
    settings = _of_a_function(settings)
    if ".py:" in name or _is_from_python(name, records) or where.given(name):
        return settings | {"name": where.code("task", name, records.get(name, {}))}
    return settings if name in TASKS.built_in or is_table_name(name) else settings | {"name": found(name)}


def inherited_task(description: Mapping[str, Any], new: Any, has_new_files: bool, where: Whereabouts) -> dict[str, Any]:
    """Gives the settings of a model's task that hold for training it further: on the `new` task, or on its own."""
    task = description["task"]
    settings, name = task["settings"], task["settings"]["name"]
    new_name = str(getattr(new, "__name__", new))
    if new is not None and new_name.rpartition(".py:")[2] != name.rpartition(".py:")[2]:
        return {}
    if name in OWN_TASKS and (has_new_files or isinstance(new, InMemory)):
        return {key: settings[key] for key in ("name", *_HOW_TEXT_IS_CUT)}
    if new is None and _is_from_python(name, task.get("files", {})) and where.given(name) is None:
        raise InputError(f"the task {name!r} was given from Python, so give it again: fit({name}, init=model)")
    if new is None or name in OWN_TASKS:
        if name in OWN_TASKS or task.get("files"):
            # This refuses files that have changed.
            _made(task, description["train"], where)
        return located_task(settings, task.get("files", {}), where)
    return _of_a_function(settings)


def _is_from_python(name: str, records: Mapping[str, Any]) -> bool:
    is_known = name in (*OWN_TASKS, *TASKS.built_in, *records) or is_table_name(name)
    return not is_known and name.strip("<>").isidentifier()


def _of_a_function(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the options that are lists. Those are the function's own defaults, and no study can give them."""
    return {key: value for key, value in settings.items() if key == "test_lengths" or not isinstance(value, list)}


def _made(task: Mapping[str, Any], train: Mapping[str, Any], where: Whereabouts) -> Dataset:
    settings = located_task(task["settings"], task.get("files", {}), where)
    faults: list[InputError] = []
    for dataset in _readings(task, train, settings, faults):
        if task["digest"] in (dataset.digest, dataset.former_digest):
            return dataset
    cause = f": {faults[0]}" if faults else ", and its examples are no longer those of the training"
    raise CheckpointError(f"{_what_changed(task, settings)}{cause}")


def _readings(
    task: Mapping[str, Any], train: Mapping[str, Any], settings: Mapping[str, Any], faults: list[InputError]
) -> Iterator[Dataset]:
    """Yields the data as it is read now, and then as 0.1.6 and earlier read it. Notes what went wrong."""
    try:
        yield _dataset(task, train, settings)
    except InputError as error:
        faults.append(error)
    is_undecoded = bool(faults) and isinstance(faults[0], EncodingError)
    for keys in [{"encoding": name} for name in _GUESSED_ENCODINGS] if is_undecoded else [{}]:
        with suppress(InputError):
            with guessing():
                dataset = _dataset(task, train, {**settings, **keys})
            yield dataset


def _dataset(task: Mapping[str, Any], train: Mapping[str, Any], settings: Mapping[str, Any]) -> Dataset:
    source, layout = find_task(settings["name"], Path()), Layout.from_saved(task["layout"])
    kept = {key: value for key, value in settings.items() if key not in SCORING}
    config: Any = validated(source.config_class, kept | {"name": source.name}, "task")
    corpus = scaled_as(source.make(config), Scaling.from_saved(task["scaling"]) if "scaling" in task else None)
    buckets = 1 if train["batch_size"] == "full" else config.buckets
    return encode(corpus, layout.kind, layout.mark_first, buckets, layout)


def _what_changed(task: Mapping[str, Any], located: Mapping[str, Any]) -> str:
    """Names the data files that differ from their record, or else the task."""
    records, written = task.get("files", {}), task["settings"]
    pairs = [pair for key in FILE_KEYS for pair in zip(written.get(key, ()), located.get(key, ()), strict=True)]
    changed = [now for name, now in pairs if records.get(name, {}).get("digest") != content_digest(Path(now))]
    if not changed:
        return f"the task {written['name']!r} has changed"
    return f"the data file {(' and ' if records else ' or ').join(changed)} has changed"
