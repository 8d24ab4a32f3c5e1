"""Checks that BLEU can score a task's references at all, and says how it was computed."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from xorjax.metrics.tokens import sacrebleu
from xorjax.tasks.corpus import Origin
from xorjax.tasks.files.settings import OwnTask
from xorjax.tasks.files.text import refuse_guess
from xorjax.tasks.settings import Scored

_LONGEST_N_GRAM = 4
# Runs too long for one word, in the scripts that are written without spaces.
_UNSPLIT = re.compile(
    "[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff]{5,}"  # Chinese and Japanese
    "|[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]{12,}"  # Thai, Lao, Tibetan, Burmese and Khmer
)


def bleu_signature(task: Any) -> str | None:
    """Gives the line that lets others compute BLEU in the same way, if the task is judged by BLEU."""
    if not (isinstance(task, OwnTask) and task.metric == "bleu"):
        return None
    scorer = sacrebleu(task.bleu_tokeniser, task.lowercase)
    scorer.corpus_score([""], [[""]])
    return str(scorer.get_signature())


def check_bleu(task: Scored, origin: Origin) -> None:
    """Refuses a task that is judged by BLEU, if BLEU cannot score its test outputs."""
    if isinstance(task, OwnTask) and task.metric == "bleu":
        references = tuple(example.output for example in origin.shown)
        if reason := _why_unscorable(references, task.bleu_tokeniser):
            refuse_guess(reason)


@functools.lru_cache(maxsize=16)
def _why_unscorable(references: tuple[str, ...], tokeniser: str) -> str | None:
    """Explains why BLEU cannot tell good answers to these references from bad ones, or gives None if it can."""
    split = list(map(sacrebleu(tokeniser, False).tokenizer, references))
    unsplit = sum(len(run) for text in split for run in _UNSPLIT.findall(text))
    if unsplit > len("".join(references)) / 3:
        return (
            f"BLEU cannot score these references: they are in a script without spaces, which bleu_tokeniser = "
            f"{tokeniser!r} does not split. Set task.bleu_tokeniser to 'zh' for Chinese, or else to 'char'"
        )
    long_enough = _count_long_enough(split)
    if long_enough >= len(references) / 10:
        return None
    helps = _count_long_enough([" ".join(text) for text in references]) >= len(references) / 10
    return (
        f"BLEU cannot score these references: it counts runs of {_LONGEST_N_GRAM} tokens, and {long_enough or 'none'} "
        f"of the {len(references):,} test outputs are that long, so even right answers may get 0. "
        "Set task.metric = 'exact_match'" + (", or task.bleu_tokeniser = 'char'" if helps else "")
    )


def _count_long_enough(split: Sequence[str]) -> int:
    return sum(len(text.split()) >= _LONGEST_N_GRAM for text in split)
