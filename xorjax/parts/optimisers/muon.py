"""Muon (Jordan et al. 2024) on the hidden matrices, with Adam on the other tensors."""

from collections.abc import Mapping
from typing import Annotated, Any

import optax
from jax import Array
from optax.contrib import MuonDimensionNumbers
from pydantic import Field


def muon(
    learning_rate: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    kinds: Mapping[str, str],
    muon_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.95,
    muon_rate: Annotated[float, Field(gt=0)] = 1.0,
) -> optax.GradientTransformation:
    """Makes each hidden matrix's momentum orthogonal. Those learn at `muon_rate` times the learning rate."""

    def axes(params: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _axes(name, params[name]) if kinds[name] == "matrix" else None for name in params}

    # Optax's own Muon would give the other tensors Nesterov momentum too, which makes its Adam a NAdam.
    on_matrices = optax.contrib.muon(
        muon_rate * learning_rate, beta=muon_momentum, eps=epsilon, muon_weight_dimension_numbers=axes
    )
    on_others = optax.adam(learning_rate, beta1, beta2, epsilon)
    labels = {name: "muon" if kind == "matrix" else "adam" for name, kind in kinds.items()}
    return optax.partition({"muon": on_matrices, "adam": on_others}, labels)


def _axes(name: str, tensor: Array) -> MuonDimensionNumbers:
    """Says which axes are inputs and which outputs. Flax's attention keeps its heads on an axis of their own."""
    inputs = 1 if name.endswith(("query.kernel", "key.kernel", "value.kernel")) else tensor.ndim - 1
    return MuonDimensionNumbers(tuple(range(inputs)), tuple(range(inputs, tensor.ndim)))
