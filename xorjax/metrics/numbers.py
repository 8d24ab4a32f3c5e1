"""The metrics of a regression. Its loss is the squared error of the standardised output."""

import math
from typing import Any

from xorjax.metrics.metric import Metric, Prediction, Units, per_token
from xorjax.metrics.tokens import mean_loss


def _absolute_error(prediction: Prediction) -> tuple[Any, Any]:
    return per_token(abs(prediction.predicted - prediction.expected), prediction)


def _error_and_truth(prediction: Prediction) -> tuple[Any, Any]:
    return prediction.losses.sum(), prediction.expected.sum()


def _explained_variance(squared_errors: Any, truths: Any) -> Any:
    """Where all the truths are equal, R^2 is undefined, and 0 by convention."""
    import jax.numpy as jnp

    variance = jnp.var(truths - truths[0])
    return jnp.where(variance > 0, 1 - squared_errors.mean() / variance, 0)


def _root_in_units(mean_squared_error: Any, units: Units) -> Any:
    return units.spread * mean_squared_error.__array_namespace__().sqrt(mean_squared_error)


def _in_units(error: Any, units: Units) -> Any:
    return units.spread * error


RMSE = Metric("rmse", -1, "example", (0, math.inf), mean_loss, convert=_root_in_units)
MAE = Metric("mae", -1, "example", (0, math.inf), _absolute_error, convert=_in_units)
R2 = Metric("r2", 1, "example", (-math.inf, 1), _error_and_truth, reduce=_explained_variance)
