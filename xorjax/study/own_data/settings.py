"""The `[task]` of a study on the user's own data."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from xorjax.study.text import FileFormat
from xorjax.study.transformer_cell import BITS, Buckets, Count, Length, Scored
from xorjax.tasks.tokeniser import Unit, text_library

OWN_TASKS = {"classification": "encoder", "pairs": "encoder_decoder", "text": "decoder"}
"""Each with its default kind of model."""
FILE_KEYS = ("train_file", "validation_file", "test_file")
_METRICS = {
    "classification": ("accuracy", "macro_f1", "nll", "perplexity"),
    "pairs": ("exact_match", "accuracy", "token_f1", "nll", "perplexity", BITS),
    "text": ("nll", "perplexity", "accuracy", BITS),
}
_NOT_FOR = {
    "classification": ("length",),
    "pairs": ("length",),
    "text": ("input", "output", "label", "header", "delimiter", "quoting", "max_length", "too_long", "buckets"),
}

Column = str | Annotated[int, Field(ge=1)]


class OwnTask(FileFormat, Scored):
    """docs/own-data.md explains each field."""

    threshold: float | None = None
    bleu_tokeniser: Literal["13a", "none", "intl", "char", "zh"] = "13a"
    train_file: tuple[str, ...] = ()
    """One file, or two parallel ones."""
    validation_file: tuple[str, ...] = ()
    test_file: tuple[str, ...] = ()
    input: Column | None = None
    output: Column | None = None
    label: Column | None = None
    header: bool | None = None
    tokens: Unit = "words"
    lowercase: bool = False
    vocabulary: Annotated[int, Field(ge=2, le=250_000)] | None = None
    length: Length = 64
    max_length: Length = 512
    too_long: Literal["error", "truncate", "drop"] = "error"
    train_size: Count | None = None
    test_size: Annotated[int, Field(ge=1)] | None = None
    held_out: Annotated[float, Field(ge=0.001, le=0.99)] = 0.2
    data_seed: int = 0
    buckets: Buckets = 6

    @field_validator(*FILE_KEYS, mode="before")
    @classmethod
    def _one_or_two(cls, files: Any) -> Any:
        files = [files] if isinstance(files, str) else files
        if not isinstance(files, list | tuple) or len(files) > 2:
            raise ValueError("should be a file, or two parallel files: the inputs and the outputs")
        return tuple(files)

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_task(cls, values: dict[str, Any]) -> dict[str, Any]:
        name = values["name"]
        return {"metric": _METRICS[name][0], "tokens": "characters" if name == "text" else "words"} | values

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
    def metrics(self) -> list[str]:
        # BLEU needs an optional library, so it is measured only where it is asked for.
        return [*(["bleu"] if (self.name, self.metric) == ("pairs", "bleu") else []), *_METRICS[self.name]]
