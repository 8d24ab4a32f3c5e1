"""The metrics by which runs are scored. docs/contributing.md says how to add one."""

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
    Metric("attention_entropy", 0, bounds=(0, float("inf"))),
    Metric("attention_sparsity", 0, bounds=(0, 1)),
    Metric("long_range_share", 0, bounds=(0, 1)),
    Metric("head_redundancy", 0),
    Metric("cluster_persistence", 0),
]
"""What `diagnostics = true` adds. training/diagnostics.py computes these together."""
