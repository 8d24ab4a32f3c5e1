"""What the user's own module is given, and the checks that it must pass, at each length that its study has."""

import inspect
import itertools
import math
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from flax.errors import ScopeParamShapeError
from jax import Array

from xorjax.models.custom.frameworks import MODES, Linen, framework_of
from xorjax.models.custom.module import FlatModule, ModuleSizes, Tensors
from xorjax.plugins.binding import Bound, Contract, Fault, Numbers
from xorjax.plugins.finding import Part
from xorjax.plugins.probing import (
    TOLERANCE,
    are_finite,
    cut_points,
    find_leak,
    probed_on,
    program_digest,
    relative_difference,
)
from xorjax.tasks.encoding import PAD

_KEYS = 16
_SHORTER_LENGTHS = 8
_MOST_SAMPLED_TOKENS = 256
_TOLERANCE_IN_HALF_PRECISION = 0.03
_NOT_FINITE = (
    "its logits or gradients are not finite for {} random tokens. Guard each norm, root and division, and size each "
    "table by `vocabulary` or `max_length`, since a row past its end is NaN. Mask with -1e9, and not with -inf"
)


class ModuleContract(Contract):
    def check_signature(self, part: Part) -> None:
        if framework_of(part.function) is None:
            raise Fault("it should be a class, and not an instance, that extends flax.linen.Module or flax.nnx.Module")
        for name, (_, default) in part.options.items():
            wanted = part.parameters[name].annotation
            is_class = inspect.isclass(wanted) and wanted not in (inspect.Parameter.empty, Any)
            if default is ... and is_class and wanted not in (bool, int, float, str, tuple):
                raise Fault(
                    f"its field `{name}` is a {wanted.__name__}, which no study can give. "
                    "Wrap it in a module whose fields are numbers, switches and words"
                )

    def traces_floats(self, part: Part) -> bool:
        # An NNX module keeps its fields in its structure, which is static.
        return framework_of(part.function) is Linen

    def programs(self, bound: Bound, numbers: Numbers, sizes: ModuleSizes) -> list[Any]:
        module = FlatModule(bound, sizes, dict(numbers))
        with probed_on("one example's ids, of shape (tokens,) with no batch axis"):
            start = program_digest(module.init, np.uint32(0), module.example_numbers)
            _check_variables(module)
            roles = sorted(module.roles.items())
        return [start, roles, *(_program_at(module, length) for length in sizes.lengths)]

    def check(self, bound: Bound, numbers: Numbers, sizes: ModuleSizes) -> str:
        module = FlatModule(bound, sizes, dict(numbers))
        start, tokens = module.initial(0, numbers), _random_tokens(sizes)
        tensors = jax.device_put(start | _perturbed({name: start[name] for name in module.roles}))
        for length in sizes.trained_lengths:
            _check_training(module, start, tokens[:length])
        for length in sizes.lengths:
            if not are_finite(_logits(module, start, tokens[:length])):
                raise Fault(_NOT_FINITE.format(length))
            _check_randomness(module, tensors, tokens[:length])
        passed = "right shape, no mutable state, finite gradients"
        if sizes.layout == "decoder":
            for length in sizes.lengths:
                for is_training in (False, True) if length in sizes.trained_lengths else (False,):
                    _check_future(module, tensors, tokens[:length], is_training)
        if sizes.meets_padding:
            _check_padding(module, tensors, tokens)
        if sizes.layout == "decoder":
            return f"{passed}, no leak of the future"
        return f"{passed}, no leak of padding" if sizes.meets_padding else passed

    def sample(self, bound: Bound, numbers: Numbers, sizes: ModuleSizes) -> Any:
        module = FlatModule(bound, sizes, dict(numbers))
        params = _perturbed({name: np.zeros(module.stand_ins[name].shape, np.float32) for name in module.param_names})
        # Flax's initialisers may draw otherwise in another release, so only the constants come from them.
        initial = module.initial(0, numbers) if module.stand_ins.keys() - params.keys() else {}
        # Checkpoints hold numbers that follow from these values as float32, whatever their own types.
        tensors = {name: np.float32(array.real) for name, array in initial.items()} | params
        length = min(sizes.max_length, _MOST_SAMPLED_TOKENS)
        return _logits(module, tensors, _random_tokens(sizes)[: length if module.accepts(length) else None])


MODULES = ModuleContract("kind", {}, ("vocabulary", "max_length", "layout", "rngs", "parent", "name", *MODES))


def _random_tokens(sizes: ModuleSizes) -> Any:
    # Checkpoints hold numbers that follow from these draws, and only RandomState promises never to change them.
    return np.random.RandomState(0).randint(1, sizes.vocabulary, sizes.max_length, np.int32)


def _padded(tokens: Any, real: int) -> Any:
    return np.where(np.arange(len(tokens)) < real, tokens, PAD)


def _perturbed(params: Tensors) -> dict[str, Any]:
    """Moves parameters at random, since one that starts at zero hides whatever it multiplies."""
    rng, moved = np.random.RandomState(1), {}
    for name, tensor in sorted(params.items()):
        spread = 0.5 / math.sqrt(max(1, math.prod(tensor.shape[:-1])))
        shift = rng.uniform(-spread, spread, tensor.shape) * (1 + 1j if np.iscomplexobj(tensor) else 1)
        moved[name] = np.asarray(tensor + shift, tensor.dtype)
    return moved


