"""Evaluates one run's network on whole splits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.engine.group import Metrics
from xorjax.models.network import Network
from xorjax.tasks.answers import answers_shape
from xorjax.tasks.encoding import Arrays, Buckets, Dataset
from xorjax.tasks.ties import worse_way
from xorjax.training.mapping import for_each_example, of_like_buckets
from xorjax.training.number_scoring import number_summary, score_number
from xorjax.training.scoring import Measures, decode_example, score_example, summary

ExampleScores = dict[str, list[Metrics]]
"""For each bucket of each split, scores with the examples on their first axis."""


@dataclass(frozen=True)
class Evaluation:
    network: Network
    dataset: Dataset
    team: int
    one_by_one: bool
    """Whether to take one example at a time, as generated code does best."""

    def of_split(self, split: Sequence[Arrays], measures: Measures) -> Metrics:
        """Gives the metrics of training or validation data, where nothing is decoded."""
        buckets = [self._each(self._scorer(measures), bucket) for bucket in split]
        return self._summary(self._settled(buckets), measures)

    def final(self, splits: Buckets, measures: Measures, beam: int, length_penalty: Any) -> dict[str, Metrics]:
        """Gives each split's metrics, and the test's `answers` unless it is running text.

        On test data, the exact match and F1 of a sequence are those of the decoded output.
        """
        return self.summaries(*self.of_examples(splits, measures, beam, length_penalty), measures)

    def of_examples(
        self, splits: Buckets, measures: Measures, beam: int, length_penalty: Any
    ) -> tuple[ExampleScores, ExampleScores]:
        """Scores each example with its targets given, and each that is to be decoded without them."""
        form = self.dataset.layout.form
        scores = of_like_buckets(partial(self._each, self._scorer(measures, everywhere=form != "label")), splits)
        to_decode = sorted(splits.keys() - {"validation"}) if form == "sequence" else []
        return scores, {name: self._decoded(name, splits[name], beam, length_penalty) for name in to_decode}

    def summaries(self, scores: ExampleScores, decoded: ExampleScores, measures: Measures) -> dict[str, Metrics]:
        """Sums up what `of_examples` gives."""
        scores = {name: self._settled(buckets) for name, buckets in scores.items()}
        for name, buckets in decoded.items():
            scores[name] = [given | own for given, own in zip(scores[name], buckets, strict=True)]
        metrics = {name: self._summary(buckets, measures) for name, buckets in scores.items()}
        if kept := answers_shape(self.dataset)[0]:
            said = jnp.concatenate([self._stored(own["answers"]) for own in scores["test"]])
            metrics["test"]["answers"] = said[:kept]
        return metrics

    def _scorer(self, measures: Measures, everywhere: bool = False) -> Callable[[Arrays], Metrics]:
        if numbers := self.dataset.numbers:
            return partial(score_number, self.network, self.dataset, measures, numbers.scaling.output)
        return partial(score_example, self.network, dataset=self.dataset, measures=measures, everywhere=everywhere)

    def _settled(self, buckets: list[Metrics]) -> list[Metrics]:
        return buckets if self.dataset.numbers else worse_way(buckets)

    def _summary(self, buckets: Sequence[Metrics], measures: Measures) -> Metrics:
        numbers = self.dataset.numbers
        return number_summary(buckets, measures, numbers.scaling.output) if numbers else summary(buckets, measures)

    def _decoded(self, name: str, split: Sequence[Arrays], beam: int, length_penalty: Any) -> list[Metrics]:
        # Every bucket is decoded to the same length. A limit for each would leak the length of its answers.
        is_mixed_test = name == "test" and (self.dataset.origin.shown or len(split) > 1)
        length = self.dataset.longest if is_mixed_test else max(bucket.tokens.shape[1] for bucket in split)
        decode = partial(decode_example, self.network, length=length, beam=beam, length_penalty=length_penalty)
        return [self._each(decode, bucket, beam) for bucket in split]

    def _stored(self, answers: Array) -> Array:
        """Gives a bucket's answers the width that all of them are stored in."""
        if self.dataset.layout.form == "label":
            return answers.max(1, keepdims=True)
        return jnp.pad(answers, ((0, 0), (0, max(self.dataset.longest - answers.shape[1], 0))))

    def _each(self, function: Callable[[Arrays], Metrics], bucket: Arrays, beam: int = 1) -> Metrics:
        if self.one_by_one:
            return dict(jax.lax.map(function, bucket))
        return for_each_example(function, self.network, bucket, self.team, beam)


def by_column(splits: Mapping[str, Metrics], on_validation: Iterable[str]) -> Metrics:
    """Names each split's metrics as `runs.csv` does. Of those on validation data, it keeps only the named ones."""
    metrics = splits["test"] | {f"validation_{name}": splits["validation"][name] for name in on_validation}
    at_lengths = {split: own for split, own in splits.items() if split not in ("test", "validation")}
    return metrics | {f"{name}_{split}": value for split, own in at_lengths.items() for name, value in own.items()}
