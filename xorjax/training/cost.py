"""Says what training on sequences costs: by estimate for the planner, and by counting operations for `costs.csv`."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from xorjax.core.runs import checkpoint_steps
from xorjax.core.tracing import bodies
from xorjax.engine.cost import ACCELERATOR_CORES, Cost, ExampleCost, PlanHints
from xorjax.engine.group import Group, Run, Tree
from xorjax.models.architecture import SharedModel
from xorjax.study.sequences import SequenceSpec
from xorjax.study.train_config import CURVE_EXAMPLES
from xorjax.tasks.answers import answers_shape
from xorjax.training.batches import Sampling, batch_shapes, curve_sample_sizes
from xorjax.training.evaluation import Scoring

# A device's part of a step must outweigh adding up the gradients.
_SHARED_STEP_SECONDS = 1e-3
# XLA trains as many runs side by side as keep their activations in a core's cache.
_CACHED_ACTIVATIONS = 400_000
# How many kernels XLA makes of a step for a GPU: once, and for each layer.
_LAUNCHES, _LAUNCHES_OF_A_LAYER = 20, 65
# These only move, select or label numbers.
_NO_ARITHMETIC = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile", "pad", "concatenate", "stack", "unstack"),
    *("split", "slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "select_n", "iota", "copy"),
    *("convert_element_type", "bitcast_convert_type", "stop_gradient", "optimization_barrier", "name"),
}


def estimate(group: Group, model: SharedModel, sampling: Sampling, scoring: Scoring) -> tuple[Cost, PlanHints]:
    """Estimates one run of a group on sequences, from its model's own estimates at the lengths of the data."""
    dataset, size, loop, placement = scoring.dataset, group.layout.size, group.loop, group.placement
    cost_at = partial(model.cost, platform=placement.platform, beam=scoring.beam, shows_attention=scoring.diagnoses)
    longest = cost_at(dataset.longest)

    def of_example(length: int, bucket: int) -> tuple[float, float, float]:
        """Gives the numbers that an example's gradient holds and computes, and the terms of its weights' products."""
        cost = cost_at(length)
        logits = dataset.asked_in_training(bucket)[1] * cost.logits
        products = length * (size - cost.table_size) + logits * cost.width
        return length * cost.activations + 2 * logits, length * cost.work + 2 * logits, products

    optimiser_seconds, vector_step_seconds = 5e-9 * size, 0.0
    step_seconds, activations, example_activations, batch_size = optimiser_seconds, 1, 1, 1
    for bucket, (rows, source, tokens, share) in enumerate(batch_shapes(dataset, sampling.batch_size)):
        held, work, products = of_example(max(source, tokens), bucket)
        activations, example_activations = max(activations, int(rows * held)), max(example_activations, int(held))
        step_seconds += share * rows * (2e-9 * work + 8e-11 * products)
        vector_step_seconds += share * (8e-9 * work / longest.lane_gain + 6e-10 * products)
        batch_size = max(batch_size, rows)
    # A step is a forward and a backward pass, and takes about three times as long as the first alone.
    forward_seconds = step_seconds / min(sampling.batch_size, dataset.count("train")) / 3
    step_launches = int(_LAUNCHES + _LAUNCHES_OF_A_LAYER * longest.depth)

    def batches_of(examples: int) -> int:
        elements = examples * dataset.longest * (longest.activations + 2 * longest.logits)
        return math.ceil(elements / max(longest.depth, 1) / longest.evaluation_elements)

    sample_sizes = curve_sample_sizes(dataset, CURVE_EXAMPLES, sampling.reads_all_validation)
    observed = len(checkpoint_steps(loop.steps)) * sum(sample_sizes.values())
    tested = sum(dataset.count(split) for split in dataset.splits.keys() - {"train", "validation"})
    decoded = scoring.beam * sum(map(dataset.count, scoring.decoded_splits))
    # Decoding and the diagnostics count as several forward passes. Decoding makes one for each token, in turn.
    evaluated = dataset.count("validation") + tested * (1 + 3 * scoring.diagnoses) + 3 * decoded
    decoding_passes = batches_of(decoded) * dataset.longest

    seconds = loop.steps * step_seconds + observed * forward_seconds
    # How many runs XLA trains in the time of one vector: 1 to 2 at width 8, and 16 at width 64. XLA gets better
    # with larger arrays, and a vector's weights and activations outgrow the cache.
    vector_runs = 0.5 + math.sqrt(size + example_activations / 16) / 20
    held = max(activations // placement.data_parallel_size, longest.evaluation_elements)
    cost = Cost(
        seconds=seconds,
        vector_seconds=seconds * vector_runs / longest.lane_gain,
        launches=longest.code_factor * (loop.steps * step_launches + batches_of(observed) * step_launches // 3),
        compile_seconds=longest.code_factor * (1 + longest.depth) * (1 + loop.buckets),
        working_bytes=4 * (2 * held + 8 * size),
        param_bytes=4 * (size + math.prod(answers_shape(dataset)) // 4),
        cpu_lanes=max(1, min(16, _CACHED_ACTIVATIONS // activations)),
        shared_bytes=sum(array.nbytes for array in jax.tree.leaves(dataset.splits)),
        evaluation_seconds=evaluated * forward_seconds,
        evaluation_launches=longest.code_factor * ((batches_of(evaluated) + decoding_passes) * step_launches // 3),
        examples=ExampleCost(
            batch_size=batch_size,
            vector_seconds=(loop.steps + observed / 3 / batch_size) * vector_step_seconds,
            other_seconds=loop.steps * optimiser_seconds,
            lane_bytes=4 * 2 * int(max(example_activations, dataset.longest * (longest.activations + longest.logits))),
        ),
    )
    device_step_seconds = step_seconds / (1 if placement.platform == "cpu" else ACCELERATOR_CORES)
    return cost, PlanHints(
        costly_settings=longest.costly_settings,
        max_data_parallel_size=min(sampling.batch_size, int(device_step_seconds / _SHARED_STEP_SECONDS)),
        max_slices=max(dataset.count(split) for split in dataset.splits.keys() - {"train"}),
        # Decoding and the diagnostics sort, which generated code cannot.
        evaluates_in_lanes=not scoring.diagnoses and not decoded,
        is_timed=scoring.diagnoses,
    )


def step_flops(group: Group, cell: SequenceSpec) -> float:
    """Counts the operations in the loss and its gradient, on an average batch."""
    run, data = jax.tree.map(lambda x: x[0], group.runs(cell, np.zeros(1, np.uint32))), group.data()

    def gradient(run: Run, batch: Tree) -> Tree:
        return jax.grad(group.learner(run, data).loss)(group.layout.split(run.initial), batch)

    def flops_in(bucket: int) -> float:
        batch = jax.eval_shape(partial(group.learner(run, data).batch, bucket=bucket), np.int32(0))
        return count_flops(jax.make_jaxpr(gradient)(run, batch).jaxpr)

    shapes = batch_shapes(cell.data.dataset, Sampling.of([cell]).batch_size)
    return sum(share * flops_in(bucket) for bucket, (*_, share) in enumerate(shapes))


def count_flops(jaxpr: Jaxpr) -> float:
    """Counts two for each term of a product, and one for each element of any other arithmetic.

    XLA's own count takes a loop's body only once. This one is NaN if a loop's length depends on the data.
    """
    return sum(map(_flops_of, jaxpr.eqns))


def _flops_of(equation: JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    operands: list[Any] = [operand.aval for operand in equation.invars]
    results: list[Any] = [result.aval for result in equation.outvars]
    if name == "dot_general":
        (summed_axes, _), _ = params["dimension_numbers"]
        return 2 * results[0].size * math.prod(operands[0].shape[axis] for axis in summed_axes)
    if name == "conv_general_dilated":
        kernel = operands[1]
        return 2 * results[0].size * kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
    if name.startswith("scatter") and name not in _NO_ARITHMETIC:
        return _floats(operands[-1])
    if inner := [count_flops(jaxpr) for jaxpr in bodies(equation)]:
        if name == "while":
            return math.nan if sum(inner) else 0
        return max(inner) if name == "cond" else params.get("length", 1) * sum(inner)
    return 0 if name in _NO_ARITHMETIC else max(map(_floats, operands + results), default=0)


def _floats(array: Any) -> int:
    return int(array.size) if jnp.issubdtype(getattr(array, "dtype", int), jnp.inexact) else 0
