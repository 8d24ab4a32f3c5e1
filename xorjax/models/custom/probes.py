"""Runs the user's own module on random tokens, at each length that its study has, and refuses what would go wrong."""

import functools
import itertools
import math
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import Array

from xorjax.models.custom.module import FlatModule, ModuleSizes, Tensors
from xorjax.plugins.binding import Fault, Numbers
from xorjax.plugins.probing import TOLERANCE, are_finite, change, cuts, trying_tokens
from xorjax.tasks.encoding import PAD

_KEYS = 16
_SHORTER_LENGTHS = 8
_TOLERANCE_IN_HALF_PRECISION = 0.03
_NOT_FINITE = (
    "its logits or gradients are not finite for {} random tokens. Guard each norm, root and division, and size each "
    "table by `vocabulary` or `max_length`, since a row past its end is NaN. Mask with -1e9, and not with -inf"
)


def random_tokens(sizes: ModuleSizes) -> Any:
    # Checkpoints hold numbers that follow from these draws, and only RandomState promises never to change them.
    return np.random.RandomState(0).randint(1, sizes.vocabulary, sizes.max_length, np.int32)


def moved(params: Tensors) -> dict[str, Any]:
    """Moves parameters at random, since one that starts at zero hides whatever it multiplies."""
    rng = np.random.RandomState(1)

    def one(tensor: Any) -> Any:
        spread = 0.5 / math.sqrt(max(1, math.prod(tensor.shape[:-1])))
        shift = rng.uniform(-spread, spread, tensor.shape) * (1 + 1j if np.iscomplexobj(tensor) else 1)
        return np.asarray(tensor + shift, tensor.dtype)

    return {name: one(params[name]) for name in sorted(params)}


def training_step(module: FlatModule, tensors: Tensors, numbers: Numbers, tokens: Array, key: Array) -> dict[str, Any]:
    """Calls the module as training does, with the gradient."""

    def loss(params: Tensors) -> tuple[Array, Any]:
        logits, variables = module.call({**tensors, **params}, numbers, tokens, key, is_training=True)
        return jax.nn.log_softmax(logits)[:, 0].sum(), (logits, variables)

    params = {name: tensors[name] for name in module.roles}
    gradients, (logits, variables) = jax.grad(loss, has_aux=True)(params)
    return {"logits": logits, "gradients": gradients, "variables": variables}


# These are compiled once for all the values of the traced fields.


@functools.partial(jax.jit, static_argnums=0)
def _training_steps(module: FlatModule, tensors: Tensors, numbers: Numbers, batch: Array) -> dict[str, Any]:
    keys = jax.random.split(jax.random.key(0), len(batch))
    return jax.vmap(functools.partial(training_step, module, tensors, numbers))(batch, keys)


@functools.partial(jax.jit, static_argnums=(0, 1))
def compiled_logits(
    module: FlatModule, is_training: bool, tensors: Tensors, numbers: Numbers, tokens: Array, seed: Any
) -> Array:
    return module.call(tensors, numbers, tokens, None if seed is None else jax.random.key(seed), is_training)[0]


def check(module: FlatModule) -> None:
    sizes, start = module.sizes, module.initial(0, module.example_numbers)
    tokens, tensors = random_tokens(sizes), jax.device_put(start | moved({name: start[name] for name in module.roles}))
    for length in sizes.trained_lengths:
        _check_training(module, start, tokens[:length])
    for length in sizes.lengths:
        if not are_finite(_logits(module, start, tokens[:length])):
            raise Fault(_NOT_FINITE.format(length))
        _check_randomness(module, tensors, tokens[:length])
    for length in sizes.lengths if sizes.layout == "decoder" else ():
        for is_training in (False, True) if length in sizes.trained_lengths else (False,):
            _check_future(module, tensors, tokens[:length], is_training)
    if sizes.meets_padding:
        _check_padding(module, tensors, tokens)


def _logits(module: FlatModule, tensors: Tensors, tokens: Any, is_training: bool = False, seed: int = 0) -> Any:
    with trying_tokens(len(tokens)):
        numbers = dict(module.example_numbers)
        return np.asarray(compiled_logits(module, is_training, tensors, numbers, tokens, np.uint32(seed)))


def _padded(tokens: Any, real: int) -> Any:
    return np.where(np.arange(len(tokens)) < real, tokens, PAD)


def _check_training(module: FlatModule, start: Tensors, tokens: Any) -> None:
    batch = np.stack([tokens, _padded(tokens, len(tokens) // 2 + 1)])
    with trying_tokens(len(tokens)):
        outcomes = jax.device_get(_training_steps(module, start, dict(module.example_numbers), batch))
    whole, padded = (jax.tree.map(itemgetter(row), outcomes) for row in range(2))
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
    if (by := max(change(first, other) for other in others)) > TOLERANCE:
        raise Fault(
            f"it draws random numbers in evaluation, which move its logits by {by:.2g}. "
            "Let `eval()` or an argument `train` turn its dropout and its noise off"
        )


def _check_future(module: FlatModule, tensors: Tensors, tokens: Any, is_training: bool) -> None:
    before, others = _logits(module, tensors, tokens, is_training), tokens % (module.sizes.vocabulary - 1) + 1
    for cut in cuts(len(tokens), int(len(tokens) * module.activations_of_a_token)):
        after = _logits(module, tensors, np.concatenate([tokens[:cut], others[cut:]]), is_training)
        if (by := change(before[:cut], after[:cut])) > TOLERANCE:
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
    for fewer, length in itertools.pairwise([*itertools.islice(shorter, 1), *lengths]):
        alone = _logits(module, tensors, tokens[:fewer])
        padded = _logits(module, tensors, _padded(tokens[:length], fewer))
        if (by := change(alone, padded[:fewer])) > tolerance:
            raise Fault(
                f"it leaks padding: ids of 0 after the tokens move their logits by {by:.2g}. "
                "Leave those out of every attention, mean and count, as with the mask `tokens != 0`"
            )
