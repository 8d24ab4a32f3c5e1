"""Pass 5 emits a schedule as an LLVM module, with a function for each loop nest and a `handler` that XLA can call.

The handler gets the arrays with the lanes on their first axis, and the scratch memory as one more result. It moves that
axis last, calls the nests, and moves the results back. Nests with equal text, as in two layers, share a function.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from xorjax.engine.cost import largest_divisor
from xorjax.engine.simd import builder, tiling
from xorjax.engine.simd.builder import ElementType, IRBuilder
from xorjax.engine.simd.fusion import LoopNest, buffer_of, reduced_shape
from xorjax.engine.simd.graph import INT, Affine, Index, Node, identity, ravel, variable, weighted_sum
from xorjax.engine.simd.padding import padded
from xorjax.engine.simd.schedule import ALIGNMENT, Schedule, Step, While

# A reduction with no more terms than this, over a whole tile, is unrolled.
_UNROLLED_TERMS = 32
# A product of weights with at least so many terms in all repays the compiling of a loop that takes several at once.
_LARGE_PRODUCT, _TERMS_AT_ONCE = 2**17, 8
# These are offsets in bytes, from XLA's c_api.h, whose structures only ever grow at their ends.
_FRAME_EXTENSION, _FRAME_ARGUMENTS, _FRAME_RESULTS = 8, 72, 112
_BUFFER_DATA, _EXTENSION_METADATA, _METADATA_VERSION = 24, 24, 24
_API_VERSION = (0, 1)


def emit_module(schedule: Schedule, lanes: int, registers: int, is_hot: bool) -> str:
    """Gives the module's text. `is_hot` says whether it is called so often that the code outside its loops matters."""
    return _ModuleEmitter(schedule, lanes, registers, is_hot).text


def _tile_indices(along_axes: Sequence[Sequence[Affine]]) -> list[Index]:
    """Lists a tile's elements with its longest axis outermost.

    In a product, the operands along that axis then pass through one register, and only the others are held.
    """
    order = sorted(range(len(along_axes)), key=lambda axis: -len(along_axes[axis]))
    in_order = itertools.product(*(along_axes[axis] for axis in order))
    return [tuple(index[order.index(axis)] for axis in range(len(order))) for index in in_order]


def _is_large_product(node: Node) -> bool:
    return node.operands[0].size >= _LARGE_PRODUCT and {x.is_varying for x in node.operands} == {False, True}


