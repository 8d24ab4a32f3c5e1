"""The metrics that compare a model's answers with the user's own text, on the host."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.tasks.bleu import bleu_of
from xorjax.tasks.encoding import Dataset


def text_metrics(
    data: Dataset, task: Mapping[str, Any], wanted: Collection[str], said: NDArray[np.int32]
) -> dict[str, NDArray[np.float32]]:
    """Scores each run's answers to the test data, which `said` holds as ids."""
    truths = [example.output for example in data.origin.shown]

    def bleu(ours: list[str], theirs: list[str]) -> float:
        return bleu_of(ours, theirs, task["bleu_tokeniser"], task["lowercase"], data.rare_id is not None)

    scorers: dict[str, Any] = {
        "macro_f1": macro_f1,
        "exact_match": lambda ours, _: np.mean(data.are_right(ours)),
        "bleu": bleu,
    }
    wanted = scorers.keys() & wanted
    answers = [data.answers(ids) for ids in said] if wanted else []
    return {name: np.array([scorers[name](own, truths) for own in answers], np.float32) for name in wanted}


def macro_f1(said: Sequence[str], truths: Sequence[str]) -> float:
    """The mean F1 of the labels that are given or true at least once."""
    totals = Counter([*said, *truths])
    right = Counter(ours for ours, truth in zip(said, truths, strict=True) if ours == truth)
    return float(np.mean([2 * right[label] / total for label, total in totals.items()]))
