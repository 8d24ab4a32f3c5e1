"""Trains and evaluates a group of cells on sequences. A family's subclass gives the network and its cost."""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import NDArray

from xorjax.core.runs import Runs, checkpoint_steps, make_runs
from xorjax.engine import accelerator
from xorjax.engine.group import Cost, Group, Metrics, Outputs, Params, Run, Tree
from xorjax.metrics.own_metrics import DIAGNOSTICS, column_of
from xorjax.metrics.plug_in import measure
from xorjax.metrics.text_metrics import text_metrics
from xorjax.models.network import Network
from xorjax.parts import noise
from xorjax.parts.optimisers import OPTIMISERS
from xorjax.parts.optimisers.contract import Trained, make_optimiser
from xorjax.plugins.binding import Bound, with_options
from xorjax.plugins.checking import numbers_of
from xorjax.study.sequence_cell import SequenceCell
from xorjax.study.train_config import CURVE_EXAMPLES, Stages
from xorjax.tasks.answers import answers_shape
from xorjax.tasks.curriculum import open_rows, stage_at
from xorjax.tasks.encoding import Buckets, Dataset
from xorjax.training.batches import Batch, batch_shapes, bucket_at, draw_batch, split_batch
from xorjax.training.curves import WATCHED_SPLITS, Scores, sample_sizes, samples, scores_of
from xorjax.training.diagnostics import diagnose_examples, summed_diagnostics
from xorjax.training.evaluation import Evaluation, ExampleScores, by_column
from xorjax.training.labels import targets_of, with_targets
from xorjax.training.mapping import slice_of, unsliced
from xorjax.training.number_scoring import squared_errors
from xorjax.training.scoring import Measures, logits_where_asked, token_losses

# A device's part of a step must outweigh adding up the gradients.
_SHARED_STEP_SECONDS = 1e-3
# XLA trains as many runs side by side as keep their activations in a core's cache.
_CACHED_ACTIVATIONS = 400_000
# How many kernels XLA makes of a step for a GPU: once, and for each layer.
_LAUNCHES, _LAUNCHES_OF_A_LAYER = 20, 65
_NUMBERS = ("learning_rate", "warmup", "beta1", "beta2", "epsilon", "length_penalty")

Variation = tuple[tuple[str, tuple[Any, ...]], ...]
"""The values that each switch has in a group. A rate has only True and False, for on and zero."""


def _switches(cell: SequenceCell) -> dict[str, Any]:
    """The traced settings that can turn code off."""
    names = ("schedule", "weight_decay", "clip_norm", "label_smoothing")
    return cell.masks | {name: getattr(cell.train, name) for name in names}


def variation_of(switches: Sequence[Mapping[str, Any]]) -> Variation:
    """Gathers the values of the switches, from those of each cell."""
    return tuple(
        (name, tuple(sorted({own[name] if isinstance(own[name], str) else bool(own[name]) for own in switches})))
        for name in switches[0]
    )


