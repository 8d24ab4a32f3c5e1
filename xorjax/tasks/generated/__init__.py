"""The built-in tasks. Each is a function like a user's own: it samples one example, or lists them all."""

from xorjax.plugins.finding import PartKind
from xorjax.tasks.generated import basic
from xorjax.tasks.generated.flip_flop import flip_flop
from xorjax.tasks.generated.fuzzy_recall import fuzzy_recall
from xorjax.tasks.generated.induction import induction
from xorjax.tasks.generated.modular_arithmetic import modular_arithmetic
from xorjax.tasks.generated.mqar import mqar
from xorjax.tasks.generated.noisy_recall import noisy_recall
from xorjax.tasks.generated.selective_copy import selective_copy
from xorjax.tasks.generated.word_problem import word_problem

_OF_MEMORY = (mqar, fuzzy_recall, noisy_recall, induction, selective_copy)
_OF_STATE = (word_problem, modular_arithmetic, flip_flop)
TASKS = PartKind(
    "task",
    {function.__name__: function for function in (*basic.FUNCTIONS, *_OF_MEMORY, *_OF_STATE)},
    given=("rng", "length"),
    takes_plug_ins=True,
    other_names=("classification", "pairs", "text", "xor"),
)
ANSWERED_BY_THE_NEXT_TOKEN = ("flip_flop",)
"""The tasks that only a decoder may train on, since any other model could read its answers."""
