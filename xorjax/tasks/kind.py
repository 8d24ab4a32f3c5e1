"""What a kind of task must say, and what a model must remember of its data."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from xorjax.metrics.metric import Metric, Prediction
from xorjax.tasks.encoding import PAD, Dataset, Encoder, Form, Layout
from xorjax.tasks.examples import Corpus, Token
from xorjax.tasks.scaling import Mark, Scaling
from xorjax.tasks.tokeniser import Tokeniser


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TaskKind:
    """All that is particular to one kind of answer, such as a label or a number. tasks/kinds/ has a file for each."""

    name: str
    """Checkpoints hold it."""
    fits: Callable[[Corpus, Any, str], bool]
    """Whether a corpus is of this kind, given the `[task]` and the kind of model. The first kind that fits is used."""

    form: Form
    """Where the answers lie among the positions."""
    encode: Encoder
    """Gives one example's source, tokens and targets as ids."""
    loss: Callable[[Any, Any, Dataset, Any], Any]
    """Gives the loss at each position, from the logits, the targets, the data and the label smoothing. Only the
    gradient reads it: the losses in tables and curves are those that `score` gives."""
    score: Callable[[Any, Any, Any, Dataset, float], list[Prediction]]
    """Reads one example's answer from its logits, targets and tokens, the data, and the margin of a tie.
    It gives a prediction for each way of settling ties, and the worst on a whole split counts."""
    curves: tuple[Metric, ...]
    """The metrics that are watched during training. The first on validation data chooses among runs."""
    metrics: tuple[Metric, ...] = ()
    """Its test metrics, if they are not those that `METRICS` lists for the task. The first is then the default."""
    refused_keys: tuple[str, ...] = ()
    """The keys of `[train]` that mean nothing for it."""

    predict: Callable[[Any, Any], Any]
    """Gives what `Model.predict` does, from a `Prompter` and the user's inputs."""
    predict_proba: Callable[[Any, Any], Any] | None = None
    """The same for `Model.predict_proba`."""
    given_examples: Callable[[Any, Any, Any], Dataset]
    """Encodes what `Model.evaluate` is given, from a `Prompter`, the inputs and the outputs."""

    question: Callable[[Dataset], str]
    """Says for the report what the model is asked."""
    tabulate: Callable[[Dataset, Any], dict[str, Any]]
    """Turns a run's stored answers to the test into the columns `input`, `truth`, `prediction` and others."""


class Regression(NamedTuple):
    """What a model that predicts a number remembers beside its tokens."""

    scaling: Scaling
    scores_of_the_mean: Mapping[str, float]
    """The test scores of always guessing the training data's mean."""
    example_row: list[float]
    number_columns: tuple[str | int, ...]
    """The numeric inputs in the training file, by name or by number."""
    decimal: Mark | None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class DataSpec:
    """A task's data as a model knows them. All but `dataset` is saved with the model."""

    kind: TaskKind
    digest: str
    layout: Layout
    longest: int
    longest_output: int
    example: tuple[list[int], list[int]]
    """The source and the tokens of the first test example."""
    window: int | None = None
    table_inputs: int | None = None
    tokeniser: Tokeniser | None = None
    input_column: str | int | None = None
    regression: Regression | None = None
    meets_padding: bool = True
    """Whether any input that a model gets in training or evaluation is padded."""
    files: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Where each file lay and what it held, by the name that the task has for it."""
    dataset: Any = None
    """The `Dataset`. A model that was loaded has none until it is made again."""

    @property
    def scaling(self) -> Scaling | None:
        """How its numbers are standardised, if it has any."""
        return self.regression.scaling if self.regression else None

    @property
    def classes(self) -> list[Token]:
        """The labels or tokens that a model can answer with. A regression has none."""
        return [] if self.regression else list(self.layout.outputs)

    @property
    def num_logits(self) -> int | None:
        """How many logits a position has. A regression has None, since its one output is the prediction itself."""
        return None if self.regression else len(self.layout.output_ids)

    @property
    def value_positions(self) -> range:
        """The places in the input of the tokens that come with a number."""
        return self.layout.value_positions(self.scaling)


def data_spec(kind: TaskKind, dataset: Dataset, files: Mapping[str, Any]) -> DataSpec:
    """Notes what a model must remember of a data set."""
    origin, numbers, regression = dataset.origin, dataset.numbers, None
    if numbers:
        row = numbers.inputs["test"][0].tolist()
        regression = Regression(numbers.scaling, numbers.scores_of_the_mean, row, origin.number_columns, origin.decimal)
    buckets = [bucket for split in dataset.splits.values() for bucket in split]
    source, tokens = ([i for i in array[0].tolist() if i != PAD] for array in dataset.splits["test"][0][:2])

    # Decoding pads, and so does the sample for the curves where it spans several shapes.
    sampled_lengths = {bucket.tokens.shape[1] for name in ("train", "validation") for bucket in dataset.splits[name]}
    is_padded = any(not bucket.tokens.all() for bucket in buckets)
    return DataSpec(
        kind=kind,
        digest=dataset.digest,
        layout=dataset.layout,
        longest=dataset.longest,
        longest_output=dataset.window or max(int((bucket.targets != PAD).sum(1).max()) for bucket in buckets),
        example=(source, tokens),
        window=dataset.window,
        table_inputs=dataset.table_inputs,
        tokeniser=origin.tokeniser,
        input_column=origin.input_column,
        regression=regression,
        meets_padding=dataset.layout.kind == "decoder" or is_padded or len(sampled_lengths) > 1,
        files=files,
        dataset=dataset,
    )
