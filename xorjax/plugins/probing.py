"""Runs and traces a user's code on made-up inputs, to tell what it computes and whether that is sound."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from xorjax import __version__
from xorjax.core.formatting import counted
from xorjax.core.tensors import Tensor
from xorjax.core.tracing import is_key

TOLERANCE = 1e-4
"""A relative difference above this is no rounding."""

ParamGetter = Callable[[str, Tensor], Array]
"""Gives the value of the parameter that a part asks for."""

_FEWEST_CUTS, _WORK_OF_ALL_CUTS = 8, 2**27
# These only call a jaxpr. A custom rule for the gradient shows when the gradient is traced.
_CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_PRINTS = {"debug_callback", "debug_print"}
_CALLBACKS = {"pure_callback", "io_callback"}


@contextmanager
def probed_on(inputs: str | int) -> Iterator[None]:
    """Computes in full precision, and notes on an error what the plug-in was given: words, or a number of tokens."""
    try:
        with jax.default_matmul_precision("highest"):
            yield
    except Exception as error:
        error.add_note(f"on {inputs if isinstance(inputs, str) else counted(inputs, 'token')}")
        raise


def trace_params(function: Callable[[ParamGetter, Any], Any], inputs: Any) -> tuple[dict[str, Tensor], Any]:
    """Traces a function, and gives the parameters that it asks for and the shapes of its results."""
    tensors: dict[str, Tensor] = {}

    def declare(name: str, tensor: Tensor) -> Array:
        # The host draws the initial values.
        if not all(isinstance(value, int | float | np.number) for value in (tensor.centre, tensor.spread)):
            raise TypeError(f"the parameter {name!r} needs plain numbers as init and spread, or a function as init")
        if tensor.initialiser:
            _check_initialiser(name, tensor.initialiser, tensor.shape)
        tensors[name] = tensor._replace(centre=float(tensor.centre), spread=float(tensor.spread))
        return jnp.zeros(tensor.shape)

    return tensors, jax.eval_shape(lambda inputs: function(declare, inputs), inputs)


def _check_initialiser(name: str, initialiser: Callable[..., Any], shape: tuple[int, ...]) -> None:
    """Refuses a function that could not be called later, outside the trace in which the part has made it."""
    traced = jax.make_jaxpr(lambda key: initialiser(key, shape))(_any_key())
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise TypeError(f"the init of the parameter {name!r} reads an array from outside; compute all of it inside")
    if [aval.shape for aval in traced.out_avals] != [shape]:
        raise TypeError(f"the init of the parameter {name!r} should give one array of shape {shape}")


@functools.cache
def _any_key() -> Any:
    return jax.eval_shape(jax.random.key, 0)


def are_finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def relative_difference(before: Any, after: Any, axis: int | None = None) -> Any:
    """Gives the largest difference between two arrays, against the size of its entry and of a typical one."""
    before, after = np.asarray(before, np.float64), np.asarray(after, np.float64)
    with np.errstate(invalid="ignore"):
        scale = 1 + np.abs(before) + np.median(np.abs(before))
        return np.nan_to_num(np.abs(before - after) / scale).max(axis)


def cut_points(tokens: int, work: int) -> list[int]:
    """Lists the places at which to cut a sequence when looking for a leak. `work` is the numbers that a call computes.

    A leak shows only at a cut that it crosses. So all are tried while that is cheap, and otherwise the likeliest:
    one inside a block, the last, the edges of blocks whose size is a power of two, and then others at random.
    """
    edges = [2**power for power in reversed(range(tokens.bit_length()))]
    at_random = np.random.RandomState(0).permutation(tokens).tolist()
    in_order = dict.fromkeys([tokens * 13 // 23, tokens - 1, *edges, *at_random])
    return [cut for cut in in_order if 0 < cut < tokens][: max(_FEWEST_CUTS, _WORK_OF_ALL_CUTS // work)]


def find_leak(run: Callable[[slice], Any], cuts: Iterable[int], window: int = 0) -> tuple[int, float]:
    """Finds the first cut at which changing later tokens moves earlier results, and by how much. Zeros mean none.

    `run` gives a row for each token, with a slice of the tokens changed. With a `window`, the earlier tokens are
    changed, and the results whose window holds none of them are watched.
    """
    before = run(slice(0))
    for cut in cuts:
        changed, watched = (slice(cut), slice(cut + window - 1, None)) if window else (slice(cut, None), slice(cut))
        if (by := relative_difference(before[watched], run(changed)[watched])) > TOLERANCE:
            return cut, by
    return 0, 0.0


def program_digest(function: Callable[..., Any], *arguments: Any) -> str:
    """Identifies what a function computes for arguments of these shapes and types, whose values play no part.

    The keys of the dicts that it takes and gives are part of the identity.
    """
    # The lambda is new to JAX, which would otherwise give the trace that it has kept for this function.
    with jax.default_matmul_precision(None):
        traced, results = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise TypeError("it keeps an array from an earlier call, but each call must stand alone")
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
