"""How a trained model of sequences reads the user's inputs, and predicts."""

import abc
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import CheckpointError, InputError
from xorjax.core.formatting import aligned, amount, counted, label_text
from xorjax.core.platforms import computing_on
from xorjax.core.tensors import Tensor
from xorjax.models.network import Network
from xorjax.models.taps import Taps
from xorjax.plugins.binding import Bound, Contract
from xorjax.plugins.saved import restored_part
from xorjax.study.regression import scores_text
from xorjax.tasks.encoding import END, FIRST_TOKEN, UNKNOWN, Layout, Prompt
from xorjax.tasks.examples import Input, Token, as_rows
from xorjax.tasks.files.number_rows import given_table
from xorjax.tasks.prompts import check_encoded, encoded_prompts, tokens_for
from xorjax.tasks.scaling import Scaling, Table
from xorjax.tasks.tokeniser import Tokeniser
from xorjax.trained import inference
from xorjax.trained.model import Model, saved_parts


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Predictor(Model):
    @property
    def classes(self) -> list[Token]:
        """The labels or tokens that the model can give, in the order of the columns of `predict_proba`."""
        return [] if self._scaling else list(self._layout.outputs)

    @functools.cached_property
    def _scaling(self) -> Scaling | None:
        """A regression's."""
        return Scaling.from_saved(self._task["scaling"]) if "scaling" in self._task else None

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout.from_saved(self._task["layout"])

    @functools.cached_property
    def _tokeniser(self) -> Tokeniser | None:
        return Tokeniser(**self._task["tokeniser"]) if self._task["tokeniser"] else None

    @property
    @abc.abstractmethod
    def _parts(self) -> dict[str, Bound]:
        """The parts that its description names, found again, by key."""

    @abc.abstractmethod
    def _plain_network(self) -> Network:
        """Gives the network without interventions, and checks that its plug-ins fit its weights."""

    @functools.cached_property
    def _network(self) -> Any:
        return dataclasses.replace(self._plain_network(), taps=Taps(self._replacements))

    @property
    @abc.abstractmethod
    def _has_max_length(self) -> bool:
        """Whether it has only as many positions as its longest example had."""

    def _restored(self, kind: Contract, sizes: Any) -> Bound:
        """Finds again the part of this kind that the model was trained with."""
        description = saved_parts(self._description)[kind.key]
        return restored_part(kind, description, self._plug_ins.get(kind.key), self._where, sizes)

    def _check_fit(self, tensors: Mapping[str, Tensor], parts: Iterable[Bound]) -> None:
        """Refuses code that asks for a tensor which this model does not have."""
        for name, tensor in tensors.items():
            if name not in self.params or self.params[name].shape != tensor.shape:
                code = " or ".join(str(bound.part) for bound in parts if not bound.part.is_built_in)
                raise CheckpointError(f"{code} does not fit this model, which has no {name!r} of shape {tensor.shape}")

    def predict_proba(self, X: Iterable[Any]) -> NDArray[np.float64]:
        """A row for each input and a column for each of `classes`: its label's, or in running text the next token's.

        For a truth table, as with the block, P(label 1) for each row.
        """
        if self._scaling:
            raise InputError(
                "predict_proba is for tasks with one label an input; this one gives numbers, so use predict"
            )
        if self._layout.form != "label" and not self._task["window"]:
            raise InputError(
                "predict_proba is for tasks with one label an input; this one gives sequences, so use predict"
            )
        shares = self._label_shares(X)
        return shares[:, np.equal(self.classes, 1)].sum(1) if self._task["table_inputs"] else shares

    def predict(self, X: Iterable[Any]) -> Any:
        """For each input, which is text or a list of tokens, a label or a list of tokens.

        A model of the user's own data answers text with text. Sequences are decoded with the study's beam, a
        tagging task gets a token for every position, and running text is continued for half a window or more.

        A regression gives an array of numbers in the user's units. Its numeric inputs are rows in the order of
        training's columns, or else a frame or dicts with their names.
        """
        if self._scaling:
            with computing_on(self._device):
                standardised = inference.predictions(self._network, self._prompts(X), self._layout.mark_first)
            return self._scaling.output.restored(standardised)
        layout, classes, rows = self._layout, self.classes, self._rows(X)
        if layout.form == "label":
            labels = [classes[best] for best in self._label_shares(rows).argmax(1)]
            return np.array(labels, np.int64) if self._task["table_inputs"] else labels
        prompts = self._prompts(rows, self._task["window"] and max(1, self._task["window"] // 2))
        if layout.form == "tags" and not self._task["window"]:
            said = [(row.argmax(1) + FIRST_TOKEN).tolist() for row in self._probabilities(prompts)]
        else:
            said = self._continuations(prompts)
        answers = ([classes[token - FIRST_TOKEN] for token in ids] for ids in said)
        return list(map(self._in_the_form_of, rows, answers))

    def _in_the_form_of(self, row: Any, answer: list[Token]) -> list[Token] | str:
        if self._tokeniser is None or not isinstance(row, str):
            return answer
        return self._tokeniser.join(answer) if self._tokeniser.normalised(row) else ""

    def _continuations(self, prompts: list[Prompt]) -> list[list[int]]:
        results: dict[int, list[int]] = {}
        beam = (self._description["train"]["beam"], self._description["train"]["length_penalty"])
        # The room to answer in depends on the input alone, so that a prediction does not depend on its neighbours.
        rooms = [self._room(*prompt) for prompt in prompts]
        for room, group in itertools.groupby(sorted(range(len(prompts)), key=rooms.__getitem__), rooms.__getitem__):
            indices = list(group)
            with computing_on(self._device):
                decoded = list(inference.continuations(self._network, [prompts[i] for i in indices], room, beam))
            for i, ids in zip(indices, decoded, strict=True):
                results[i] = [int(token) for token in ids if token > END]
        if cut := sum(len(results[i]) == room < self._task["longest_output"] for i, room in enumerate(rooms)):
            self._warn_of_cut_answers(cut)
        return [results[i] for i in range(len(prompts))]

    def _warn_of_cut_answers(self, count: int) -> None:
        if not self._task["window"]:
            limit = f"the model has {self._task['longest']} positions for an input and its answer together"
            warnings.warn(f"{counted(count, 'answer')} did not end, since {limit}", stacklevel=4)

    def _room(self, source: list[int], tokens: list[int]) -> int:
        """How many tokens an answer to this prompt may have."""
        room = self._task["longest_output"]
        if self._has_max_length or self._task["window"]:
            return int(min(room, self._task["longest"] - len(tokens) + 1))
        while room < 2 * (len(source) + len(tokens)):
            room *= 2
        return int(room)

    def _label_shares(self, X: Iterable[Any]) -> NDArray[np.float64]:
        place = 0 if self._layout.mark_first else -1
        rows = [row[place] for row in self._probabilities(self._prompts(X))]
        return np.array(rows, np.float64).reshape(len(rows), len(self.classes))

    def _probabilities(self, prompts: list[Prompt]) -> list[NDArray[np.float32]]:
        with computing_on(self._device):
            return list(inference.probabilities(self._network, prompts))

    def _rows(self, X: Any) -> list[Any]:
        if (column := self._task.get("input_column")) in list(getattr(X, "columns", ())) and isinstance(column, str):
            X = X[column]
        if isinstance(X, str) or not isinstance(X, Iterable):
            raise InputError("X must be a list of inputs; for one input, write [input]")
        return list(X) if encoded_prompts(X) else as_rows(X)

    def _prompts(self, X: Any, context: int | None = None) -> list[Prompt]:
        if self._has_diverged:
            warnings.warn("this run diverged, so its model's answers mean nothing", stacklevel=4)
        if encoded := encoded_prompts(X):
            check_encoded(encoded, self._layout, self._scaling)
            return encoded
        if self._scaling and self._scaling.inputs:
            return self._number_prompts(self._scaling, X)
        prompts = map(self._layout.prompt, self._tokens(self._rows(X), context))
        # Running text has no mark, so without a token there would be no position to answer at.
        return [(source, tokens or ([UNKNOWN] if self._task["window"] else [])) for source, tokens in prompts]

    def _tokens(self, rows: list[Any], context: int | None = None) -> list[Input]:
        positions = self._task["longest"] if self._has_max_length else None
        return tokens_for(rows, self._task, self._layout, self._tokeniser, positions, context or self._task["window"])

    def _table(self, scaling: Scaling, X: Any) -> Table:
        table = given_table(X, scaling.names, None, self._task["decimal"])
        if far := scaling.far_input(table):
            warnings.warn(far, stacklevel=5)
        return table

    def _number_prompts(self, scaling: Scaling, X: Any) -> list[Prompt]:
        table = self._table(scaling, X)
        prompts = list(map(self._layout.prompt, scaling.tokens(table)))
        if not scaling.value_count:
            return prompts
        return [(values, tokens) for values, (_, tokens) in zip(scaling.values(table), prompts, strict=True)]

    def _number_sections(self, scaling: Scaling) -> dict[str, list[str]]:
        scales = (*scaling.inputs, scaling.output)
        columns = [(scale.name, amount(scale.mean, scale.spread or None), amount(scale.spread)) for scale in scales]
        guessed = f"Always guessing the mean scores {scores_text(self._task['scores_of_the_mean'])}."
        return {
            f"It predicts {scaling.output.name}. In the training data": aligned([("", "mean", "sd"), *columns], "<>>"),
            "Metrics": [*aligned([(name, amount(value)) for name, value in self.metrics.items()], "<>"), guessed],
        }

    def _sections(self) -> dict[str, list[str]]:
        shown = {key: value for key, value in self.config.items() if value not in (None, [])}
        settings = [(key, label_text(value)) for key, value in shown.items() if (key, value) != ("logit_bias", "none")]
        results = self._number_sections(self._scaling) if self._scaling else super()._sections()
        return {"Settings": aligned(settings, "<<")} | results
