"""Trains and evaluates a group of cells on sequences. A family's subclass gives the network and its cost."""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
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
from xorjax.metrics.metric import Metric
from xorjax.models.network import Network
from xorjax.parts import noise
from xorjax.parts.optimisers import OPTIMISERS, Trained, make_optimiser
from xorjax.plugins.binding import Bound, numbers_of, with_options
from xorjax.study.sequences import SequenceSpec, curve_names, trained_tensors
from xorjax.study.spec import part_of
from xorjax.study.train_config import CURVE_EXAMPLES
from xorjax.tasks.answers import answers_shape
from xorjax.tasks.curriculum import Stages, open_rows, stage_at
from xorjax.tasks.encoding import Buckets, Dataset
from xorjax.training.batches import Batch, batch_shapes, bucket_at, draw_batch, split_batch
from xorjax.training.curves import WATCHED_SPLITS, sample_sizes, samples
from xorjax.training.evaluation import Evaluation, Scoring, final_metrics, logits_where_asked
from xorjax.training.labels import targets_of, with_targets
from xorjax.training.mapping import slice_of, unsliced

# A device's part of a step must outweigh adding up the gradients.
_SHARED_STEP_SECONDS = 1e-3
# XLA trains as many runs side by side as keep their activations in a core's cache.
_CACHED_ACTIVATIONS = 400_000
# How many kernels XLA makes of a step for a GPU: once, and for each layer.
_LAUNCHES, _LAUNCHES_OF_A_LAYER = 20, 65
_NUMBERS = ("learning_rate", "warmup", "beta1", "beta2", "epsilon", "length_penalty")

Variation = tuple[tuple[str, tuple[Any, ...]], ...]
"""The values that each switch has in a group. A rate has only True and False, for on and zero."""


def _switches(cell: SequenceSpec) -> dict[str, Any]:
    """The traced settings that can turn code off."""
    names = ("schedule", "weight_decay", "clip_norm", "label_smoothing")
    return cell.architecture.masks | {name: getattr(cell.train, name) for name in names}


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


