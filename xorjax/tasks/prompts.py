"""Turns what a user asks a trained model into the ids that it reads, and its ids back into tokens."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import InputError, warn_caller
from xorjax.core.formatting import counted
from xorjax.tasks.encoding import END, FIRST_TOKEN, UNKNOWN, Layout, Prompt
from xorjax.tasks.examples import Example, Input, Output, Token, as_rows, as_tokens, checked_example
from xorjax.tasks.files.in_memory import given_table
from xorjax.tasks.kind import DataSpec, Regression
from xorjax.tasks.scaling import Table
from xorjax.tasks.tokeniser import RARE, Tokeniser
from xorjax.tasks.truth_table import as_bits


class Ids(np.ndarray):
    """Token ids, from `encode`. Their type tells them from an input whose tokens are numbers."""


@dataclasses.dataclass(frozen=True)
class Prompter:
    """A trained model as a kind of task sees it: how it reads inputs, and two ways to run it."""

    data: DataSpec
    task: Any
    max_positions: int | None
    """How many positions it has, if it has no more than its longest example had."""
    logits: Callable[[Sequence[Prompt]], list[NDArray[np.float32]]]
    """Gives each prompt's logits, at each of its positions."""
    decode: Callable[[Sequence[Prompt], int], list[NDArray[np.int32]]]
    """Gives the ids that each prompt decodes to, and at most so many."""

    def rows(self, X: Any) -> list[Any]:
        """Lists the user's inputs. Of a frame it takes the column that training read."""
        column = self.data.input_column
        if isinstance(column, str) and column in list(getattr(X, "columns", ())):
            X = X[column]
        if isinstance(X, str) or not isinstance(X, Iterable):
            raise InputError("X must be a list of inputs; for one input, write [input]")
        return list(X) if _encoded_prompts(X) else as_rows(X)

    def tokens(self, rows: Sequence[Any], context: int | None = None) -> list[Input]:
        """Cuts inputs into tokens. Of running text it keeps the last `context`, or else the last window."""
        data, tokeniser = self.data, self.data.tokeniser
        if data.table_inputs:
            rows = _table_rows(rows, data.table_inputs)
        inputs = [tokeniser.split(row) if tokeniser and isinstance(row, str) else as_tokens(row) for row in rows]

        limit = self.max_positions and self.max_positions - max(map(len, data.layout.prompt(())))
        if context := context or data.window:
            inputs = [tokens[-context:] for tokens in inputs]
        elif tokeniser:
            # A label can be told from the start of a text, but an answer to its start is no answer to all of it.
            may_cut = data.layout.form == "label" or self.task.too_long == "truncate"
            inputs = _truncated(inputs, min(self.task.max_length, limit or self.task.max_length), may_cut)
        for number, tokens in enumerate(inputs, 1):
            if limit is not None and len(tokens) > limit:
                raise InputError(f"input {number} is too long: the model has {self.max_positions} learned positions")
        warn_of_unknown(itertools.chain(*inputs), data.layout.ids)
        return inputs

    def prompts(self, X: Any, context: int | None = None) -> list[Prompt]:
        """Encodes inputs, unless `encode` has done so already."""
        data = self.data
        if encoded := _encoded_prompts(X):
            _check_encoded(encoded, data)
            return encoded
        if data.regression and data.regression.scaling.inputs:
            return _number_prompts(X, data.regression, data.layout)
        prompts = map(data.layout.prompt, self.tokens(self.rows(X), context))
        # Running text has no mark, so without a token there would be no position to answer at.
        return [(source, tokens or ([UNKNOWN] if data.window else [])) for source, tokens in prompts]

    def whole_prompts(self, X: Any) -> list[Prompt]:
        """Encodes inputs whose every position is wanted, and refuses running text that would lose its start."""
        window, tokeniser = self.data.window, self.data.tokeniser
        if window and tokeniser:
            X = self.rows(X)
            if any(len(tokeniser.split(row) if isinstance(row, str) else row) > window for row in X):
                raise InputError(
                    f"the model reads {window} tokens at once, so it has no result for each position of a longer text. "
                    "Give it the part that you mean; predict, predict_proba and evaluate take a text of any length"
                )
        return self.prompts(X)

    def prompt(self, x: Any, y: Any = None) -> Prompt:
        """Encodes one input with its answer, if the model reads answers. With no input, the first test example."""
        regression = self.data.regression
        if x is None and regression and regression.scaling.inputs:
            return self.prompts([regression.example_row])[0]
        if x is None:
            return self.data.example
        if y is not None and self.data.layout.is_decoded:
            if _encoded_prompts([x]):
                raise InputError("this input is encoded already; give its answer to `encode`")
            return self.data.kind.encode(self.data.layout, *self.examples([x], [y])[0])[:2]
        prompts = self.whole_prompts(x if hasattr(x, "columns") else [x])
        if len(prompts) != 1 or not prompts[0][1]:
            raise InputError("expected one input, which is not empty")
        return prompts[0]

    def examples(self, rows: Sequence[Any], outputs: Iterable[Any]) -> list[Example]:
        """Cuts inputs and their right answers into tokens."""
        if _encoded_prompts(rows):
            raise InputError("examples are given as predict takes its inputs, not encoded")
        examples, layout, limit = [], self.data.layout, self.max_positions
        for number, (tokens, output) in enumerate(zip(self.tokens(rows), as_rows(outputs), strict=True), 1):
            try:
                example = tokens, _output_tokens(tokens, output, layout, self.data.tokeniser)
                if limit and len(self.data.kind.encode(layout, *example)[1]) > limit:
                    raise InputError(f"with its answer it is too long: the model has {limit} learned positions")
            except InputError as error:
                raise InputError(f"example {number}: {error}") from None
            examples.append(example)
        return examples

    def label_logits(self, prompts: Sequence[Prompt]) -> NDArray[np.float32]:
        """Gives a row of logits for each prompt: those at its mark, or at its end."""
        layout = self.data.layout
        rows = [logits[0 if layout.mark_first else -1] for logits in self.logits(prompts)]
        return np.array(rows, np.float32).reshape(len(rows), len(layout.output_ids))

    def continuations(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Decodes prompts. The limit depends on the prompt alone, so that no answer depends on its neighbours."""
        limits, answers = list(map(self.max_new_tokens, prompts)), {}
        for limit in sorted(set(limits)):
            indices = [index for index, of_prompt in enumerate(limits) if of_prompt == limit]
            for index, ids in zip(indices, self.decode([prompts[i] for i in indices], limit), strict=True):
                answers[index] = [int(token) for token in ids if token > END]

        cut = sum(len(answers[index]) == limit < self.data.longest_output for index, limit in enumerate(limits))
        if cut and not self.data.window:
            cause = f"the model has {self.data.longest} positions for an input and its answer together"
            warn_caller(f"{counted(cut, 'answer')} did not end, since {cause}")
        return [answers[index] for index in range(len(prompts))]

    def max_new_tokens(self, prompt: Prompt) -> int:
        (source, tokens), limit = prompt, self.data.longest_output
        if self.max_positions or self.data.window:
            return min(limit, self.data.longest - len(tokens) + 1)
        while limit < 2 * (len(source) + len(tokens)):
            limit *= 2
        return limit

    def in_the_form_of(self, row: Any, ids: Iterable[int]) -> list[Token] | str:
        """Writes an answer as text where its input was text, and otherwise as a list of tokens."""
        answer, tokeniser = [self.data.layout.outputs[token - FIRST_TOKEN] for token in ids], self.data.tokeniser
        if tokeniser is None or not isinstance(row, str):
            return answer
        return tokeniser.join(answer) if tokeniser.normalised(row) else ""


def logits_of(model: Prompter, X: Any) -> NDArray[np.float32]:
    """Gives what `Model.logits` does. Where inputs differ in length, the shorter ones end in NaN."""
    prompts, layout = model.whole_prompts(X), model.data.layout
    if layout.form == "label":
        return model.label_logits(prompts)
    each = model.logits(prompts)
    stacked = np.full((len(each), max(map(len, each), default=0), len(layout.output_ids)), np.nan, np.float32)
    for row, logits in zip(stacked, each, strict=True):
        row[: len(logits)] = logits
    return stacked


def shown_example(model: Prompter, x: Any) -> tuple[Prompt, dict[str, list[str]]]:
    """Gives an input's prompt with the model's own answer, and the names of the tokens that each stack reads."""
    layout, regression = model.data.layout, model.data.regression
    source, tokens = model.prompt(x)
    if x is not None and layout.is_decoded:
        tokens = tokens + model.continuations([(source, tokens)])[0][: model.max_new_tokens((source, tokens)) - 1]
    if layout.kind != "encoder_decoder":
        encoded = layout.names(tokens)
    else:
        encoded = list(regression.scaling.names) if regression and regression.scaling.inputs else layout.names(source)
    return (source, tokens), {"encoder": encoded, "decoder": layout.names(tokens)}


def paired(X: Any, y: Any) -> tuple[Any, list[Any]]:
    """Gives the inputs and the outputs for `evaluate`, which also takes them as one tuple or as a list of pairs."""
    if y is None and isinstance(X, tuple) and len(X) == 2:
        X, y = X
    elif y is None and isinstance(X, list) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in X):
        X, y = [x for x, _ in X], [output for _, output in X]
    if not all(isinstance(side, Sized) and not isinstance(side, str) for side in (X, y)):
        raise InputError("evaluate takes a list of inputs and a list of their outputs, or nothing for the task's own")
    if len(X) != len(y) or not len(y):
        raise InputError(f"X has {len(X):,} entries and y has {len(y):,}; they need the same, above 0")
    return X, as_rows(y)


def number_table(X: Any, regression: Regression) -> Table:
    """Reads numeric inputs, and warns of one that lies far from the training data."""
    table = given_table(X, regression.scaling.names, None, regression.decimal)
    if far := regression.scaling.far_input(table):
        warn_caller(far)
    return table


def warn_of_unknown(tokens: Iterable[Any], known: Collection[str]) -> None:
    if unknown := sorted(set(map(str, tokens)).difference(known)):
        more = f" and {len(unknown) - 10:,} more" if len(unknown) > 10 else ""
        warn_caller(f"tokens that training never had are read as unknown: {unknown[:10]}{more}")


def _number_prompts(X: Any, regression: Regression, layout: Layout) -> list[Prompt]:
    scaling, table = regression.scaling, number_table(X, regression)
    prompts = list(map(layout.prompt, scaling.tokens(table)))
    if not scaling.value_count:
        return prompts
    return [(values, tokens) for values, (_, tokens) in zip(scaling.values(table), prompts, strict=True)]


def _table_rows(rows: Sequence[Any], width: int) -> list[Any]:
    bits = as_bits([row.split() if isinstance(row, str) else row for row in rows], "X")
    if rows and bits.shape[1:] != (width,):
        raise InputError(f"expected X of shape (rows, {width}), got {bits.shape}")
    return list(bits.tolist())


def _encoded_prompts(rows: Any) -> list[Prompt]:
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


def _check_encoded(prompts: Sequence[Prompt], data: DataSpec) -> None:
    has_source = data.layout.kind == "encoder_decoder" or bool(data.value_positions)
    for number, (source, tokens) in enumerate(prompts, 1):
        if bool(len(source)) != has_source or not all(0 <= token < data.layout.vocabulary_size for token in tokens):
            raise InputError(f"input {number} is not one that this model's `encode` gives")


def _truncated(inputs: list[Input], most: int, may_cut: bool) -> list[Input]:
    """Cuts long inputs with a warning, so that one long line does not cost the answers to all the others."""
    if long := [number for number, tokens in enumerate(inputs, 1) if len(tokens) > most]:
        if not may_cut:
            found = f"input {long[0]:,} has {len(inputs[long[0] - 1]):,} tokens, and the model reads {most:,}"
            raise InputError(f"{found}. Shorten it, or train with a larger max_length or too_long = 'truncate'")
        warn_caller(f"{len(long):,} input(s) are cut to their first {most:,} tokens; the first is input {long[0]:,}")
    return [tokens[:most] for tokens in inputs]


def _output_tokens(tokens: Input, output: Any, layout: Layout, tokeniser: Tokeniser | None) -> Output:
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
    warn_of_unknown(unknown, known)
    return output
