"""A trained Transformer or module of the user's own."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import CheckpointError, InputError, warn_caller
from xorjax.core.formatting import aligned, counted, label_text
from xorjax.core.platforms import computing_on
from xorjax.core.runs import FINAL_STEP
from xorjax.core.tensors import unpacked
from xorjax.models.architecture import Network
from xorjax.models.taps import Taps
from xorjax.models.transformer.config import unused_keys
from xorjax.report.model_view import MAX_SHOWN_TOKENS, Attention
from xorjax.store import legacy
from xorjax.study.restoring import found_dataset, with_metric_code, with_model_code
from xorjax.study.sequences import SequenceSpec
from xorjax.study.spec import part_of
from xorjax.tasks.describing import score_sections
from xorjax.tasks.encoding import Dataset, Prompt
from xorjax.tasks.examples import Token
from xorjax.tasks.prompts import Ids, Prompter, logits_of, shown_example
from xorjax.trained import inference
from xorjax.trained.model import Model
from xorjax.training.evaluation import evaluate


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SequenceModel(Model):
    _spec: SequenceSpec

    @property
    def classes(self) -> list[Token]:
        """The labels or tokens that the model can give, in the order of the columns of `predict_proba`."""
        return self._spec.data.classes

    def predict_proba(self, X: Iterable[Any]) -> NDArray[np.float64]:
        """Gives a row for each input and a column for each of `classes`. In running text, that is the next token's.

        For a truth table it gives P(label 1) for each row, as the block does.
        """
        kind = self._spec.data.kind
        if kind.predict_proba is None:
            raise InputError(f"predict_proba is for tasks with one label an input. For a {kind.name} task, use predict")
        return np.asarray(kind.predict_proba(self._prompter, X))

    def predict(self, X: Iterable[Any]) -> Any:
        """Gives a label or a list of tokens for each input, which is text or a list of tokens.

        A model of the user's own data answers text with text. Sequences are decoded with the study's beam, a
        tagging task gets a token for every position, and running text is continued for half a window or more.

        A regression gives an array of numbers in the user's units. Its numeric inputs are rows in the order of
        training's columns, or else a frame or dicts with their names.
        """
        return self._spec.data.kind.predict(self._prompter, X)

    def encode(self, x: Any, y: Any = None) -> Any:
        source, tokens = inference.as_arrays(self._prompter.prompt(x, y))
        arguments = self._network.arguments(source, tokens.view(Ids))
        return arguments if len(arguments) > 1 else arguments["tokens"]

    def logits(self, X: Any) -> NDArray[np.float32]:
        is_one_input = isinstance(X, str | Mapping) or (isinstance(X, Ids) and X.ndim == 1)
        return np.asarray(logits_of(self._prompter, [X])[0]) if is_one_input else logits_of(self._prompter, X)

    def evaluate(self, X: Any = None, y: Any = None) -> dict[str, float]:
        is_given, spec = X is not None or y is not None, self._with_metrics
        dataset = spec.data.kind.given_examples(self._prompter, X, y) if is_given else self._dataset
        with computing_on(self._device):
            found = evaluate(_with_dataset(spec, dataset), self._network, only_test=is_given)

        if not is_given:
            if dataset.digest != spec.data.digest:
                warn_caller(f"these scores correct those of the run's own row, since {legacy.UNKNOWN_TARGETS}")
            # These tell of the training. Averaged weights are not the ones whose loss was noted.
            of_training = ["best_step", "loss"] if spec.train.average_last > 1 else ["best_step"]
            of_training += [FINAL_STEP] if spec.train.stop_when_solved else []
            found |= {name: self.metrics[name] for name in of_training if name in self.metrics}
        # The answers of a model that has diverged are still some token, which may be the right one.
        return {name: math.nan if self._has_diverged else found[name] for name in self.metrics if name in found}

    def activations(self, x: Any = None, y: Any = None) -> dict[str, NDArray[Any]]:
        prompt, has_parts = (
            self._prompter.prompt(x, y),
            part_of(self._spec, "attention") or part_of(self._spec, "mixer"),
        )
        with computing_on(self._device):
            found = inference.activations(self._network, prompt)
            attentions = inference.attentions(self._network, *prompt, None) if has_parts else {}
        # A part hands its weights through no tap. They are worked out apart, and come before its result.
        in_order: dict[str, NDArray[Any]] = {}
        for name, array in found.items():
            place, _, last = name.rpartition(".")
            if last in ("heads", "output") and place in attentions:
                in_order.setdefault(f"{place}.weights", attentions[place]["weights"])
            in_order[name] = array
        return in_order

    def attention(self, x: Any = None) -> dict[str, Attention]:
        """Gives each attention and mixer by a name such as "decoder.0.self", on one input and the model's own answer.

        With no input, it takes the first test example and its true answer. A module of the user's own shows none.
        """
        return self._attention(x, None)

    def _shown_attention(self) -> dict[str, Attention]:
        return self._attention(None, MAX_SHOWN_TOKENS)

    def _attention(self, x: Any, queries: int | None) -> dict[str, Attention]:
        if self._spec.family == "custom":
            return {}
        (source, tokens), sides = shown_example(self._prompter, x)
        with computing_on(self._device):
            found = inference.attentions(self._network, source, tokens, queries)
        attentions = {}
        for name, arrays in found.items():
            stack, _, kind = name.split(".")
            arrays.pop("x", None)
            is_visible, terms = arrays.pop("visible"), arrays["terms"]
            arrays["terms"] = {term: np.where(is_visible, values, np.float32("nan")) for term, values in terms.items()}
            arrays = dict.fromkeys("qkv") | arrays
            attentions[name] = Attention(sides[stack], sides["encoder" if kind == "cross" else stack], **arrays)
        return attentions

    # Its cell, as far as each use needs it to be found again.

    @functools.cached_property
    def _with_code(self) -> SequenceSpec:
        spec = with_model_code(self._spec, self._locator)
        plug_ins = [str(part.bound.part) for part in spec.architecture.parts if not part.is_built_in]
        for name, tensor in spec.tensors.items() if plug_ins else ():
            # A run holds some types as pairs of float32, and a model holds them as they are.
            shape = unpacked(np.zeros(tensor.shape), spec.architecture.dtypes.get(name, np.float32)).shape
            if name not in self.params or self.params[name].shape != shape:
                code = " or ".join(plug_ins)
                raise CheckpointError(f"{code} does not fit this model, which has no {name!r} of shape {shape}")
        return spec

    @functools.cached_property
    def _with_metrics(self) -> SequenceSpec:
        return with_metric_code(self._with_code, self._locator)

    @property
    def _dataset(self) -> Dataset:
        spec, locator = self._spec, self._locator
        find = functools.partial(found_dataset, spec, locator, legacy.older_readings)
        dataset: Dataset = spec.data.dataset or locator.once(("data", spec.data.digest), find)
        return dataset

    def _with_data(self) -> SequenceSpec:
        return _with_dataset(self._spec, self._dataset)

    @functools.cached_property
    def _network(self) -> Network:
        return dataclasses.replace(self._with_code.architecture.network(self.params), taps=Taps(self._replacements))

    @property
    def _prompter(self) -> Prompter:
        data = self._spec.data
        max_positions = data.longest if self._with_code.architecture.has_max_length else None
        return Prompter(data, self._spec.task, max_positions, self._logits, self._decoded)

    def _logits(self, prompts: Sequence[Prompt]) -> list[NDArray[np.float32]]:
        self._warn_if_diverged()
        with computing_on(self._device):
            return inference.logits(self._network, prompts)

    def _decoded(self, prompts: Sequence[Prompt], max_new_tokens: int) -> list[NDArray[np.int32]]:
        self._warn_if_diverged()
        beam = self._spec.train.beam, self._spec.train.length_penalty
        with computing_on(self._device):
            return inference.continuations(self._network, prompts, max_new_tokens, beam)

    @property
    def _has_diverged(self) -> bool:
        return bool(np.isnan(self.metrics.get("loss", 0)))

    def _warn_if_diverged(self) -> None:
        if self._has_diverged:
            warn_caller("this run diverged, so its model's answers mean nothing")

    def _as_flax(self) -> tuple[Any, Any]:
        return self._with_code.architecture.to_flax(self.params)

    def _replaceable_activations(self, name: Any) -> list[str]:
        names = inference.activation_names(self._network, self._prompter.prompt(None))
        place, _, last = str(name).rpartition(".")
        if last == "weights" and name not in names and f"{place}.output" in names and place.endswith(".self"):
            others = ", ".join(other.removeprefix(f"{place}.") for other in names if other.startswith(f"{place}."))
            cause = "that layer computes its result in one piece"
            raise InputError(f"{name!r} can be read but not replaced, since {cause}. Replace one of {others}")
        return names

    @property
    def _unused_keys(self) -> list[str]:
        """Names the keys of parts that the model lacks. It runs no plug-in's file to find out."""
        if self._spec.family != "transformer" or self._spec.model.mixer == "attention":
            return []
        is_built_in = all(part.is_built_in for part in self._spec.parts if part.section == "model")
        return unused_keys(self._spec.model, (self._with_code if is_built_in else self._spec).parts)

    def _sections(self) -> dict[str, list[str]]:
        shown = {key: value for key, value in self.config.items() if value not in (None, [])}
        shown = {key: value for key, value in shown.items() if key not in self._unused_keys}
        settings = [(key, label_text(value)) for key, value in shown.items() if (key, value) != ("logit_bias", "none")]
        return {"Settings": aligned(settings, "<<")} | score_sections(self._spec.data, self.metrics)

    def _summary(self) -> tuple[str, str]:
        model = self._spec.model
        if self._spec.family == "custom":
            settings = (f"{key} = {label_text(value)}" for key, value in self.config.items() if key != "kind")
            return f"module {model.kind.rpartition(':')[2]}", ", ".join(settings)
        words = [model.kind, counted(model.layers, "layer"), f"d_model {model.d_model}"]
        if model.mixer != "attention":
            words.append(f"mixer {model.mixer}")
        if model.has_attention:
            words.append(counted(model.heads, "head"))
        if model.attention != "softmax":
            words.append(f"{model.attention} attention")
        return "Transformer", ", ".join(words)


def _with_dataset(spec: SequenceSpec, dataset: Dataset) -> SequenceSpec:
    return dataclasses.replace(spec, data=dataclasses.replace(spec.data, dataset=dataset))
