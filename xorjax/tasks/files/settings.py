"""The `[task]` of a study on the user's own data."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from xorjax.metrics import METRICS
from xorjax.metrics.metric import Metric
from xorjax.tasks.files.table import ColumnKey, ColumnKeys
from xorjax.tasks.files.text import FileFormat
from xorjax.tasks.scaling import Mark
from xorjax.tasks.settings import BucketCount, Count, Length, Scored
from xorjax.tasks.tokeniser import Unit, text_library

OWN_TASKS = {"classification": "encoder", "regression": "encoder", "pairs": "encoder_decoder", "text": "decoder"}
"""Each with its default kind of model."""
FILE_KEYS = ("train_file", "validation_file", "test_file")
DEFAULT_METRICS = {"classification": "accuracy", "regression": "rmse", "pairs": "exact_match", "text": "nll"}
_FOR_ROWS = ("input", "output", "label", "header", "delimiter", "quoting", "totals", "missing")
_NOT_FOR = {
    "regression": ("length", "bleu_tokeniser", "similar_labels"),
    "classification": ("length",),
    "pairs": ("length", "similar_labels"),
    "text": (*_FOR_ROWS, "similar_labels", "max_length", "too_long", "buckets"),
}


def _one_or_two(files: Any) -> tuple[Any, ...]:
    files = [files] if isinstance(files, str) else files
    if not isinstance(files, list | tuple) or len(files) > 2:
        raise ValueError("should be a file, or two parallel files: the inputs and the outputs")
    return tuple(files)


Files = Annotated[tuple[str, ...], BeforeValidator(_one_or_two)]


class OwnTask(FileFormat, Scored):
    """A task on the user's own files."""

    name: str
    """`classification`, `regression`, `pairs` or `text`."""
    metric: str = ""
    """The test metric. Unset: `accuracy` for `classification`, `rmse` for `regression`, `exact_match` for `pairs`
    and `nll` for `text`."""
    threshold: float | None = None
    """Unset: nothing counts as solved, and cells are only compared."""
    bleu_tokeniser: Literal["13a", "none", "intl", "char", "zh"] = "13a"
    """sacreBLEU's tokeniser, with `none` for text that is tokenised already. The manifest gives the signature."""
    train_file: Files = ()
    """A path relative to the study, or two parallel files: `["train.en", "train.de"]`."""
    validation_file: Files = ()
    """Unset: cut from the training data."""
    test_file: Files = ()
    """Unset: cut from the training data."""
    input: ColumnKey | None = None
    """The input's column, by name or by its number from 1. Unset: found from the file."""
    output: ColumnKey | None = None
    """The same for the output."""
    label: ColumnKey | None = None
    """Another name for `output`."""
    header: bool | None = None
    """Whether the first row names the columns. Unset: found from the file."""
    totals: Literal["drop", "keep"] | None = None
    """What becomes of rows that look like a spreadsheet's totals. Unset: one that is named so and adds up is dropped,
    and any other is an error."""
    missing: Literal["error", "drop", "keep"] = "error"
    """What becomes of a row whose output is empty. In a regression, the same for any number that is empty, `NA` or a
    code such as -999. `keep` takes an empty output of `pairs`, or such a code, as it is."""
    similar_labels: Literal["error", "merge", "keep"] = "error"
    """What becomes of labels that differ only in case or spacing. `merge` gives them their commonest spelling."""
    split_overlap: Literal["drop", "keep"] | None = None
    """What becomes of training examples that are also validation or test examples, and of validation examples that are
    also test examples. Unset: they are dropped, but it is an error if they are most of their split."""
    tokens: Unit = "words"
    """`characters` by default for `text`. Subwords are SentencePiece's byte pairs, shared by inputs and outputs.
    Words end at spaces, and for `classification` and `regression` also shed the punctuation at their ends."""
    lowercase: bool = False
    """Labels keep their case."""
    vocabulary: Annotated[int, Field(ge=2, le=250_000)] | None = None
    """The most tokens to keep, chosen on the training data alone. Unset: 30,000, or 4,000 subwords."""
    length: Length = 64
    """For `text`, the tokens in a window."""
    max_length: Length = 512
    """The most tokens in an input or an output."""
    too_long: Literal["error", "truncate", "drop"] = "error"
    """What becomes of longer examples. A warning counts those that are truncated or dropped."""
    train_size: Count | None = None
    """Train on only this many inputs, or for `text` tokens."""
    test_size: Annotated[int, Field(ge=1)] | None = None
    """The inputs, or for `text` characters, in each split that is cut from the training data."""
    held_out: Annotated[float, Field(ge=0.001, le=0.99)] = 0.2
    """Without `test_size`, each split that has no file takes half of this share of the training data."""
    data_seed: int = 0
    """Chooses another cut."""
    buckets: BucketCount = 6
    """The most groups by length. More pad less and compile longer."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_task(cls, values: dict[str, Any]) -> dict[str, Any]:
        name = values["name"]
        return {"metric": DEFAULT_METRICS[name], "tokens": "characters" if name == "text" else "words"} | values

    @model_validator(mode="after")
    def _keys_fit_the_task(self) -> Self:
        for key in _NOT_FOR[self.name]:
            if getattr(self, key) != type(self).model_fields[key].default:
                hint = "; max_length limits an example" if key == "length" else ""
                raise ValueError(f"{key} does not apply to the task {self.name!r}{hint}")
        if self.name == "text" and any(len(getattr(self, key)) > 1 for key in FILE_KEYS):
            raise ValueError("the task 'text' takes one file for each split")
        if self.output is not None and self.label is not None:
            raise ValueError("label and output both name the column to predict; give one")
        if self.metric == "bleu":
            text_library("sacrebleu", "BLEU")
        return self

    @property
    def metrics(self) -> list[Metric]:
        return [metric for metric in METRICS[self.name] if not metric.is_optional or metric.name == self.metric]


def _as_mark(name: Any) -> Any:
    return {"point": ".", "comma": ","}.get(name, name) if isinstance(name, str) else name


DecimalMark = Annotated[Mark | None, BeforeValidator(_as_mark)]


class RegressionTask(OwnTask):
    """A task whose output is a number."""

    input: ColumnKeys = None  # type: ignore[assignment]
    """A column of text or of numbers, or a list of columns of numbers. Unset: found from the file."""
    decimal: DecimalMark = None
    """The decimal mark, which may also be written `point` or `comma`. Unset: found from each column's values."""

    @model_validator(mode="after")
    def _numbers_have_no_tokens(self) -> Self:
        for key in ("tokens", "lowercase", "vocabulary", "too_long") if isinstance(self.input, tuple) else ():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} applies to text, but a list of inputs holds numbers")
        return self


OWN_TASK_CONFIGS: dict[str, type[OwnTask]] = dict.fromkeys(OWN_TASKS, OwnTask) | {"regression": RegressionTask}
