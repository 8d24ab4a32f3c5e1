"""Puts an example in each lane, so that one run is enough to gain.

The weights are then uniform, and a product with them is the classic kernel that broadcasts and multiplies. Only the
loops over examples are generated. XLA keeps the rest, such as the optimiser, whose arrays are long.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from xorjax.engine.cost import even_size
from xorjax.engine.group import OVER_EXAMPLES
from xorjax.engine.rewriting import rewritten
from xorjax.engine.simd.columns import Filling
from xorjax.engine.simd.fusion import live_nodes
from xorjax.engine.simd.kernel import Kernel, MachineCode, Tree
from xorjax.engine.simd.summing import additions
from xorjax.engine.simd.translate import arguments_like, scan_sizes, translate


class _Loop:
    """The code for one loop over examples."""

    def __init__(self, scan: JaxprEqn, lanes: int) -> None:
        self._scan, self._length = scan, scan.params["length"]
        # The vectors are filled evenly, and their spare lanes repeat other examples.
        self._lanes, self._used = filling = Filling(lanes, even_size(self._length, lanes))
        self._constants, carried = scan_sizes(scan.params)
        self._shared, body = self._constants + carried, scan.params["jaxpr"]

        *arguments, is_real = arguments_like([*body.in_avals, jax.ShapeDtypeStruct((), bool)], self._shared)
        results = translate(rewritten(body, functools.partial(_with_filling, filling)), arguments)
        totals = zip(arguments[self._constants : self._shared], results, strict=False)
        sums = [node for total, new in totals for node in additions(total, new, is_real, filling)]
        # Each sum comes straight after its terms, whose operands need then be kept no longer.
        nodes = live_nodes([*results[carried:], *sums], eager_after=max(result.id for result in results))
        self.code = MachineCode(nodes, results[carried:], lanes, is_hot=True)

    def generated(self, *operands: Any) -> list[Any]:
        """Does the scan's work, a vector of examples at a time."""
        return self._in_vectors(operands, self._length)

    def generated_on_few(self, *operands: Any) -> list[Any]:
        """Does it for the first vector's examples only, which stand for all."""
        return self._as_if_of_all(self._in_vectors(operands, self._used))

    def xla_on_few(self, *operands: Any) -> list[Any]:
        """Has the scan itself do the same."""
        params = self._scan.params | {"length": self._used}
        first = [array[: self._used] for array in operands[self._shared :]]
        return self._as_if_of_all(self._scan.primitive.bind(*operands[: self._shared], *first, **params))

    def _as_if_of_all(self, results: Sequence[Any]) -> list[Any]:
        totals, outputs = results[: self._shared - self._constants], results[self._shared - self._constants :]
        repeated = (jnp.resize(array, (self._length, *array.shape[1:])) for array in outputs)
        return [*(total * math.ceil(self._length / self._used) for total in totals), *repeated]

    def _in_vectors(self, operands: Sequence[Any], count: int) -> list[Any]:
        constants, examples = operands[: self._constants], operands[self._shared :]
        lane = np.arange(self._lanes)[None]
        rows = np.arange(0, count, self._used)[:, None] + lane

        def on_vector(totals: list[Any], vector: Any) -> tuple[list[Any], list[Any]]:
            rows, is_real = vector
            outputs, sums = self.code([*constants, *totals, *(array[rows] for array in examples), is_real])
            return [sums.get(at, total) for at, total in enumerate(totals, self._constants)], outputs

        vectors = rows % count, (lane < self._used) & (rows < count)
        totals, outputs = jax.lax.scan(on_vector, list(operands[self._constants : self._shared]), vectors)
        return [*totals, *(jax.lax.collapse(array[:, : self._used], 0, 2)[:count] for array in outputs)]


def _with_filling(filling: Filling, equation: JaxprEqn) -> JaxprEqn | None:
    """Tells the rule for products how many lanes are spare."""
    is_product = equation.primitive.name == "dot_general"
    return equation.replace(params=equation.params | {"filling": filling}) if is_product else None


class ExamplesInLanes(Kernel):
    """Has an example in each lane, and takes any number of runs one after another."""

    def __str__(self) -> str:
        return f"{self.lanes} lanes of examples"

    def _generate(self, shared: int) -> list[MachineCode]:
        self._loops: dict[ClosedJaxpr, _Loop] = {}
        self._generated = self._with_loops(_Loop.generated)
        return [loop.code for loop in self._loops.values()]

    def __call__(self, shared: Tree, per_run: Tree) -> Tree:
        return self._in_turn(self._generated, shared, per_run)

    def both_ways(self, shared: Tree, per_run: Tree, distinct: int) -> tuple[Tree, Tree]:
        def on_few(way: Callable[..., list[Any]]) -> Tree:
            compute = functools.partial(self._in_turn, self._with_loops(way), shared, per_run)
            for name, size in self._axes:
                compute = functools.partial(_first_of_copies, compute, name, size)
            return compute()

        return on_few(_Loop.generated_on_few), on_few(_Loop.xla_on_few)

    def _with_loops(self, way: Callable[..., list[Any]]) -> Any:
        """Gives the jaxpr with a method of `_Loop` in the place of each loop over examples."""

        def rule(equation: JaxprEqn) -> Callable[..., Any] | None:
            if equation.primitive.name != "scan" or not str(equation.source_info.name_stack).endswith(OVER_EXAMPLES):
                return None
            if (body := equation.params["jaxpr"]) not in self._loops:
                self._loops[body] = _Loop(equation, self.lanes)
            return functools.partial(way, self._loops[body])

        return rewritten(self._jaxpr, rule)


def _first_of_copies(compute: Callable[[], Tree], axis: str, size: int) -> Tree:
    """Has one device play all those along a named axis, and gives the first one's result."""
    results = jax.vmap(lambda _: compute(), axis_name=axis)(jnp.arange(size))
    return jax.tree.map(lambda array: array[0], results)
