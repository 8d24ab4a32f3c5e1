"""Pass 5 emits a schedule as an LLVM module, with a function for each loop nest and a `handler` that XLA can call.

The handler gets the arrays with the runs on their first axis, and the scratch memory as one more result. It moves the
runs into lanes, calls the nests, and moves the results back. Nests with equal text, as in two layers, share a function.
"""

import itertools
import math
from collections.abc import Container, Sequence

from xorjax.engine.simd import builder, tiling
from xorjax.engine.simd.builder import ElementType, IRBuilder
from xorjax.engine.simd.fusion import LoopNest, buffer_of, reduced_shape
from xorjax.engine.simd.graph import Affine, Index, Node, identity, ravel, variable, weighted_sum
from xorjax.engine.simd.schedule import ALIGNMENT, Schedule, Step, While

# A reduction with no more terms than this, over a whole tile, is unrolled.
_UNROLLED_TERMS = 32
# These are offsets in bytes, from XLA's c_api.h, whose structures only ever grow at their ends.
_FRAME_EXTENSION, _FRAME_ARGUMENTS, _FRAME_RESULTS = 8, 72, 112
_BUFFER_DATA, _EXTENSION_METADATA, _METADATA_VERSION = 24, 24, 24
_API_VERSION = (0, 1)


def emit_module(schedule: Schedule, lanes: int, registers: int) -> str:
    return _ModuleEmitter(schedule, lanes, registers).text


