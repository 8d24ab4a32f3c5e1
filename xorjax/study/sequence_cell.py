"""What the cells of every study on sequences share."""

import abc
import dataclasses
import math
from collections.abc import Collection, Hashable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from xorjax.core.config import digest
from xorjax.core.runs import Runs, columns_of, curve_steps, make_runs
from xorjax.metrics import own_metrics
from xorjax.metrics.names import BITS
from xorjax.plugins.revisions import revised
from xorjax.report import describing
from xorjax.report.units import unit_of
from xorjax.study import regression
from xorjax.study.spec import Cell
from xorjax.study.stated import OPTAX_NAMES
from xorjax.study.train_config import SequenceTrain, Stages
from xorjax.tasks import answers
from xorjax.tasks.bleu import bleu_signature
from xorjax.tasks.curriculum import curriculum_notes, lengths_reached
from xorjax.tasks.encoding import PAD, Dataset
from xorjax.tasks.files.settings import OwnTask
from xorjax.tasks.settings import SCORING, Scored
from xorjax.training import curves
from xorjax.training.labels import inputs_key

if TYPE_CHECKING:
    from xorjax.parts.optimisers.contract import Trained
    from xorjax.plugins.checking import Checked


@dataclasses.dataclass(frozen=True)
class SequenceCell(Cell):
    task: Scored
    train: SequenceTrain
    data: Dataset
    model_parts: tuple["Checked", ...] = ()
    """The model's plug-ins, and those of its built-in parts that have a revision."""
    train_parts: tuple["Checked", ...] = ()
    """The same for the optimiser and the metrics."""
    files: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    """Where each file of its data lay and what it held, by the name that the task has for it."""

    revision_key: ClassVar[str]

    @property
    @abc.abstractmethod
    def module(self) -> Any:
        """What trains this cell, and all that differ from it only in their masks and traced options."""

    @abc.abstractmethod
    def kind_of(self, name: str, shape: tuple[int, ...]) -> str:
        """Says which of the `TENSOR_KINDS` a tensor is."""

    @property
    def masks(self) -> dict[str, Any]:
        """The model's traced settings that can turn code off."""
        return {}

    @property
    def small_tensors(self) -> list[str]:
        """The tensors that stay with every run when the others are let go."""
        return []

    def trained(self, shapes: Mapping[str, tuple[int, ...]]) -> "Trained":
        """Describes these tensors to an optimiser."""
        from xorjax.parts.optimisers.contract import Trained

        kinds = tuple((name, self.kind_of(name, shape)) for name, shape in shapes.items())
        return Trained(self.train.steps, kinds, self.train.no_decay, tuple(shapes.values()))

    @property
    def parts(self) -> tuple["Checked", ...]:
        return self.model_parts + self.train_parts

    def part(self, key: str) -> "Checked | None":
        return next((checked for checked in self.parts if checked.key == key), None)

    @cached_property
    def id(self) -> str:
        built_in = (checked.part.name for checked in self.parts if checked.part.is_built_in)
        return self._id(self.data.digest, revised(self.revision_key, *built_in))

    def _id(self, data_digest: str, revisions: dict[str, int]) -> str:
        model = _identity(self.model, self.model_parts)
        train = _identity(self.train, self.train_parts)
        return digest({"data": data_digest, "solved": self.goal[1:], "model": model, "train": train} | revisions)

    @property
    def data_digest(self) -> str:
        return self.data.digest

    @property
    def static_key(self) -> Hashable:
        train = [(name, value) for name, value in self.train.static_values() if name in SequenceTrain.model_fields]
        # A plug-in may treat the tensors as a whole, so it must not see those that only other cells have.
        tensors = tuple(self.tensors) if self._own_optimiser else ()
        parts = tuple(checked.bound for checked in self.train_parts)
        return inputs_key(self.data), self.module, tuple(train), parts, tensors

    def _later_key(self, key: str) -> Any:
        """Gives one of the `LATER_KEYS`. It has its default where a plug-in's option has taken its name."""
        is_an_option = any(key in checked.options for checked in self.train_parts)
        return SequenceTrain.model_fields[key].default if is_an_option else getattr(self.train, key)

    @property
    def precision(self) -> str:
        return str(self._later_key("precision"))

    @property
    def curriculum(self) -> Stages:
        return tuple(self._later_key("curriculum"))

    @property
    def watching(self) -> tuple[int, str, int | str]:
        """The points of its curves, their spacing, and the examples that each is measured on."""
        return self._later_key("curve_points"), self._later_key("curve_spacing"), self._later_key("curve_examples")

    @property
    def curve_steps(self) -> NDArray[np.int64]:
        return curve_steps(self.train.steps, *self.watching[:2])

    @property
    def curve_names(self) -> list[str]:
        own = (f"validation_{name}" for name in own_metrics.directions_of(self.train))
        return [*curves.scores_of(self.data).curves, *own]

    @property
    def chosen_by(self) -> str:
        return curves.scores_of(self.data).chosen_by

    @property
    def batch_size(self) -> int:
        return self.data.count("train") if self.train.batch_size == "full" else self.train.batch_size

    @property
    def _own_optimiser(self) -> "Checked | None":
        optimiser = self.part("optimiser")
        return None if optimiser is None or optimiser.part.is_built_in else optimiser

    def for_tuning(self) -> Self:
        return dataclasses.replace(self, train=self.train.model_copy(update={"diagnostics": False}))

    @property
    def goal(self) -> tuple[Any, ...]:
        bleu = [getattr(self.task, "bleu_tokeniser", None)] if self.task.metric == "bleu" else []
        examples = self.task.model_dump(exclude=SCORING)
        if self.data.origin.number_columns:
            # Choices of numeric columns compete with each other, as long as they are scored on the same rows.
            examples["input"] = self.data.origin.truths
        return repr(examples), self.task.metric, self.task.threshold, *bleu

    @property
    def goal_text(self) -> str:
        task = self.task
        if task.threshold is None:
            return ""
        return f"{task.metric} {'<=' if task.lower_is_better else '>='} {task.threshold:g}"

    def solved_steps(self, runs: Runs) -> NDArray[np.float64] | None:
        return curves.solved_steps(self, runs)

    @property
    def validation_size(self) -> int:
        return 0 if self.data.table_inputs else self.data.validation_tokens

    def unit_of(self, metric: str) -> Hashable:
        return unit_of(self, metric)

    @cached_property
    def directions(self) -> dict[str, int]:
        own = own_metrics.directions_of(self.train)
        return {column: sign for name, sign in own.items() for column in own_metrics.columns_of(name, self.task)}

    @property
    def notes(self) -> list[str]:
        notes, train = list(self.data.origin.notes), self.train
        if train.warmup > train.steps:
            notes.append(
                f"warmup = {train.warmup:,} is longer than steps = {train.steps:,}, so the learning rate only reaches "
                f"{train.steps / train.warmup:.0%} of learning_rate and never follows its schedule. Lower warmup"
            )
        return [*notes, *curriculum_notes(self.curriculum, self.data, train.steps), *self._optimiser_notes()]

    def _optimiser_notes(self) -> Iterator[str]:
        """Finds where an optimiser plug-in's defaults differ from the study's, which could confound a comparison."""
        optimiser = self._own_optimiser
        for key, option in OPTAX_NAMES.items():
            if optimiser is None or optimiser.part.takes(key):
                continue
            part, ours, theirs = optimiser.part, getattr(self.train, key), optimiser.options.get(option)
            if theirs not in (None, ours) and theirs == part.options[option][1]:
                yield f"{part} keeps its own {option} = {theirs}, where {key} is {ours}. To match, set {key}"

    @property
    def checks(self) -> list[str]:
        return [checked.report for checked in self.parts if checked.report]

    @property
    def asked(self) -> list[str]:
        return describing.asked(self)

    @property
    def idle_keys(self) -> Collection[str]:
        return describing.idle_keys(self)

    @property
    def trained_lengths(self) -> tuple[int, int] | None:
        test_lengths = getattr(self.task, "test_lengths", ())
        if not (self.data.is_drawn_by_length or test_lengths):
            return None
        return int(self.used_lengths.min()), int(self.used_lengths.max())

    @property
    def used_lengths(self) -> NDArray[np.int64]:
        """The length of each training example that its curriculum ever allows."""
        lengths = np.concatenate(self.data.train_lengths)
        reached = lengths_reached(self.curriculum, self.train.steps)
        return lengths[lengths <= max(reached)] if reached else lengths

    @property
    def gives_classes(self) -> bool:
        return self.data.layout.form == "label" and not self.data.numbers

    def test_answers(self, run: Runs) -> dict[str, list[Any]]:
        said = columns_of(run).get("answers")
        if self.data.origin.shown or said is None or (said == answers.UNRECORDED).any():
            return {}
        return answers.answer_columns(self.data, said[0])

    @property
    def read_as(self) -> str:
        return self.data.origin.read_as

    @property
    def added_part(self) -> str:
        return "a plug-in" if any(not checked.part.is_built_in for checked in self.model_parts) else ""

    @property
    def screen_metrics(self) -> list[str]:
        metric, own = self.task.metric, own_metrics.directions_of(self.train)
        base = metric if metric in own else metric.partition("_at_")[0]
        at_lengths = [f"{base}_at_{length}" for length in getattr(self.task, "test_lengths", ())]
        usual = self.task.metrics if self.data.numbers else ["accuracy", "nll"]
        return [base, *(at_lengths or usual), *(name for name in own if name != base)]

    @property
    def description(self) -> dict[str, Any]:
        from xorjax.plugins.saved import part_description

        parts = {checked.key: part_description(checked) for checked in self.model_parts}
        data, origin = self.data, self.data.origin
        buckets = [bucket for split in data.splits.values() for bucket in split]
        layout = dataclasses.asdict(data.layout)
        task = {
            "name": self.task_name,
            "settings": self.task.model_dump(mode="json"),
            "digest": data.digest,
            "layout": {name: list(value) if isinstance(value, tuple) else value for name, value in layout.items()},
            "longest": data.longest,
            "longest_output": data.window or max(int((bucket.targets != PAD).sum(1).max()) for bucket in buckets),
            "input_column": origin.input_column,
            "window": data.window,
            "logit_bias": parts.pop("logit_bias", None),
            "num_params": self.num_params,
            "tokeniser": origin.tokeniser and dataclasses.asdict(origin.tokeniser),
            "table_inputs": data.table_inputs,
            "example": [[i for i in array[0].tolist() if i != PAD] for array in data.splits["test"][0][:2]],
        }
        task |= regression.description(data)
        metrics = [part_description(checked) for checked in self.train_parts if checked.key == "metric"]
        occasional = {"plug_ins": parts, "files": dict(self.files), "metrics": metrics}
        return super().description | {"task": task | {name: own for name, own in occasional.items() if own}}

    @property
    def plug_ins(self) -> dict[str, Any]:
        # A metric in a file can be found again, and its function would keep the model from being pickled.
        metrics = (checked for checked in self.train_parts if checked.key == "metric" and not checked.part.file)
        return {checked.key: checked.bound for checked in self.model_parts} | {
            f"metric {checked.part.name}": checked.bound for checked in metrics
        }

    @property
    def examples(self) -> Dataset:
        return self.data

    @property
    def contents(self) -> dict[str, str]:
        data = "the data" if getattr(self.task, "train_file", ()) else self.task_name
        layout = self.data.layout
        # Each digest follows one of the settings for which it holds, so that only like is compared with like.
        task = self.task.model_dump(exclude=SCORING)
        settings = digest(repr((task, layout.kind, layout.mark_first, self.train.batch_size == "full")))
        return {data: f"{settings} {self.data.digest}"} | {checked.part.name: checked.content for checked in self.parts}

    @property
    def provenance(self) -> dict[str, str]:
        if isinstance(self.task, OwnTask) and self.task.metric == "bleu":
            return {"bleu_signature": bleu_signature(self.task.bleu_tokeniser, self.task.lowercase)}
        return {}

    @cached_property
    def outdated(self) -> tuple[str, str] | None:
        former_id = self._id(self.data.former_digest, {})
        if self.data.former_digest != self.data.digest:
            return former_id, "xorjax 0.1.1 or earlier scored them, and counted an unknown target as a right answer"
        return None if former_id == self.id else (former_id, "a built-in part has changed")

    def derived_metrics(self, metrics: Any) -> dict[str, NDArray[np.float32]]:
        """The metrics that follow from each run's test NLL."""
        if BITS not in self.task.metrics:
            return {}
        return {BITS: metrics["nll"] * np.float32(self.data.tokens_per_character / math.log(2))}

    def may_rest_on_ties(self, runs: Runs) -> NDArray[np.bool_]:
        from xorjax.store.older_runs import may_rest_on_ties

        return may_rest_on_ties(self, runs)

    def up_to_date(self, runs: Runs) -> Runs:
        if set(self.curve_names).difference(runs.dtype["curves"].names or ()):
            runs = make_runs(columns_of(runs) | {"curves": curves.with_every_curve(runs["curves"], self.curve_names)})
        if "answers" not in (runs.dtype.names or ()) and all(shape := answers.answers_shape(self.data)):
            runs = answers.with_unrecorded_answers(runs, shape)
        if not (derived := self.derived_metrics(runs["metrics"])):
            return runs
        stored = columns_of(runs["metrics"]) | derived
        metrics = {name: stored[name] for name in ("loss", *self.task.metrics, *stored)}
        solved = self.task.is_met_by(metrics[self.task.metric])
        return make_runs(columns_of(runs) | {"metrics": metrics, "solved": solved})

    @property
    def run_bytes(self) -> int:
        return super().run_bytes + 4 * len(self.curve_names) * self.watching[0]


def _identity(config: Any, parts: tuple["Checked", ...]) -> dict[str, Any]:
    """Gives a section's share of a cell's id."""
    settings: dict[str, Any] = config.model_dump(exclude_defaults=True)
    # A plug-in's defaults are its author's to change, and its file may move.
    for checked in (checked for checked in parts if not checked.part.is_built_in):
        name, code = checked.part.name, checked.bound.digest
        settings |= checked.options
        if checked.key == "metric":
            settings[f"metric {own_metrics.column_of(name)}"] = [code, settings["metrics"].pop(name)]
        else:
            settings[checked.key] = code
    return settings
