"""Writes a `CellSpec` as the JSON of checkpoints and of the catalogue, and reads it back."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

from pydantic import ConfigDict

from xorjax.core.config import C, with_tuples
from xorjax.core.errors import CheckpointError
from xorjax.models.block.config import BlockConfig, BlockTrain, TableTask
from xorjax.models.custom import CustomConfig
from xorjax.models.transformer import config as transformer
from xorjax.plugins.binding import Fingerprint, PartSpec
from xorjax.study.block import BlockSpec
from xorjax.study.sequences import SequenceSpec
from xorjax.study.spec import CellSpec, flat_settings
from xorjax.study.train_config import SequenceTrain
from xorjax.tasks.encoding import Layout
from xorjax.tasks.files.settings import OWN_TASK_CONFIGS
from xorjax.tasks.kind import DataSpec, Regression
from xorjax.tasks.kinds import KINDS
from xorjax.tasks.scaling import Scaling
from xorjax.tasks.settings import SequenceTask
from xorjax.tasks.tokeniser import Tokeniser
from xorjax.tasks.truth_table import named_table

Description = dict[str, Any]
"""It has the sections `config`, `task` and `train`. The middle one also holds all that is known of data and code."""

_PLAIN_DATA = (
    "digest",
    "longest",
    "longest_output",
    "window",
    "table_inputs",
    "input_column",
    "meets_padding",
    "files",
)


class _SavedTask(SequenceTask):
    """A generated task whose function is not at hand to say which options it has."""

    model_config = ConfigDict(extra="allow")


def describe(spec: CellSpec, num_params: int, dtypes: Mapping[str, str]) -> Description:
    """Describes a cell. It also notes what could otherwise be told only by running the model's code."""
    if isinstance(spec, BlockSpec):
        task = {"name": spec.data.name, "table": spec.data.code, "confidence": spec.task.confidence}
    else:
        task = {"name": spec.task.name, "settings": spec.task.model_dump(mode="json"), "types": dict(dtypes)}
        task |= _described_data(spec.data) | _described_parts(spec.parts)
    config, train = (flat_settings(spec, section, mode="json") for section in ("model", "train"))
    return {"config": config, "task": task | {"num_params": num_params}, "train": train}


def read_spec(description: Mapping[str, Any]) -> CellSpec:
    """Reads a cell back. It has no code and no examples, which study/restoring.py finds.

    Its configs are not validated again, since a setting that is refused today must not keep a model from opening.
    """
    config, task, train = (description[section] for section in ("config", "task", "train"))
    parts = read_parts(description)
    is_custom = any(part.key == "kind" for part in parts)
    if config["kind"] == "block" and not is_custom:
        table = dataclasses.replace(named_table(f"table:{task['table']}"), name=task["name"])
        goal = TableTask.model_construct(name=task["name"], confidence=task["confidence"])
        return BlockSpec(goal, _config(BlockConfig, config), _config(BlockTrain, train), table)
    if not (is_custom or config["kind"] in transformer.KINDS):
        raise CheckpointError(f"the model is of the kind {config['kind']!r}, which this release does not have")

    model_keys, train_keys = _without_options(config, "model", parts), _without_options(train, "train", parts)
    if options := {key: value for key, value in train_keys.items() if key not in SequenceTrain.model_fields}:
        # A model needs no optimiser, so only its options are saved.
        values = tuple((key.rpartition(".")[2], with_tuples(value)) for key, value in options.items())
        parts.append(PartSpec("optimiser", train["optimiser"], values))
    if "metrics" in train_keys:
        train_keys["metrics"] = tuple(train_keys["metrics"].items())

    model = _config(CustomConfig if is_custom else transformer.TransformerConfig, model_keys)
    task_class = OWN_TASK_CONFIGS.get(task["name"], _SavedTask)
    settings = task_class.model_construct(**{key: with_tuples(value) for key, value in task["settings"].items()})
    return SequenceSpec(settings, model, _config(SequenceTrain, train_keys), _read_data(task), tuple(parts))


def read_parts(description: Mapping[str, Any]) -> list[PartSpec]:
    task = description["task"]
    saved = [("logit_bias", task.get("logit_bias")), *task.get("plug_ins", {}).items()]
    saved += [("mixer", part) for part in task.get("mixers", ())]
    saved += [("metrics", part) for part in task.get("metrics", ())]
    return [_read_part(key, part) for key, part in saved if part]


def _config(cls: type[C], values: Mapping[str, Any]) -> C:
    known = {key: with_tuples(value) for key, value in values.items() if key in cls.model_fields}
    return cast(C, cls.model_construct(**known))


def _without_options(settings: Mapping[str, Any], section: str, parts: Sequence[PartSpec]) -> dict[str, Any]:
    """Undoes `flat_settings`, and gives the section's own keys."""
    options = [(part.key, name) for part in parts if part.section == section for name, _ in part.options]
    spellings = {spelling for key, name in options for spelling in (name, f"{key}.{name}")}
    return {key.removeprefix(f"{section}."): value for key, value in settings.items() if key not in spellings}


def _described_parts(parts: Sequence[PartSpec]) -> dict[str, Any]:
    """A model has at most one part under each key, apart from its mixers and its metrics."""
    mixers, metrics = ([_described_part(part) for part in parts if part.key == key] for key in ("mixer", "metrics"))
    others = {part.key: _described_part(part) for part in parts if part.section == "model" and part.key != "mixer"}
    return {"logit_bias": others.pop("logit_bias", None), "plug_ins": others, "mixers": mixers, "metrics": metrics}


def _described_part(part: PartSpec) -> dict[str, Any]:
    from xorjax.plugins.checking import fingerprint_of

    static = {name: value for name, value in part.options if name not in part.traced}
    known = {name: value for name, value in vars(fingerprint_of(part)).items() if value is not None}
    return {"name": part.name, "options": static, "numbers": part.numbers, "file": None, **known}


def _read_part(key: str, saved: Mapping[str, Any]) -> PartSpec:
    options = tuple((name, with_tuples(value)) for name, value in (saved["options"] | saved["numbers"]).items())
    known: dict[str, Any] = {field.name: saved.get(field.name) for field in dataclasses.fields(Fingerprint)}
    return PartSpec(key, saved["name"], options, tuple(saved["numbers"]), fingerprint=Fingerprint(**known))


def _described_data(data: DataSpec) -> dict[str, Any]:
    described = {name: getattr(data, name) for name in _PLAIN_DATA}
    described |= {"kind": data.kind.name, "example": data.example, "layout": dataclasses.asdict(data.layout)}
    described["tokeniser"] = data.tokeniser and dataclasses.asdict(data.tokeniser)
    if data.regression:
        described |= data.regression._asdict() | {"scaling": data.regression.scaling.saved}
    return described


def _read_data(task: Mapping[str, Any]) -> DataSpec:
    kinds, regression = {kind.name: kind for kind in KINDS}, None
    if task["kind"] not in kinds:
        raise CheckpointError(f"the model's task is of the kind {task['kind']!r}, which this release does not have")
    if "scaling" in task:
        regression = Regression(Scaling.from_saved(task["scaling"]), *(task[name] for name in Regression._fields[1:]))
    return DataSpec(
        kind=kinds[task["kind"]],
        layout=Layout(**{name: with_tuples(value) for name, value in task["layout"].items()}),
        example=tuple(task["example"]),
        tokeniser=task["tokeniser"] and Tokeniser(**task["tokeniser"]),
        regression=regression,
        **{name: task[name] for name in _PLAIN_DATA if name in task},
    )
