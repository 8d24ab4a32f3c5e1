"""Puts the loop nests in order, and gives every stored array its place in one block of scratch memory."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xorjax.engine.simd.affine import axes, position
from xorjax.engine.simd.fusion import Nest, Read, fuse, memory_of
from xorjax.engine.simd.graph import TOP, Node, Piece, Scope
from xorjax.engine.simd.translate import Graph

ALIGNMENT = 64
"""Every array starts a line of the cache."""


class Repeat(NamedTuple):
    """Runs its steps again and again while a stored flag is true."""

    flag: Node
    steps: list["Step"]


Step = Nest | Repeat


@dataclass(frozen=True)
class Schedule:
    arguments: list[Node]
    results: list[Node]
    steps: list[Step]
    stored: frozenset[Node]
    offsets: Mapping[Node, int]
    """Where each stored array lies in the scratch, in bytes. An argument that all runs share stays where it is."""
    scratch_bytes: int


def make_schedule(graph: Graph, lanes: int) -> Schedule:
    nests = fuse(graph)
    steps: dict[Scope, list[Step]] = defaultdict(list)
    # New values that are written straight over the states that they replace.
    written_over: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.op != "loop":
            steps[node.scope] += nests.get(node, [])
            continue
        body = steps.pop(node.detail.body)
        for state, new in zip(node.detail.states, node.detail.new_values, strict=True):
            if not state.size:
                continue
            if _can_overwrite(state, new, body):
                written_over[new] = state
                body = [step for step in body if not _only_copies(step, state, new)]
            else:
                body.append(_copying(new, state))
        steps[node.scope].append(Repeat(node.detail.states[0], body))

    arguments = [node for node in graph.nodes if node.op == "argument"]
    lives = _lifetimes(steps[TOP], arguments, graph.results, written_over)
    sizes = {array: _bytes(array, lanes) for array in lives if array.varies or array.op != "argument"}
    offsets = _packed(sizes, lives)
    total = max((offsets[array] + size for array, size in sizes.items()), default=0)
    offsets |= {new: offsets[state] for new, state in written_over.items()}
    return Schedule(arguments, graph.results, steps[TOP], frozenset(nests), offsets, total)


def _nests_in(steps: Sequence[Step]) -> Iterator[Nest]:
    for step in steps:
        yield from _nests_in(step.steps) if isinstance(step, Repeat) else [step]


def _can_overwrite(state: Node, new: Node, body: Sequence[Step]) -> bool:
    """Whether the old state is done with when its new value is written, but for the very element being replaced."""
    first, *later = itertools.dropwhile(lambda nest: nest.target is not new, _nests_in(body))
    if any(memory_of(read.array) is state for nest in later for read in nest.reads):
        return False
    reads = [read for read in first.reads if memory_of(read.array) is state]
    return all(read.at == first.written_at and not read.is_computed and not first.piece.shift for read in reads)


def _only_copies(step: Step, state: Node, new: Node) -> bool:
    """Whether a step copies the old state, as the update of one row starts by doing. In place, that is needless."""
    if not isinstance(step, Nest) or step.target is not new:
        return False
    value = step.piece.value
    source = value.operands[0] if value is new and value.detail == "copy" else value
    return memory_of(source) is state


def _copying(source: Node, target: Node) -> Nest:
    nest = Nest(target, Piece(source, position(axes(len(source.shape)), source.shape)))
    nest.reads.append(Read(source, nest.written_at, False, 1))
    return nest


def _lifetimes(
    steps: Sequence[Step], arguments: Sequence[Node], results: Sequence[Node], written_over: Mapping[Node, Node]
) -> dict[Node, tuple[int, int]]:
    """Gives the first and the last step at which each array's memory is in use."""
    lives, clock = dict.fromkeys(arguments, (0, 0)), itertools.count(1)

    def touch(arrays: Sequence[Node]) -> list[Node]:
        now, owners = next(clock), [written_over.get(memory_of(array), memory_of(array)) for array in arrays]
        lives.update({owner: (lives.get(owner, (now,))[0], now) for owner in owners})
        return owners

    def walk(steps: Sequence[Step]) -> list[Node]:
        touched = []
        for step in steps:
            if isinstance(step, Nest):
                touched += touch([step.target, *(read.array for read in step.reads)])
                continue
            start, inside = next(clock), walk(step.steps)
            # What was there before a loop is needed again in its next round.
            touched += touch([step.flag, *(array for array in inside if lives[array][0] < start)])
        return touched

    walk(steps)
    touch(results)
    return lives


def _bytes(array: Node, lanes: int) -> int:
    return -(-max(array.dtype.itemsize, 4) * array.size * (lanes if array.varies else 1) // ALIGNMENT) * ALIGNMENT


def _packed(sizes: Mapping[Node, int], lives: Mapping[Node, tuple[int, int]]) -> dict[Node, int]:
    """Gives each array the lowest gap that is free when it is first written. Reused memory is still in the cache."""
    offsets: dict[Node, int] = {}
    alive: list[Node] = []
    for array in sorted(sizes, key=lives.__getitem__):
        alive = sorted((other for other in alive if lives[other][1] >= lives[array][0]), key=offsets.__getitem__)
        offset = 0
        for other in alive:
            if offset + sizes[array] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[array] = offset
        alive.append(array)
    return offsets