def _final_scoring(cell: SequenceSpec) -> Scoring:
    """Leaves out the best checkpoint's usual scores on validation data, which are in the curves already."""
    scoring, known = Scoring.of(cell), cell.data.kind.curves if cell.train.checkpoint == "best" else ()
    return dataclasses.replace(scoring, metrics=tuple(metric for metric in scoring.metrics if metric not in known))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceGroup(Group):
    module: Any
    scoring: Scoring
    """With the first cell's data."""
    labels_vary: bool
    """Whether the cells have different truth tables. Then each run brings its own targets."""
    variation: Variation
    batch_size: int
    curriculum: Stages
    curve_examples: int | str
    optimiser_part: Bound
    trained: Trained

    @property
    def dataset(self) -> Dataset:
        return self.scoring.dataset

    @property
    def curves(self) -> tuple[str, ...]:  # type: ignore[override]
        return *(metric.column for metric in self.scoring.kind.curves), "weight_norm"

    @property
    def chosen_by(self) -> str:
        return self.scoring.kind.curves[1].column

    @classmethod
    def covering(cls, cells: Sequence[SequenceSpec]) -> Self:
        first, train, switches = cells[0], cells[0].train, [_switches(cell) for cell in cells]
        variation = variation_of(switches)
        shapes = dict(sorted(cls.shapes_for(first, variation).items()))
        size, optimiser = sum(math.prod(shape) for shape in shapes.values()), part_of(first, "optimiser")
        dataset = first.data.dataset
        return cls(
            steps=train.steps,
            shapes=tuple(shapes.items()),
            all_train=all(cell.num_params == size for cell in cells),
            average_last=train.average_last,
            keeps_best=train.checkpoint == "best",
            curve_points=train.curve_points,
            curve_spacing=train.curve_spacing,
            buckets=len(dataset.splits["train"]),
            module=first.architecture.module,
            scoring=_final_scoring(first),
            labels_vary=any(cell.data.dataset != dataset for cell in cells),
            variation=variation,
            batch_size=dataset.count("train") if train.batch_size == "full" else train.batch_size,
            curriculum=train.curriculum,
            curve_examples=train.curve_examples,
            optimiser_part=optimiser.bound if optimiser else with_options(OPTIMISERS.find(train.optimiser), {}),
            trained=trained_tensors(first, shapes),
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
        passes = 1 + 3 * self.scoring.diagnoses + 3 * self.scoring.beam * dataset.layout.is_decoded
        return dataset.count("validation") + passes * tested

    def _passes(self, examples: int) -> int:
        """About how many batches of evaluation these examples make."""
        elements = examples * self.dataset.longest * self.activations_of_a_token(self.dataset.longest)
        return math.ceil(elements / max(self.depth, 1) / self.evaluation_elements)

    @property
    def _evaluated_passes(self) -> int:
        """About how many forward passes the evaluation makes one after another. Decoding makes one for each token."""
        is_decoded = self.dataset.layout.is_decoded
        decoding = self._passes(self.scoring.beam * self.dataset.count("test")) * self.dataset.longest * is_decoded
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

    def settings(self, cell: SequenceSpec) -> Tree:
        values = _switches(cell) | {name: float(getattr(cell.train, name)) for name in _NUMBERS}
        options = {"options": numbers_of(cell.parts)}
        targets = {"targets": targets_of(self._arrays_of(cell.data.dataset))} if self.labels_vary else {}
        return as_numbers(self.variation, values) | options | targets

    def optimiser(self, run: Run) -> optax.GradientTransformation:
        settings = resolved(self.variation, run.settings)
        return make_optimiser(
            self.optimiser_part, settings, self.optimiser_part.select(settings["options"]), self.trained
        )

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
        return not self.scoring.diagnoses and not self.dataset.layout.is_decoded

    @property
    def is_timed(self) -> bool:
        return self.scoring.diagnoses

    def for_training(self) -> Self:
        return dataclasses.replace(self, scoring=Scoring(self.dataset, self.scoring.kind), slices=1)

    def loss(self, params: Params, batch: Batch, run: Run) -> Array:
        network = self.network(params, run, batch)
        logits, targets = logits_where_asked(network, batch.examples, self.dataset)
        smoothing = resolved(self.variation, run.settings)["label_smoothing"]
        losses = self.scoring.kind.loss(logits.reshape(targets.size, -1), targets.ravel(), self.dataset, smoothing)
        return jnp.sum(losses) / batch.asked

    def monitor(self, params: Params, run: Run, data: Tree) -> Metrics:
        point = self._on_samples(params, run, data, WATCHED_SPLITS, self.scoring.kind.curves)
        return point | {"weight_norm": jnp.linalg.norm(jnp.where(run.trains, self.join(params), 0))}

    @property
    def _watched_metrics(self) -> list[Metric]:
        """The user's own metrics on validation data."""
        return [metric for metric in self.scoring.metrics if metric.split == "validation" and not metric.measure]

    @property
    def watched(self) -> tuple[str, ...]:
        return tuple(metric.column for metric in self._watched_metrics)

    def watch(self, params: Params, run: Run, data: Tree) -> Metrics:
        return self._on_samples(params, run, data, ["validation"], self._watched_metrics)

    def _on_samples(
        self, params: Params, run: Run, data: Tree, splits: Sequence[str], metrics: Sequence[Metric]
    ) -> Metrics:
        """Measures each metric on the examples that the curves take from its split."""
        evaluation, data = self._evaluation(params, run), self._own_data(run, data)
        taken = data["curves"]
        if "both" in taken:
            wanted = jax.tree.map(lambda array: array[-len(splits) :], taken["both"])
            found = jax.lax.map(lambda sample: evaluation.of_split([sample], metrics), wanted)
            return {metric.column: found[metric.column][splits.index(metric.split)] for metric in metrics}
        point: Metrics = {}
        for split in splits:
            buckets = [taken[split]] if split in taken else data["splits"][split]
            point |= evaluation.of_split(buckets, [metric for metric in metrics if metric.split == split])
        return point

    def evaluate(self, params: Params, run: Run, data: Tree) -> Metrics:
        return self._evaluation(params, run).final(self._evaluated_splits(run, data))

    def evaluate_slice(self, params: Params, run: Run, data: Tree, index: Array) -> Tree:
        splits = self._evaluated_splits(run, data)
        sliced = {name: tuple(slice_of(bucket, index, self.slices) for bucket in splits[name]) for name in splits}
        return self._evaluation(params, run).of_examples(sliced)

    def join_slices(self, params: Params, run: Run, data: Tree, slices: Tree) -> Metrics:
        splits = data["splits"]
        found = [{name: unsliced(stacked, splits[name]) for name, stacked in kind.items()} for kind in slices]
        return self._evaluation(params, run).summary(found)

    def _evaluated_splits(self, run: Run, data: Tree) -> Buckets:
        return self.scoring.of_splits(self._own_data(run, data)["splits"])

    def _evaluation(self, params: Params, run: Run) -> Evaluation:
        options, length_penalty = run.settings["options"], run.settings["length_penalty"]
        return Evaluation(self.scoring, self.network(params, run), options, length_penalty, self.team, self.in_lanes)

    def records(self, cell: SequenceSpec, seeds: NDArray[np.uint32], outputs: Outputs) -> Runs:
        params, diverged = self.own_params(cell, outputs)
        found = final_metrics(cell, outputs.metrics | self._from_curves(cell, outputs.curves))
        metrics = {name: np.where(diverged, np.float32("nan"), values) for name, values in found.items()}
        extras: dict[str, Any] = {
            name: outputs.metrics[name] for name in ("answers", "reliability") if name in outputs.metrics
        }
        # A logit bias's few numbers a head, such as ASCender's betas, stay with every run when its weights are let go.
        of_bias = [name for name in cell.tensors if ".self.bias." in name and part_of(cell, "logit_bias")]
        if small := [name for name in of_bias if cell.tensors[name].size <= cell.model.heads]:
            extras["bias_params"] = {name: outputs.params[:, self.spans[name]] for name in small}
        solved, score = cell.goal.is_met_by(metrics[cell.task.metric]), -metrics[self.chosen_by]
        outcome = {"seed": seeds, "diverged": diverged, "solved": solved, "score": score}

        # Checkpoints were observed too, and may lie between the points that were asked for.
        is_shown = np.isin(self.points, cell.train.curve_steps)
        curves = {name: outputs.curves[name][:, is_shown] for name in curve_names(cell)}
        curves |= {name: values for name, values in outputs.curves.items() if name not in curves}
        return make_runs(outcome | {"metrics": metrics, "curves": curves, "params": params} | extras)

    def _from_curves(self, cell: SequenceSpec, curves: Metrics) -> dict[str, Any]:
        """Gives the final scores that the curves hold: the loss, and any others at the best checkpoint."""
        if not self.keeps_best:
            return {"loss": curves["loss"][:, -1]}
        is_checkpoint = np.isin(self.points, checkpoint_steps(self.steps))
        best = np.nan_to_num(np.where(is_checkpoint, curves[self.chosen_by], np.nan), nan=np.inf).argmin(1)
        found = {name: curves[name][np.arange(len(best)), best] for name in cell.metrics if name in curves}
        return found | {"best_step": self.points[best].astype(np.float32)}
