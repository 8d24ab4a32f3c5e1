"""Tells the matrices of a plug-in inside the Transformer from its tables and filters."""

import functools

import jax
import numpy as np

from xorjax.parts.optimisers.matrices import TOKENS, matrices
from xorjax.plugins import layer_probes
from xorjax.plugins.binding import Bound


@functools.lru_cache(maxsize=256)
def matrices_of(bound: Bound, numbers: tuple[tuple[str, float], ...], sizes: layer_probes.Sizes) -> set[str]:
    """Names the parameters that the plug-in uses as matrices, in any place of the model."""
    names: set[str] = set()
    for place in layer_probes.places(bound, sizes):
        inputs = layer_probes.probe_inputs(sizes, sizes.lengths_at(place)[-1])
        tensors = layer_probes.declared_tensors(bound, dict(numbers), inputs, place)
        params = {name: jax.ShapeDtypeStruct(tensor.shape, np.float32) for name, tensor in tensors.items()}
        values = functools.partial(layer_probes.values, bound, place, numbers=dict(numbers))
        names.update(matrices(jax.make_jaxpr(values)(params, inputs), [*sorted(params), *[TOKENS] * len(inputs)]))
    return names
