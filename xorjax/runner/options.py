"""Checks the options that every front door shares, before JAX loads."""

import os
import re
from collections.abc import Mapping
from typing import Any

from xorjax.core.errors import InputError
from xorjax.core.paths import PathLike
from xorjax.study.document import Document, read_document
from xorjax.study.study import Study, build_study, plain

# An argument of a function or a command means the key, whatever options the study's parts have.
_FULL_NAMES = {"steps": "train.steps", "learning_rate": "train.learning_rate"}


def load_study(study: PathLike | Mapping[str, Any], settings: Mapping[str, Any] | None, **options: Any) -> Study:
    """Reads and validates a study. `settings` override its keys, and so do the `options` that are not None."""
    if isinstance(study, Mapping):
        document = Document("study", "the study", plain(study))
    elif isinstance(study, str | os.PathLike):
        document = read_document(study)
    else:
        raise InputError(f"a study is a name, a path or a dict, not {type(study).__name__}")
    check_settings(settings)
    return build_study(document, with_arguments(settings or {}, options))


def with_arguments(settings: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Lets the arguments that are not None override these settings."""
    given = {key: value for key, value in arguments.items() if value is not None}
    others = {key: value for key, value in settings.items() if key not in given}
    return others | {_FULL_NAMES.get(key, key): value for key, value in given.items()}


def check_settings(settings: Any) -> None:
    if not isinstance(settings, Mapping | None):
        raise InputError(f"settings must be a dict, not {type(settings).__name__}")


def parse_budget(budget: str | float | None) -> float | None:
    """Seconds, from a number of them or from text such as `90s`, `10m` or `2h`."""
    if budget is None:
        return None
    match = re.fullmatch(r"(\d{0,9}\.?\d+) *(s|sec|m|min|h|)", str(budget).strip().lower())
    seconds = float(match[1]) * {"m": 60, "h": 3600}.get(match[2][:1], 1) if match else 0
    if seconds <= 0:
        raise InputError(f"budget {budget!r}: expected a time above zero, such as 90s, 10m or 2h")
    return seconds


def parse_memory(memory: str | int | None) -> int | None:
    """Bytes, from a count or from text such as `2G` or `512MiB`. The units are powers of 1,024."""
    if memory is None:
        return None
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])I?)?B?", str(memory).strip().upper())
    size = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else 0
    if size < 1:
        raise InputError(f"memory {memory!r}: expected a size such as 2G or 512M")
    return size