def as_numbers(variation: Variation, values: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each of a cell's named choices by its index, so that it can be traced."""
    return {**values, **{name: own.index(values[name]) for name, own in variation if isinstance(own[0], str)}}


def resolved(variation: Variation, settings: Tree) -> dict[str, Any]:
    """Replaces traced switches by Python values where all the cells agree, and each named choice by its flags."""
    known = dict(settings)
    for name, values in variation:
        if isinstance(values[0], str):
            known[name] = {value: len(values) == 1 or settings[name] == i for i, value in enumerate(values)}
        elif values == (False,):
            known[name] = 0.0 if settings[name].dtype != bool else False
        elif values == (True,) and settings[name].dtype == bool:
            known[name] = True
    return known


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceGroup(Group):
    module: Any
    dataset: Dataset
    """The first cell's."""
    labels_vary: bool
    """Whether the cells have different truth tables. Then each run brings its own targets."""
    variation: Variation
    batch_size: int
    curriculum: Stages
    curve_examples: int | str
    optimiser_part: Bound
    trained: Trained
    metric_parts: tuple[Bound, ...]
    diagnoses: bool
    beam: int

    @property
    def scores(self) -> Scores:
        return scores_of(self.dataset)

    @property
    def curves(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.scores.curves

    @property
    def chosen_by(self) -> str:
        return self.scores.chosen_by

    @classmethod
    def covering(cls, cells: Sequence[SequenceCell]) -> Self:
        first, train, switches = cells[0], cells[0].train, [_switches(cell) for cell in cells]
        variation = variation_of(switches)
        shapes = dict(sorted(cls.shapes_for(first, variation).items()))
        size, optimiser = sum(math.prod(shape) for shape in shapes.values()), first.part("optimiser")
        curve_points, curve_spacing, curve_examples = first.watching
        return cls(
            steps=train.steps,
            shapes=tuple(shapes.items()),
            all_train=all(cell.num_params == size for cell in cells),
            average_last=train.average_last,
            keeps_best=train.checkpoint == "best",
            curve_points=curve_points,
            curve_spacing=curve_spacing,
            buckets=len(first.data.splits["train"]),
            module=first.module,
            dataset=first.data,
            labels_vary=any(cell.data != first.data for cell in cells),
            variation=variation,
            batch_size=first.batch_size,
            curriculum=first.curriculum,
            curve_examples=curve_examples,
            optimiser_part=optimiser.bound if optimiser else with_options(OPTIMISERS.find(train.optimiser), {}),
            trained=first.trained(shapes),
            metric_parts=tuple(checked.bound for checked in first.train_parts if checked.key == "metric"),
            diagnoses=train.diagnostics,
            beam=train.beam,
        )

    @classmethod
    def shapes_for(cls, cell: Any, variation: Variation) -> Mapping[str, tuple[int, ...]]:
        """The shape of every tensor that this cell's module asks for when the switches vary so."""
        return {name: tensor.shape for name, tensor in cell.tensors.items()}

    @abc.abstractmethod
    def network(self, params: Params, run: Run, batch: Batch | None = None) -> Network:
        """Gives one run's network: for training on a batch, or else for evaluation."""

    @abc.abstractmethod
    def activations_of_a_token(self, length: int) -> float:
        """About how many numbers training holds for each token of an example of this length."""

    def work_of_a_token(self, length: int) -> float:
        """About how many numbers training computes for each token, whether it holds them or not."""
        return self.activations_of_a_token(length)

    @property
    @abc.abstractmethod
    def evaluation_elements(self) -> int:
        """About how many numbers evaluation holds at once."""

    @property
    def depth(self) -> float:
        """About how many layers there are to compile."""
        return 2

    @property
    def cost(self) -> Cost:
        dataset, step_seconds, activations = self.dataset, 5e-9 * self.size, 1
        for rows, source, tokens, share in batch_shapes(dataset, self.batch_size):
            length = max(source, tokens)
            activations = max(activations, int(rows * length * self.activations_of_a_token(length)))
            step_seconds += share * rows * length * (2e-9 * self.work_of_a_token(length) + 8e-11 * self.size)
        # How many runs XLA trains in the time of one vector: 1 to 2 at width 8, and 16 at width 64. XLA gets better
        # with larger arrays, and a vector's weights and activations outgrow the cache.
        vector_runs = 0.5 + math.sqrt(self.size + activations / self.batch_size / 16) / 20
        # A step is a forward and a backward pass, and takes about three times as long as the first alone.
        forward_seconds = step_seconds / min(self.batch_size, dataset.count("train")) / 3
        seconds = self.steps * step_seconds + self._observed_examples * forward_seconds
        answers = math.prod(answers_shape(dataset))
        step_launches = int(_LAUNCHES + _LAUNCHES_OF_A_LAYER * self.depth)
        device_step_seconds = step_seconds / (1 if self.platform == "cpu" else accelerator.CORES)
        return Cost(
            seconds=seconds,
            vector_seconds=seconds * vector_runs,
            evaluation_seconds=self._evaluated_examples * forward_seconds,
            launches=self.steps * step_launches + self._passes(self._observed_examples) * step_launches // 3,
            evaluation_launches=self._evaluated_passes * step_launches // 3,
            max_slices=max(dataset.count(split) for split in dataset.splits.keys() - {"train"}),
            compile_seconds=(2 + 2 * self.depth) * (1 + self.buckets) / 2,
            working_bytes=4 * (2 * max(activations // self.team, self.evaluation_elements) + 8 * self.size),
            param_bytes=4 * (self.size + answers // 4),
            cpu_lanes=max(1, min(16, _CACHED_ACTIVATIONS // activations)),
            max_team=min(self.batch_size, int(device_step_seconds / _SHARED_STEP_SECONDS)),
            shared_bytes=sum(array.nbytes for array in jax.tree.leaves(dataset.splits)),
        )

    @property
    def _observed_examples(self) -> int:
        """How many examples all the points of the usual curves read."""
        sizes = sample_sizes(self.dataset, CURVE_EXAMPLES, self.keeps_best)
        return len(checkpoint_steps(self.steps)) * sum(sizes.values())

    @property
    def _evaluated_examples(self) -> int:
        """About how many forward passes the evaluation is worth. Decoding and diagnostics count as several."""
        dataset = self.dataset
        tested = sum(dataset.count(split) for split in dataset.splits.keys() - {"train", "validation"})
        passes = 1 + 3 * self.diagnoses + 3 * self.beam * (dataset.layout.form == "sequence")
        return dataset.count("validation") + passes * tested

    def _passes(self, examples: int) -> int:
        """About how many batches of evaluation these examples make."""
        elements = examples * self.dataset.longest * self.activations_of_a_token(self.dataset.longest)
        return math.ceil(elements / max(self.depth, 1) / self.evaluation_elements)

    @property
    def _evaluated_passes(self) -> int:
        """About how many forward passes the evaluation makes one after another. Decoding makes one for each token."""
        is_decoded = self.dataset.layout.form == "sequence"
        decoding = self._passes(self.beam * self.dataset.count("test")) * self.dataset.longest * is_decoded
        return self._passes(self._evaluated_examples) + decoding

    def data(self) -> Tree:
        return self._arrays_of(self.dataset)

    def _arrays_of(self, dataset: Dataset) -> Tree:
        stages = self.curriculum
        return {
            "splits": dataset.splits,
            "curves": samples(dataset, sample_sizes(dataset, self.curve_examples, self.keeps_best)),
            "open_rows": [open_rows(lengths, stages) for lengths in dataset.train_lengths] if stages else [],
        }

    def _own_data(self, run: Run, data: Tree) -> Tree:
        return with_targets(data, run.settings["targets"]) if self.labels_vary else data

    def settings(self, cell: SequenceCell) -> Tree:
        values = _switches(cell) | {name: float(getattr(cell.train, name)) for name in _NUMBERS}
        options = {"model": numbers_of(cell.model_parts), "train": numbers_of(cell.train_parts)}
        targets = {"targets": targets_of(self._arrays_of(cell.data))} if self.labels_vary else {}
        return as_numbers(self.variation, values) | options | targets

    def optimiser(self, run: Run) -> optax.GradientTransformation:
        settings = resolved(self.variation, run.settings)
        return make_optimiser(self.optimiser_part, settings, settings["train"], self.trained)

    def bucket(self, step: Array) -> Array:
        return bucket_at(self.dataset, self.batch_size, step, self.curriculum)

    def batch(self, step: Array, run: Run, data: Tree, bucket: int = 0) -> Batch:
        train, stream = self._own_data(run, data)["splits"]["train"][bucket], noise.substream(run.seed, step)
        allowed = None
        if self.curriculum:
            stage = stage_at(self.curriculum, step)
            allowed = jax.tree.map(lambda array: jnp.asarray(array)[stage], data["open_rows"][bucket])
        return draw_batch(train, self.batch_size, self.dataset.window, self.team, stream, allowed)

    def pieces(self, batch: Batch) -> Batch | None:
        return split_batch(batch, len(batch.examples[1])) if self.in_lanes else None

    @property
    def evaluates_in_lanes(self) -> bool:
        # Decoding and the diagnostics sort, which generated code cannot.
        return not self.diagnoses and self.dataset.layout.form != "sequence"

    @property
    def is_timed(self) -> bool:
        return self.diagnoses

    def for_training(self) -> Self:
        return dataclasses.replace(self, diagnoses=False, metric_parts=(), beam=1, slices=1)

    def loss(self, params: Params, batch: Batch, run: Run) -> Array:
        network = self.network(params, run, batch)
        logits, targets = logits_where_asked(network, batch.examples, self.dataset)
        if self.dataset.numbers:
            return squared_errors(logits, targets).sum() / batch.asked
        logits = logits.reshape(targets.size, -1)
        smoothing = resolved(self.variation, run.settings)["label_smoothing"]
        losses = token_losses(logits, targets.ravel(), network.output_ids, smoothing, self.dataset.rare_id)
        return losses.sum() / batch.asked

    def monitor(self, params: Params, run: Run, data: Tree) -> Metrics:
        train, validation = self._on_samples(params, run, data, WATCHED_SPLITS, {})
        scores, trained = self.scores, jnp.where(run.trains, self.join(params), 0)
        point = {"loss": train[scores.loss], f"train_{scores.train}": train[scores.train]}
        point |= {f"validation_{name}": validation[name] for name in scores.validation}
        return point | {"weight_norm": jnp.linalg.norm(trained)}

    @property
    def watched(self) -> tuple[str, ...]:
        return tuple(f"validation_{column_of(own.name)}" for own in self.metric_parts)

    def watch(self, params: Params, run: Run, data: Tree) -> Metrics:
        (validation,) = self._on_samples(params, run, data, ["validation"], self._measures(run))
        return {f"validation_{name}": value for name, value in validation.items()}

    def _on_samples(
        self, params: Params, run: Run, data: Tree, splits: Sequence[str], measures: Measures
    ) -> list[Metrics]:
        """Gives the metrics of each of these splits, on the examples that the curves take from it."""
        evaluation = self._evaluation(params, run)
        data = self._own_data(run, data)
        taken = data["curves"]
        if "both" not in taken:
            each_split = ([taken[name]] if name in taken else data["splits"][name] for name in splits)
            return [evaluation.of_split(split, measures) for split in each_split]
        wanted = jax.tree.map(lambda array: array[-len(splits) :], taken["both"])
        found = jax.lax.map(lambda sample: evaluation.of_split([sample], measures), wanted)
        return [{name: values[i] for name, values in found.items()} for i in range(len(splits))]

    def _measures(self, run: Run) -> Measures:
        return {column_of(own.name): partial(measure, own, run.settings["train"]) for own in self.metric_parts}

    def evaluate(self, params: Params, run: Run, data: Tree) -> Metrics:
        return self._summaries(params, run, self._of_examples(params, run, self._evaluated_splits(run, data)))

    def evaluate_slice(self, params: Params, run: Run, data: Tree, index: Array) -> Tree:
        splits = self._evaluated_splits(run, data)
        sliced = {name: tuple(slice_of(bucket, index, self.slices) for bucket in splits[name]) for name in splits}
        return self._of_examples(params, run, sliced)

    def join_slices(self, params: Params, run: Run, data: Tree, slices: Tree) -> Metrics:
        splits = data["splits"]
        found = [{name: unsliced(stacked, splits[name]) for name, stacked in kind.items()} for kind in slices]
        return self._summaries(params, run, found)

    @property
    def _on_validation(self) -> list[str]:
        """The final metrics on validation data. The best checkpoint's usual ones are in the curves already."""
        usual = () if self.keeps_best else self.scores.validation
        return [*usual, *(column_of(own.name) for own in self.metric_parts)]

    def _evaluated_splits(self, run: Run, data: Tree) -> Buckets:
        left_out = {"train"} if self._on_validation else {"train", "validation"}
        return {name: split for name, split in self._own_data(run, data)["splits"].items() if name not in left_out}

    def _evaluation(self, params: Params, run: Run) -> Evaluation:
        return Evaluation(self.network(params, run), self.dataset, self.team, self.in_lanes)

    def _of_examples(self, params: Params, run: Run, splits: Buckets) -> list[ExampleScores]:
        """Gives each example's scores, those of its decoded answer, and its diagnostics."""
        evaluation = self._evaluation(params, run)
        scores = evaluation.of_examples(splits, self._measures(run), self.beam, run.settings["length_penalty"])
        diagnosed = ["test"] if self.diagnoses else []
        return [*scores, {name: diagnose_examples(evaluation.network, splits[name], self.team) for name in diagnosed}]

    def _summaries(self, params: Params, run: Run, found: list[ExampleScores]) -> Metrics:
        scores, decoded, diagnostics = found
        splits = self._evaluation(params, run).summaries(scores, decoded, self._measures(run))
        metrics = by_column(splits, self._on_validation)
        return metrics | (summed_diagnostics(diagnostics["test"]) if self.diagnoses else {})

    def records(self, cell: SequenceCell, seeds: NDArray[np.uint32], outputs: Outputs) -> Runs:
        params, diverged = self.own_params(cell, outputs)
        found = self._metrics(cell, outputs)
        metrics = {name: np.where(diverged, np.float32("nan"), values) for name, values in found.items()}
        extras: dict[str, Any] = {
            name: outputs.metrics[name] for name in ("answers", "reliability") if name in outputs.metrics
        }
        if small := cell.small_tensors:
            extras["bias_params"] = {name: outputs.params[:, self.spans[name]] for name in small}
        solved, score = cell.task.is_met_by(metrics[cell.task.metric]), -metrics[self.chosen_by]
        outcome = {"seed": seeds, "diverged": diverged, "solved": solved, "score": score}
        # Checkpoints were observed too, and may lie between the points that were asked for.
        is_shown = np.isin(self.points, cell.curve_steps)
        curves = outputs.curves | {name: outputs.curves[name][:, is_shown] for name in cell.curve_names}
        in_order = {name: curves[name] for name in (*cell.curve_names, *curves)}
        return make_runs(outcome | {"metrics": metrics, "curves": in_order, "params": params} | extras)

    def _metrics(self, cell: SequenceCell, outputs: Outputs) -> dict[str, Any]:
        """Gathers the figures from the device, from the curves and from the host, in the order of `runs.csv`."""
        curves = outputs.curves
        found: dict[str, Any] = {**outputs.metrics, "loss": curves["loss"][:, -1]}
        if self.dataset.origin.shown:
            found |= text_metrics(cell.data, dict(cell.task), cell.task.metrics, found["answers"])
        found |= cell.derived_metrics(found)
        validation = (f"validation_{name}" for name in self.scores.validation)
        names = ["loss", *cell.task.metrics, *validation, *cell.directions]
        if self.keeps_best:
            is_checkpoint = np.isin(self.points, checkpoint_steps(self.steps))
            best = np.nan_to_num(np.where(is_checkpoint, curves[self.chosen_by], np.nan), nan=np.inf).argmin(1)
            found |= {name: curves[name][np.arange(len(best)), best] for name in names if name in curves}
            found["best_step"] = self.points[best].astype(np.float32)
        return {name: found[name] for name in (*names, *DIAGNOSTICS, "best_step") if name in found}
