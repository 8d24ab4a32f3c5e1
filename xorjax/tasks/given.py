"""Lays out the examples on which a user evaluates a trained model, as its own test data were."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xorjax.core.errors import InputError
from xorjax.tasks.corpus import Corpus, Origin, Shown, Truths
from xorjax.tasks.encoding import Dataset, Layout, encode_as
from xorjax.tasks.examples import Example, Input, Output, checked_example
from xorjax.tasks.files.examples import SPLITS
from xorjax.tasks.prompts import warn_of_unknown
from xorjax.tasks.scaling import VALUE, Numbers, Scaling, Table
from xorjax.tasks.tokeniser import RARE, Tokeniser

_BUCKETS = 4


def output_tokens(tokens: Input, output: Any, layout: Layout, tokeniser: Tokeniser | None) -> Output:
    """Checks the right answer to an input, and cuts it into tokens."""
    if isinstance(output, str) and layout.form != "label":
        output = tokeniser.split(output) if tokeniser else output.split()
    elif isinstance(output, str) and tokeniser:
        output = Tokeniser("words").normalised(output)
    elif isinstance(output, float) and output.is_integer():
        output = int(output)
    output = checked_example((tokens, output))[1]
    if isinstance(output, tuple) == (layout.form == "label"):
        raise InputError(f"this model gives {'one label' if layout.form == 'label' else 'a list of tokens'}")
    answer = output if isinstance(output, tuple) else (output,)
    if layout.form == "tags" and len(answer) != len(tokens):
        raise InputError(f"it needs an entry for each of its {len(tokens)} input tokens, None where nothing is asked")
    known = {str(token) for token in layout.outputs}
    unknown = [token for token in answer if token is not None and str(token) not in known]
    if unknown and RARE not in known:
        raise InputError(f"the model cannot give {unknown[0]!r}, which training never had as an output")
    warn_of_unknown(unknown, known, stacklevel=5)
    return output


def of_tokens(examples: Sequence[Example], layout: Layout, tokeniser: Tokeniser | None) -> Dataset:
    if tokeniser is None:
        return _dataset(examples, layout)
    outputs = [tokeniser.join(output) if isinstance(output, tuple) else str(output) for _, output in examples]
    shown = [Shown(line, "", output) for line, output in enumerate(outputs)]
    truths = Truths("", sum(len(output) + 1 for output in outputs))
    return _dataset(examples, layout, origin=Origin(tokeniser, shown, {"test": truths}))


def of_numbers(
    inputs: Sequence[Input], table: Table, outputs: Sequence[Any], layout: Layout, scaling: Scaling
) -> Dataset:
    try:
        amounts = np.asarray(outputs, np.float64).reshape(len(inputs))
    except (TypeError, ValueError):
        raise InputError("a regression needs one number for each input") from None
    if not np.isfinite(amounts).all():
        raise InputError(f"output {np.isfinite(amounts).argmin() + 1} is not a finite number")
    numbers = Numbers(scaling, dict.fromkeys(SPLITS, table), dict.fromkeys(SPLITS, amounts))
    return _dataset([(tokens, VALUE) for tokens in inputs], layout, numbers=numbers)


def of_running_text(texts: Sequence[Any], layout: Layout, tokeniser: Tokeniser, window: int) -> Dataset:
    """Cuts each text into windows, in which every token but the text's first is predicted."""
    examples: list[Example] = []
    characters = 0
    for number, text in enumerate(texts, 1):
        tokens = tokeniser.split(text) if isinstance(text, str) else ()
        if len(tokens) < 2:
            raise InputError(f"text {number} must be text of at least two tokens")
        warn_of_unknown(tokens, layout.ids, stacklevel=5)
        inputs, targets = tuple(token if token in layout.ids else RARE for token in tokens[:-1]), tokens[1:]
        examples += [(inputs[i : i + window], targets[i : i + window]) for i in range(0, len(inputs), window)]
        characters += len(tokeniser.normalised(text)) - len(tokens[0])
    return _dataset(examples, layout, window=window, origin=Origin(tokeniser, (), {"test": Truths("", characters)}))


def _dataset(examples: Sequence[Example], layout: Layout, **more: Any) -> Dataset:
    return encode_as(Corpus({name: list(examples) for name in SPLITS}, **more), layout, _BUCKETS)
