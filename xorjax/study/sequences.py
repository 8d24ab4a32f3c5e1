"""A cell of a study on sequences, and what its runs' validation scores say about its goal."""

import dataclasses
import pkgutil
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.config import digest
from xorjax.core.runs import Runs
from xorjax.core.tensors import Tensor
from xorjax.metrics import SOLVED_STEP
from xorjax.metrics.metric import Metric
from xorjax.models.custom import CustomConfig
from xorjax.plugins.binding import shared_options
from xorjax.plugins.revisions import revised
from xorjax.study.spec import CellSpec, Goal, flat_settings, part_of
from xorjax.study.train_config import DIRECTIONS, SequenceTrain
from xorjax.tasks.describing import examples_key
from xorjax.tasks.encoding import Dataset, inputs_key
from xorjax.tasks.kind import DataSpec
from xorjax.tasks.settings import Scored

if TYPE_CHECKING:
    from xorjax.models.architecture import Architecture
    from xorjax.parts.optimisers import Trained

# These load JAX, which a study's first checks do not wait for.
_ARCHITECTURES = {
    "transformer": "xorjax.models.transformer.architecture:TransformerArchitecture",
    "custom": "xorjax.models.custom.architecture:CustomArchitecture",
}


@dataclasses.dataclass(frozen=True)
class SequenceSpec(CellSpec):
    task: Scored
    model: Any
    train: SequenceTrain
    data: DataSpec

    @property
    def family(self) -> str:
        return "custom" if isinstance(self.model, CustomConfig) else "transformer"

    @cached_property
    def architecture(self) -> "Architecture":
        """Its model without the weights. The model's parts must have their code."""
        parts = tuple(part for part in self.parts if part.section == "model" and part.bound)
        architecture: Architecture = pkgutil.resolve_name(_ARCHITECTURES[self.family])(self.model, parts, self.data)
        return architecture

    @cached_property
    def id(self) -> str:
        parts = (part.name for part in self.parts if part.is_built_in)
        metrics = (metric.name for metric in self._test_metrics)
        return sequence_id(self, self.data.digest, revised(self.family, self.data.kind.name, *parts, *metrics))

    @property
    def static_key(self) -> Hashable:
        # An optimiser of the user's may treat the tensors as a whole, so it must not see those of other cells.
        optimiser = part_of(self, "optimiser")
        tensors = tuple(self.tensors) if optimiser and not optimiser.is_built_in else ()
        parts = tuple(part.bound for part in self.parts if part.section == "train")
        train = self.train.static_values(), self.task.metric if self.train.stop_when_solved else None
        return inputs_key(self.data.dataset), self.architecture.module, train, parts, tensors

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.architecture.tensors

    @property
    def _test_metrics(self) -> Sequence[Metric]:
        return self.data.kind.metrics or self.task.metrics

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        tests = ["test", *self.task.further_tests]
        loss, *watched = self.data.kind.curves
        metrics = [loss, *(metric.on(split) for split in tests for metric in self._test_metrics)]
        metrics += [metric for metric in watched if metric.split == "validation"]
        metrics += [metric.on(split) for metric in plug_in_metrics(self.train) for split in (*tests, "validation")]
        return {metric.column: metric for metric in metrics}

    @cached_property
    def goal(self) -> Goal:
        metric, threshold, dataset = self.metrics[self.task.metric], self.task.threshold, self.data.dataset
        return Goal(
            examples=(examples_key(self.task, dataset), *_scoring_settings(self.task)),
            metric=metric,
            threshold=threshold,
            text="" if threshold is None else f"{metric.column} {'<=' if metric.direction < 0 else '>='} {threshold:g}",
            chosen_by=self.data.kind.curves[1].column,
            validation_size=dataset.held_out_targets,
        )


def sequence_id(spec: SequenceSpec, data_digest: str, revisions: Mapping[str, int]) -> str:
    """Digests a cell. A plug-in enters by what it computes, and not by its name, since its file may move."""
    sections = {section: flat_settings(spec, section, exclude_defaults=True) for section in ("model", "train")}
    digests = {part.name: part.bound.digest for part in spec.parts if part.key == "mixer"}
    shared = shared_options(spec.parts)
    for part in (part for part in spec.parts if not part.is_built_in):
        settings = sections[part.section]
        if part.key == "metrics":
            settings[f"metric {metric_name(part.name)}"] = [part.bound.digest, settings["metrics"].pop(part.name)]
        elif part.key == "mixer":
            settings["mixer"] = [digests.get(name, name) for name in spec.model.mixers]
        else:
            settings[part.key] = part.bound.digest
        # An option whose default differs from another part's is not among the settings.
        unshared = (item for item in part.options if (part.key, item[0]) not in shared)
        settings |= {part.bound.traced_name(name): value for name, value in unshared}
    return digest({"data": data_digest, "solved": _scoring_settings(spec.task), **sections, **revisions})


