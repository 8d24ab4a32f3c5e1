"""Turns what a user asks a trained model into the ids that it reads."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from xorjax.core.errors import InputError
from xorjax.tasks.encoding import Layout, Prompt
from xorjax.tasks.examples import Input, as_tokens
from xorjax.tasks.scaling import Scaling
from xorjax.tasks.tokeniser import Tokeniser
from xorjax.tasks.truth_table import as_bits


class Ids(np.ndarray):
    """Token ids, from `encode`. Their type tells them from an input whose tokens are numbers."""


def encoded_prompts(rows: Any) -> list[Prompt]:
    """Gives the prompts of inputs that `encode` has made. Other inputs give none."""
    if not (isinstance(rows, list | tuple) or (isinstance(rows, Ids) and rows.ndim == 2)):
        return []
    encoded = [row if isinstance(row, Mapping) else {"tokens": row} for row in rows]
    are_ids = [isinstance(arrays.get("tokens"), Ids) for arrays in encoded]
    if not any(are_ids):
        return []
    if not all(are_ids):
        raise InputError("some of the inputs come from `encode` and others do not; give one or the other")
    sources = (arrays.get("values", arrays.get("source", np.zeros(0, np.int32))) for arrays in encoded)
    return [(np.asarray(source), arrays["tokens"].tolist()) for source, arrays in zip(sources, encoded, strict=True)]


def check_encoded(prompts: Sequence[Prompt], layout: Layout, scaling: Scaling | None) -> None:
    has_source = layout.kind == "encoder_decoder" or bool(layout.value_positions(scaling))
    for number, (source, tokens) in enumerate(prompts, 1):
        if bool(len(source)) != has_source or not all(0 <= token < layout.vocabulary_size for token in tokens):
            raise InputError(f"input {number} is not one that this model's `encode` gives")


def warn_of_unknown(tokens: Iterable[Any], known: Collection[str], stacklevel: int) -> None:
    if unknown := sorted(set(map(str, tokens)).difference(known)):
        more = f" and {len(unknown) - 10:,} more" if len(unknown) > 10 else ""
        warnings.warn(
            f"tokens that training never had are read as unknown: {unknown[:10]}{more}", stacklevel=stacklevel
        )


def tokens_for(
    rows: Sequence[Any],
    task: Mapping[str, Any],
    layout: Layout,
    tokeniser: Tokeniser | None,
    positions: int | None,
    context: int | None,
) -> list[Input]:
    """Cuts inputs into tokens. The model has learnt so many `positions`, and reads a `context` of running text."""
    if width := task["table_inputs"]:
        bits = as_bits([row.split() if isinstance(row, str) else row for row in rows], "X")
        if rows and bits.shape[1:] != (width,):
            raise InputError(f"expected X of shape (rows, {width}), got {bits.shape}")
        rows = bits.tolist()
    inputs = [tokeniser.split(row) if tokeniser and isinstance(row, str) else as_tokens(row) for row in rows]

    room = positions and positions - max(map(len, layout.prompt(())))
    if context:
        inputs = [tokens[-context:] for tokens in inputs]
    elif tokeniser:
        settings = task["settings"]
        # A label can be told from the start of a text, but an answer to its start is no answer to all of it.
        may_cut = layout.form == "label" or settings["too_long"] == "truncate"
        inputs = _truncated(inputs, min(settings["max_length"], room or settings["max_length"]), may_cut)
    for number, tokens in enumerate(inputs, 1):
        if room is not None and len(tokens) > room:
            raise InputError(f"input {number} is too long: the model has {positions} learned positions")

    warn_of_unknown((token for tokens in inputs for token in tokens), layout.ids, stacklevel=6)
    return inputs


def _truncated(inputs: list[Input], most: int, may_cut: bool) -> list[Input]:
    """Cuts long inputs with a warning, so that one long line does not cost the answers to all the others."""
    if long := [number for number, tokens in enumerate(inputs, 1) if len(tokens) > most]:
        if not may_cut:
            found = f"input {long[0]:,} has {len(inputs[long[0] - 1]):,} tokens, and the model reads {most:,}"
            raise InputError(f"{found}. Shorten it, or train with a larger max_length or too_long = 'truncate'")
        message = f"{len(long):,} input(s) are cut to their first {most:,} tokens; the first is input {long[0]:,}"
        warnings.warn(message, stacklevel=6)
    return [tokens[:most] for tokens in inputs]
