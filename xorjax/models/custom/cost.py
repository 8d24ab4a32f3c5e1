"""Estimates the work and the memory of the user's own module, for the planner."""

from xorjax.models.architecture import ModelCost, batch_elements
from xorjax.models.custom.module import FlatModule

CACHED_ELEMENTS = 2**20
"""How many activations a batch of evaluation holds on a CPU."""
# A module does not say how many layers it has.
_ASSUMED_DEPTH = 2


def custom_cost(module: FlatModule, length: int, platform: str, beam: int) -> ModelCost:
    per_token = module.activations_of_a_token
    evaluation_elements = int(max(batch_elements(CACHED_ELEMENTS, platform), beam * length * per_token))
    return ModelCost(per_token, per_token, evaluation_elements, _ASSUMED_DEPTH)
