"""The built-in optimisers and schedules, what xorjax puts around an optimiser, and how it checks a user's own."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from pydantic import Field

from xorjax.core.tensors import is_chosen
from xorjax.parts import Choice, choose, may_be_on
from xorjax.plugins.binding import Bound, Contract, Fault, Numbers
from xorjax.plugins.finding import Part, PartKind
from xorjax.plugins.probing import are_finite, probed_on, program_digest

_PROBE_SETTINGS = {"learning_rate": 0.01, "beta1": 0.9, "beta2": 0.98, "epsilon": 1e-9, "weight_decay": 0.0}
_PROBE_STEPS = 8
_WSD_DECAY_SHARE = 0.2

# The first three treat every number alike. So `optax.flatten` can hand them one vector for the whole tree, which
# compiles to three kernels and not to three a tensor.


def adam(learning_rate: Array, beta1: Array, beta2: Array, epsilon: Array) -> optax.GradientTransformation:
    return optax.flatten(optax.adam(learning_rate, beta1, beta2, epsilon))


def sgd(learning_rate: Array, beta1: Array) -> optax.GradientTransformation:
    return optax.flatten(optax.sgd(learning_rate, momentum=beta1))


def lion(learning_rate: Array, beta1: Array, beta2: Array) -> optax.GradientTransformation:
    return optax.flatten(optax.lion(learning_rate, beta1, beta2, weight_decay=0.0))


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
    """Muon (Jordan et al. 2024) makes each hidden matrix's momentum orthogonal. The other tensors get Adam."""

    def label(name: str, tensor: Array) -> str:
        is_wanted = is_chosen(name, kinds[name], muon_tensors) and not is_chosen(name, kinds[name], no_muon)
        return "muon" if is_wanted and tensor.ndim > 1 else "adam"

    def axes(name: str, tensor: Array) -> Any:
        inputs = input_axes.get(name, tensor.ndim - 1)
        return optax.contrib.MuonDimensionNumbers(tuple(range(inputs)), tuple(range(inputs, tensor.ndim)))

    def map_layers(function: Callable[[str, Array], Any], params: Mapping[str, Any]) -> dict[str, Any]:
        return {name: jax.tree.map(partial(function, name), layers) for name, layers in params.items()}

    rate, all_axes = muon_rate * learning_rate, partial(map_layers, axes)
    on_matrices = optax.contrib.muon(rate, beta=muon_momentum, eps=epsilon, muon_weight_dimension_numbers=all_axes)
    # Optax's own Muon would give the other tensors Nesterov momentum too, which makes its Adam a NAdam.
    on_others = optax.adam(learning_rate, beta1, beta2, epsilon)
    return optax.partition({"muon": on_matrices, "adam": on_others}, partial(map_layers, label))


# Each gives the share of the peak rate after the warm-up. `progress` runs from 0 to 1, since Optax's schedules take
# no traced length, and `warmups` is the step over the length of the warm-up.
SCHEDULES = PartKind(
    "schedule",
    {
        "constant": lambda progress, warmups: jnp.ones_like(progress),
        "linear": lambda progress, warmups: optax.linear_schedule(1.0, 0.0, 1)(progress),
        "cosine": lambda progress, warmups: optax.cosine_decay_schedule(1.0, 1)(progress),
        "inverse_sqrt": lambda progress, warmups: warmups**-0.5,
        "wsd": lambda progress, warmups: jnp.minimum((1 - progress) / _WSD_DECAY_SHARE, 1),
    },
)


def make_schedule(schedule: Choice, peak: Any, warmup: Any, steps: int) -> optax.Schedule:
    """Raises the rate linearly to its peak over the warm-up, and then follows the schedule. Numbers may be traced."""
    warmup = jnp.maximum(warmup, 1)

    def rate(done: Array) -> Array:
        step = jnp.asarray(done, jnp.float32) + 1
        progress = (step - warmup) / jnp.maximum(steps + 1 - warmup, 1)
        share = choose(schedule, lambda name, progress: SCHEDULES[name](progress, step / warmup), progress)
        return peak * jnp.where(step < warmup, step / warmup, share)

    return rate


