"""Has XLA compile hastily in the tests, most of whose programs run once, on tiny arrays.

Their time is then nearly all compiling, of which XLA's optimisations are three quarters. The engine's training code
keeps the options that the engine chose, except that a brief training with a plug-in is as hasty as a plain model's.
Other processes are left alone, so they run as they do for users.
"""

import jax
from jax._src import compiler

from xorjax.engine import plan
from xorjax.engine.compiling import _CPU_OPTIONS
from xorjax.engine.workers import HASTY_OPTIONS, accepted

usual_compile_options = compiler.get_compile_options
usual_has_parts = plan.has_parts


def compile_hastily(monkeypatch):
    # XLA_FLAGS could say the same, but a flag that a release of XLA does not know ends the process.
    hasty = accepted(HASTY_OPTIONS, jax.devices("cpu")[0])

    def compile_options(*arguments, env_options_overrides=None, **others):
        chosen = env_options_overrides or {}
        is_training_code = chosen.keys() & _CPU_OPTIONS.keys()
        options = chosen if is_training_code else hasty | chosen
        return usual_compile_options(*arguments, env_options_overrides=options, **others)

    monkeypatch.setattr(compiler, "get_compile_options", compile_options)
    monkeypatch.setattr(plan, "has_parts", lambda cell: False)


def compile_as_usual(monkeypatch):
    monkeypatch.setattr(compiler, "get_compile_options", usual_compile_options)
    monkeypatch.setattr(plan, "has_parts", usual_has_parts)