class _NestEmitter:
    """Emits the function of one nest. Its methods take the indices of a tile's elements, and give a value for each."""

    def __init__(self, nest: LoopNest, regions: Sequence[tiling.Region], stored: Container[Node], lanes: int) -> None:
        self.ir = IRBuilder()
        self.parameters: dict[Node, str] = {}
        """The name of the pointer to each buffer that the nest writes or reads."""
        self._stored, self._lanes = stored, lanes
        for region in regions:
            with self.ir.loops([span.tiles for span in region]) as counters:
                along_axes = [
                    [weighted_sum([(counter, span.size)]).plus(span.start + step) for step in range(span.size)]
                    for counter, span in zip(counters, region, strict=True)
                ]
                self._store_tile(nest, list(itertools.product(*along_axes)))

    def type_of(self, node: Node) -> ElementType:
        return ElementType(node.dtype, self._lanes if node.is_varying else 1)

    def _store_tile(self, nest: LoopNest, indices: Sequence[Index]) -> None:
        target, (source, destination, dynamic_offset) = nest.target, nest.piece
        # All are computed before any is stored, since the target may lie over an array that is read.
        values = self._compute(source, indices) if source is target else self._operand(target, source, indices)
        for index, value in zip(indices, values, strict=True):
            offset = destination.substitute(index)
            if dynamic_offset:
                offset = self._add_dynamic(offset, *self._values(dynamic_offset, [()]))
            builder.store(self.ir, value, self._address(target, offset), self.type_of(target))

    def _operand(self, user: Node, node: Node, indices: Sequence[Index]) -> list[str]:
        """Gives a node's elements with as many lanes as their user has."""
        values = self._values(node, indices)
        if node.is_varying or not user.is_varying:
            return values
        return [builder.splat(self.ir, value, ElementType(node.dtype, self._lanes)) for value in values]

    def _values(self, node: Node, indices: Sequence[Index]) -> list[str]:
        """Loads or computes those of a node's elements that are not available yet."""
        available = self.ir.available
        if new := [index for index in dict.fromkeys(indices) if (node, index) not in available]:
            if node.op in ("argument", "alias") or node in self._stored:
                values = [self._load(node, ravel(index, node.shape)) for index in new]
            else:
                values = self._compute(node, new)
            available.update({(node, index): value for index, value in zip(new, values, strict=True)})
        return [available[node, index] for index in indices]

    def _compute(self, node: Node, indices: Sequence[Index]) -> list[str]:
        ir, attribute = self.ir, node.attribute
        if node.op == "constant":
            return [builder.literal(attribute, node.dtype)] * len(indices)
        if node.op == "iota":
            return [ir.pure(f"trunc i64 {ir.evaluate(attribute.substitute(index))} to i32") for index in indices]
        if node.op == "view":
            return self._values(node.operands[0], [tuple(x.substitute(index) for x in attribute) for index in indices])
        if node.op == "gather":
            offsets = zip(indices, self._values(node.operands[1], indices), strict=True)
            return [self._gather(node, attribute.substitute(index), offset) for index, offset in offsets]
        return self._reduce(node, indices) if node.op == "reduce" else self._apply(node, indices)

    def _apply(self, node: Node, indices: Sequence[Index], *accumulators: list[str]) -> list[str]:
        """Applies the instruction of a map, or of a reduction with its accumulators."""
        columns = [self._operand(node, operand, indices) for operand in node.operands] + list(accumulators)
        lanes = self.type_of(node).lanes
        return [builder.compute(self.ir, node, row, lanes) for row in zip(*columns, strict=True)]

    def _reduce(self, node: Node, indices: Sequence[Index]) -> list[str]:
        sizes, type_ = reduced_shape(node), self.type_of(node)
        # Negative zero is what adds nothing to any float, so LLVM can drop the first addition.
        start = builder.literal(identity(node.attribute, node.dtype) or -0.0, node.dtype)
        totals = [builder.splat(self.ir, start, type_)] * len(indices)
        if math.prod(sizes) * len(indices) <= _UNROLLED_TERMS:
            for term in itertools.product(*(map(Affine, range(size)) for size in sizes)):
                totals = self._apply(node, [index + term for index in indices], totals)
        else:
            with self.ir.loops(sizes, totals, str(type_)) as counters:
                totals[:] = self._apply(node, [index + counters for index in indices], totals)
        return totals

    def _gather(self, node: Node, offset: Affine, dynamic_offset: str) -> str:
        source, ir, lanes = node.operands[0], self.ir, self._lanes
        if not node.operands[1].is_varying:
            return self._load(source, self._add_dynamic(offset, dynamic_offset))

        # Each lane has an offset of its own. Separate loads are about as fast as a CPU's gather instruction.
        scalar, vector = ElementType(node.dtype).in_memory, self.type_of(node).in_memory
        base = ir.pure(f"bitcast {self.type_of(source).in_memory}* {self._address(source, offset)} to {scalar}*")
        gathered = "undef"
        for lane in range(lanes):
            extracted = ir.pure(f"extractelement <{lanes} x i32> {dynamic_offset}, i32 {lane}")
            in_lane = self._add_dynamic(Affine(), extracted)
            in_scalars = weighted_sum([(in_lane, lanes)]).plus(lane) if source.is_varying else in_lane
            loaded = ir.pure(f"load {scalar}, {scalar}* {ir.address(scalar, base, in_scalars)}, align 4")
            gathered = ir.pure(f"insertelement {vector} {gathered}, {scalar} {loaded}, i32 {lane}")
        return builder.from_memory(ir, gathered, self.type_of(node))

    def _add_dynamic(self, offset: Affine, dynamic_offset: str) -> Affine:
        if dynamic_offset == "0":
            return offset
        return weighted_sum([(offset, 1), (variable(self.ir.pure(f"sext i32 {dynamic_offset} to i64")), 1)])

    def _load(self, array: Node, offset: Affine) -> str:
        return builder.load(self.ir, self._address(array, offset), self.type_of(array))

    def _address(self, array: Node, offset: Affine) -> str:
        pointer = self.parameters.setdefault(buffer_of(array), f"%array{len(self.parameters)}")
        return self.ir.address(self.type_of(array).in_memory, pointer, offset)


