"""The rules for JAX's loops and branches. All become one kind of loop, which every lane repeats equally often."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from xorjax.engine.simd.arithmetic import RULES as ARITHMETIC
from xorjax.engine.simd.graph import (
    BOOL,
    FLOAT,
    INT,
    Loop,
    Node,
    Scope,
    UnsupportedError,
    alias,
    clip,
    constant,
    copy,
    equal,
)
from xorjax.engine.simd.indexing import window_of, with_window
from xorjax.engine.simd.shaping import reshape

Call = Callable[[Any, Sequence[Node], Scope], list[Node]]
"""Translates a jaxpr with these arguments, in that scope."""
Body = Callable[[list[Node], Scope], list[Node]]


def _repeat(body: Body, initial: Sequence[Node], scope: Scope) -> list[Node]:
    """Repeats a body while the first of its values is true. Gives the others as they are at the end."""
    if not all(isinstance(x, Node) for x in initial):
        raise UnsupportedError("a loop carries a random key")
    # A float that starts as a constant is nearly always a sum over something that varies. Guessing so saves a round.
    varies = [x.varies or (x.op == "constant" and x.dtype == FLOAT) for x in initial]
    while True:
        inner = Scope(scope.depth + 1)
        states = [copy(x, scope, own) for x, own in zip(initial, varies, strict=True)]
        values = body([alias(state, inner) for state in states], inner)
        found = [own or value.varies for own, value in zip(varies, values, strict=True)]
        if found == varies:
            break
        varies = found
    if varies[0]:
        raise UnsupportedError("a loop's length differs between runs")

    # Each new value needs memory of its own, written in the body, so that no state's update spoils another's.
    new_values: list[Node] = []
    for value, own in zip(values, varies, strict=True):
        is_own = value.scope is inner and value.op != "alias" and value.varies == own and value not in new_values
        new_values.append(value if is_own else copy(value, inner, own))
    loop = Node("loop", (*states, *new_values), (), BOOL, Loop(inner, tuple(states), tuple(new_values)), False, scope)
    return [alias(state, scope, loop) for state in states[1:]]


def _while(
    call: Call, scope: Scope, *operands: Node, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> list[Node]:
    for_test, rest = operands[:cond_nconsts], operands[cond_nconsts:]
    for_body, initial = rest[:body_nconsts], rest[body_nconsts:]

    def tested(values: Sequence[Node], scope: Scope) -> list[Node]:
        return [*call(cond_jaxpr, [*for_test, *values], scope), *values]

    def body(values: list[Node], inner: Scope) -> list[Node]:
        return tested(call(body_jaxpr, [*for_body, *values[1:]], inner), inner)

    return _repeat(body, tested(initial, scope), scope)


def _scan(
    call: Call, scope: Scope, *operands: Node, jaxpr: Any, length: int, reverse: bool, **counts: Any
) -> list[Node]:
    if "ft_in" in counts:
        # Newer releases of JAX give the groups of operands in the place of their sizes.
        num_consts, num_carry, _ = map(len, counts["ft_in"].unpack())
    else:
        num_consts, num_carry = counts["num_consts"], counts["num_carry"]
    fixed, rest = operands[:num_consts], operands[num_consts:]
    initial, inputs = rest[:num_carry], rest[num_carry:]
    empty = [constant(0, array.dtype, (length, *array.shape)) for array in jaxpr.out_avals[num_carry:]]

    def body(values: list[Node], inner: Scope) -> list[Node]:
        done, carried, outputs = values[1], values[2 : 2 + num_carry], values[2 + num_carry :]
        row = {0: -done + (length - 1) if reverse else done}
        rows = [reshape(window_of(x, row, (1, *x.shape[1:])), x.shape[1:]) for x in inputs]
        results = call(jaxpr, [*fixed, *carried, *rows], inner)
        news = zip(outputs, results[num_carry:], strict=True)
        outputs = [with_window(output, row, reshape(new, (1, *new.shape))) for output, new in news]
        return [done < length - 1, done + 1, *results[:num_carry], *outputs]

    if not length:
        return [*initial, *empty]
    return _repeat(body, [constant(True, BOOL), constant(0, INT), *initial, *empty], scope)[1:]


def _cond(call: Call, scope: Scope, which: Node, *operands: Node, branches: Sequence[Any], **_: Any) -> list[Node]:
    if which.varies:
        cases = [call(branch, operands, scope) for branch in branches]
        return [ARITHMETIC["select_n"](which, *case) for case in zip(*cases, strict=True)]

    # A branch is a loop of one round or none.
    results = [constant(0, array.dtype, array.shape) for array in branches[0].out_avals]
    for number, branch in enumerate(branches):

        def body(_: list[Node], inner: Scope, branch: Any = branch) -> list[Node]:
            # Read in the branch's own scope, or its work would move out of it and be done in every case.
            arguments = [x if x.op == "constant" else alias(x, inner) for x in operands]
            return [constant(False, BOOL), *call(branch, arguments, inner)]

        results = _repeat(body, [equal(clip(which, 0, len(branches) - 1), number), *results], scope)
    return results


def _inline(call: Call, scope: Scope, *operands: Node, **parameters: Any) -> list[Node]:
    return call(parameters.get("jaxpr") or parameters["call_jaxpr"], operands, scope)


def _expand(call: Call, scope: Scope, *operands: Node, _prim: Any) -> list[Node]:
    """Newer releases of JAX keep some functions, such as `searchsorted`, whole until they are compiled."""

    def expanded(*arguments: Any) -> Any:
        return _prim.expand(*jax.tree.unflatten(_prim.in_tree, arguments))

    return call(jax.make_jaxpr(expanded)(*_prim.in_avals_flat), operands, scope)


_CALLS = ("jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2")
RULES: dict[str, Callable[..., Any]] = {
    "while": _while,
    "scan": _scan,
    "cond": _cond,
    "call_hi_primitive": _expand,
    **dict.fromkeys(_CALLS, _inline),
}
