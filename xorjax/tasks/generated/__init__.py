"""The built-in tasks. Each is a function like a user's own: it samples one example, or lists them all."""

from xorjax.plugins.finding import PartKind
from xorjax.tasks.generated.algorithmic import addition, copy, modular_addition, recall, reverse, sort
from xorjax.tasks.generated.formal import dyck, first, majority, parity
from xorjax.tasks.generated.listops import listops
from xorjax.tasks.generated.scan import scan

_FUNCTIONS = (parity, first, majority, dyck, copy, reverse, sort, recall, modular_addition, addition, listops, scan)
TASKS = PartKind(
    "task",
    {function.__name__: function for function in _FUNCTIONS},
    given=("rng", "length"),
    takes_plug_ins=True,
    other_names=("classification", "pairs", "text", "xor"),
)
