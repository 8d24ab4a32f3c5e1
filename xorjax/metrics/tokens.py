"""The metrics of a model that answers with tokens."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from xorjax.metrics.metric import Metric, Prediction, Units, per_example, per_token


def _right_tokens(prediction: Prediction) -> tuple[Any, Any]:
    return per_token(prediction.predicted == prediction.expected, prediction)


def _all_right(prediction: Prediction) -> tuple[Any, Any]:
    return per_example((prediction.predicted == prediction.expected).all())


def _token_f1(prediction: Prediction) -> tuple[Any, Any]:
    """Compares the two bags of tokens. An unknown target, which is negative, is in its bag and matches nothing."""
    import jax.numpy as jnp

    if (word_ids := prediction.word_ids) is None:
        raise TypeError("token_f1 needs a prediction with word_ids; give this kind of task its own `metrics`")

    def bag(ids: Any) -> Any:
        return jnp.bincount(ids.clip(0), length=word_ids.stop)[word_ids.start :]

    predicted, expected = bag(prediction.predicted), bag(prediction.expected)
    total = predicted.sum() + expected.sum() + (prediction.expected < 0).sum()
    return per_example(jnp.where(total > 0, 2 * jnp.minimum(predicted, expected).sum() / total, 1))


def mean_loss(prediction: Prediction) -> tuple[Any, Any]:
    return prediction.losses.sum(), prediction.is_asked.sum()


def _exponential(nll: Any, units: Units) -> Any:
    return nll.__array_namespace__().exp(nll)


def _in_bits_per_character(nll: Any, units: Units) -> Any:
    return nll * (units.tokens_per_character / math.log(2))


def _share_of_equal_texts(answers: Sequence[str], references: Sequence[str], task: Any) -> float:
    return sum(answer == reference for answer, reference in zip(answers, references, strict=True)) / len(answers)


def _macro_f1(answers: Sequence[str], references: Sequence[str], task: Any) -> float:
    """Averages the F1 of the labels that are given or true at least once."""
    totals = Counter([*answers, *references])
    right = Counter(answer for answer, reference in zip(answers, references, strict=True) if answer == reference)
    return sum(2 * right[label] / total for label, total in totals.items()) / len(totals)


def _corpus_bleu(answers: Sequence[str], references: Sequence[str], task: Any) -> float:
    return float(sacrebleu(task.bleu_tokeniser, task.lowercase).corpus_score(answers, [references]).score)


def sacrebleu(tokeniser: str, lowercase: bool) -> Any:
    """Makes sacreBLEU's scorer."""
    from sacrebleu import BLEU

    # `force` silences advice on tokenised text, which `bleu_tokeniser` is there for.
    return BLEU(lowercase=lowercase, tokenize=tokeniser, force=True)


_share = functools.partial(Metric, direction=1, bounds=(0, 1))

ACCURACY = _share("accuracy", unit="token", measure=_right_tokens)
EXACT_MATCH = _share("exact_match", unit="example", measure=_all_right, of_text=_share_of_equal_texts, is_decoded=True)
TOKEN_F1 = _share("token_f1", unit="token", measure=_token_f1, is_decoded=True)
MACRO_F1 = _share("macro_f1", unit="example", of_text=_macro_f1, on_validation="accuracy")
BLEU = Metric("bleu", 1, "example", (0, 100), of_text=_corpus_bleu, is_optional=True, on_validation="accuracy")

NLL = Metric("nll", -1, "token", (0, math.inf), mean_loss)
LOSS = dataclasses.replace(NLL, name="loss", split="train")
PERPLEXITY = Metric("perplexity", -1, "token", (1, math.inf), mean_loss, convert=_exponential)
BITS_PER_CHARACTER = Metric(
    "bits_per_character", -1, "example", (0, math.inf), mean_loss, convert=_in_bits_per_character, on_validation="nll"
)
