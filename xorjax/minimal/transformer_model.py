"""A trained Transformer."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from xorjax.errors import InputError
from xorjax.minimal.inspection import Attention
from xorjax.minimal.model import Model
from xorjax.models.transformer_config import Architecture, TransformerConfig, count_params
from xorjax.report.words import aligned, counted, label_text
from xorjax.study.transformer_cell import TransformerCell, TransformerTrain
from xorjax.tasks.encoding import END, FIRST_TOKEN, PAD, Layout
from xorjax.tasks.examples import Token, as_tokens
from xorjax.tasks.truth_table import as_bits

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
        "longest_output": max(int((split.targets != PAD).sum(1).max()) for split in splits),
        "table_inputs": cell.data.table_inputs,
        "example": [[i for i in array[0].tolist() if i != PAD] for array in cell.data.splits["test"][0][:2]],
    }


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class TransformerModel(Model):
    _config: TransformerConfig
    _train: TransformerTrain
    _task: dict[str, Any]

    @classmethod
    def _restored(cls, description: dict[str, Any], **shared: Any) -> Self:
        config, train = TransformerConfig(**description["config"]), TransformerTrain(**description["train"])
        return cls(_config=config, _train=train, _task=description["task"], **shared)

    def _description(self) -> dict[str, Any]:
        return {"config": self.config, "task": self._task, "train": self._train.model_dump(mode="json")}

    @property
    def config(self) -> dict[str, Any]:
        return self._config.model_dump(mode="json")

    @property
    def num_params(self) -> int:
        return count_params(self._config.tensors(self._sizes))

    @property
    def classes(self) -> list[Token]:
        """The labels or tokens that the model can give, in the order of the columns of `predict_proba`."""
        return list(self._task["layout"]["outputs"])

    @property
    def _layout(self) -> Layout:
        return Layout(**self._task["layout"])

    @property
    def _sizes(self) -> Architecture:
        return self._config.architecture(self._layout.vocabulary_size, self._task["longest"], self._layout.output_ids)

    def predict_proba(self, X: Iterable[Any]) -> NDArray[np.float64]:
        """For a task with labels, a row for each input and a column for each of `classes`.

        For a truth table, as with the block, P(label 1) for each row.
        """
        if self._layout.form != "label":
            raise InputError(
                "predict_proba is for tasks with one label an input; this one gives sequences, so use predict"
            )
        shares = self._label_shares(X)
        return shares[:, np.equal(self.classes, 1)].sum(1) if self._task["table_inputs"] else shares

    def predict(self, X: Iterable[Any]) -> Any:
        """For each input (a list of tokens, or text with spaces between them), a label or a list of tokens.

        Sequences are decoded with the study's beam. A tagging task gets a token for every position.
        """
        from xorjax.engine import inference

        layout, classes = self._layout, self.classes
        if layout.form == "label":
            labels = [classes[best] for best in self._label_shares(X).argmax(1)]
            return np.array(labels, np.int64) if self._task["table_inputs"] else labels
        prompts = self._prompts(X)
        if layout.form == "tags":
            return [
                [classes[best] for best in row.argmax(1)] for row in inference.probabilities(self._network(), prompts)
            ]
        return [[classes[token - FIRST_TOKEN] for token in ids] for ids in self._continuations(prompts)]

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
            attentions[name] = Attention(sides[stack], sides["encoder" if kind == "cross" else stack], **arrays)
        return attentions

    def _continuations(self, prompts: list[tuple[list[int], list[int]]]) -> list[list[int]]:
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
        if self._config.positions == "learned":
            return int(min(room, self._task["longest"] - len(tokens) + 1))
        while room < 2 * (len(source) + len(tokens)):
            room *= 2
        return int(room)

    def _label_shares(self, X: Iterable[Any]) -> NDArray[np.float64]:
        from xorjax.engine import inference

        place = 0 if self._layout.mark_first else -1
        rows = [row[place] for row in inference.probabilities(self._network(), self._prompts(X))]
        return np.array(rows, np.float64).reshape(len(rows), len(self.classes))

    def _prompts(self, X: Any) -> list[tuple[list[int], list[int]]]:
        if isinstance(X, str) or not isinstance(X, Iterable):
            raise InputError("X must be a list of inputs; for one input, write [input]")
        layout, width = self._layout, self._task["table_inputs"]
        rows = list(X.to_numpy() if hasattr(X, "to_numpy") else X)
        if width:
            bits = as_bits([row.split() if isinstance(row, str) else row for row in rows], "X")
            if rows and bits.shape[1:] != (width,):
                raise InputError(f"expected X of shape (rows, {width}), got {bits.shape}")
            rows = bits.tolist()
        inputs = list(map(as_tokens, rows))
        if unknown := sorted({str(token) for row in inputs for token in row} - layout.ids.keys()):
            warnings.warn(f"tokens that the task never had are read as unknown: {unknown[:10]}", stacklevel=2)
        prompts = [layout.prompt(row) for row in inputs]
        for number, prompt in enumerate(prompts, 1):
            if self._config.positions == "learned" and max(map(len, prompt)) > self._task["longest"]:
                raise InputError(f"input {number} is too long: the model has {self._task['longest']} learned positions")
        return prompts

    def _network(self) -> "Network":
        from xorjax.models.transformer import Network

        params: dict[str, Any] = self.params
        return Network(self._sizes, self._config.flags, params)

    def _sections(self) -> dict[str, list[str]]:
        return {
            "Settings": aligned(
                [(key, label_text(value)) for key, value in self._config if value not in (None, ())], "<<"
            ),
            "Metrics": aligned([(name, f"{value:.4f}") for name, value in self.metrics.items()], "<>"),
        }

    def _summary(self) -> tuple[str, str]:
        config = self._config
        layers, heads = counted(config.layers, "layer"), counted(config.heads, "head")
        return ("Transformer", f"{config.kind}, {layers}, d_model {config.d_model}, {heads}")
