"""Scores one run's network on whole splits. Training, `Model.evaluate` and knock-outs all come here."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.core.solving import HALF_PRECISION_TIE_MARGIN, TIE_MARGIN
from xorjax.engine.group import Metrics
from xorjax.engine.precision import FULL
from xorjax.engine.workers import jitted
from xorjax.metrics import DIAGNOSTICS, plug_in
from xorjax.metrics.metric import Metric, Prediction
from xorjax.models.network import Network
from xorjax.plugins.binding import Bound, Numbers, numbers_of
from xorjax.study.sequences import SequenceSpec, metric_name
from xorjax.tasks.answers import answers_shape, text_scores
from xorjax.tasks.asked import asked_in
from xorjax.tasks.encoding import FIRST_TOKEN, PAD, Arrays, Buckets, Dataset, spread_sample
from xorjax.tasks.kind import TaskKind
from xorjax.training.curves import sample_sizes
from xorjax.training.decoding import decode
from xorjax.training.diagnostics import diagnose_examples, summed_diagnostics
from xorjax.training.mapping import for_each_example, joined, of_like_buckets

ExampleScores = dict[str, list[Metrics]]
"""For each bucket of each split, scores with the examples on their first axis."""
# Fewer products than this do not repay XLA's optimisations.
_BRIEF_PRODUCTS = 10**8


@dataclasses.dataclass(frozen=True)
class Scoring:
    """All but the model that decides a run's scores. Equal ones share compiled code."""

    dataset: Dataset
    kind: TaskKind
    metrics: tuple[Metric, ...] = ()
    """Those of the final scores that the device measures."""
    plug_ins: tuple[Bound, ...] = ()
    """The code of the user's own metrics."""
    beam: int = 1
    diagnoses: bool = False

    @classmethod
    def of(cls, spec: SequenceSpec) -> Self:
        plug_ins = tuple(part.bound for part in spec.parts if part.key == "metrics" and part.bound)
        names = [metric_name(bound.name) for bound in plug_ins]
        final = (metric for metric in spec.metrics.values() if metric.split != "train")
        metrics = tuple(metric for metric in final if metric.measure or metric.name in names)
        return cls(spec.data.dataset, spec.data.kind, metrics, plug_ins, spec.train.beam, spec.train.diagnostics)

    def of_splits(self, splits: Buckets) -> Buckets:
        """Keeps the splits that its metrics are measured on."""
        return {name: split for name, split in splits.items() if any(metric.split == name for metric in self.metrics)}


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A scoring of one network. JAX traces its methods."""

    scoring: Scoring
    network: Network
    options: Numbers
    """The traced options of the cell's parts."""
    length_penalty: Any
    team: int = 1
    one_by_one: bool = False
    """Whether to take one example at a time, as generated code does best."""

    def of_split(self, split: Sequence[Arrays], metrics: Sequence[Metric]) -> Metrics:
        """Measures these metrics on training or validation data, where nothing is decoded. It gives them by column."""
        buckets = [self._each(partial(self._scored, metrics, False), bucket) for bucket in split]
        return self._summary(_with_worse_ties(buckets), metrics)

    def final(self, splits: Buckets) -> Metrics:
        """Gives the scoring's metrics by column, with the test's `answers` and any diagnostics."""
        return self.summary(self.of_examples(splits))

    def of_examples(self, splits: Buckets) -> list[ExampleScores]:
        """Gives each example's scores with its targets fed back, those of its decoded answer, and its diagnostics."""
        scoring, layout = self.scoring, self.scoring.dataset.layout
        # Only training and validation data tell where answers of several tokens lie.
        scored = partial(self._scored, scoring.metrics, layout.form != "label")
        decoded = sorted(splits.keys() - {"validation"}) if layout.is_decoded else []
        diagnosed = ["test"] if scoring.diagnoses else []
        return [
            of_like_buckets(partial(self._each, scored), splits),
            {name: self._decoded(name, splits[name]) for name in decoded},
            {name: diagnose_examples(self.network, splits[name], self.team) for name in diagnosed},
        ]

    def summary(self, of_examples: Sequence[ExampleScores]) -> Metrics:
        """Sums up what `of_examples` gives."""
        scores, decoded, diagnostics = of_examples
        found: Metrics = {}
        for split, buckets in scores.items():
            buckets = _with_worse_ties(buckets)
            if split in decoded:
                buckets = [forced | free for forced, free in zip(buckets, decoded[split], strict=True)]
            found |= self._summary(buckets, [metric for metric in self.scoring.metrics if metric.split == split])
            rows, columns = answers_shape(self.scoring.dataset)
            if split == "test" and rows:
                found["answers"] = jnp.concatenate([_stored(bucket["answers"], columns) for bucket in buckets])[:rows]
        return found | (summed_diagnostics(diagnostics["test"]) if diagnostics else {})

    def _scored(self, metrics: Sequence[Metric], everywhere: bool, example: Arrays) -> Metrics:
        """Scores one example, once for each way of settling ties. With `everywhere`, no position is left out."""
        dataset, (source, tokens, targets) = self.scoring.dataset, map(jnp.asarray, example)
        if everywhere or not all(metric.measure for metric in metrics):
            logits = self.network.logits(source, tokens)
        else:
            (logits,), (targets,) = logits_where_asked(self.network, jax.tree.map(lambda x: x[None], example), dataset)

        # On a truth table, two lucky roundings solve the task. On other data, the wider margin of half precision
        # would only lower the scores of such a model against those of its rivals.
        is_coarse = dataset.table_inputs and self.network.uses_half_precision
        margin = HALF_PRECISION_TIE_MARGIN if is_coarse else TIE_MARGIN
        predictions = self.scoring.kind.score(logits, targets, tokens, dataset, margin)
        ways = [self._measured(prediction, metrics) for prediction in predictions]
        return {name: jnp.stack([way[name] for way in ways]) for name in ways[0]}

    def _decoded(self, name: str, split: Sequence[Arrays]) -> list[Metrics]:
        """Scores the network's own output on each example of a split."""
        scoring, dataset = self.scoring, self.scoring.dataset
        # Every bucket is decoded to the same length. A limit for each would leak the length of its answers.
        is_mixed_test = name == "test" and (dataset.origin.shown or len(split) > 1)
        length = dataset.longest if is_mixed_test else max(bucket.tokens.shape[1] for bucket in split)

        def scored(example: Arrays) -> Metrics:
            source, tokens, targets = map(jnp.asarray, example)
            prompt = jnp.where(jnp.arange(len(tokens)) <= (targets != PAD).argmax(), tokens, PAD)
            prompt, targets = (jnp.pad(x, (0, max(length - len(x), 0))) for x in (prompt, targets))
            predicted = decode(self.network, source, prompt, scoring.beam, self.length_penalty, targets)
            word_ids = range(FIRST_TOKEN, dataset.layout.output_ids.stop)
            prediction = Prediction(predicted, targets, targets != PAD, word_ids=word_ids)
            return self._measured(prediction, [metric for metric in scoring.metrics if metric.is_decoded])

        return [self._each(scored, bucket, scoring.beam) for bucket in split]

    def _measured(self, prediction: Prediction, metrics: Iterable[Metric]) -> Metrics:
        """Gives one example's answer, and its total and its weight in each metric."""
        plug_ins = {metric_name(bound.name): bound for bound in self.scoring.plug_ins}
        scores = {"answers": prediction.predicted, "right tokens": (prediction.predicted == prediction.expected).sum()}
        for name, measure in {metric.name: metric.measure for metric in metrics}.items():
            if measure:
                total, weight = measure(prediction)
            else:
                options = plug_ins[name].select(self.options)
                total, weight = plug_in.measure(plug_ins[name], options, prediction.plug_in_arguments)
            scores |= {f"{name} total": jnp.float32(total), f"{name} weight": jnp.float32(weight)}
        return scores

    def _summary(self, buckets: Sequence[Metrics], metrics: Iterable[Metric]) -> Metrics:
        found = {}
        for metric in metrics:
            pairs = [(bucket[f"{metric.name} total"], bucket[f"{metric.name} weight"]) for bucket in buckets]
            value, units = metric.reduce(*joined(pairs)), self.scoring.dataset.units(metric.split)
            found[metric.column] = metric.convert(value, units) if metric.convert else value
        return found

    def _each(self, function: Callable[[Arrays], Metrics], bucket: Arrays, beam: int = 1) -> Metrics:
        if self.one_by_one:
            return dict(jax.lax.map(function, bucket))
        return for_each_example(function, self.network, bucket, self.team, beam)


