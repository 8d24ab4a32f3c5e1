"""The kinds of task. docs/contributing.md says how to add one."""

from typing import Any

from xorjax.core.errors import InputError
from xorjax.tasks.examples import Corpus
from xorjax.tasks.kind import TaskKind
from xorjax.tasks.kinds import label, number, sequence, tags, text

KINDS = [number.NUMBER, text.TEXT, label.LABEL, sequence.SEQUENCE, tags.TAGS]
"""A corpus is of the first that fits it."""


def kind_of(corpus: Corpus, task: Any, model_kind: str) -> TaskKind:
    for kind in KINDS:
        if kind.fits(corpus, task, model_kind):
            return kind
    raise InputError("some of its outputs are labels and others are lists; give one or the other")
