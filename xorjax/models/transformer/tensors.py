"""Finds out which tensors a Transformer declares, and puts them in the order in which runs store them."""

import functools
import math
import re
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from xorjax.core.errors import InputError
from xorjax.core.tensors import Tensor
from xorjax.models.transformer.config import TransformerConfig
from xorjax.models.transformer.context import Context, plain_context
from xorjax.plugins.binding import Numbers
from xorjax.plugins.linen import DECLARED

# The order is part of the stored format. A layer's number sorts in the place of "LAYER", and any new name last.
_STACK_ORDER = ("embedding", "slopes", "output", "encoder", "decoder", "positions", "LAYER")
_ORDER = (*_STACK_ORDER, "self", "cross", "ff", "q", "k", "v", "o", "in", "out", "norm", "w", "b", "gain", "offset")
_TABLE_OR_PROJECTION = re.compile(
    r"embedding|slopes|output|\w+\.positions|(?P<stack>\w+)\.\d+\.\w+\.(?P<projection>[qkvo]|gate|in|out)\.w"
)


def tensors_of(module: Any, numbers: Numbers | None = None) -> dict[str, Tensor]:
    """Gives the tensors of a `Transformer` as its config describes it. `numbers` are its parts' traced options."""
    numbers = numbers or {}
    return _for_any_numbers(module, tuple(numbers)) or _for_these_numbers(module, tuple(numbers.items()))


@functools.lru_cache(maxsize=1024)
def _for_any_numbers(module: Any, names: tuple[str, ...]) -> dict[str, Tensor] | None:
    """Traces once for all values of the options. Gives None if a parameter starts from one of them."""
    try:
        return declared_tensors(module, plain_context(module.config), traced=names)
    except (TypeError, InputError):
        return None


@functools.lru_cache(maxsize=1024)
def _for_these_numbers(module: Any, numbers: tuple[tuple[str, float], ...]) -> dict[str, Tensor]:
    return declared_tensors(module, plain_context(module.config)._replace(numbers=dict(numbers)))


def declared_tensors(
    module: Any, context: Context, tokens: Any = None, source: Any = None, traced: tuple[str, ...] = ()
) -> dict[str, Tensor]:
    """Makes a dry run of a `Transformer`, and gives the tensors that it asks for in this context."""
    if tokens is None:
        tokens = np.ones((1, module.max_length), int)
        source = tokens if module.config.kind == "encoder_decoder" else None
        context = context._replace(values=np.zeros((1, len(module.value_positions)), np.float32))
    declared: dict[str, Tensor] = {}

    def dry_run(numbers: Numbers) -> None:
        with_numbers = context._replace(numbers={**context.numbers, **numbers}, scan_form="forward_only")
        _, found = module.apply({}, tokens, source, with_numbers, method="_logits", mutable=DECLARED)
        declared.update(flatten_dict(found[DECLARED], sep="."))

    jax.eval_shape(dry_run, dict.fromkeys(traced, 0.0))
    return {name: _started(name, declared[name], module.config) for name in sorted(declared, key=stored_order)}


def _started(name: str, tensor: Tensor, config: TransformerConfig) -> Tensor:
    """Applies the keys `weight_init` and `init_scale` to the way in which a tensor starts."""
    if config.weight_init != "xavier" and (match := _TABLE_OR_PROJECTION.fullmatch(name)):
        is_scaled = config.weight_init == "gpt2" and match["projection"] in ("o", "out")
        deviation = 0.02 / math.sqrt(2 * config.stacks[match["stack"]]) if is_scaled else 0.02
        tensor = tensor._replace(spread=deviation, initialiser=jax.random.normal)
    # A vector with an initialiser of its own holds such things as rates of decay, which are no weights.
    is_weight = tensor.initialiser is None or len(tensor.shape) > 1
    return tensor._replace(spread=config.init_scale * tensor.spread) if is_weight else tensor


def stored_order(name: str) -> tuple[bool, list[tuple[int, int]]]:
    """Sorts a logit bias's tensors after all others, and within a layer leaves them as it declares them."""
    place, is_of_bias, _ = name.partition(".self.bias.")
    ranks = {word: rank for rank, word in enumerate(_ORDER)}
    words = place.split(".")
    order = [(ranks["LAYER"], int(word)) if word.isdigit() else (ranks.get(word, len(ranks)), 0) for word in words]
    return bool(is_of_bias), order