def _training_step(module: FlatModule, tensors: Tensors, numbers: Numbers, tokens: Array, key: Array) -> dict[str, Any]:
    """Calls the module as training does, with the gradient."""

    def loss(params: Tensors) -> tuple[Array, Any]:
        logits, variables = module.call({**tensors, **params}, numbers, tokens, key, is_training=True)
        return jax.nn.log_softmax(logits)[:, 0].sum(), (logits, variables)

    gradients, (logits, variables) = jax.grad(loss, has_aux=True)({name: tensors[name] for name in module.roles})
    return {"logits": logits, "gradients": gradients, "variables": variables}


def _program_at(module: FlatModule, length: int) -> str:
    """Identifies what evaluation computes on so many tokens, and what training does if it has that length."""

    def program(tensors: Any, numbers: Numbers, tokens: Any, key: Any) -> Any:
        is_trained = length in module.sizes.trained_lengths
        in_training = _training_step(module, tensors, numbers, tokens, key) if is_trained else None
        return module.call(tensors, numbers, tokens)[0], in_training

    tokens = np.ones(length, np.int32)
    try:
        with probed_on(length):
            return program_digest(program, module.stand_ins, module.example_numbers, tokens, jax.random.key(0))
    except ScopeParamShapeError:
        advice = "size them by a field `max_length`"
        raise Fault(f"its parameters depend on the number of tokens, which varies; {advice}") from None


# These two are compiled once for all the values of the traced fields.
@partial(jax.jit, static_argnums=0)
def _compiled_training_steps(module: FlatModule, tensors: Tensors, numbers: Numbers, batch: Array) -> dict[str, Any]:
    keys = jax.random.split(jax.random.key(0), len(batch))
    return jax.vmap(partial(_training_step, module, tensors, numbers))(batch, keys)


@partial(jax.jit, static_argnums=(0, 1))
def _compiled_logits(module: FlatModule, train: bool, tensors: Tensors, numbers: Numbers, ids: Any, seed: Any) -> Array:
    return module.call(tensors, numbers, ids, jax.random.key(seed), train)[0]


def _logits(module: FlatModule, tensors: Tensors, tokens: Any, is_training: bool = False, seed: int = 0) -> Any:
    with probed_on(len(tokens)):
        logits = _compiled_logits(module, is_training, tensors, module.example_numbers, tokens, np.uint32(seed))
        return np.asarray(logits)


def _check_variables(module: FlatModule) -> None:
    if not any(tensor.trains for tensor in module.tensors.values()):
        raise Fault("it has no parameters to train")
    for name, array in module.stand_ins.items():
        if array.dtype.name in ("float64", "int64", "uint64", "complex128"):
            raise Fault(f"its variable {name!r} is {array.dtype}, but a run holds numbers of at most 32 bits")


def _check_training(module: FlatModule, start: Tensors, tokens: Any) -> None:
    batch = np.stack([tokens, _padded(tokens, len(tokens) // 2 + 1)])
    with probed_on(len(tokens)):
        steps = jax.device_get(_compiled_training_steps(module, start, module.example_numbers, batch))
    whole, padded = (jax.tree.map(itemgetter(row), steps) for row in range(2))
    for name, after in whole["variables"].items():
        if name not in start or after.tobytes() != start[name].tobytes():
            raise Fault(
                f"it has mutable state: a call changes {name!r}. A run carries only its parameters from step to "
                "step, so use LayerNorm in the place of BatchNorm, and keep no cache or counter"
            )
    if not are_finite([whole["logits"], whole["gradients"]]):
        raise Fault(_NOT_FINITE.format(len(tokens)))
    if module.sizes.meets_padding and not are_finite([padded["logits"], padded["gradients"]]):
        raise Fault("its logits or gradients are not finite where padding, id 0, follows the tokens")


def _check_randomness(module: FlatModule, tensors: Tensors, tokens: Any) -> None:
    """Linen refuses by itself to draw without a key, but an NNX module always has its generators."""
    first, *others = (_logits(module, tensors, tokens, seed=seed) for seed in range(_KEYS))
    if (by := max(relative_difference(first, other) for other in others)) > TOLERANCE:
        raise Fault(
            f"it draws random numbers in evaluation, which move its logits by {by:.2g}. "
            "Let `eval()` or an argument `train` turn its dropout and its noise off"
        )


def _check_future(module: FlatModule, tensors: Tensors, tokens: Any, is_training: bool) -> None:
    def run(changed: slice) -> Any:
        edited = tokens.copy()
        edited[changed] = tokens[changed] % (module.sizes.vocabulary - 1) + 1
        return _logits(module, tensors, edited, is_training)

    cut, by = find_leak(run, cut_points(len(tokens), work=int(len(tokens) * module.activations_of_a_token)))
    if by:
        raise Fault(
            f"it leaks the future: changing the tokens from place {cut} of {len(tokens)} on moves earlier logits "
            f"by {by:.2g}. Mask its attention and pad its convolutions causally, or set layout = 'encoder'"
        )


def _check_padding(module: FlatModule, tensors: Tensors, tokens: Any) -> None:
    """Compares the logits at each length with those of the same tokens, padded to the next length."""
    lengths = module.sizes.lengths
    # Real examples are shorter than their padded length. The module need not take any of those alone.
    shorter = filter(module.accepts, range(lengths[0] // 2, 0, -1)[:_SHORTER_LENGTHS])
    tolerance = _TOLERANCE_IN_HALF_PRECISION if module.uses_half_precision else TOLERANCE
    for real, length in itertools.pairwise([*itertools.islice(shorter, 1), *lengths]):
        unpadded = _logits(module, tensors, tokens[:real])
        padded = _logits(module, tensors, _padded(tokens[:length], real))
        if (by := relative_difference(unpadded, padded[:real])) > tolerance:
            raise Fault(
                f"it leaks padding: ids of 0 after the tokens move their logits by {by:.2g}. "
                "Leave those out of every attention, mean and count, as with the mask `tokens != 0`"
            )
