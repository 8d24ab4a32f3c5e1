"""Pass 3 puts the loop nests in order, and allocates every stored array in one block of scratch memory."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from xorjax.engine.simd.fusion import Load, LoopNest, buffer_of
from xorjax.engine.simd.graph import TOP, Affine, Node, Scope, stored_dtype, whole_piece
from xorjax.engine.simd.padding import padded, rows_to_pad

ALIGNMENT = 64
"""Every array starts a line of the cache."""


class While(NamedTuple):
    """Repeats its body while the first of its states is true."""

    states: tuple[Node, ...]
    body: list["Step"]


Step = LoopNest | While


class Schedule(NamedTuple):
    """A whole function, ready for code generation."""

    arguments: list[Node]
    results: list[Node]
    steps: list[Step]
    offsets: Mapping[Node, int]
    """Where each array lies in the scratch, in bytes. A uniform argument stays where the caller has it."""
    scratch_bytes: int
    padded_rows: Mapping[Node, int]
    """The buffers that have a gap after each row, with the number of vectors in a row."""


def make_schedule(nests: Mapping[Node, list[LoopNest]], results: list[Node], lanes: int) -> Schedule:
    """Nests keep the order of their nodes. A loop's body ends by copying back what it cannot update in place."""
    steps: dict[Scope, list[Step]] = defaultdict(list)
    # This maps the updates that are written in place to the states that they replace.
    in_place: dict[Node, Node] = {}
    for node in nests:
        if node.op != "loop":
            steps[node.scope] += nests[node]
            continue
        loop = node.attribute
        body = steps.pop(loop.body)
        for state, update in zip(loop.states, loop.updates, strict=True):
            if state.size and not _can_update_in_place(state, update, body):
                body = _put_off(update, body)
        for state, update in zip(loop.states, loop.updates, strict=True):
            if state.size and _can_update_in_place(state, update, body):
                in_place[update] = state
                body = [step for step in body if not _only_copies(step, state, update)]
            elif state.size:
                copy_back = LoopNest(state, whole_piece(update))
                copy_back.loads.append(Load(update, copy_back.store_offset))
                body.append(copy_back)
        steps[node.scope].append(While(loop.states, body))

    arguments = [node for node in nests if node.op == "argument"]
    live_ranges = _live_ranges(steps[TOP], arguments, results, in_place)
    unpadded = {*arguments, *map(buffer_of, results), *in_place, *in_place.values()}
    rows = {x: row for x, row in rows_to_pad(_nests_in(steps[TOP]), lanes).items() if x not in unpadded}
    owned = (buffer for buffer in live_ranges if buffer.is_varying or buffer.op != "argument")
    sizes = {buffer: _bytes(buffer, lanes, rows.get(buffer)) for buffer in owned}
    layouts = {buffer: (buffer.size, buffer.dtype, buffer.is_varying, rows.get(buffer)) for buffer in sizes}
    overwritten = {
        nest.target: buffer
        for nest in _nests_in(steps[TOP])
        for buffer in _read_where_written(nest)
        if nest.target in layouts and layouts.get(buffer) == layouts[nest.target]
        if live_ranges[buffer][1] == live_ranges[nest.target][0]
    }
    offsets = _allocate(sizes, live_ranges, overwritten)
    scratch_bytes = max((offsets[buffer] + size for buffer, size in sizes.items()), default=0)
    offsets |= {update: offsets[state] for update, state in in_place.items()}
    return Schedule(arguments, results, steps[TOP], offsets, scratch_bytes, rows)


def _nests_in(steps: Sequence[Step]) -> Iterator[LoopNest]:
    for step in steps:
        yield from _nests_in(step.body) if isinstance(step, While) else [step]


def _can_update_in_place(state: Node, update: Node, body: Sequence[Step]) -> bool:
    """Says whether the old state is dead when its update is stored, but for the very element being replaced."""
    first, *later = itertools.dropwhile(lambda nest: nest.target is not update, _nests_in(body))
    if any(load.buffer is state for nest in later for load in nest.loads):
        return False
    return state in _read_where_written(first) or all(load.buffer is not state for load in first.loads)


def _read_where_written(nest: LoopNest) -> list[Node]:
    """Lists the buffers of which a nest reads only the element at the place that it writes."""
    here = (nest.store_offset, nest.target.is_varying, False)
    others = {x.buffer for x in nest.loads if (x.offset, x.array.is_varying, x.has_dynamic_offset) != here}
    return [] if nest.piece.dynamic_offset else [load.buffer for load in nest.loads if load.buffer not in others]


def _put_off(update: Node, body: list[Step]) -> list[Step]:
    """Moves an update that nothing in the body reads to its end, where the old state is dead."""
    if any(load.buffer is update for nest in _nests_in(body) for load in nest.loads):
        return body
    return sorted(body, key=lambda step: isinstance(step, LoopNest) and step.target is update)


def _only_copies(step: Step, state: Node, update: Node) -> bool:
    """Says whether a step copies the old state, as the update of one row starts by doing. In place, it can go."""
    if not isinstance(step, LoopNest) or step.target is not update or step.piece.is_added:
        return False
    value = step.piece.value
    return buffer_of(value.operands[0] if value is update and value.attribute == "copy" else value) is state


def _live_ranges(
    steps: Sequence[Step], arguments: Sequence[Node], results: Sequence[Node], in_place: Mapping[Node, Node]
) -> dict[Node, tuple[int, int]]:
    """Gives the first and the last step at which each buffer is in use."""
    ranges, clock = dict.fromkeys(arguments, (0, 0)), itertools.count(1)

    def touch(arrays: Sequence[Node]) -> list[Node]:
        now, buffers = next(clock), [in_place.get(buffer, buffer) for buffer in map(buffer_of, arrays)]
        ranges.update({buffer: (ranges.get(buffer, (now,))[0], now) for buffer in buffers})
        return buffers

    def walk(steps: Sequence[Step]) -> list[Node]:
        touched = []
        for step in steps:
            if isinstance(step, LoopNest):
                touched += touch([step.target, *(load.buffer for load in step.loads)])
            else:
                touch(step.states)
                start, inside = next(clock), walk(step.body)
                # What was there before a loop is needed again in its next iteration.
                touched += touch([step.states[0], *(buffer for buffer in inside if ranges[buffer][0] < start)])
        return touched

    walk(steps)
    touch(results)
    return ranges


def _bytes(buffer: Node, lanes: int, row: int | None) -> int:
    """Gives a buffer's size, rounded up to whole lines of the cache."""
    size = padded(Affine(buffer.size), buffer, row, lanes).offset
    exact = stored_dtype(buffer.dtype).itemsize * size * (lanes if buffer.is_varying else 1)
    return exact + -exact % ALIGNMENT


def _allocate(
    sizes: Mapping[Node, int], live_ranges: Mapping[Node, tuple[int, int]], overwritten: Mapping[Node, Node]
) -> dict[Node, int]:
    """Puts each buffer over one that it replaces, or in the lowest free gap. Reused memory is still in the cache."""
    offsets: dict[Node, int] = {}
    live: list[Node] = []
    for buffer in sorted(sizes, key=live_ranges.__getitem__):
        live = [other for other in live if live_ranges[other][1] >= live_ranges[buffer][0]]
        live.sort(key=offsets.__getitem__)
        offset = 0
        for other in live:
            if offset + sizes[buffer] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[buffer] = offsets[overwritten[buffer]] if buffer in overwritten else offset
        live.append(buffer)
    return offsets
