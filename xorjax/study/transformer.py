"""Builds the cells of a Transformer study."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xorjax.core.config import Config, yielding_keys
from xorjax.models.transformer.config import PART_KINDS, TransformerConfig, paper_training
from xorjax.plugins.finding import Part
from xorjax.study.builder import Settings
from xorjax.study.choice import any_of
from xorjax.study.parts import Configured, blaming, with_own_keys
from xorjax.study.sequences import SequenceBuilder
from xorjax.study.spec import Family
from xorjax.study.train_config import OPTIMISERS, SequenceTrain, fitted_warmup
from xorjax.study.transformer_cell import TransformerCell
from xorjax.tasks.files.settings import OWN_TASKS, OwnTask, RegressionTask
from xorjax.tasks.generated import TASKS
from xorjax.tasks.settings import Scored, SequenceTask
from xorjax.tasks.source import TaskSource, find_task


class TransformerBuilder(SequenceBuilder):
    model_config = TransformerConfig
    part_kinds = PART_KINDS
    reads_values = True

    def __init__(self, family: Family, settings: Settings) -> None:
        super().__init__(family, settings)
        # Where a logit bias has an option such as `window`, that key is the bias's all through the study.
        in_use, replaced = _yielded(self.named_parts("model")), _yielded(self.replaced_parts("model"))
        self._yielded = in_use | replaced
        self.classes = {**self.classes, "model": any_of([self.classes["model"]], without=replaced - in_use)}

    def parts_of(self, section: str, values: Mapping[str, Any]) -> list[Part]:
        # The config takes any name as a logit bias, since a function's is stored there. So it is checked here.
        if values.get("logit_bias", "none") != "none":
            self.parts.find(PART_KINDS["logit_bias"], values["logit_bias"])
        return super().parts_of(section, values)

    def train_defaults(self, model: Mapping[str, Any], train: Mapping[str, Any]) -> dict[str, Any]:
        if model.get("preset") is None:
            return {}
        sizes = {key: model[key] for key in ("preset", "d_model") if key in model} | {"heads": 1}
        recipe = paper_training(with_own_keys(TransformerConfig, sizes, "model").d_model, train.get("warmup", 4000))
        return recipe | {"warmup": fitted_warmup(4000, train.get("steps", SequenceTrain().steps))}

    def model_cell(self, source: TaskSource, task: Any, model: Mapping[str, Any], train: Any) -> TransformerCell:
        parts = self.parts_of("model", model)
        lacks = self._yielded - {name for part in parts for name in part.options}
        if model.get("positions") != "rope" and "rope" in self.settings.values("model.positions"):
            lacks |= {"rope_base"} - self._yielded
        defaults = {"logit_bias": "none"} | ({"kind": OWN_TASKS[source.name]} if isinstance(task, OwnTask) else {})
        values = defaults | {key: value for key, value in model.items() if key not in lacks}
        section = self.parts.configured(TransformerConfig, values, parts, "model")
        data = self.dataset(source, task, train, section.own.kind, section.own.readout == "first")
        cell = TransformerCell(
            self.family, task, section.named, train, data, config=section.own, lacks=frozenset(lacks)
        )
        return self._with_parts(cell, section) if parts else cell

    def _with_parts(self, cell: TransformerCell, section: Configured) -> TransformerCell:
        from xorjax.models.transformer.parts import check_attention, study_sizes

        for part in section.options:
            key, config = part.kind.key, cell.config
            if key == "attention":
                check_attention(part, config, has_bias=config.logit_bias != "none")
            checked = self.parts.checked(part, section, study_sizes(key, config, cell.data))
            config = config.model_copy(update={key: checked.bound})
            cell = dataclasses.replace(cell, config=config, model_parts=(*cell.model_parts, checked))
        if attention := cell.part("attention"):
            # A built-in attention is not probed, and may refuse this kind of model when it is called.
            with blaming(attention.part):
                _ = cell.tensors
        return cell


def _yielded(parts: Any) -> set[str]:
    options = {name for part in parts if part.kind.key == "logit_bias" for name in part.options}
    return options.intersection(yielding_keys(TransformerConfig))


def is_implied_by(settings: Settings) -> bool:
    return settings.has_own_data or bool(settings.values("model.preset"))


def key_owners() -> dict[str, list[type[Config]]]:
    def options(kind: str, name: str) -> list[type[Config]]:
        return [pkgutil.resolve_name(kind).find(name).config_class(Config)]

    return {
        "Transformers": [TransformerConfig, SequenceTrain, Scored],
        "generated tasks": [SequenceTask],
        f"the tasks {', '.join(OWN_TASKS)}": [OwnTask],
        "the task 'regression'": [RegressionTask],
        **{f"the task {task!r}": [find_task(task, Path()).config_class] for task in TASKS.built_in},
        "logit_bias = 'ascender'": options(PART_KINDS["logit_bias"], "ascender"),
        "optimiser = 'muon'": options(OPTIMISERS, "muon"),
    }
