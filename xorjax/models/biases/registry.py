"""The built-in logit biases, by name."""

from collections.abc import Callable
from typing import Any

from xorjax.models.biases.ascender import ascender

BIASES: dict[str, Callable[..., Any]] = {"ascender": ascender}