def _scoring_settings(task: Any) -> tuple[Any, ...]:
    return task.metric, task.threshold, *([task.bleu_tokeniser] if task.metric == "bleu" else [])


def metric_name(part_name: str) -> str:
    """Gives the column of a metric of the user's own, which is its function's name."""
    return part_name.rpartition(":")[2]


def plug_in_metrics(train: SequenceTrain) -> list[Metric]:
    """Lists the user's own metrics. They are taken to be per token, which is the cautious guess."""
    return [Metric(metric_name(name), DIRECTIONS[better], "token") for name, better in train.metrics]


def trained_tensors(spec: SequenceSpec, tensors: Mapping[str, Tensor]) -> "Trained":
    """Describes these tensors to the cell's optimiser."""
    from xorjax.parts.optimisers import Trained

    spared = (name for name, tensor in tensors.items() if not tensor.decays)
    roles = spec.architecture.tensor_roles({name: tensor.shape for name, tensor in tensors.items()})
    return Trained(steps=spec.train.steps, no_decay=(*spec.train.no_decay, *spared), **roles)


def curve_names(spec: SequenceSpec) -> list[str]:
    """Names a run's curves, in the order in which they are stored."""
    loss, *others = spec.data.kind.curves
    validation = sorted(metric.column for metric in others if metric.split == "validation")
    train = [metric.column for metric in others if metric.split == "train"]
    plug_ins = [metric.on("validation").column for metric in plug_in_metrics(spec.train)]
    return [loss.column, *validation, *train, "weight_norm", *plug_ins]


def validated_metrics(spec: SequenceSpec) -> dict[str, Metric]:
    """Finds the test metrics that follow from one on validation data, and gives that one for each.

    Nothing is decoded there, and it does not have the test lengths.
    """
    on_validation = [metric for metric in spec.metrics.values() if metric.split == "validation"]
    found = {}
    for metric in (metric for metric in spec.metrics.values() if metric.split == "test"):
        same = [other for other in on_validation if other.name == metric.name]
        unconverted = [other for other in on_validation if other.measure is metric.measure and not other.convert]
        if sources := same or (unconverted if metric.convert else []):
            found[metric.column] = sources[0]
    return found


def goal_on_validation(spec: Any, scores: Runs) -> NDArray[np.float32]:
    """Gives the goal's metric on validation data, from runs' metrics or curves. It must be a validated one."""
    metric = spec.goal.metric
    source = validated_metrics(spec)[metric.column]
    with np.errstate(over="ignore"):
        return np.asarray(as_goal_metric(metric, source, scores[source.column], spec.data.dataset))


def as_goal_metric(metric: Metric, source: Metric, values: Any, dataset: Dataset) -> Any:
    """Turns values of a metric on validation data into those of the goal's metric, which follows from it."""
    if source.name == metric.name or metric.convert is None:
        return values
    return metric.convert(values, dataset.units("validation"))


def solved_steps(spec: CellSpec, runs: Runs) -> NDArray[np.float64] | None:
    """Gives each run's first point at which the goal was met on validation data, or infinity.

    It is None where the curves do not tell.
    """
    if not isinstance(spec, SequenceSpec) or spec.goal.threshold is None or SOLVED_STEP in spec.metrics:
        return None
    if spec.goal.metric.column not in validated_metrics(spec):
        return None
    curve = goal_on_validation(spec, runs["curves"])
    # A metric of the user's own may be NaN all along.
    if np.isnan(curve).all(1).any():
        return None
    # The answers of a model whose weights are NaN are still some token, which may be the right one.
    is_met = spec.goal.is_met_by(curve) & np.isfinite(runs["curves"]["loss"])
    return np.where(is_met.any(1), spec.train.curve_steps[is_met.argmax(1)], np.inf)
