"""A trained Transformer."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from xorjax.errors import InputError
from xorjax.minimal.inspection import Attention
from xorjax.minimal.model import Model
from xorjax.minimal.prompts import prompts_for
from xorjax.minimal.saved_bias import bias_description, restored_bias
from xorjax.models.transformer_config import Architecture
from xorjax.report.words import aligned, counted, label_text
from xorjax.study.transformer_cell import StudyModel, TransformerCell, TransformerTrain
from xorjax.tasks.encoding import END, FIRST_TOKEN, PAD, Layout, Prompt
from xorjax.tasks.examples import Token, as_rows
from xorjax.tasks.tokeniser import Tokeniser

if TYPE_CHECKING:
    from xorjax.models.transformer import Network


def task_description(cell: TransformerCell) -> dict[str, Any]:
    """All that a model must remember of its task in order to predict."""
    splits = [bucket for split in cell.data.splits.values() for bucket in split]
    return {
        "name": cell.task_name,
        "settings": cell.task.model_dump(mode="json"),
        "digest": cell.data.digest,
        "layout": {
            name: list(v) if isinstance(v, tuple) else v for name, v in dataclasses.asdict(cell.data.layout).items()
        },
        "longest": cell.data.longest,
        "longest_output": cell.data.window or max(int((split.targets != PAD).sum(1).max()) for split in splits),
        "input_column": cell.data.input_column,
        "window": cell.data.window,
        "logit_bias": cell.bias and bias_description(cell.bias, cell.sizes),
        "num_params": cell.num_params,
        "tokeniser": cell.data.tokeniser and dataclasses.asdict(cell.data.tokeniser),
        "table_inputs": cell.data.table_inputs,
        "example": [[i for i in array[0].tolist() if i != PAD] for array in cell.data.splits["test"][0][:2]],
    }


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class TransformerModel(Model):
    _config: StudyModel
    _train: TransformerTrain
    _task: dict[str, Any]
    _bias: Any = None
    """The logit bias, or what the user named as it, or None if it is still to be found."""
    _folder: Path | None = None

    @classmethod
    def _restored(cls, description: dict[str, Any], **shared: Any) -> Self:
        config = StudyModel(**{key: v for key, v in description["config"].items() if key in StudyModel.model_fields})
        train = TransformerTrain(**description["train"])
        return cls(_config=config, _train=train, _task=description["task"], **shared)

    def _description(self) -> dict[str, Any]:
        return {"config": self.config, "task": self._task, "train": self._train.model_dump(mode="json")}

    @property
    def config(self) -> dict[str, Any]:
        bias = self._task["logit_bias"] or {"options": {}, "numbers": {}}
        return self._config.model_dump(mode="json") | bias["options"] | bias["numbers"]

    @property
    def num_params(self) -> int:
        return int(self._task["num_params"])

    @property
    def classes(self) -> list[Token]:
        """The labels or tokens that the model can give, in the order of the columns of `predict_proba`."""
        return list(self._task["layout"]["outputs"])

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout(**self._task["layout"])

    @functools.cached_property
    def _tokeniser(self) -> Tokeniser | None:
        return Tokeniser(**self._task["tokeniser"]) if self._task["tokeniser"] else None

    @functools.cached_property
    def _sizes(self) -> Architecture:
        sizes = self._config.architecture(self._layout.vocabulary_size, self._task["longest"], self._layout.output_ids)
        if self._task["logit_bias"] is None:
            return sizes
        is_found = hasattr(self._bias, "terms")
        bias = self._bias if is_found else restored_bias(self._task["logit_bias"], self._bias, self._folder, sizes)
        return dataclasses.replace(sizes, logit_bias=bias)

    def predict_proba(self, X: Iterable[Any]) -> NDArray[np.float64]:
        """A row for each input and a column for each of `classes`: its label's, or in running text the next token's.

        For a truth table, as with the block, P(label 1) for each row.
        """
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
        """
        from xorjax.engine import inference

        layout, classes, rows = self._layout, self.classes, _rows(X)
        if layout.form == "label":
            labels = [classes[best] for best in self._label_shares(rows).argmax(1)]
            return np.array(labels, np.int64) if self._task["table_inputs"] else labels
        prompts = self._prompts(rows, self._task["window"] and max(1, self._task["window"] // 2))
        if layout.form == "tags" and not self._task["window"]:
            said = [(row.argmax(1) + FIRST_TOKEN).tolist() for row in inference.probabilities(self._network(), prompts)]
        else:
            said = self._continuations(prompts)
        answers = ([classes[token - FIRST_TOKEN] for token in ids] for ids in said)
        if (tokeniser := self._tokeniser) is None:
            return list(answers)
        return [
            answer if not isinstance(row, str) else tokeniser.join(answer) if tokeniser.normalised(row) else ""
            for row, answer in zip(rows, answers, strict=True)
        ]

    def attention(self, x: Any = None) -> dict[str, Attention]:
        """Each attention, by a name such as "decoder.0.cross", on one input and the model's own answer to it.

        With no input, on the first test example and its true answer.
        """
        from xorjax.engine import inference

        layout = self._layout
        source, tokens = self._task["example"] if x is None else self._prompts([x])[0]
        if x is not None and layout.form == "sequence":
            (said,) = self._continuations([(source, tokens)])
            tokens = tokens + said[: self._room(source, tokens) - 1]
        sides = {"encoder": layout.names(source or tokens), "decoder": layout.names(tokens)}
        attentions = {}
        for name, arrays in inference.traced_attention(self._network(), source, tokens).items():
            stack, _, kind = name.split(".")
            arrays.pop("x", None)
            is_visible, terms = arrays.pop("visible"), {"base": arrays["terms"].pop("base")} | arrays["terms"]
            arrays["terms"] = {own: np.where(is_visible, term, np.float32("nan")) for own, term in terms.items()}
            attentions[name] = Attention(sides[stack], sides["encoder" if kind == "cross" else stack], **arrays)
        return attentions

    def _continuations(self, prompts: list[Prompt]) -> list[list[int]]:
        from xorjax.engine import inference

        results: dict[int, list[int]] = {}
        # The room to answer in depends on the input alone, so that a prediction does not depend on its neighbours.
        rooms = [self._room(*prompt) for prompt in prompts]
        for room, group in itertools.groupby(sorted(range(len(prompts)), key=rooms.__getitem__), rooms.__getitem__):
            indices, beam = list(group), (self._train.beam, self._train.length_penalty)
            decoded = inference.continuations(self._network(), [prompts[i] for i in indices], room, beam)
            for i, ids in zip(indices, decoded, strict=True):
                results[i] = [int(token) for token in ids if token > END]
        return [results[i] for i in range(len(prompts))]

    def _room(self, source: list[int], tokens: list[int]) -> int:
        room = self._task["longest_output"]
        if self._config.positions == "learned" or self._task["window"]:
            return int(min(room, self._task["longest"] - len(tokens) + 1))
        while room < 2 * (len(source) + len(tokens)):
            room *= 2
        return int(room)

    def _label_shares(self, X: Iterable[Any]) -> NDArray[np.float64]:
        from xorjax.engine import inference

        place = 0 if self._layout.mark_first else -1
        rows = [row[place] for row in inference.probabilities(self._network(), self._prompts(_rows(X)))]
        return np.array(rows, np.float64).reshape(len(rows), len(self.classes))

    def _prompts(self, rows: list[Any], context: int | None = None) -> list[Prompt]:
        positions = self._task["longest"] if self._config.positions == "learned" else None
        return prompts_for(rows, self._task, self._layout, self._tokeniser, positions, context or self._task["window"])

    def _network(self) -> "Network":
        from xorjax.models.transformer import Network

        params: dict[str, Any] = self.params
        return Network(self._sizes, self._config.flags, params, (self._task["logit_bias"] or {}).get("numbers", {}))

    def _sections(self) -> dict[str, list[str]]:
        return {
            "Settings": aligned(
                [
                    (key, label_text(value))
                    for key, value in self.config.items()
                    if value not in (None, [], "none") or key in ("norm", "positions", "score_scale")
                ],
                "<<",
            ),
            "Metrics": aligned([(name, f"{value:.4f}") for name, value in self.metrics.items()], "<>"),
        }

    def _summary(self) -> tuple[str, str]:
        config = self._config
        layers, heads = counted(config.layers, "layer"), counted(config.heads, "head")
        return ("Transformer", f"{config.kind}, {layers}, d_model {config.d_model}, {heads}")


def _rows(X: Any) -> list[Any]:
    if isinstance(X, str) or not isinstance(X, Iterable):
        raise InputError("X must be a list of inputs; for one input, write [input]")
    return as_rows(X)
