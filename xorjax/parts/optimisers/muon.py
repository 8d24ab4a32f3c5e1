"""Muon (Jordan et al. 2024) on the hidden matrices, with Adam on the other tensors."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

import jax
import optax
from jax import Array
from optax.contrib import MuonDimensionNumbers
from pydantic import Field

from xorjax.core.tensors import is_chosen


def muon(
    learning_rate: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    kinds: Mapping[str, str],
    input_axes: Mapping[str, int],
    muon_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.95,
    muon_rate: Annotated[float, Field(gt=0)] = 1.0,
    muon_tensors: tuple[str, ...] = ("matrix",),
    no_muon: tuple[str, ...] = (),
) -> optax.GradientTransformation:
    """Makes each hidden matrix's momentum orthogonal. Those learn at `muon_rate` times the learning rate."""

    def label(name: str, tensor: Array) -> str:
        is_wanted = is_chosen(name, kinds[name], muon_tensors) and not is_chosen(name, kinds[name], no_muon)
        return "muon" if is_wanted and tensor.ndim > 1 else "adam"

    def axes(name: str, tensor: Array) -> MuonDimensionNumbers:
        inputs = input_axes.get(name, tensor.ndim - 1)
        return MuonDimensionNumbers(tuple(range(inputs)), tuple(range(inputs, tensor.ndim)))

    on_matrices = optax.contrib.muon(
        muon_rate * learning_rate,
        beta=muon_momentum,
        eps=epsilon,
        muon_weight_dimension_numbers=partial(_for_each_layer, axes),
    )
    # Optax's own Muon would give the other tensors Nesterov momentum too, which makes its Adam a NAdam.
    on_others = optax.adam(learning_rate, beta1, beta2, epsilon)
    return optax.partition({"muon": on_matrices, "adam": on_others}, partial(_for_each_layer, label))


def _for_each_layer(function: Callable[[str, Array], Any], params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: jax.tree.map(partial(function, name), layers) for name, layers in params.items()}
