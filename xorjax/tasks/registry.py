"""The generated tasks, by name."""

from collections.abc import Callable
from typing import Any

from xorjax.tasks.algorithmic import addition, copy, modular_addition, recall, reverse, sort
from xorjax.tasks.formal import dyck, first, majority, parity
from xorjax.tasks.listops import listops
from xorjax.tasks.scan import scan

_FUNCTIONS = (parity, first, majority, dyck, copy, reverse, sort, recall, modular_addition, addition, listops, scan)
TASKS: dict[str, Callable[..., Any]] = {function.__name__: function for function in _FUNCTIONS}
