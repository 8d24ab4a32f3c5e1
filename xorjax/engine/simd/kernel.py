"""Runs the passes, has LLVM compile their output for this CPU, and calls the machine code through XLA's FFI."""

import ctypes
import functools
import hashlib
import platform
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from xorjax.engine.compiler import cached_bytes
from xorjax.engine.simd.codegen import emit_module
from xorjax.engine.simd.fusion import fuse
from xorjax.engine.simd.graph import UnsupportedError, stored_dtype
from xorjax.engine.simd.schedule import ALIGNMENT, make_schedule
from xorjax.engine.simd.translate import translate

Tree = Any
_lock = threading.Lock()
# LLVM's engines own the machine code, so they are kept for as long as the process lives.
_engines: dict[str, Any] = {}


class Kernel:
    """Computes `jax.vmap(function, (None, 0))(shared, per_run)`, for arguments like those that it was made with.

    The constructor takes one run's arguments, without an axis for the runs. It runs the passes, and raises
    `UnsupportedError` if that cannot be done. LLVM's work is left to `load`.
    """

    def __init__(self, function: Callable[[Tree, Tree], Tree], shared: Tree, per_run: Tree, lanes: int) -> None:
        self.lanes = lanes
        self._jaxpr, result_shapes = jax.make_jaxpr(function, return_shape=True)(shared, per_run)
        if self._jaxpr.effects:
            raise UnsupportedError("the code has side effects, such as `jax.debug.print`")
        self._result_tree = jax.tree.structure(result_shapes)
        is_varying = [False] * len(jax.tree.leaves(shared)) + [True] * len(jax.tree.leaves(per_run))
        try:
            results = translate(self._jaxpr, is_varying)
            self._schedule = make_schedule(fuse(results), results, lanes)
            self._llvm_ir = emit_module(self._schedule, lanes, this_cpu().registers)
        except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            # A new release of JAX may change a primitive's parameters, and that should only cost speed.
            raise UnsupportedError(f"the compiler failed: {type(error).__name__}: {error}") from error
        self.scratch_bytes = self._schedule.scratch_bytes + ALIGNMENT

    def load(self) -> None:
        """Compiles the code and registers it with XLA, which must be done before a caller of it is compiled."""
        llvm, name = _llvm(), _module_name(self._llvm_ir)
        with _lock:
            if name not in _engines:
                machine_code = cached_bytes(name, lambda: _target_machine().emit_object(_parse(self._llvm_ir)))
                engine = llvm.create_mcjit_compiler(_parse(""), _target_machine())
                engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
                engine.finalize_object()
                handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(engine.get_function_address("handler"))
                jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
                _engines[name] = engine

    def __call__(self, shared: Tree, per_run: Tree) -> Tree:
        """Calls the generated code, for exactly `lanes` runs."""
        leaves, schedule = jax.tree.leaves((shared, per_run)), self._schedule
        arguments = []
        for node in schedule.arguments:
            argument = jnp.asarray(node.attribute if node.is_const else leaves[node.attribute])
            shape = (self.lanes, *node.shape) if node.is_varying else node.shape
            # Machine code checks nothing, and would read past the end of a smaller array.
            if (argument.shape, argument.dtype) != (shape, node.dtype):
                raise TypeError(f"expected {node.dtype}{list(shape)}, got {argument.dtype}{list(argument.shape)}")
            arguments.append(argument.astype(stored_dtype(node.dtype)))
        outputs = [jax.ShapeDtypeStruct((self.lanes, *x.shape), stored_dtype(x.dtype)) for x in schedule.results]
        scratch = jax.ShapeDtypeStruct((self.scratch_bytes,), np.uint8)
        *results, _ = jax.ffi.ffi_call(_module_name(self._llvm_ir), [*outputs, scratch])(*arguments)
        typed = [result.astype(node.dtype) for result, node in zip(results, schedule.results, strict=True)]
        return jax.tree.unflatten(self._result_tree, typed)

    def on_xla(self, shared: Tree, per_run: Tree) -> Tree:
        """Has XLA compute the same, one run after another, with no need to trace the function again."""
        function = functools.partial(jaxpr_as_fun(self._jaxpr), *jax.tree.leaves(shared))
        return jax.tree.unflatten(self._result_tree, jax.lax.map(lambda run: function(*jax.tree.leaves(run)), per_run))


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
