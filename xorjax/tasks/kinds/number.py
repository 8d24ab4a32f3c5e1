"""Regression: one number for each input. The model's one logit is its prediction of the standardised output."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import InputError
from xorjax.metrics.metric import Prediction
from xorjax.metrics.numbers import MAE, R2, RMSE
from xorjax.metrics.tokens import LOSS
from xorjax.tasks.answers import example_columns
from xorjax.tasks.encoding import PAD, Dataset
from xorjax.tasks.examples import Corpus
from xorjax.tasks.kind import TaskKind
from xorjax.tasks.kinds.label import LABEL
from xorjax.tasks.kinds.tokens import as_test_data, question
from xorjax.tasks.prompts import number_table, paired
from xorjax.tasks.scaling import VALUE, Numbers


def _fits(corpus: Corpus, task: Any, model_kind: str) -> bool:
    return corpus.numbers is not None


def _squared_error(logits: Any, targets: Any, dataset: Dataset, smoothing: Any = 0.0) -> Any:
    import jax.numpy as jnp

    return jnp.where(targets != PAD, (logits[..., 0] - targets) ** 2, 0)


def _score(logits: Any, targets: Any, tokens: Any, dataset: Any, margin: float) -> list[Prediction]:
    """A metric of the user's own gets the prediction and the truth in the user's units."""
    import jax.numpy as jnp

    from xorjax.metrics.plug_in import Answer

    is_asked, (_, mean, spread) = targets != PAD, dataset.numbers.scaling.output
    answer = Answer(mean + spread * logits, jnp.where(is_asked, mean + spread * targets, 0), is_asked, tokens)
    predicted, losses = jnp.where(is_asked, logits[:, 0], 0), _squared_error(logits, targets, dataset)
    return [Prediction(predicted, targets, is_asked, losses, plug_in_arguments=answer)]


def _predict(model: Any, X: Any) -> NDArray[np.float64]:
    standardised = model.label_logits(model.prompts(X))[:, 0]
    return np.asarray(model.data.regression.scaling.output.restored(standardised))


def _given_examples(model: Any, X: Any, y: Any) -> Dataset:
    (X, outputs), scaling = paired(X, y), model.data.regression.scaling
    table = number_table(X, model.data.regression) if scaling.inputs else np.zeros((len(outputs), 0))
    inputs = scaling.tokens(table) if scaling.inputs else model.tokens(model.rows(X))
    try:
        amounts = np.asarray(outputs, np.float64).reshape(len(inputs))
    except (TypeError, ValueError):
        raise InputError("a regression needs one number for each input") from None
    if not np.isfinite(amounts).all():
        raise InputError(f"output {np.isfinite(amounts).argmin() + 1} is not a finite number")
    numbers = Numbers(scaling, {"train": table, "test": table}, {"train": amounts, "test": amounts})
    return as_test_data([(tokens, VALUE) for tokens in inputs], model.data, numbers=numbers)


def _tabulate(dataset: Any, answers: NDArray[np.float32]) -> dict[str, Any]:
    truths = dataset.numbers.outputs["test"]
    predictions = dataset.numbers.scaling.output.restored(answers[dataset.test_order, 0])
    return example_columns(dataset) | {"truth": truths, "prediction": predictions, "error": predictions - truths}


NUMBER = TaskKind(
    name="number",
    fits=_fits,
    form="label",
    encode=LABEL.encode,
    loss=_squared_error,
    score=_score,
    curves=(LOSS, *(metric.on("validation") for metric in (RMSE, MAE, R2)), R2.on("train")),
    refused_keys=("label_smoothing", "beam", "length_penalty"),
    predict=_predict,
    given_examples=_given_examples,
    question=partial(question, "a number"),
    tabulate=_tabulate,
)