def logits_where_asked(network: Network, batch: Arrays, dataset: Dataset) -> tuple[Array, Array]:
    """Gives the logits and the targets of a batch, with most unasked positions left out."""
    source, tokens, targets = map(jnp.asarray, batch)
    if asked := asked_in(targets, dataset):
        return network.asked_logits(source, tokens, asked), asked.of(targets, axis=-1)
    return network.logits(source, tokens), targets


def final_metrics(spec: SequenceSpec, found: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the scores on the user's own text to those from the device, and puts all in the order of `runs.csv`.

    Each value has the runs on its first axis.
    """
    scores = {**found, **text_scores(spec.data.dataset, spec.task, spec.metrics.values(), found.get("answers"))}
    columns = (*spec.metrics, *(metric.name for metric in DIAGNOSTICS), "best_step")
    return {column: scores[column] for column in columns if column in scores}


def evaluate(spec: SequenceSpec, network: Network, only_test: bool = False) -> dict[str, float]:
    """Measures one trained network on a cell's data, outside any training."""
    scoring, dataset, sample = Scoring.of(spec), spec.data.dataset, None
    if only_test:
        metrics = tuple(metric for metric in scoring.metrics if metric.split == "test")
        scoring = dataclasses.replace(scoring, metrics=metrics, diagnoses=False)
    else:
        sample = spread_sample(dataset, "train", sample_sizes(dataset, spec.train.curve_examples, False)["train"])
    splits, options = scoring.of_splits(dataset.splits), numbers_of(part for part in spec.parts if part.bound)

    tokens = sum(bucket.tokens.size for split in splits.values() for bucket in split)
    products = tokens * scoring.beam * sum(tensor.size for tensor in network.params.values())
    is_brief = products < _BRIEF_PRODUCTS and network.is_plain and not scoring.plug_ins
    static = scoring, dataclasses.replace(network, params=None)
    found = jitted(_evaluated, 2, is_brief)(*static, network.params, options, spec.train.length_penalty, splits, sample)
    of_one_run = {name: value[None] for name, value in jax.device_get(found).items()}
    return {column: float(values[0]) for column, values in final_metrics(spec, of_one_run).items()}


def _evaluated(
    scoring: Scoring, network: Network, params: Any, options: Numbers, penalty: Any, splits: Buckets, sample: Any
) -> Metrics:
    evaluation = Evaluation(scoring, dataclasses.replace(network, params=params), options, penalty)
    with jax.default_matmul_precision(FULL):
        loss = {} if sample is None else evaluation.of_split([sample], scoring.kind.curves[:1])
        return evaluation.final(splits) | loss


def _with_worse_ties(buckets: Sequence[Metrics]) -> list[Metrics]:
    """Takes a split's scores of shape (examples, ways, ...), and keeps the way that gets fewer tokens right."""
    right = jnp.stack([bucket["right tokens"].sum(0) for bucket in buckets]).sum(0)
    is_last = right[-1] < right[0]
    return [{name: jnp.where(is_last, ways[:, -1], ways[:, 0]) for name, ways in b.items()} for b in buckets]


def _stored(answers: Array, columns: int) -> Array:
    """Gives a bucket's answers the width that all of them are stored in. One column holds the only asked position."""
    if columns == 1:
        return answers.sum(1, keepdims=True)
    return jnp.pad(answers, ((0, 0), (0, max(columns - answers.shape[1], 0))))
