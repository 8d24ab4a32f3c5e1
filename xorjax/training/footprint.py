"""Measures what one example costs a model: the operations of a forward pass, and the state that a decoder carries."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from xorjax.core.tensors import unpacked
from xorjax.models.architecture import Network
from xorjax.study.sequences import SequenceSpec
from xorjax.study.spec import CellSpec
from xorjax.tasks.lengths import training_lengths
from xorjax.training.cost import count_flops


class Footprint(NamedTuple):
    state_size: float
    """How many numbers decoding carries from one token to the next. It is NaN for a model that has no decoder."""
    flops: float


def footprint(cell: CellSpec) -> Footprint:
    """Traces a cell's model, with nothing masked, on an example as long as the longest that it trains on."""
    if not isinstance(cell, SequenceSpec):
        return Footprint(math.nan, cell.model.flops(cell.data.num_inputs))
    dataset, architecture = cell.data.dataset, cell.architecture
    longest = max((bucket.source for bucket in dataset.splits["train"]), key=lambda source: source.shape[1])
    source = jax.ShapeDtypeStruct(longest.shape[1:], longest.dtype)
    tensors = tuple((name, tensor.shape, architecture.dtypes.get(name)) for name, tensor in cell.tensors.items())
    # A recurrence is counted token by token, which is the same on every device.
    network = dataclasses.replace(architecture.network({}), params=None, in_lanes=True)
    return _traced(network, tensors, source, training_lengths(dataset)[-1], cell.data.layout.kind != "encoder")


@functools.lru_cache(maxsize=4096)
def _traced(network: Network, tensors: Any, source: Any, length: int, has_decoder: bool) -> Footprint:
    def with_params(stored: dict[str, Any]) -> Network:
        typed = {name: unpacked(stored[name], dtype) for name, _, dtype in tensors if dtype}
        return dataclasses.replace(network, params=stored | typed)

    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape, _ in tensors}
    tokens = jax.ShapeDtypeStruct((length,), np.int32)
    forward = jax.make_jaxpr(lambda params, *inputs: with_params(params).logits(*inputs))(params, source, tokens)
    if not has_decoder:
        return Footprint(math.nan, count_flops(forward.jaxpr))
    memory, cache = jax.eval_shape(lambda p, source: with_params(p).start_decoding(source, length), params, source)
    # Of the memory of a source, the decoder reads only its own keys and values.
    carried = jax.tree.leaves((cache, dict(memory).get("decoder")))
    return Footprint(sum(array.size for array in carried), count_flops(forward.jaxpr))
