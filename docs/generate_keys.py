"""Writes reference/keys.md from the config classes. Run it with `make docs`."""

import ast
import inspect
import itertools
import json
import pkgutil
import textwrap
from functools import partial
from pathlib import Path

from xorjax.core.config import TRACED, Config
from xorjax.models.block.config import BlockConfig, BlockTrain, TableTask
from xorjax.models.custom import CustomConfig
from xorjax.models.transformer.config import TransformerConfig
from xorjax.study.train_config import SequenceTrain
from xorjax.tasks.files.settings import OwnTask, RegressionTask
from xorjax.tasks.files.text import FileFormat
from xorjax.tasks.settings import SequenceTask

PAGE = Path(__file__).parent / "reference" / "keys.md"
OPENING = """\
# Keys

<!-- Generated from the config classes by `make docs`. Edit their docstrings, not this page. -->

These are the keys of `[task]`, `[model]` and `[train]` in a [study file](study-files.md). `--set` and `fit`'s `config`
take them too. Cells that differ only in *traced* keys [share a compiled program](transformer.md#traced-keys).
The options of a part, such as a [mixer's](mixers.md), are on that part's page.
"""
SECTIONS = {
    "The block": [("[task]", TableTask), ("[model]", BlockConfig), ("[train]", BlockTrain)],
    "The Transformer": [("[model]", TransformerConfig)],
    "Your own model": [("[model]", CustomConfig)],
    "Training on sequences": [("[train]", SequenceTrain)],
    "Generated tasks": [("[task]", SequenceTask)],
    "Own data": [("[task]", OwnTask)],
    "Regression": [("[task]", RegressionTask)],
    "Reading files": [("[task]", FileFormat)],
}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
TYPES = {"integer": "whole number", "boolean": "true, false", "string": "text", "array": "list"}
VALUES = {"metrics": "table"}


def meanings(config):
    """The docstring under each field, in the class or else in the nearest base that has one."""
    found = {}
    for cls in reversed([cls for cls in config.__mro__ if issubclass(cls, Config)]):
        statements = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0].body
        for field, below in itertools.pairwise(statements):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                found[field.target.id] = " ".join(below.value.value.split())
    return found


def part_names(field):
    """The built-in parts that a field may name, which its `name_of` validator knows."""
    checks = (getattr(mark, "func", None) for mark in field.metadata)
    kinds = (pkgutil.resolve_name(check.args[0]) for check in checks if isinstance(check, partial))
    return [
        name
        for kind in kinds
        for name in [*(f"`{own}`" for own in (*kind.other_names, *kind.built_in)), *["a plug-in"] * kind.takes_plug_ins]
    ]


def values_text(schema):
    if "anyOf" in schema:
        return " or ".join(values_text(option) for option in schema["anyOf"] if option.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    bounds = ", ".join(f"{sign} {schema[name]:,}" for name, sign in BOUNDS.items() if name in schema)
    return f"{TYPES.get(schema['type'], schema['type'])} {bounds}".strip()


def table(config):
    schemas, meaning = config.model_json_schema()["properties"], meanings(config)
    rows = [["Key", "Default", "Values", "Traced", "Meaning"], ["---"] * 5]
    for name, field in config.model_fields.items():
        if config is not FileFormat and name in FileFormat.model_fields:
            continue
        if config is RegressionTask and name not in RegressionTask.__annotations__:
            continue
        default = "" if field.is_required() or field.default in (None, "", ()) else f"`{json.dumps(field.default)}`"
        values = ", ".join(part_names(field)) or VALUES.get(name) or values_text(schemas[name])
        rows.append([f"`{name}`", default, values, "yes" if TRACED in field.metadata else "", meaning[name]])
    if not any(row[3] for row in rows[2:]):
        rows = [row[:3] + row[4:] for row in rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page():
    parts = [OPENING]
    for title, configs in SECTIONS.items():
        parts.append(f"## {title}\n")
        for section, config in configs:
            parts += [f"`{section}`: {inspect.getdoc(config)}\n", table(config)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
