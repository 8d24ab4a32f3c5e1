"""A trained model of sequences, with what a researcher asks of it: its figures, its insides, and further training."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import CheckpointError, InputError
from xorjax.core.platforms import computing_on
from xorjax.metrics.plug_in import METRICS, Sizes
from xorjax.parts.optimisers import OPTIMISERS
from xorjax.plugins.binding import Bound
from xorjax.plugins.saved import restored_part, setting_for
from xorjax.store.older_runs import figures_that_miss
from xorjax.study.document import Document
from xorjax.study.saved_task import inherited_task, restored_dataset
from xorjax.study.train_config import SequenceTrain
from xorjax.tasks import given
from xorjax.tasks.encoding import Dataset, Prompt
from xorjax.tasks.examples import Example, as_rows
from xorjax.tasks.prompts import Ids, encoded_prompts
from xorjax.trained import inference
from xorjax.trained.model import given_examples
from xorjax.trained.predicting import Predictor
from xorjax.training.rescoring import rescored


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SequenceModel(Predictor):
    def encode(self, x: Any, y: Any = None) -> Any:
        source, tokens = inference.as_arrays(self._prompt(x, y))
        arguments = self._network.arguments(source, tokens.view(Ids))
        return arguments if len(arguments) > 1 else arguments["tokens"]

    def logits(self, X: Any) -> NDArray[np.float32]:
        if isinstance(X, str | Mapping) or (isinstance(X, Ids) and X.ndim == 1):
            return np.asarray(self.logits([X])[0])
        with computing_on(self._device):
            each = inference.logits(self._network, self._whole_prompts(X))
        outputs = len(self._layout.output_ids)
        if self._layout.form == "label":
            return np.array([own[0 if self._layout.mark_first else -1] for own in each]).reshape(-1, outputs)
        logits = np.full((len(each), max(map(len, each), default=0), outputs), np.nan, np.float32)
        for row, own in zip(logits, each, strict=True):
            row[: len(own)] = own
        return logits

    def activations(self, x: Any = None, y: Any = None) -> dict[str, NDArray[Any]]:
        with computing_on(self._device):
            return inference.activations(self._network, self._prompt(x, y))

    def evaluate(self, X: Any = None, y: Any = None) -> dict[str, float]:
        is_given = X is not None or y is not None
        dataset = self._given_dataset(X, y) if is_given else self._dataset
        with computing_on(self._device):
            found = rescored(self._network, dataset, self._metric_parts, self._description, self.metrics, is_given)
        if self._has_diverged:
            # Its answers are still some token, which may be the right one.
            return dict.fromkeys(found if is_given else self.metrics, math.nan)
        if is_given:
            return found
        if dataset.digest != self._task["digest"]:
            cause = "xorjax 0.1.1 counted an unknown target as a right answer"
            warnings.warn(f"these figures correct those of the run's own row, since {cause}", stacklevel=2)
        # These tell of the training. Averaged weights are not the ones whose loss was noted.
        of_training = {"best_step"} | ({"loss"} if self._description["train"]["average_last"] > 1 else set())
        found |= {name: self.metrics[name] for name in of_training & self.metrics.keys()}
        return {name: found[name] for name in self.metrics if name in found}

    def _figures_that_miss(self) -> dict[str, float] | None:
        return figures_that_miss(self)

    @property
    def _dataset(self) -> Dataset:
        dataset: Dataset = self._examples or restored_dataset(self._description, self._where)
        return dataset

    @functools.cached_property
    def _metric_parts(self) -> tuple[Bound, ...]:
        """The user's own metrics, as far as they can be found."""
        parts, recorded = [], self._task.get("metrics", ())
        if not recorded and (names := self._description["train"].get("metrics")):
            warnings.warn(
                f"left out, since 0.1.5 and earlier did not note their files: {', '.join(names)}", stacklevel=4
            )
        for saved in recorded:
            at_hand = self._plug_ins.get(f"metric {saved['name']}")
            try:
                parts.append(restored_part(METRICS, saved, at_hand, self._where, Sizes()))
            except CheckpointError as error:
                warnings.warn(f"a metric is left out: {error}", stacklevel=4)
        return tuple(parts)

    def _prompt(self, x: Any, y: Any) -> Prompt:
        """Encodes one input with its answer, if the model reads answers. With no input, the first test example."""
        if x is None:
            return self._first_example()
        if y is None or self._layout.form != "sequence":
            prompts = self._whole_prompts(x if hasattr(x, "columns") else [x])
            if len(prompts) != 1 or not prompts[0][1]:
                raise InputError("expected one input, which is not empty")
            return prompts[0]
        if encoded_prompts([x]):
            raise InputError("this input is encoded already; give its answer to `encode`")
        source, tokens, _ = self._layout.row(*self._token_examples([x], [y])[0])
        return source, tokens

    def _whole_prompts(self, X: Any) -> list[Prompt]:
        """Encodes inputs whose every position is wanted, and refuses running text that would lose its start."""
        window, tokeniser = self._task["window"], self._tokeniser
        if window and tokeniser:
            X = self._rows(X)
            if any(len(tokeniser.split(row) if isinstance(row, str) else row) > window for row in X):
                raise InputError(
                    f"the model reads {window} tokens at once, so it has no result for each position of a longer text. "
                    "Give it the part that you mean; predict, predict_proba and evaluate take a text of any length"
                )
        return self._prompts(X)

    def _first_example(self) -> Prompt:
        if self._scaling and self._scaling.inputs:
            return self._prompts([self._task["example_row"]])[0]
        source, tokens = self._task["example"]
        return source, tokens

    def _activation_names(self) -> list[str]:
        return inference.activation_names(self._network, self._first_example())

    def _given_dataset(self, X: Any, y: Any) -> Dataset:
        layout, scaling, tokeniser = self._layout, self._scaling, self._tokeniser
        if tokeniser and (window := self._task["window"]):
            if y is not None or not (texts := [X] if isinstance(X, str) else self._rows(X)):
                raise InputError("a model of running text is evaluated on one text or a list of them, with no outputs")
            return given.of_running_text(texts, layout, tokeniser, window)
        X, outputs = given_examples(X, y)
        if scaling is None:
            return given.of_tokens(self._token_examples(self._rows(X), outputs), layout, tokeniser)
        table = self._table(scaling, X) if scaling.inputs else np.zeros((len(outputs), 0))
        inputs = scaling.tokens(table) if scaling.inputs else self._tokens(self._rows(X))
        return given.of_numbers(inputs, table, outputs, layout, scaling)

    def _token_examples(self, rows: list[Any], outputs: Iterable[Any]) -> list[Example]:
        if encoded_prompts(rows):
            raise InputError("examples are given as predict takes its inputs, not encoded")
        examples, layout, longest = [], self._layout, self._task["longest"]
        for number, (tokens, output) in enumerate(zip(self._tokens(rows), as_rows(outputs), strict=True), 1):
            try:
                example = tokens, given.output_tokens(tokens, output, layout, self._tokeniser)
                if self._has_max_length and len(layout.row(*example)[1]) > longest:
                    raise InputError(f"with its answer it is too long: the model has {longest} learned positions")
            except InputError as error:
                raise InputError(f"example {number}: {error}") from None
            examples.append(example)
        return examples

    def _as_study(self, task: Any, has_new_files: bool) -> Document:
        model = self.config | {key: setting_for(bound) for key, bound in self._parts.items()}
        content = {"task": inherited_task(self._description, task, has_new_files, self._where), "model": model}
        content["train"] = self._further_training()
        return Document("fit", "fit", content, encoding=(self._layout, self._scaling))

    def _further_training(self) -> dict[str, Any]:
        """Gives its `[train]` without the curriculum, which is over, and without the plug-ins that are not at hand."""
        train = self._description["train"]
        keys = SequenceTrain.model_fields.keys() - {"curriculum", "optimiser", "metrics"}
        keys |= {name for bound in self._metric_parts for name in bound.part.options}
        if train["optimiser"] in OPTIMISERS.built_in:
            keys |= {"optimiser", *OPTIMISERS.find(train["optimiser"]).options}
        metrics = {setting_for(bound): train["metrics"][bound.name] for bound in self._metric_parts}
        return {key: value for key, value in train.items() if key in keys} | ({"metrics": metrics} if metrics else {})
