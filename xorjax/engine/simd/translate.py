"""Pass 1 turns a jaxpr into the graph, one equation at a time.

Calls are inlined. Loops and branches all become one kind of loop, which every lane repeats equally often.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from xorjax.engine.simd import elementwise, graph, indexing, reductions
from xorjax.engine.simd.elementwise import KeyArray
from xorjax.engine.simd.graph import BOOL, FLOAT, INT, TOP, TYPES, Loop, Node, Scope, UnsupportedError, constant

RULES = elementwise.RULES | indexing.RULES | reductions.RULES
"""The rule of a primitive takes its operands and parameters, and gives a node or a list of them."""
_WRONG_TYPE = "there are no rules for arrays of type {}"


def translate(jaxpr: ClosedJaxpr, arguments: Sequence[Node]) -> list[Node]:
    """Gives the results of one lane's function, each of which varies."""
    if jaxpr.effects:
        raise UnsupportedError("the code has side effects, such as `jax.debug.print`")
    return [x if x.is_varying else _copy(x, TOP, is_varying=True) for x in _inline(jaxpr, arguments, TOP)]


def arguments_like(avals: Sequence[Any], shared: int) -> list[Node]:
    """Gives the nodes of a function's arguments. All lanes have the same in so many of the first."""
    return [_argument(aval, position, is_varying=position >= shared) for position, aval in enumerate(avals)]


def scan_sizes(params: Mapping[str, Any]) -> tuple[int, int]:
    """Says how many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in params:
        # Newer releases of JAX give the groups of operands in the place of their sizes.
        num_consts, num_carry, _ = map(len, params["ft_in"].unpack())
        return num_consts, num_carry
    return params["num_consts"], params["num_carry"]


def _inline(function: Any, arguments: Sequence[Node], scope: Scope) -> list[Node]:
    jaxpr, consts = (function.jaxpr, function.consts) if isinstance(function, ClosedJaxpr) else (function, [])
    nodes = dict(zip(jaxpr.invars, arguments, strict=True))
    nodes |= {var: _literal(var.aval, value) for var, value in zip(jaxpr.constvars, consts, strict=True)}

    def read(var: Any) -> Node:
        return _literal(var.aval, var.val) if isinstance(var, Literal) else nodes[var]

    for equation in jaxpr.eqns:
        try:
            results = _apply_rule(equation, [read(var) for var in equation.invars], scope)
        except UnsupportedError as error:
            # This is no error yet, since the results may be dead code.
            results = [_unsupported(var.aval, str(error)) for var in equation.outvars]
        nodes.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _apply_rule(equation: Any, operands: list[Any], scope: Scope) -> list[Any]:
    """Gives an equation's results. Like its operands, they are nodes or `KeyArray`s."""
    name, avals = equation.primitive.name, [var.aval for var in equation.outvars]
    if name in CONTROL_FLOW:
        return CONTROL_FLOW[name](scope, *operands, **equation.params)
    for operand in operands:
        if isinstance(operand, Node) and operand.op == "unsupported":
            raise UnsupportedError(operand.attribute)
    if name not in RULES:
        raise UnsupportedError(f"there is no rule for the primitive `{name}`")
    for aval in avals:
        if aval.dtype not in TYPES and not elementwise.is_key(aval):
            raise UnsupportedError(_WRONG_TYPE.format(aval.dtype))
    if all(0 in aval.shape for aval in avals):
        return [constant(0, aval.dtype, aval.shape) for aval in avals]

    def results_for(operands: Sequence[Any]) -> list[Any]:
        results = RULES[name](*operands, **equation.params)
        return results if isinstance(results, list) else [results]

    if elementwise.is_key(avals[0]) and not name.startswith("random_"):
        # A primitive that rearranges keys does the same to each of their two words.
        words = ([x[word] if isinstance(x, KeyArray) else x for x in operands] for word in (0, 1))
        return list(map(KeyArray, *map(results_for, words)))
    results = results_for(operands)
    for result, aval in zip(results, avals, strict=True):
        if result.shape != aval.shape or (isinstance(result, Node) and result.dtype != aval.dtype):
            raise UnsupportedError(f"the rule for `{name}` does not cover this use of it")
    return results


def _argument(aval: Any, source: Any, is_varying: bool = False, is_const: bool = False) -> Node:
    if aval.dtype not in TYPES:
        return _unsupported(aval, _WRONG_TYPE.format(aval.dtype))
    if 0 in aval.shape:
        return constant(0, aval.dtype, aval.shape)
    return Node("argument", (), aval.shape, aval.dtype, source, is_varying, TOP, is_const)


def _literal(aval: Any, value: Any) -> Node:
    """Gives the node of a value that the jaxpr holds. A number goes into the code, and an array is passed to it."""
    if aval.dtype in TYPES:
        value = np.asarray(value, aval.dtype)
        if value.size == 1:
            return constant(value.item(), aval.dtype, aval.shape)
    return _argument(aval, value, is_const=True)


def _unsupported(aval: Any, reason: str) -> Node:
    return Node("unsupported", (), aval.shape, aval.dtype, reason, True, TOP)


def _copy(x: Node, scope: Scope, is_varying: bool) -> Node:
    if x.op == "assemble" and not x.attribute:
        return Node("assemble", (), x.shape, x.dtype, (), is_varying, scope)
    return Node("map", (x,), x.shape, x.dtype, "copy", is_varying, scope)


def _alias(x: Node, scope: Scope, *after: Node) -> Node:
    """Gives what an array's buffer holds in that scope, once the nodes `after` are done."""
    return Node("alias", (x, *after), x.shape, x.dtype, None, x.is_varying, scope)


