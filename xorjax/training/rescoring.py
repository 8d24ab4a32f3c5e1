"""Measures a trained model again, by the same code that measured its run."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from xorjax.engine.group import Metrics
from xorjax.engine.precision import FULL
from xorjax.engine.workers import jitted
from xorjax.metrics.names import BITS
from xorjax.metrics.own_metrics import column_of
from xorjax.metrics.plug_in import measure
from xorjax.metrics.text_metrics import text_metrics
from xorjax.models.network import Network
from xorjax.plugins.binding import Bound
from xorjax.study.train_config import CURVE_EXAMPLES
from xorjax.tasks.encoding import Arrays, Buckets, Dataset, spread_sample
from xorjax.training.curves import sample_sizes, scores_of
from xorjax.training.diagnostics import diagnose
from xorjax.training.evaluation import Evaluation, by_column

_BRIEF_PRODUCTS = 10**8


@dataclasses.dataclass(frozen=True)
class Scorer:
    """All but the weights that decides a model's figures. Models with equal scorers share compiled code."""

    network: Network
    dataset: Dataset
    metric_parts: tuple[Bound, ...]
    beam: int
    diagnoses: bool


def rescored(
    network: Network,
    dataset: Dataset,
    metric_parts: tuple[Bound, ...],
    description: Mapping[str, Any],
    wanted: Collection[str],
    only_test: bool,
) -> dict[str, float]:
    """Gives those of the `wanted` columns of `runs.csv` that can be measured on this data."""
    train = description["train"]
    diagnoses = train["diagnostics"] and not only_test
    scorer = Scorer(dataclasses.replace(network, params=None), dataset, metric_parts, train["beam"], diagnoses)
    splits = {name: split for name, split in dataset.splits.items() if name != "train"}
    if only_test:
        splits, sample = {"test": splits["test"]}, None
    else:
        size = sample_sizes(dataset, train.get("curve_examples", CURVE_EXAMPLES), keeps_best=False)["train"]
        sample = spread_sample(dataset, "train", size)
    tokens = sum(bucket.tokens.size for split in splits.values() for bucket in split)
    products = tokens * scorer.beam * sum(tensor.size for tensor in network.params.values())
    is_brief = products < _BRIEF_PRODUCTS and network.is_plain and not metric_parts
    found = jax.device_get(
        jitted(_figures, 1, is_brief)(scorer, network.params, splits, sample, train["length_penalty"])
    )
    if dataset.origin.shown:
        of_text = text_metrics(dataset, description["task"]["settings"], wanted, found["answers"][None])
        found |= {name: values[0] for name, values in of_text.items()}
    if BITS in wanted:
        found[BITS] = found["nll"] * np.float32(dataset.tokens_per_character / math.log(2))
    return {name: float(found[name]) for name in wanted if name in found}


def measures_of(metric_parts: tuple[Bound, ...]) -> dict[str, Any]:
    return {column_of(bound.name): functools.partial(measure, bound, {}) for bound in metric_parts}


def _figures(scorer: Scorer, params: Any, splits: Buckets, sample: Arrays | None, length_penalty: Any) -> Metrics:
    network, scores = dataclasses.replace(scorer.network, params=params), scores_of(scorer.dataset)
    evaluation, measures = Evaluation(network, scorer.dataset, 1, False), measures_of(scorer.metric_parts)
    on_validation = [*scores.validation, *measures] if "validation" in splits else []
    with jax.default_matmul_precision(FULL):
        found = by_column(evaluation.final(splits, measures, scorer.beam, length_penalty), on_validation)
        # A regression's test has a `loss` too, but the column of that name is on training data.
        found.pop("loss", None)
        if sample is not None:
            found["loss"] = evaluation.of_split([sample], {})[scores.loss]
        return found | (diagnose(network, splits["test"], 1) if scorer.diagnoses else {})
