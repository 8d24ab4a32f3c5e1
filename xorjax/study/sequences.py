"""Builds the cells of a study on sequences, and makes each of its data sets once."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from xorjax.core.config import Config, yielding_keys
from xorjax.core.errors import InputError
from xorjax.metrics.own_metrics import check_names, directions_of
from xorjax.plugins.finding import Part
from xorjax.plugins.locator import Record, record_of
from xorjax.study.builder import CellBuilder, Settings
from xorjax.study.choice import any_of
from xorjax.study.parts import Configured, StudyParts, is_tracked, with_own_keys
from xorjax.study.regression import FOR_TOKENS, check_training
from xorjax.study.sequence_cell import SequenceCell
from xorjax.study.spec import TASK, Family
from xorjax.study.stated import check_stated, with_optax_names
from xorjax.study.train_config import METRICS, OPTIMISERS, SequenceTrain
from xorjax.tasks.bleu import check_bleu
from xorjax.tasks.curriculum import check_curriculum
from xorjax.tasks.encoding import Dataset, encode
from xorjax.tasks.files.regression import binned, scaled_as
from xorjax.tasks.files.settings import RegressionTask
from xorjax.tasks.lengths import scored_spans
from xorjax.tasks.settings import SCORING, SequenceTask
from xorjax.tasks.source import TaskSource, files_read, find_task


class SequenceBuilder(CellBuilder):
    """Knows the tasks and the training. A family's subclass adds the model."""

    model_config: type[Config]
    part_kinds: ClassVar[Mapping[str, str]]
    """For each key of `[model]` that holds a part, where that `PartKind` lies."""
    reads_values: ClassVar[bool] = False
    """Whether its models take numeric inputs beside token ids."""

    def __init__(self, family: Family, settings: Settings) -> None:
        super().__init__(family, settings)
        self.parts = StudyParts(settings)
        tasks = [self._task(name).config_class for name in settings.values(TASK) or [SequenceTask().name]]
        self.classes = {
            # The last class decides what a key holds, and only a regression's `input` may be a list.
            "task": any_of(sorted(tasks, key=lambda cls: cls is RegressionTask)),
            "model": self._with_every_option(self.model_config, "model"),
            "train": self._with_every_option(SequenceTrain, "train"),
        }
        self.yielding = {f"model.{key}" for key in yielding_keys(self.model_config)}
        self.yielding |= {f"train.{key}" for key in yielding_keys(SequenceTrain)}

    @abc.abstractmethod
    def model_cell(self, source: TaskSource, task: Any, model: Mapping[str, Any], train: Any) -> SequenceCell:
        """Builds a cell with its model's parts checked."""

    def train_defaults(self, model: Mapping[str, Any], train: Mapping[str, Any]) -> dict[str, Any]:
        """The values of `[train]` that this model brings with it."""
        return {}

    def cell(self, task: Mapping[str, Any], model: Mapping[str, Any], train: Mapping[str, Any]) -> SequenceCell:
        source = self._task(task.get("name", SequenceTask().name))
        unused = FOR_TOKENS if source.config_class is RegressionTask else ()
        defaults = {key: value for key, value in self.train_defaults(model, train).items() if key not in unused}
        train = defaults | dict(train)
        parts = self.parts_of("train", train)
        training = self.parts.configured(SequenceTrain, with_optax_names(train, parts), parts, "train")
        if unused:
            check_training(training.own)
        task_config = self._task_config(source, task, training.named)
        check_names(training.named, task_config, self.classes.values())
        cell = self.model_cell(source, task_config, model, training.named)
        checked = tuple(self._checked(part, training, cell) for part in training.options)
        cell = dataclasses.replace(cell, train_parts=checked, files=self._files(source, task_config))
        check_curriculum(cell.curriculum, cell.data)
        check_bleu(cell.task, cell.data.origin)
        return cell

    def check(self, cells: Sequence[SequenceCell]) -> None:
        check_stated(cells)

    def replaced_keys(self) -> Iterator[str]:
        # A plug-in may have been replaced because its file is gone.
        for name in self.settings.replaced(TASK):
            with suppress(InputError):
                yield from (f"task.{key}" for key in self._task(name).config_class.model_fields)
        for section in ("model", "train"):
            yield from (f"{section}.{name}" for part in self.replaced_parts(section) for name in part.options)

    def replaced_parts(self, section: str) -> Iterator[Part]:
        for key in self._part_kinds(section):
            for value in self.settings.replaced(f"{section}.{key}"):
                with suppress(InputError):
                    yield from self.parts_of(section, {key: value})

    def named_parts(self, section: str) -> Iterator[Part]:
        """Finds the parts of all the study's cells."""
        for key in self._part_kinds(section):
            for value in self.settings.values(f"{section}.{key}"):
                yield from self.parts_of(section, {key: value})

    def parts_of(self, section: str, values: Mapping[str, Any]) -> list[Part]:
        """Finds the parts that these values name, apart from the plain ones, of which there is nothing to record."""
        parts = []
        for key, kind in self._part_kinds(section).items():
            value = values.get(key)
            if kind == METRICS:
                parts += [self.parts.find(kind, name) for name in (value if isinstance(value, Mapping) else ())]
            elif is_tracked(value):
                parts.append(self.parts.find(kind, value))
        return parts

    def dataset(self, source: TaskSource, task: Any, train: SequenceTrain, layout: str, mark_first: bool) -> Dataset:
        examples, once = (source, repr(task.model_dump(exclude=SCORING))), self.settings.once
        # A step reads one bucket.
        buckets = 1 if train.batch_size == "full" else task.buckets
        try:
            corpus = once(examples, lambda: source.make(task))
            if corpus.window and train.batch_size == "full":
                raise InputError('batch_size = "full" does not apply to running text, whose windows start anywhere')
            if corpus.numbers and not self.reads_values:
                corpus = once((examples, "binned"), partial(binned, corpus))
            key = examples, corpus.numbers, layout, mark_first, buckets
            ids, scaling = self.settings.encoding or (None, None)
            return once(key, lambda: encode(scaled_as(corpus, scaling), layout, mark_first, buckets, ids))
        except InputError as error:
            task_name = f"task {source.name!r}"
            raise InputError(str(error) if task_name in str(error) else f"{task_name}: {error}") from None

    def _files(self, source: TaskSource, task: Any) -> dict[str, Record]:
        paths = files_read(source, task, self.settings.folder)
        return {name: self.settings.once(path, partial(record_of, path)) for name, path in paths.items()}

    def _part_kinds(self, section: str) -> Mapping[str, str]:
        return self.part_kinds if section == "model" else {"optimiser": OPTIMISERS, "metrics": METRICS}

    def _with_every_option(self, base: type[Config], section: str) -> type[Config]:
        return any_of([base, *(self.parts.config_class(base, [part]) for part in self.named_parts(section))])

    def _task(self, name: Any) -> TaskSource:
        return self.settings.once(("task", repr(name)), lambda: find_task(name, self.settings.folder))

    def _task_config(self, source: TaskSource, values: Mapping[str, Any], train: SequenceTrain) -> Any:
        directions = directions_of(train)

        def with_own_metrics() -> Any:
            base: Any = source.config_class
            cls: Any = type(base.__name__, (base,), {})
            cls._plug_in_metrics = directions
            return cls

        cls = self.settings.once((source, *directions.items()), with_own_metrics) if directions else source.config_class
        unjudged = {"threshold": None} if str(values.get("metric")) in directions else {}
        return with_own_keys(cls, {**unjudged, **values, "name": source.name}, "task")

    def _checked(self, part: Part, training: Configured, cell: SequenceCell) -> Any:
        if part.kind.key == "metric":
            from xorjax.metrics.plug_in import Sizes

            outputs = None if cell.data.numbers else len(cell.data.layout.output_ids)
            return self.parts.checked(part, training, Sizes(outputs, scored_spans(cell.data)))
        if training.own.no_decay and part.takes("weight_decay") and not part.takes("mask"):
            raise InputError(f"{part} applies weight_decay itself, so with no_decay it must also take `mask`")
        return self.parts.checked(part, training, cell.trained({name: t.shape for name, t in cell.tensors.items()}))