class _ModuleEmitter:
    """Emits the handler, and collects the functions that it calls."""

    def __init__(self, schedule: Schedule, lanes: int, registers: int) -> None:
        self._offsets, self._lanes, self._registers = schedule.offsets, lanes, registers
        self._ir = IRBuilder()
        self._function_names: dict[str, str] = {}
        self._answer_version_query()

        self._arguments = {node: self._xla_buffer(_FRAME_ARGUMENTS, i) for i, node in enumerate(schedule.arguments)}
        self._scratch = self._aligned(self._xla_buffer(_FRAME_RESULTS, len(schedule.results)))
        for node in schedule.arguments:
            if node.is_varying:
                self._transpose(self._arguments[node], self._pointer(node), lanes, node.size)
        self._emit_steps(schedule.steps)
        for position, node in enumerate(schedule.results):
            if node.size:
                self._transpose(self._pointer(node), self._xla_buffer(_FRAME_RESULTS, position), node.size, lanes)

        functions = [f"define internal void {name}{text}" for text, name in self._function_names.items()]
        handler = ["define i8* @handler(i8* %frame) nounwind {", *self._ir.lines, "ret i8* null", "}"]
        self.text = "\n".join([*sorted(self._ir.declarations), *functions, *handler])

    def _answer_version_query(self) -> None:
        """When a handler is registered, XLA calls it once with an extension, to learn which interface it speaks."""
        ir, extension = self._ir, self._load_pointer("%frame", _FRAME_EXTENSION)
        is_real_call = ir.assign(f"icmp eq i8* {extension}, null")
        ir.start_block("version", f"br i1 {is_real_call}, label %run, label %version")
        metadata = self._load_pointer(extension, _EXTENSION_METADATA)
        for position, number in enumerate(_API_VERSION):
            ir.emit(f"store i32 {number}, i32* {self._field(metadata, _METADATA_VERSION + 4 * position, 'i32')}")
        ir.start_block("run", "ret i8* null")

    def _emit_steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, While):
                self._emit_while(step)
                continue
            nest = _NestEmitter(step, tiling.tile(step, self._registers), self._offsets, self._lanes)
            arrays = [(nest.type_of(x).in_memory, name, self._pointer(x)) for x, name in nest.parameters.items()]
            self._call(nest.ir, arrays)

    def _emit_while(self, loop: While) -> None:
        ir = self._ir
        test, body, after = ir.new_name("test"), ir.new_name("body"), ir.new_name("after")
        ir.start_block(test, f"br label %{test}")
        condition = ir.assign(f"load i32, i32* {self._field(self._pointer(loop.condition), 0, 'i32')}")
        ir.start_block(body, f"br i1 {ir.assign(f'icmp ne i32 {condition}, 0')}, label %{body}, label %{after}")
        self._emit_steps(loop.body)
        ir.start_block(after, f"br label %{test}")

    def _transpose(self, source: str, target: str, rows: int, columns: int) -> None:
        """Moves runs into lanes, or back. Every type that a caller can pass has 32 bits."""
        ir = IRBuilder()
        with ir.loops((rows, columns)) as index:
            value = ir.assign(f"load i32, i32* {ir.address('i32', '%source', ravel(index, (rows, columns)))}")
            ir.emit(f"store i32 {value}, i32* {ir.address('i32', '%target', ravel(index[::-1], (columns, rows)))}")
        self._call(ir, [("i32", "%source", source), ("i32", "%target", target)])

    def _call(self, function: IRBuilder, arrays: Sequence[tuple[str, str, str]]) -> None:
        """Defines a function, and calls it. Each array has a type, the name of its parameter, and a pointer."""
        parameters = ", ".join(f"{type_}* {name}" for type_, name, _ in arrays)
        text = "\n".join([f"({parameters}) nounwind {{", *function.lines, "ret void", "}"])
        name = self._function_names.setdefault(text, f"@nest{len(self._function_names)}")
        arguments = [f"{type_}* {self._field(pointer, 0, type_)}" for type_, _, pointer in arrays]
        self._ir.emit(f"call void {name}({', '.join(arguments)})")
        self._ir.declarations |= function.declarations

    def _pointer(self, array: Node) -> str:
        buffer = buffer_of(array)
        if buffer not in self._offsets:
            return self._arguments[buffer]
        return self._ir.assign(f"getelementptr i8, i8* {self._scratch}, i64 {self._offsets[buffer]}")

    def _xla_buffer(self, list_offset: int, position: int) -> str:
        buffers = self._load_pointer("%frame", list_offset)
        return self._load_pointer(self._load_pointer(buffers, 8 * position), _BUFFER_DATA)

    def _aligned(self, pointer: str) -> str:
        ir = self._ir
        negated = ir.assign(f"sub i64 0, {ir.assign(f'ptrtoint i8* {pointer} to i64')}")
        return ir.assign(f"getelementptr i8, i8* {pointer}, i64 {ir.assign(f'and i64 {negated}, {ALIGNMENT - 1}')}")

    def _load_pointer(self, structure: str, offset: int) -> str:
        return self._ir.assign(f"load i8*, i8** {self._field(structure, offset, 'i8*')}")

    def _field(self, structure: str, offset: int, type_: str) -> str:
        """Gives a typed pointer to what lies so many bytes after an untyped one."""
        address = self._ir.assign(f"getelementptr i8, i8* {structure}, i64 {offset}") if offset else structure
        return self._ir.assign(f"bitcast i8* {address} to {type_}*")
