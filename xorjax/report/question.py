"""Puts into words what a study asked: its tasks, its cases, and the settings that its cells share."""

from collections.abc import Mapping, Sequence
from typing import Any

from xorjax.core.config import with_tuples
from xorjax.core.formatting import counted, label_text, visible
from xorjax.study import describing
from xorjax.study.spec import SECTIONS, CellSpec
from xorjax.study.study import Study

_MOST_VERSIONS = 3


def value_text(value: Any) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{visible(str(key))} ({value_text(item)})" for key, item in value.items())
    value = with_tuples(value)
    return "default" if value is None else "none" if value == () else visible(label_text(value))


def asked(cells: Sequence[CellSpec], names: Mapping[str, str]) -> list[str]:
    """Describes one task. Where its cells differ, a sentence has a few versions. `names` are by cell id."""
    sentences: list[str] = []
    for texts in zip(*(describing.question(cell) for cell in cells), strict=True):
        versions: dict[str, str] = {}
        for text, cell in zip(texts, cells, strict=True):
            versions.setdefault(visible(text), names[cell.id])
        named = [f"In cells such as {name}: {text}" for text, name in versions.items()]
        sentences += named[:_MOST_VERSIONS] if named[1:] else versions
        if len(named) > _MOST_VERSIONS:
            sentences.append(f"Other cells have {counted(len(named) - _MOST_VERSIONS, 'more version')} of that.")
    return sentences


def cases(study: Study) -> dict[str, str]:
    """Says what each case sets."""

    def changes(case: Mapping[str, Any]) -> str:
        values = {key.partition(".")[2]: value for key, value in case.items() if key != "name"}
        return _assignments({"task" if key == "name" else key: value for key, value in values.items()})

    return {visible(case["name"]): changes(case) or "nothing" for case in study.resolved["case"]}


def settings(study: Study, provenance: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Lists the shared settings that made a difference to some cell, and what the study ran on."""
    idle = set.intersection(*(set(describing.idle_keys(cell)) for cell in study.cells))

    def in_effect(section: str) -> dict[str, Any]:
        values = {key: value for key, value in study.resolved[section].items() if value not in (None, [], {})}
        return {key: value for key, value in values.items() if f"{section}.{key}" not in idle}

    shared = [(section, _assignments(in_effect(section))) for section in SECTIONS]
    shared += [("BLEU", signature) for signature in provenance.get("bleu_signature", ())]
    machine = [("device", provenance["device"]["description"]), ("versions", _assignments(provenance["versions"]))]
    return shared + machine


def _assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{visible(key)} = {value_text(value)}" for key, value in values.items())
