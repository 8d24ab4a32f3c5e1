"""Finds the parts that a study names, and makes their options keys of the study."""

import dataclasses
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xorjax.core.config import C, Config, validated, yielding_keys
from xorjax.plugins.finding import Part, is_plug_in
from xorjax.plugins.revisions import REVISIONS
from xorjax.study.builder import Settings
from xorjax.study.spec import lazy
from xorjax.study.train_config import LATER_KEYS, SequenceTrain

# These load JAX, which a study of the plain parts does not wait for.
_use_every_core = lazy("xorjax.core.cpus:use_every_core")
blaming = lazy("xorjax.plugins.checking:blaming")
_checked = lazy("xorjax.plugins.checking:checked")


class Configured(NamedTuple):
    """One section of a cell."""

    own: Any
    """The keys that are no part's options."""
    named: Any
    """All the keys, with each function's name in its place. Tables and files show this."""
    options: dict[Part, dict[str, Any]]


def is_tracked(name: Any) -> bool:
    """Whether a cell must record more of a part than its name: a plug-in's code, or a built-in one's revision."""
    return is_plug_in(name) or (isinstance(name, str) and name in REVISIONS)


@dataclasses.dataclass(frozen=True)
class StudyParts:
    settings: Settings

    def find(self, kind: str, name: Any) -> Part:
        """Resolves a name or a function. `kind` is where its `PartKind` lies, as `module:NAME`."""

        def find() -> Part:
            _use_every_core()
            part = pkgutil.resolve_name(kind).find(name, self.settings.folder)
            with blaming(part):
                part.kind.check_signature(part)
            return part if part.is_built_in else self._with_a_name_of_its_own(part)

        return self.settings.once((kind, id(name) if callable(name) else repr(name)), find)

    def _with_a_name_of_its_own(self, part: Part) -> Part:
        """Numbers a function whose name another has, since tables tell parts apart by their names alone."""
        taken = self.settings.once(("names", part.kind), lambda: [*part.kind.built_in, *part.kind.other_names])
        taken.append(part.name)
        count = taken.count(part.name)
        return part if count == 1 else dataclasses.replace(part, name=f"{part.name} #{count}")

    def config_class(self, base: type[C], parts: Sequence[Part]) -> type[C]:
        """Extends a config with the options of these parts."""
        if not parts:
            return base
        *others, last = parts

        def extended() -> type[C]:
            # Logit biases are older than all the keys that yield, and the other plug-ins than the later ones.
            is_a_bias = last.kind.key == "logit_bias"
            beside = [SequenceTrain] if is_a_bias else []
            displaced = [*yielding_keys(base), *yielding_keys(SequenceTrain)] if is_a_bias else LATER_KEYS
            return last.config_class(self.config_class(base, others), *beside, displaces=displaced)

        return self.settings.once((base, *parts), extended)

    def configured(
        self, base: type[Config], values: Mapping[str, Any], parts: Sequence[Part], section: str
    ) -> Configured:
        """Validates a section's own keys, and each part's options."""
        cls = self.config_class(base, parts)
        for part in parts:
            part.require_options(values, section)
        configs = {part: with_own_keys(self.config_class(Config, [part]), values, section) for part in parts}
        # Without `iter`, a config with an option named `keys` would be taken for a mapping.
        options = {part: dict(iter(config)) for part, config in configs.items()}
        taken = {name: value for own in options.values() for name, value in own.items()}
        own = with_own_keys(base, {key: value for key, value in values.items() if key not in taken}, section)
        if not parts:
            return Configured(own, own, options)

        def named(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(named, value))
            return next((part.name for part in parts if part.function is value), value)

        fields = {key: named(value) for key, value in own} | taken
        return Configured(own, cls.model_construct(own.model_fields_set | set(taken), **fields), options)

    def checked(self, part: Part, section: Configured, sizes: Any) -> Any:
        return _checked(part, section.options[part], sizes, self.settings.once)


def with_own_keys(cls: type[C], values: Mapping[str, Any], section: str) -> C:
    """Validates the keys that this class has. In a study of several tasks or parts, the rest are for the others."""
    return validated(cls, {key: value for key, value in values.items() if key in cls.model_fields}, section)
