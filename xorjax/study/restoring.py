"""Finds again the code and the data of a cell that was read from a checkpoint, which holds neither."""

import dataclasses
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from xorjax.core.config import validated
from xorjax.core.errors import CheckpointError, InputError, warn_caller
from xorjax.plugins.binding import PartSpec, placed
from xorjax.plugins.locator import FileLocator, content_digest
from xorjax.study.sequence_builder import PART_KINDS
from xorjax.study.sequences import SequenceSpec
from xorjax.tasks.encoding import Dataset, encode_corpus, layout_for
from xorjax.tasks.files.regression import scaled_as
from xorjax.tasks.files.settings import FILE_KEYS, OWN_TASKS
from xorjax.tasks.generated import TASKS
from xorjax.tasks.settings import SCORING, SequenceTask
from xorjax.tasks.source import find_task
from xorjax.tasks.truth_table import is_table_name

Settings = dict[str, Any]


def with_model_code(spec: SequenceSpec, locator: FileLocator) -> SequenceSpec:
    """Finds the parts of a cell's model, and refuses any that have changed."""
    # A part is recognised at the sizes that the checkpoint has, whether the data are at hand or not.
    found = dataclasses.replace(spec, parts=(), data=dataclasses.replace(spec.data, dataset=None))
    # The sizes of the positions depend on the attention.
    for part in sorted(spec.parts, key=lambda part: part.key == "positions"):
        if part.section == "model":
            part = placed(_restored(part, found.architecture.part_sizes(part.key), locator), found.parts)
        found = dataclasses.replace(found, parts=(*found.parts, part))
    return dataclasses.replace(found, data=spec.data)


def with_metric_code(spec: SequenceSpec, locator: FileLocator) -> SequenceSpec:
    """Finds the user's own metrics. It leaves out, with a warning, those that cannot be found."""
    from xorjax.metrics.plug_in import MetricSizes

    parts, recorded = list[PartSpec](), [part for part in spec.parts if part.key == "metrics"]
    if spec.train.metrics and not recorded:
        warn_caller(f"left out, since the model does not note their files: {', '.join(dict(spec.train.metrics))}")
    for part in recorded:
        try:
            parts.append(placed(_restored(part, MetricSizes(), locator), parts))
        except CheckpointError as error:
            warn_caller(f"a metric is left out: {error}")
    return dataclasses.replace(spec, parts=(*(part for part in spec.parts if part.key != "metrics"), *parts))


def _restored(part: PartSpec, sizes: Any, locator: FileLocator) -> PartSpec:
    from xorjax.plugins.checking import restored_part

    return restored_part(part, pkgutil.resolve_name(PART_KINDS[part.key]), sizes, locator)


def found_dataset(
    spec: SequenceSpec, locator: FileLocator, other_readings: Callable[..., Iterable[Dataset]]
) -> Dataset:
    """Makes a cell's data again, and checks that they are those of the training.

    Where they are not, `other_readings` gets the spec, the located task and any error, and may yield data that are.

    Raises:
        CheckpointError: If a file is missing or has changed.
    """
    settings, fault = located_task(spec, locator), None
    try:
        if (dataset := read_dataset(spec, settings)).digest == spec.data.digest:
            return dataset
    except InputError as error:
        fault = error
    for dataset in other_readings(spec, settings, fault):
        return dataset
    cause = f": {fault}" if fault else ", and its examples are no longer those of the training"
    raise CheckpointError(f"{_what_changed(spec, settings)}{cause}")


def read_dataset(spec: SequenceSpec, settings: Mapping[str, Any]) -> Dataset:
    """Makes the examples of a located task, and encodes them as the cell's were."""
    source, data = find_task(settings["name"], Path()), spec.data
    kept = {key: value for key, value in settings.items() if key not in SCORING}
    task: Any = validated(source.config_class, kept | {"name": source.name}, "task")
    corpus = scaled_as(source.make(task), data.scaling)
    if not data.kind.fits(corpus, task, data.layout.kind):
        raise InputError("its outputs are of another kind")
    layout = layout_for(corpus, data.kind.form, data.layout.kind, data.layout.mark_first).within(data.layout)
    return encode_corpus(corpus, layout, data.kind.encode, 1 if spec.train.batch_size == "full" else task.buckets)


def located_task(spec: SequenceSpec, locator: FileLocator) -> Settings:
    """Gives a task's settings with each file where it is now."""
    settings, name, records = task_settings(spec), spec.task.name, spec.data.files

    def found(file: str) -> str:
        return str(locator.data_file(file, records.get(file, {})))

    if name in OWN_TASKS:
        if not settings["train_file"]:
            raise CheckpointError("this model's examples were given from Python; give them again, to evaluate or fit")
        return settings | {key: list(map(found, settings[key])) for key in FILE_KEYS if key in settings}
    if ".py:" in name or is_from_python(spec) or locator.given(name):
        return settings | {"name": locator.code("task", name, records.get(name, {}))}
    return settings if name in TASKS.built_in or is_table_name(name) else settings | {"name": found(name)}


def task_settings(spec: SequenceSpec) -> Settings:
    """Gives a cell's `[task]` as a study would. A function's options that are lists can only be its own defaults."""
    settings = spec.task.model_dump(mode="json", exclude_unset=True)
    if spec.task.name in OWN_TASKS:
        return settings
    return {
        key: value for key, value in settings.items() if key in SequenceTask.model_fields or not isinstance(value, list)
    }


def is_from_python(spec: SequenceSpec) -> bool:
    """Whether a cell's task was a function that the user gave."""
    name = spec.task.name
    is_known = name in (*OWN_TASKS, *TASKS.built_in, *spec.data.files) or is_table_name(name)
    return not is_known and name.strip("<>").isidentifier()


def _what_changed(spec: SequenceSpec, located: Mapping[str, Any]) -> str:
    """Names the data files that differ from their record, or else the task."""
    records, written = spec.data.files, task_settings(spec)
    pairs = [pair for key in FILE_KEYS for pair in zip(written.get(key, ()), located.get(key, ()), strict=True)]
    changed = [now for name, now in pairs if records.get(name, {}).get("digest") != content_digest(Path(now))]
    if not changed:
        return f"the task {spec.task.name!r} has changed"
    return f"the data file {(' and ' if records else ' or ').join(changed)} has changed"
