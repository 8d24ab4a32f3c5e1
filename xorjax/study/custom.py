"""Builds the cells of a study of the user's own Flax module."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from xorjax.core.config import WithNewKeys
from xorjax.core.errors import InputError
from xorjax.study.custom_cell import CustomCell, sizes_for
from xorjax.study.sequences import SequenceBuilder
from xorjax.study.train_config import PartName
from xorjax.tasks.source import TaskSource


class CustomConfig(WithNewKeys):
    """A Flax module of your own. Its fields are further keys."""

    kind: PartName
    """The class, or `file.py:Class`."""
    layout: Literal["decoder", "encoder"] = "decoder"
    """A decoder must not see later tokens, and writes its answers one at a time. Unset: the class's own `layout`,
    if it has one."""


class CustomBuilder(SequenceBuilder):
    model_config = CustomConfig
    part_kinds: ClassVar = {"kind": "xorjax.models.custom.contract:MODULES"}

    def model_cell(self, source: TaskSource, task: Any, model: Mapping[str, Any], train: Any) -> CustomCell:
        parts = self.parts_of("model", model)
        if not parts:
            raise InputError("model.kind is required, since other cells of the study name a module")
        (part,) = parts
        own_layout = getattr(part.parameters.get("layout"), "default", getattr(part.function, "layout", None))
        defaults = {"layout": own_layout} if isinstance(own_layout, str) else {}
        section = self.parts.configured(CustomConfig, {**defaults, **model}, parts, "model")
        data = self.dataset(source, task, train, section.own.layout, mark_first=True)
        checked = self.parts.checked(part, section, sizes_for(data))
        return CustomCell(self.family, task, section.named, train, data, (checked,))
