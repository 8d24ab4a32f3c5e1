"""What the user's own module is given, and the checks that it must pass before any training."""

import functools
import inspect
from typing import Any

import jax
import numpy as np
from flax.errors import ScopeParamShapeError

from xorjax.models.custom import probes
from xorjax.models.custom.frameworks import MODES, Linen, framework_of
from xorjax.models.custom.module import FlatModule, ModuleSizes, initial_tensors
from xorjax.plugins.binding import Bound, Contract, Fault, Numbers
from xorjax.plugins.finding import Part
from xorjax.plugins.identity import program_digest
from xorjax.plugins.probing import trying, trying_tokens

GIVEN = ("vocabulary", "max_length", "layout", "rngs", "parent", "name", *MODES)

_MOST_SAMPLED_TOKENS = 256
_ONE_EXAMPLE = "one example's ids, of shape (tokens,) with no batch axis"


class ModuleContract(Contract):
    def check_signature(self, part: Part) -> None:
        if framework_of(part.function) is None:
            raise Fault("it should be a class, and not an instance, that extends flax.linen.Module or flax.nnx.Module")
        for name, (_, default) in part.options.items():
            wanted = part.parameters[name].annotation
            is_class = inspect.isclass(wanted) and wanted not in (inspect.Parameter.empty, Any)
            if default is ... and is_class and wanted not in (bool, int, float, str, tuple):
                raise Fault(
                    f"its field `{name}` is a {wanted.__name__}, which no study can give. "
                    "Wrap it in a module whose fields are numbers, switches and words"
                )

    def traces_floats(self, part: Part) -> bool:
        # An NNX module keeps its fields in its structure, which is static.
        return framework_of(part.function) is Linen

    def programs(self, bound: Bound, numbers: Numbers, sizes: ModuleSizes) -> list[Any]:
        module, numbers = FlatModule(bound, sizes, numbers), dict(numbers)
        with trying(_ONE_EXAMPLE):
            start = program_digest(functools.partial(initial_tensors, module), np.uint32(0), numbers)
            _check_variables(module)
            digests = [start, sorted(module.roles.items())]
        for length in sizes.lengths:
            with trying_tokens(length):
                digests.append(_digest_at(module, length))
        return digests

    def check(self, bound: Bound, numbers: Numbers, sizes: ModuleSizes) -> str:
        probes.check(FlatModule(bound, sizes, numbers))
        leaks = ", no leak of the future" if sizes.layout == "decoder" else ", no leak of padding" * sizes.meets_padding
        return f"right shape, no mutable state, finite gradients{leaks}"

    def sample(self, bound: Bound, numbers: Numbers, sizes: ModuleSizes) -> Any:
        module = FlatModule(bound, sizes, numbers)
        params = probes.moved({name: np.zeros(module.stand_ins[name].shape, np.float32) for name in module.param_names})
        # Flax's initialisers may draw otherwise in another release, so only the constants come from them.
        initial = module.initial(0, numbers) if module.stand_ins.keys() - params.keys() else {}
        # Checkpoints hold numbers that follow from these values, which 0.1.6 took in float32.
        tensors = {name: np.float32(array.real) for name, array in initial.items()} | params
        length = min(sizes.max_length, _MOST_SAMPLED_TOKENS)
        tokens = probes.random_tokens(sizes)[: length if module.accepts(length) else None]
        with trying("random tokens"):
            return probes.compiled_logits(module, False, tensors, dict(numbers), tokens, None)


def _check_variables(module: FlatModule) -> None:
    if not any(tensor.trains for tensor in module.tensors.values()):
        raise Fault("it has no parameters to train")
    for name, array in module.stand_ins.items():
        if array.dtype.name in ("float64", "int64", "uint64", "complex128"):
            raise Fault(f"its variable {name!r} is {array.dtype}, but a run holds numbers of at most 32 bits")


def _digest_at(module: FlatModule, length: int) -> str:
    """Identifies what evaluation computes on so many tokens, and what training does if it has that length."""

    def outcome(tensors: Any, numbers: Numbers, tokens: Any, key: Any) -> Any:
        is_trained = length in module.sizes.trained_lengths
        in_training = probes.training_step(module, tensors, numbers, tokens, key) if is_trained else None
        return module.call(tensors, numbers, tokens)[0], in_training

    tokens, numbers = np.ones(length, np.int32), dict(module.example_numbers)
    try:
        return program_digest(outcome, module.stand_ins, numbers, tokens, jax.random.key(0))
    except ScopeParamShapeError:
        raise Fault(
            "its parameters depend on the number of tokens, which varies; size them by a field `max_length`"
        ) from None


MODULES = ModuleContract("kind", {}, GIVEN)
