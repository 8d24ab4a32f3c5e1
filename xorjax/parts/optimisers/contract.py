"""What an optimiser function is given, what xorjax puts around it, and how it is checked."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from xorjax.core.tensors import is_chosen
from xorjax.parts.optimisers.stacks import Stacks, layer_by_layer
from xorjax.parts.schedules import make_schedule
from xorjax.parts.switching import may_be_on
from xorjax.plugins.binding import Bound, Contract, Fault, Numbers
from xorjax.plugins.finding import Part
from xorjax.plugins.identity import program_digest
from xorjax.plugins.probing import are_finite, trying

SETTINGS = ("beta1", "beta2", "epsilon", "weight_decay")
GIVEN = ("learning_rate", *SETTINGS, "mask", "kinds", "input_axes", "steps")

_PROBED = {"learning_rate": 0.01, "beta1": 0.9, "beta2": 0.98, "epsilon": 1e-9, "weight_decay": 0.0}
_PROBED_STEPS = 8


class Trained(NamedTuple):
    """What an optimiser works on."""

    steps: int
    kinds: tuple[tuple[str, str], ...]
    """Each tensor's kind, such as "matrix", by name."""
    no_decay: tuple[str, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    """The tensors' shapes, for probes."""
    stacks: Stacks = ()
    input_axes: tuple[tuple[str, int], ...] = ()
    """How many of a matrix's axes are its inputs. For one that is left out, all but the last are."""
    constants: tuple[str, ...] = ()
    """Further tensors of the model, which the optimiser is not shown."""


def make_optimiser(
    bound: Bound, settings: Mapping[str, Any], numbers: Numbers, trained: Trained
) -> optax.GradientTransformation:
    """Chains clipping and the optimiser, at the schedule's rate and with decoupled weight decay."""
    limit, decay = settings["clip_norm"], settings["weight_decay"]
    clip = optax.flatten(optax.clip_by_global_norm(jnp.where(limit > 0, limit, jnp.inf)))
    schedule = make_schedule(settings["schedule"], settings["learning_rate"], settings["warmup"], trained.steps)

    def at(rate: Array) -> optax.GradientTransformation:
        optimiser = _transformation(bound, {**settings, "learning_rate": rate}, numbers, trained)
        if bound.part.takes("weight_decay") or not may_be_on(decay):
            return optimiser
        if trained.no_decay:
            return optax.chain(optimiser, optax.add_decayed_weights(-rate * decay, _mask(trained)))
        return optax.chain(optimiser, optax.flatten(optax.add_decayed_weights(-rate * decay)))

    scheduled = layer_by_layer(optax.inject_hyperparams(at)(rate=schedule), trained.stacks, trained.constants)
    return optax.chain(clip if may_be_on(limit) else optax.identity(), scheduled)


def _mask(trained: Trained) -> dict[str, bool]:
    return {name: not is_chosen(name, kind, trained.no_decay) for name, kind in trained.kinds}


def _transformation(bound: Bound, settings: Mapping[str, Any], numbers: Numbers, trained: Trained) -> Any:
    offered = {**settings, "mask": _mask(trained), "kinds": dict(trained.kinds), "steps": trained.steps}
    returned = bound(offered | {"input_axes": dict(trained.input_axes)}, numbers)
    if not isinstance(returned, optax.GradientTransformation):
        raise Fault(f"it should return an optax.GradientTransformation, not {type(returned).__name__}")
    return returned


class OptimiserContract(Contract):
    def check_signature(self, part: Part) -> None:
        if not part.takes("learning_rate"):
            raise Fault("it must take `learning_rate`, or the study's rate and schedule would have no effect")

    def programs(self, bound: Bound, numbers: Numbers, sizes: Trained) -> list[Any]:
        params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in _shapes(sizes).items()}
        steps = program_digest(lambda *traced: _steps(bound, sizes, *traced), params, params, _PROBED, dict(numbers))
        return [steps, bound.part.takes("weight_decay")]

    def checked_alike(self, sizes: Trained) -> Hashable:
        return None

    def check(self, bound: Bound, numbers: Numbers, sizes: Trained) -> str:
        rng, shapes = np.random.default_rng(0), _shapes(sizes)
        params, grads = ({name: rng.standard_normal(s, np.float32) for name, s in shapes.items()} for _ in range(2))
        zeros = jax.tree.map(np.zeros_like, params)
        steps = jax.jit(lambda params, grads: _steps(bound, sizes, params, grads, _PROBED, numbers))
        # Frozen tensors have a gradient of zero, and offsets start at zero.
        inputs = {
            "random gradients": (params, grads),
            "zero gradients": (params, zeros),
            "zero weights": (zeros, grads),
        }
        for name, arrays in inputs.items():
            with trying(name):
                if not are_finite(steps(*arrays)):
                    raise Fault(f"its updates are not finite for {name}; guard each norm, root and division")
        ends = steps(params, grads)
        if sum(float(((ends[name] - params[name]) * grads[name]).sum()) for name in params) > 0:
            raise Fault("it goes uphill. Updates are added to the weights, so end with optax.scale_by_learning_rate")
        return "right shapes, finite updates, goes downhill"


def _shapes(trained: Trained) -> dict[str, tuple[int, ...]]:
    return {name: shape for (name, _), shape in zip(trained.kinds, trained.shapes, strict=True)}


def _steps(bound: Bound, trained: Trained, params: Any, grads: Any, settings: Any, numbers: Numbers) -> Any:
    """Takes a few steps on a constant gradient, in a loop like that of training."""
    optimiser = layer_by_layer(_transformation(bound, settings, numbers, trained), trained.stacks)

    def step(_: Array, carried: Any) -> Any:
        params, state = carried
        updates, state = optimiser.update(grads, state, params)
        if jax.tree.map(jnp.shape, updates) != jax.tree.map(jnp.shape, params):
            raise Fault("its updates must have the names and shapes of the parameters")
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, _PROBED_STEPS, step, (params, optimiser.init(params)))[0]