class _NestEmitter:
    """Emits the function of one nest. Its methods take the indices of a tile's elements, and give a value for each."""

    def __init__(self, nest: LoopNest, regions: Sequence[tiling.Region], schedule: Schedule, lanes: int) -> None:
        self.ir = IRBuilder()
        self.parameters: dict[tuple[Node, str], str] = {}
        """The name of the pointer to each buffer that the nest writes or reads, by the type that it does so in."""
        self._stored, self._padded_rows, self._lanes = schedule.offsets, schedule.padded_rows, lanes
        for region in regions:
            with self.ir.loops([span.tiles for span in region]) as counters:
                along_axes = [
                    [weighted_sum([(counter, span.size)]).plus(span.start + step) for step in range(span.size)]
                    for counter, span in zip(counters, region, strict=True)
                ]
                self._store_tile(nest, _tile_indices(along_axes))

    def type_of(self, node: Node) -> ElementType:
        return ElementType(node.dtype, self._lanes if node.is_varying else 1)

    def _store_tile(self, nest: LoopNest, indices: Sequence[Index]) -> None:
        ir, target, piece = self.ir, nest.target, nest.piece
        # All are computed before any is stored, since the target may lie over an array that is read.
        values = (
            self._compute(target, indices) if piece.value is target else self._operand(target, piece.value, indices)
        )
        dynamic_offsets = self._values(piece.dynamic_offset, indices) if piece.dynamic_offset else ["0"] * len(indices)
        type_, vector = self.type_of(target), ElementType(target.dtype, self._lanes)
        for index, value, dynamic_offset in zip(indices, values, dynamic_offsets, strict=True):
            offset = piece.destination.substitute(index)
            if piece.is_scattered:
                for lane, address in enumerate(self._lane_addresses(target, offset, dynamic_offset)):
                    builder.add_to(ir, builder.extract(ir, value, vector, lane), address, ElementType(target.dtype))
                continue
            if piece.value.is_varying and not target.is_varying:
                value = builder.sum_of_lanes(ir, value, vector)
            address = self._address(target, self._add_dynamic(offset, dynamic_offset))
            (builder.add_to if piece.is_added else builder.store)(ir, value, address, type_)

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
        if node.op == "swap":
            return builder.transposed(ir, self._values(node.operands[0], indices), self.type_of(node))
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

        def with_term(term: Index) -> list[str]:
            # One element after another, so that each operand is loaded when it is first needed.
            return [self._apply(node, [index + term], [total])[0] for index, total in zip(indices, totals, strict=True)]

        if math.prod(sizes) == 1:
            # Another reduction may lie inside this one, and needs the whole tile at once.
            totals = self._apply(node, [index + (Affine(),) * len(sizes) for index in indices], totals)
        elif math.prod(sizes) * len(indices) <= _UNROLLED_TERMS:
            for term in itertools.product(*(map(Affine, range(size)) for size in sizes)):
                totals = with_term(term)
        else:
            at_once = largest_divisor(sizes[-1], _TERMS_AT_ONCE if _is_large_product(node) else 1)
            with self.ir.loops((*sizes[:-1], sizes[-1] // at_once), totals, str(type_)) as (*outer, inner):
                for step in range(at_once):
                    totals[:] = with_term((*outer, weighted_sum([(inner, at_once)]).plus(step)))
        return totals

    def _gather(self, node: Node, offset: Affine, dynamic_offset: str) -> str:
        source, ir = node.operands[0], self.ir
        if not node.operands[1].is_varying:
            return self._load(source, self._add_dynamic(offset, dynamic_offset))

        # Separate loads are about as fast as a CPU's gather instruction.
        scalar, vector = ElementType(node.dtype).in_memory, self.type_of(node).in_memory
        gathered = "undef"
        for lane, address in enumerate(self._lane_addresses(source, offset, dynamic_offset)):
            loaded = ir.pure(f"load {scalar}, {scalar}* {address}, align 4")
            gathered = ir.pure(f"insertelement {vector} {gathered}, {scalar} {loaded}, i32 {lane}")
        return builder.from_memory(ir, gathered, self.type_of(node))

    def _lane_addresses(self, array: Node, offset: Affine, dynamic_offsets: str) -> Iterator[str]:
        """Gives the address of each lane's own number in an array, where each lane has an offset of its own."""
        ir, lanes, scalar = self.ir, self._lanes, ElementType(array.dtype).in_memory
        base = ir.pure(f"bitcast {self.type_of(array).in_memory}* {self._address(array, offset)} to {scalar}*")
        for lane in range(lanes):
            own = self._add_dynamic(Affine(), builder.extract(ir, dynamic_offsets, ElementType(INT, lanes), lane))
            yield ir.address(scalar, base, weighted_sum([(own, lanes)]).plus(lane) if array.is_varying else own)

    def _add_dynamic(self, offset: Affine, dynamic_offset: str) -> Affine:
        if dynamic_offset == "0":
            return offset
        return weighted_sum([(offset, 1), (variable(self.ir.pure(f"sext i32 {dynamic_offset} to i64")), 1)])

    def _load(self, array: Node, offset: Affine) -> str:
        return builder.load(self.ir, self._address(array, offset), self.type_of(array))

    def _address(self, array: Node, offset: Affine) -> str:
        type_ = self.type_of(array).in_memory
        pointer = self.parameters.setdefault((buffer_of(array), type_), f"%array{len(self.parameters)}")
        row = self._padded_rows.get(buffer_of(array))
        return self.ir.address(type_, pointer, padded(offset, array, row, self._lanes))


class _ModuleEmitter:
    """Emits the handler, and collects the functions that it calls."""

    def __init__(self, schedule: Schedule, lanes: int, registers: int, is_hot: bool) -> None:
        self._schedule, self._lanes, self._registers, self._ir = schedule, lanes, registers, IRBuilder()
        self._function_names: dict[str, str] = {}
        self._answer_version_query()

        self._arguments = {node: self._xla_buffer(_FRAME_ARGUMENTS, i) for i, node in enumerate(schedule.arguments)}
        self._scratch = self._aligned(self._xla_buffer(_FRAME_RESULTS, len(schedule.results)))
        for node in schedule.arguments:
            if node.is_varying:
                self._transpose(self._arguments[node], self._pointer(node), lanes, node.size)
        self._emit_steps(schedule.steps, is_hot)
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

    def _emit_steps(self, steps: Sequence[Step], is_hot: bool) -> None:
        for step in steps:
            if isinstance(step, While):
                self._emit_while(step)
                continue
            nest = _NestEmitter(step, tiling.tile(step, self._registers, is_hot), self._schedule, self._lanes)
            arrays = [(type_, name, self._pointer(x)) for (x, type_), name in nest.parameters.items()]
            self._call(nest.ir, arrays)

    def _emit_while(self, loop: While) -> None:
        ir = self._ir
        test, body, after = ir.new_name("test"), ir.new_name("body"), ir.new_name("after")
        ir.start_block(test, f"br label %{test}")
        condition = ir.assign(f"load i32, i32* {self._field(self._pointer(loop.states[0]), 0, 'i32')}")
        ir.start_block(body, f"br i1 {ir.assign(f'icmp ne i32 {condition}, 0')}, label %{body}, label %{after}")
        self._emit_steps(loop.body, is_hot=True)
        ir.start_block(after, f"br label %{test}")

    def _transpose(self, source: str, target: str, rows: int, columns: int) -> None:
        """Moves an array's first axis into the lanes, or back. Every type that a caller can pass has 32 bits."""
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
        if buffer not in self._schedule.offsets:
            return self._arguments[buffer]
        return self._ir.assign(f"getelementptr i8, i8* {self._scratch}, i64 {self._schedule.offsets[buffer]}")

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
