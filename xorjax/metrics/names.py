"""What a metric's name says about it."""

import math
import re

SOLVED = "solved"
SOLVED_STEP = "solved_step"
BITS = "bits_per_character"
# The last words of a name decide, as in `validation_nll` and `macro_f1`.
_HIGHER_IS_BETTER = ("_solved", "_accuracy", "_exact_match", "_f1", "_bleu", "_min_probability", "_r2")
_LOWER_IS_BETTER = ("_nll", "_perplexity", f"_{BITS}", "_loss", "_ece", "_brier", "_rmse", "_mae", f"_{SOLVED_STEP}")
_SHORT_FORMS = {"acc": "accuracy", "ppl": "perplexity", "mse": "rmse"}
_RANGES: dict[str, tuple[float, float]] = {
    f"{SOLVED_STEP}|{BITS}|nll|loss|brier|rmse|mae|entropy": (0, math.inf),
    f"{SOLVED}|accuracy|exact_match|f1|probability|ece|share|sparsity|auc|auroc|precision|recall": (0, 1),
    "bleu": (0, 100),
    "perplexity": (1, math.inf),
    "r2": (-math.inf, 1),
}


def plain_name(column: str) -> str:
    """Writes "Test Acc (%)" as test_accuracy."""
    return "_".join(_SHORT_FORMS.get(word, word) for word in re.findall(r"[^\W_]+", column.lower()))


def value_range(metric: str) -> tuple[float, float]:
    """The lowest and the highest value that a metric of this name can have."""
    name = f"_{plain_name(metric)}_"
    return next((ends for words, ends in _RANGES.items() if re.search(f"_({words})_", name)), (-math.inf, math.inf))


def direction(metric: str) -> int:
    """Gives 1 where higher is better, -1 where lower is, and 0 for a metric that only describes, such as an entropy."""
    name = "_" + metric.partition("_at_")[0]
    return name.endswith(_HIGHER_IS_BETTER) - name.endswith(_LOWER_IS_BETTER)


def is_share(metric: str) -> bool:
    """Whether the metric's worst value is 0. That holds where more is better, but for R^2, which has no worst."""
    return direction(metric) > 0 and not f"_{metric}".endswith("_r2")
