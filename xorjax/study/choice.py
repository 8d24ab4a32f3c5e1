"""Chooses the families that a study is of, and says whose a key is that none of them takes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from pydantic import create_model

from xorjax.core.config import Config
from xorjax.core.errors import InputError, suggestion
from xorjax.plugins.finding import is_plug_in
from xorjax.study.builder import CellBuilder, Settings
from xorjax.study.spec import SECTIONS, Cell, Family
from xorjax.tasks.files.settings import FILE_KEYS, OWN_TASKS


def builder_for(settings: Settings, families: Sequence[Family]) -> CellBuilder:
    """Makes the builder of the families that the study names, or else of the one that it implies, or the first."""
    if any(settings.values(f"task.{key}") for key in FILE_KEYS) and not settings.has_own_data:
        raise InputError(f"with a train_file, task.name must say what to learn from it: {', '.join(OWN_TASKS)}")
    of_kinds = [_family_of(kind, families) for kind in settings.values("model.kind")]
    named = [family for family in families if family in of_kinds]
    implied = [family for family in families if family.is_implied_by(settings)]
    first, *others = named or implied[:1] or families[:1]
    for other in others:
        if first.tasks is None or other.tasks != first.tasks:
            raise InputError(f"{first.name} and {other.name} take different settings, so they need separate studies")
    builder: CellBuilder = _Mixed(named, settings) if others else first.builder(first, settings)
    return builder


def _family_of(kind: Any, families: Sequence[Family]) -> Family:
    for family in families:
        if family.takes_plug_ins if is_plug_in(kind) else kind in family.kinds:
            return family
    known = [*(own for family in families for own in family.kinds), "file.py:Class"]
    raise InputError(f"model.kind = {kind!r}. {suggestion(str(kind), known)}")


class _Mixed(CellBuilder):
    """Builds a study of several families, in which each cell's `kind` chooses the builder."""

    def __init__(self, families: Sequence[Family], settings: Settings) -> None:
        super().__init__(families[0], settings)
        self._builders = {family: family.builder(family, settings) for family in families}
        builders = self._builders.values()
        self.classes = {section: any_of([own.classes[section] for own in builders]) for section in SECTIONS}
        self.yielding = {key for own in builders for key in own.yielding}

    def cell(self, task: Mapping[str, Any], model: Mapping[str, Any], train: Mapping[str, Any]) -> Cell:
        family = _family_of(model["kind"], list(self._builders)) if "kind" in model else self.family
        cell: Cell = self._builders[family].cell(task, model, train)
        return cell

    def check(self, cells: Sequence[Any]) -> None:
        # The families of one study train alike, so any of them can judge all the cells.
        self._builders[self.family].check(cells)

    def replaced_keys(self) -> Iterable[str]:
        return [key for builder in self._builders.values() for key in builder.replaced_keys()]


def any_of(classes: Sequence[type[Config]], without: Collection[str] = ()) -> type[Config]:
    """Makes a config with the fields of all these classes, in which to look keys up."""
    found = {name: field for cls in classes for name, field in cls.model_fields.items()}
    fields: Any = {name: (field.annotation, None) for name, field in found.items() if name not in without}
    return create_model("Any", __base__=Config, **fields)


def owner_of(name: str, family: Family, families: Sequence[Family]) -> str | None:
    """Says what takes a key that no cell of a study of this family takes."""
    for other in families:
        for owner, classes in other.key_owners().items():
            if any(name in cls.model_fields for cls in classes):
                kinds = f"one of {', '.join(other.kinds)}" if other.kinds else "file.py:Class"
                advice = f". The model is {family.name} until you set kind to {kinds}"
                return owner + (advice if family is families[0] and other is not family else "")
    return None
