"""Runs the passes, has LLVM compile their output for this CPU, and calls the machine code through XLA's FFI."""

import abc
import ctypes
import functools
import hashlib
import platform
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from xorjax.engine.compiler import cached_bytes
from xorjax.engine.simd.codegen import emit_module
from xorjax.engine.simd.fusion import buffer_of, fuse, live_nodes
from xorjax.engine.simd.graph import Node, UnsupportedError, stored_dtype
from xorjax.engine.simd.schedule import ALIGNMENT, make_schedule
from xorjax.engine.simd.translate import arguments_like, translate

Tree = Any
Function = Callable[[Tree, Tree], Tree]
Axes = Sequence[tuple[str, int]]
_lock = threading.Lock()
# LLVM's engines own the machine code, so they are kept for as long as the process lives.
_engines: dict[str, Any] = {}


class MachineCode:
    """The code of a graph, for one vector of `lanes`. Making it runs the passes, and leaves LLVM's work to `load`.

    It computes the `nodes` in their order. It gives the `results`, and any arguments that it has added to.
    """

    def __init__(self, nodes: Sequence[Node], results: list[Node], lanes: int, is_hot: bool) -> None:
        self._totals = list(dict.fromkeys(buffer_of(node) for node in nodes if node.op == "add_to"))
        self._lanes, self._schedule = lanes, make_schedule(fuse(nodes, results), results, lanes)
        self._llvm_ir = emit_module(self._schedule, lanes, this_cpu().registers, is_hot)
        self._name = _module_name(self._llvm_ir)
        self.scratch_bytes = self._schedule.scratch_bytes + ALIGNMENT

    def load(self) -> None:
        """Compiles the code and registers it with XLA, which must be done before a caller of it is compiled."""
        llvm, name = _llvm(), self._name
        with _lock:
            if name not in _engines:
                machine_code = cached_bytes(name, lambda: _target_machine().emit_object(_parse(self._llvm_ir)))
                engine = llvm.create_mcjit_compiler(_parse(""), _target_machine())
                engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
                engine.finalize_object()
                handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(engine.get_function_address("handler"))
                jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
                _engines[name] = engine

    def __call__(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
        """Gives the results, and by their positions the arguments that have been added to."""
        schedule, arguments = self._schedule, []
        for node in schedule.arguments:
            argument = jnp.asarray(node.attribute if node.is_const else leaves[node.attribute])
            shape = (self._lanes, *node.shape) if node.is_varying else node.shape
            # Machine code checks nothing, and would read past the end of a smaller array.
            if (argument.shape, argument.dtype) != (shape, node.dtype):
                raise TypeError(f"expected {node.dtype}{list(shape)}, got {argument.dtype}{list(argument.shape)}")
            arguments.append(argument.astype(stored_dtype(node.dtype)))
        outputs = [jax.ShapeDtypeStruct((self._lanes, *x.shape), stored_dtype(x.dtype)) for x in schedule.results]
        outputs.append(jax.ShapeDtypeStruct((self.scratch_bytes,), np.uint8))
        in_place = {schedule.arguments.index(total): at for at, total in enumerate(self._totals, len(outputs))}
        outputs += [jax.ShapeDtypeStruct(total.shape, total.dtype) for total in self._totals]
        given = jax.ffi.ffi_call(self._name, outputs, input_output_aliases=in_place, vmap_method="sequential")(
            *arguments
        )
        results = [result.astype(node.dtype) for result, node in zip(given, schedule.results, strict=False)]
        return results, {schedule.arguments[argument].attribute: given[output] for argument, output in in_place.items()}


class Kernel(abc.ABC):
    """Computes `jax.vmap(function, (None, 0))(shared, per_run)` with generated code.

    The constructor takes one run's arguments, without an axis for the runs. It runs the passes, and raises
    `UnsupportedError` if that cannot be done. The function may use the named `axes`, which have these sizes.
    """

    def __init__(self, function: Function, shared: Tree, per_run: Tree, lanes: int, axes: Axes = ()) -> None:
        self.lanes, self._axes = lanes, axes
        self._jaxpr, result_shapes = jax.make_jaxpr(function, axis_env=axes, return_shape=True)(shared, per_run)
        self._result_tree = jax.tree.structure(result_shapes)
        try:
            self._codes = self._generate(len(jax.tree.leaves(shared)))
        except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            # A new release of JAX may change a primitive's parameters, and that should only cost speed.
            raise UnsupportedError(f"the compiler failed: {type(error).__name__}: {error}") from error
        self.scratch_bytes = max((code.scratch_bytes for code in self._codes), default=0)

    def load(self) -> None:
        """Compiles the code, which must be done before a caller of it is compiled."""
        for code in self._codes:
            code.load()

    @abc.abstractmethod
    def _generate(self, shared: int) -> list[MachineCode]:
        """Runs the passes on the jaxpr, of whose arguments the runs share so many."""

    @abc.abstractmethod
    def __call__(self, shared: Tree, per_run: Tree) -> Tree: ...

    @abc.abstractmethod
    def both_ways(self, shared: Tree, per_run: Tree, distinct: int) -> tuple[Tree, Tree]:
        """Has the generated code and XLA do the same work, on runs that repeat after so many."""

    def _in_turn(self, jaxpr: ClosedJaxpr, shared: Tree, per_run: Tree) -> Tree:
        """Has XLA compute a jaxpr like the function's for one run after another, with no need to trace it again."""
        function = functools.partial(jaxpr_as_fun(jaxpr), *jax.tree.leaves(shared))
        return jax.tree.unflatten(self._result_tree, jax.lax.map(lambda run: function(*jax.tree.leaves(run)), per_run))


class RunsInLanes(Kernel):
    """Has a run in each lane, and so takes exactly `lanes` runs. The whole function is generated."""

    def __str__(self) -> str:
        return f"{self.lanes} lanes"

    def _generate(self, shared: int) -> list[MachineCode]:
        results = translate(self._jaxpr, arguments_like(self._jaxpr.in_avals, shared))
        return [MachineCode(live_nodes(results), results, self.lanes, is_hot=False)]

    def __call__(self, shared: Tree, per_run: Tree) -> Tree:
        results, _ = self._codes[0](jax.tree.leaves((shared, per_run)))
        return jax.tree.unflatten(self._result_tree, results)

    def both_ways(self, shared: Tree, per_run: Tree, distinct: int) -> tuple[Tree, Tree]:
        on_xla = self._in_turn(self._jaxpr, shared, jax.tree.map(lambda array: array[:distinct], per_run))
        return self(shared, per_run), jax.tree.map(lambda array: array[np.arange(self.lanes) % distinct], on_xla)


class Cpu(NamedTuple):
    """A processor as LLVM names it. It has so many vector `registers`, and each holds `lanes` floats."""

    name: str
    features: str
    lanes: int
    registers: int


@functools.cache
def this_cpu() -> Cpu:
    """Describes the CPU. It must have instructions for all that the code does, since no C library is linked."""
    machine = platform.machine().lower()
    if sys.platform not in ("linux", "darwin") or machine not in ("x86_64", "aarch64", "arm64"):
        raise UnsupportedError(f"code is not generated for {platform.system()} on {machine}")
    name = _llvm().get_host_cpu_name()
    if machine != "x86_64":
        return Cpu(name, "", lanes=4, registers=32)
    features = _llvm().get_host_cpu_features()
    if not (features.get("avx2") and features.get("fma")):
        raise UnsupportedError("this CPU lacks AVX2 or FMA")
    lanes, registers = (16, 32) if features.get("avx512vl") else (8, 16)
    return Cpu(name, features.flatten(), lanes, registers)


@functools.cache
def _llvm() -> Any:
    try:
        import llvmlite.binding as llvm
    except (ImportError, OSError) as error:
        raise UnsupportedError(f"llvmlite does not load: {error}") from None
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def _module_name(llvm_ir: str) -> str:
    """Names a module in XLA and in the cache, after all that decides its machine code."""
    return "xorjax_" + hashlib.sha256(repr((llvm_ir, this_cpu(), _llvm().llvm_version_info)).encode()).hexdigest()[:32]


def _parse(llvm_ir: str) -> Any:
    module = _llvm().parse_assembly(llvm_ir)
    module.triple = _llvm().get_process_triple()
    module.verify()
    return module


def _target_machine() -> Any:
    cpu, target = this_cpu(), _llvm().Target.from_triple(_llvm().get_process_triple())
    return target.create_target_machine(cpu=cpu.name, features=cpu.features, opt=2, jit=True)