def _loop(body: Callable[[list[Node], Scope], list[Node]], initial: Sequence[Node], scope: Scope) -> list[Node]:
    """Repeats a body while the first of its states is true, and gives the others as they are at the end."""
    if not all(isinstance(x, Node) for x in initial):
        raise UnsupportedError("a loop carries a random key")
    # The body is translated again until no more states turn out to vary. A float that starts as a constant is
    # nearly always a sum over something that varies, and guessing so saves a translation.
    varying = [x.is_varying or (x.op in ("constant", "assemble") and x.is_const and x.dtype == FLOAT) for x in initial]
    while True:
        inner = Scope(scope.depth + 1)
        states = [_copy(x, scope, is_varying) for x, is_varying in zip(initial, varying, strict=True)]
        values = body([_alias(state, inner) for state in states], inner)
        now_varying = [state.is_varying or value.is_varying for state, value in zip(states, values, strict=True)]
        if now_varying == varying:
            break
        varying = now_varying
    if varying[0]:
        raise UnsupportedError("a loop's length differs between runs or examples")

    # Each update needs a buffer of its own, written in the body, so that no state's update spoils another's.
    updates: list[Node] = []
    for value, is_varying in zip(values, varying, strict=True):
        is_fresh = value.scope is inner and value.op != "alias" and value not in updates
        updates.append(value if is_fresh and value.is_varying == is_varying else _copy(value, inner, is_varying))
    loop = Node("loop", (*states, *updates), (), BOOL, Loop(inner, tuple(states), tuple(updates)), False, scope)
    return [_alias(state, scope, loop) for state in states[1:]]


def _while(
    scope: Scope, *operands: Node, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> list[Node]:
    cond_consts, rest = operands[:cond_nconsts], operands[cond_nconsts:]
    body_consts, initial = rest[:body_nconsts], rest[body_nconsts:]

    def with_condition(carry: Sequence[Node], scope: Scope) -> list[Node]:
        return [*_inline(cond_jaxpr, [*cond_consts, *carry], scope), *carry]

    def body(states: list[Node], inner: Scope) -> list[Node]:
        return with_condition(_inline(body_jaxpr, [*body_consts, *states[1:]], inner), inner)

    return _loop(body, with_condition(initial, scope), scope)


def _scan(scope: Scope, *operands: Node, jaxpr: Any, length: int, reverse: bool, **params: Any) -> list[Node]:
    num_consts, num_carry = scan_sizes(params)
    consts, rest = operands[:num_consts], operands[num_consts:]
    initial, xs = rest[:num_carry], rest[num_carry:]
    # Every row will be written, so they start as whatever the memory holds.
    empty_ys = [
        graph.make("assemble", (), (length, *aval.shape), aval.dtype, ()) for aval in jaxpr.out_avals[num_carry:]
    ]

    def body(states: list[Node], inner: Scope) -> list[Node]:
        step, carry, ys = states[1], states[2 : 2 + num_carry], states[2 + num_carry :]
        row = {0: -step + (length - 1) if reverse else step}
        inputs = [indexing.reshape(indexing.dynamic_slice(x, row, (1, *x.shape[1:])), x.shape[1:]) for x in xs]
        results = _inline(jaxpr, [*consts, *carry, *inputs], inner)
        outputs = (indexing.reshape(output, (1, *output.shape)) for output in results[num_carry:])
        ys = [indexing.dynamic_update_slice(y, row, output) for y, output in zip(ys, outputs, strict=True)]
        return [step < length - 1, step + 1, *results[:num_carry], *ys]

    if not length:
        return [*initial, *empty_ys]
    return _loop(body, [constant(True, BOOL), constant(0, INT), *initial, *empty_ys], scope)[1:]


def _cond(scope: Scope, which: Node, *operands: Node, branches: Sequence[Any], **_: Any) -> list[Node]:
    """If the lanes may disagree, computes every branch and selects. Otherwise a branch is a loop of 0 or 1 steps."""
    if which.is_varying:
        cases = [_inline(branch, operands, scope) for branch in branches]
        return [elementwise.select_n(which, *case) for case in zip(*cases, strict=True)]

    def body(branch: Any, _: list[Node], inner: Scope) -> list[Node]:
        # The operands are read in the branch's scope, or its work would be hoisted and done in every case.
        arguments = [x if x.op == "constant" else _alias(x, inner) for x in operands]
        return [constant(False, BOOL), *_inline(branch, arguments, inner)]

    results = [constant(0, aval.dtype, aval.shape) for aval in branches[0].out_avals]
    for number, branch in enumerate(branches):
        is_taken = graph.equal(graph.clip(which, 0, len(branches) - 1), number)
        results = _loop(functools.partial(body, branch), [is_taken, *results], scope)
    return results


def _call(scope: Scope, *operands: Node, **params: Any) -> list[Node]:
    return _inline(params.get("jaxpr") or params["call_jaxpr"], operands, scope)


def _expand(scope: Scope, *operands: Node, _prim: Any) -> list[Node]:
    """Inlines a function, such as `searchsorted`, that newer releases of JAX keep whole until it is compiled."""
    trace = jax.make_jaxpr(lambda *arguments: _prim.expand(*jax.tree.unflatten(_prim.in_tree, arguments)))
    return _inline(trace(*_prim.in_avals_flat), operands, scope)


CONTROL_FLOW: dict[str, Callable[..., list[Node]]] = {
    "while": _while,
    "scan": _scan,
    "cond": _cond,
    "call_hi_primitive": _expand,
    **dict.fromkeys(("jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2"), _call),
}