class Trained(NamedTuple):
    """Describes the tensors that an optimiser works on, and for how many steps."""

    steps: int
    kinds: tuple[tuple[str, str], ...]
    """Gives each tensor's name and kind, such as "matrix"."""
    no_decay: tuple[str, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    """Gives the tensors' shapes, for probes."""
    stacks: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Names each tensor that holds several layers, as under `nn.scan`, with the axes along which they lie."""
    input_axes: tuple[tuple[str, int], ...] = ()
    """Says how many of a matrix's axes are its inputs. For one that is left out, all but the last are."""
    constants: tuple[str, ...] = ()
    """Names the model's other tensors, which the optimiser is not shown."""

    @property
    def decay_mask(self) -> dict[str, bool]:
        return {name: not is_chosen(name, kind, self.no_decay) for name, kind in self.kinds}


def make_optimiser(
    bound: Bound, settings: Mapping[str, Any], numbers: Numbers, trained: Trained
) -> optax.GradientTransformation:
    """Chains clipping and the optimiser, at the schedule's rate and with decoupled weight decay."""
    limit, decay = settings["clip_norm"], settings["weight_decay"]
    clip = optax.flatten(optax.clip_by_global_norm(jnp.where(limit > 0, limit, jnp.inf)))
    schedule = make_schedule(settings["schedule"], settings["learning_rate"], settings["warmup"], trained.steps)

    def at_rate(rate: Array) -> optax.GradientTransformation:
        optimiser = _build(bound, {**settings, "learning_rate": rate}, numbers, trained)
        if bound.part.takes("weight_decay") or not may_be_on(decay):
            return optimiser
        if trained.no_decay:
            return optax.chain(optimiser, optax.add_decayed_weights(-rate * decay, trained.decay_mask))
        return optax.chain(optimiser, optax.flatten(optax.add_decayed_weights(-rate * decay)))

    scheduled = _layer_by_layer(optax.inject_hyperparams(at_rate)(rate=schedule), trained)
    return optax.chain(clip if may_be_on(limit) else optax.identity(), scheduled)


def _build(bound: Bound, settings: Mapping[str, Any], numbers: Numbers, trained: Trained) -> Any:
    of_tensors = {"mask": trained.decay_mask, "kinds": dict(trained.kinds), "input_axes": dict(trained.input_axes)}
    optimiser = bound({**settings, **of_tensors, "steps": trained.steps}, numbers)
    if not isinstance(optimiser, optax.GradientTransformation):
        raise Fault(f"it should return an optax.GradientTransformation, not {type(optimiser).__name__}")
    return optimiser


def _layer_by_layer(optimiser: optax.GradientTransformation, trained: Trained) -> optax.GradientTransformation:
    """Hands the optimiser each stack as a list of layers, so that they train as separate ones do, and no constant."""
    stacks, constants = trained.stacks, trained.constants
    if not (stacks or constants):
        return optimiser

    def unstacked(tensors: Mapping[str, Array]) -> dict[str, Any]:
        shown = {name: tensor for name, tensor in tensors.items() if name not in constants}
        return shown | {name: _unstack(tensors[name], axes) for name, axes in stacks}

    def update(grads: Any, opt_state: Any, params: Any) -> tuple[Any, Any]:
        updates, opt_state = optimiser.update(unstacked(grads), opt_state, unstacked(params))
        restacked = {name: _stack(updates[name], axes, params[name].shape) for name, axes in stacks}
        return {name: jnp.zeros_like(params[name]) for name in constants} | updates | restacked, opt_state

    return optax.GradientTransformation(lambda params: optimiser.init(unstacked(params)), update)


def _unstack(stack: Array, axes: Sequence[int]) -> list[Array]:
    leading = jnp.moveaxis(stack, axes, range(len(axes)))
    return list(leading.reshape(-1, *leading.shape[len(axes) :]))


def _stack(layers: Sequence[Array], axes: Sequence[int], shape: tuple[int, ...]) -> Array:
    leading = jnp.stack(layers).reshape(*(shape[axis] for axis in axes), *layers[0].shape)
    return jnp.moveaxis(leading, range(len(axes)), axes)


class OptimiserContract(Contract):
    def check_signature(self, part: Part) -> None:
        if not part.takes("learning_rate"):
            raise Fault("it must take `learning_rate`, or the study's rate and schedule would have no effect")

    def programs(self, bound: Bound, numbers: Numbers, sizes: Trained) -> list[Any]:
        params = _fill(sizes, jax.ShapeDtypeStruct)
        steps = program_digest(partial(_probe_steps, bound, sizes), params, params, _PROBE_SETTINGS, dict(numbers))
        return [steps, bound.part.takes("weight_decay")]

    def checked_alike(self, sizes: Trained) -> Hashable:
        return None

    def check(self, bound: Bound, numbers: Numbers, sizes: Trained) -> str:
        normal = np.random.default_rng(0).standard_normal
        params, grads, zeros = _fill(sizes, normal), _fill(sizes, normal), _fill(sizes, np.zeros)
        steps = jax.jit(lambda params, grads: _probe_steps(bound, sizes, params, grads, _PROBE_SETTINGS, numbers))
        # Frozen tensors have a gradient of zero, and offsets start at zero.
        cases = {"random gradients": (params, grads), "zero gradients": (params, zeros), "zero weights": (zeros, grads)}
        for name, arrays in cases.items():
            with probed_on(name):
                if not are_finite(steps(*arrays)):
                    raise Fault(f"its updates are not finite for {name}; guard each norm, root and division")
        ends = steps(params, grads)
        if sum(float(((ends[name] - params[name]) * grads[name]).sum()) for name in params) > 0:
            raise Fault("it goes uphill. Updates are added to the weights, so end with optax.scale_by_learning_rate")
        return "right shapes, finite updates, goes downhill"


def _fill(trained: Trained, make: Callable[..., Any]) -> dict[str, Any]:
    """Calls `make(shape, dtype)` for each tensor."""
    return {name: make(shape, np.float32) for (name, _), shape in zip(trained.kinds, trained.shapes, strict=True)}


def _probe_steps(bound: Bound, trained: Trained, params: Any, grads: Any, settings: Any, numbers: Numbers) -> Any:
    """Takes a few steps on a constant gradient, in a loop like that of training."""
    optimiser = _layer_by_layer(_build(bound, settings, numbers, trained), trained._replace(constants=()))

    def step(_: Array, carry: Any) -> Any:
        params, opt_state = carry
        updates, opt_state = optimiser.update(grads, opt_state, params)
        if jax.tree.map(jnp.shape, updates) != jax.tree.map(jnp.shape, params):
            raise Fault("its updates must have the names and shapes of the parameters")
        return optax.apply_updates(params, updates), opt_state

    return jax.lax.fori_loop(0, _PROBE_STEPS, step, (params, optimiser.init(params)))[0]


OPTIMISERS = OptimiserContract(
    "optimiser",
    {"adam": adam, "sgd": sgd, "lion": lion, "muon": muon},
    given=("learning_rate", "beta1", "beta2", "epsilon", "weight_decay", "mask", "kinds", "input_axes", "steps"),
)
