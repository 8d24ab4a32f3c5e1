"""Identifies code by what it computes: the operations and the constants that JAX records when it traces it.

Each value is digested from the operation that made it and from that operation's inputs. So names, comments, unused
values and the division into functions leave no mark.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from xorjax import __version__
from xorjax.core.tracing import is_key

# These only call a jaxpr. A custom rule for the gradient shows when the gradient is traced.
_CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_PRINTS = {"debug_callback", "debug_print"}
_CALLBACKS = {"pure_callback", "io_callback"}


def program_digest(function: Callable[..., Any], *arguments: Any) -> str:
    """Identifies what a function computes for arguments of these shapes and types, whose values play no part.

    The keys of the dicts that it takes and gives are part of the identity.
    """
    # The lambda is new to JAX, which would otherwise give the trace that it has kept for this function.
    with jax.default_matmul_precision(None):
        traced, results = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
    keys = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path((arguments, results))]
    return _digest(keys, _describe(traced))[:24]


@functools.cache
def environment() -> str:
    """Identifies what else decides a digest: the libraries that are traced, and the device that computes constants."""
    versions = [importlib.metadata.version(name) for name in ("jax", "flax", "optax", "numpy")]
    return _digest(__version__, versions, jax.default_backend(), np.show_config("dicts").get("SIMD Extensions"))[:24]


def _digest(*descriptions: Any) -> str:
    return hashlib.sha256(repr(descriptions).encode()).hexdigest()


def _outputs(program: Any, inputs: Sequence[str], effects: list[str]) -> list[str]:
    """Digests a jaxpr's outputs, given the digests of its inputs. `effects` gains its uses of references."""
    jaxpr, constants = (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, ())
    digests = dict(zip(jaxpr.invars, inputs, strict=True))
    digests |= {variable: _constant(value) for variable, value in zip(jaxpr.constvars, constants, strict=False)}

    def read(variable: Any) -> str:
        is_literal = isinstance(variable, Literal)
        return _constant(variable.val, variable.aval.dtype) if is_literal else digests[variable]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, [read(variable) for variable in equation.invars]
        if name in _CALLS:
            called = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            digests.update(zip(equation.outvars, _outputs(called, operands, effects), strict=True))
        elif name not in _PRINTS:
            settings = _callback_results(equation) if name in _CALLBACKS else _describe(equation.params)
            operation = _digest(name, settings, operands, effects[-1:] if equation.effects else [])
            if equation.effects:
                effects.append(operation)
            digests |= {out: _digest(operation, i, _type(out)) for i, out in enumerate(equation.outvars)}
    return [read(variable) for variable in jaxpr.outvars]


def _type(variable: Any) -> str:
    return f"{getattr(variable.aval, 'dtype', '')}{getattr(variable.aval, 'shape', '')}"


def _constant(value: Any, dtype: Any = None) -> str:
    if isinstance(value, jax.Array) and is_key(value):
        return _digest(str(value.dtype), _constant(jax.random.key_data(value)))
    array = np.asarray(value, dtype)
    return _digest(str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest())


def _describe(setting: Any) -> Any:
    """Describes an operation's settings in a way that is the same in every process."""
    if isinstance(setting, ClosedJaxpr | Jaxpr):
        variables = (setting.jaxpr if isinstance(setting, ClosedJaxpr) else setting).invars
        effects: list[str] = []
        outputs = _outputs(setting, [_digest(i, _type(variable)) for i, variable in enumerate(variables)], effects)
        return _digest(outputs, effects)
    if isinstance(setting, Mapping):
        return [(str(key), _describe(setting[key])) for key in sorted(setting, key=str) if setting[key] is not None]
    if isinstance(setting, tuple | list):
        return [_describe(item) for item in setting]
    if isinstance(setting, np.ndarray | np.generic | jax.Array):
        return _constant(setting)
    if dataclasses.is_dataclass(setting) and not isinstance(setting, type):
        return _describe({field.name: getattr(setting, field.name) for field in dataclasses.fields(setting)})
    # A function among the settings comes with its jaxpr, and so only its name would be new.
    if callable(setting) and not isinstance(setting, type):
        return "a function"
    return re.sub(r" at 0x\w+", "", repr(setting))


def _callback_results(callback: Any) -> list[str]:
    """Identifies a callback, which is Python that JAX cannot see into, by what it gives for fixed random inputs."""
    rng = np.random.RandomState(0)
    inputs = [np.asarray(rng.uniform(0, 2, given.aval.shape), given.aval.dtype) for given in callback.invars]
    return [_constant(answer) for answer in callback.primitive.bind(*inputs, **callback.params)]
