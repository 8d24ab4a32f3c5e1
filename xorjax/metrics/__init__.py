"""The metrics by which runs are scored, and how one is recognised where its column's name is all there is.

docs/contributing.md says how to add one.
"""

import functools
import math
import re

from xorjax.metrics import numbers, tokens
from xorjax.metrics.metric import Metric

METRICS: dict[str, list[Metric]] = {
    "generated": [tokens.ACCURACY, tokens.EXACT_MATCH, tokens.TOKEN_F1, tokens.NLL, tokens.PERPLEXITY],
    "classification": [tokens.ACCURACY, tokens.MACRO_F1, tokens.NLL, tokens.PERPLEXITY],
    "pairs": [
        tokens.BLEU,
        tokens.EXACT_MATCH,
        tokens.ACCURACY,
        tokens.TOKEN_F1,
        tokens.NLL,
        tokens.PERPLEXITY,
        tokens.BITS_PER_CHARACTER,
    ],
    "text": [tokens.NLL, tokens.PERPLEXITY, tokens.ACCURACY, tokens.BITS_PER_CHARACTER],
    "regression": [numbers.RMSE, numbers.MAE, numbers.R2],
}
"""The test metrics of the generated tasks and of each task on own data, in the order of `runs.csv`."""

DIAGNOSTICS = [
    Metric("ece", -1, "token", (0, 1)),
    Metric("noisy_accuracy", 1, "token", (0, 1)),
    Metric("attention_entropy", 0, bounds=(0, math.inf)),
    Metric("attention_sparsity", 0, bounds=(0, 1)),
    Metric("long_range_share", 0, bounds=(0, 1)),
    Metric("head_redundancy", 0),
    Metric("cluster_persistence", 0),
]
"""What `diagnostics = true` adds. training/diagnostics.py computes these together."""

SOLVED = "solved"
SOLVED_STEP = "solved_step"
BITS = tokens.BITS_PER_CHARACTER.name

_SHORT_FORMS = {"acc": "accuracy", "ppl": "perplexity", "mse": "rmse"}
_KNOWN = [
    *(metric for metrics in METRICS.values() for metric in metrics),
    *DIAGNOSTICS,
    tokens.LOSS,
    Metric(SOLVED_STEP, -1, bounds=(0, math.inf)),
    Metric("brier", -1, bounds=(0, math.inf)),
    Metric("entropy", 0, bounds=(0, math.inf)),
    *(Metric(name, 1, bounds=(0, 1)) for name in (SOLVED, "min_probability", "f1")),
    *(Metric(name, 0, bounds=(0, 1)) for name in ("probability", "share", "sparsity", "auc", "auroc")),
    *(Metric(name, 0, bounds=(0, 1)) for name in ("precision", "recall")),
]


def plain_name(column: str) -> str:
    """Writes "Test Acc (%)" as test_accuracy."""
    return "_".join(_SHORT_FORMS.get(word, word) for word in re.findall(r"[^\W_]+", column.lower()))


@functools.lru_cache(maxsize=1024)
def known_metric(column: str) -> Metric:
    """Finds the metric that a name's last words stand for, as in `validation_nll` or `accuracy_at_8`."""
    name = "_" + column.partition("_at_")[0]
    endings = [metric for metric in _KNOWN if name.endswith(f"_{metric.name}")]
    return max(endings, key=lambda metric: len(metric.name), default=Metric(column, 0))


def direction(column: str) -> int:
    """Gives 1 where higher is better, -1 where lower is, and 0 where that is unknown or means nothing."""
    return known_metric(column).direction


def value_range(column: str) -> tuple[float, float]:
    """Gives the lowest and the highest value of the metric that is named last anywhere in a column's name."""
    name = f"_{plain_name(column)}_"
    named = [metric for metric in _KNOWN if f"_{metric.name}_" in name]
    last = max(named, key=lambda metric: name.rfind(f"_{metric.name}_") + len(metric.name), default=Metric(column, 0))
    return last.bounds


def is_share(column: str) -> bool:
    """Whether the metric's worst value is 0."""
    metric = known_metric(column)
    return metric.direction > 0 and metric.bounds[0] == 0
