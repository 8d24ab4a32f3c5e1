"""Finds the logit bias that a study names, and checks it before any training."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import create_model

from xorjax.cores import use_every_core
from xorjax.errors import InputError, suggestion
from xorjax.fields import digest, file_digest
from xorjax.models.biases import probing
from xorjax.models.biases.options import option_fields
from xorjax.models.biases.plug_in import Bias, Inputs
from xorjax.models.biases.registry import BIASES
from xorjax.models.transformer_config import Architecture, Tensor
from xorjax.revisions import REVISIONS
from xorjax.study.python_file import failure, function_in, named_file, uses_only_libraries
from xorjax.study.transformer_cell import CellBias, StudyModel, TransformerTrain


@dataclasses.dataclass(frozen=True)
class BiasSource:
    name: str
    function: Callable[..., Any]
    file: Path | None = None
    _checked: dict[Any, str] = dataclasses.field(default_factory=dict, compare=False)
    _declared: dict[Any, Any] = dataclasses.field(default_factory=dict, compare=False)

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        try:
            fields = option_fields(self.function)
        except InputError as error:
            raise InputError(f"logit_bias {self.name!r}: {error}") from None
        for name in fields:
            if hasattr(StudyModel, name) or name in StudyModel.model_fields | TransformerTrain.model_fields:
                raise InputError(f"logit_bias {self.name!r}: the parameter name {name!r} is taken; rename it")
        return fields

    @functools.cached_property
    def config_class(self) -> type[StudyModel]:
        return create_model("Model", __base__=StudyModel, **self.options)

    @functools.cached_property
    def source_digest(self) -> str:
        if self.is_built_in:
            return self.name
        try:
            return file_digest(self.file) if self.file else digest(inspect.getsource(self.function))
        except (OSError, TypeError):
            return ""

    @property
    def is_built_in(self) -> bool:
        return BIASES.get(self.name) is self.function

    @functools.cached_property
    def _source_decides_gradient(self) -> bool:
        """If so, the gradient need not enter the cell's id, and the runs that 0.1.1 stored without it stay valid."""
        return self.is_built_in or uses_only_libraries(self.function, self.file)

    def bound(self, model: StudyModel, sizes: Architecture) -> CellBias:
        """The bias with this cell's options. Its floats are traced, unless the function branches on them."""
        values = {name: getattr(model, name) for name in self.options}
        numbers = {name: value for name, value in values.items() if isinstance(value, float)}
        inputs = probing.probe_inputs(sizes)

        def with_traced(numbers: dict[str, float]) -> tuple[Bias, dict[str, float]]:
            bias = Bias(
                self.name, self.source_digest, self.function, tuple(i for i in values.items() if i[0] not in numbers)
            )
            if not self.is_built_in:
                computed = probing.fingerprint(bias, numbers, sizes)
                bias = dataclasses.replace(bias, digest=digest([self.source_digest, computed]))
            return bias, numbers

        try:
            try:
                bias, numbers = with_traced(numbers)
            except (TypeError, ValueError):
                bias, numbers = with_traced({})
            former_digest = bias.digest
            if not self._source_decides_gradient:
                gradient = probing.gradient_fingerprint(bias, numbers, sizes)
                bias = dataclasses.replace(bias, digest=digest([former_digest, gradient]))
            tensors = self._tensors(bias, numbers, inputs)
            report = "" if self.is_built_in else self._check(bias, numbers, sizes)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"logit_bias {self.name!r} failed: {failure(error, self.function)}") from error
        origin: dict[str, Any] = {"file": self.file and str(self.file.absolute()), "digest": self.source_digest}
        origin |= {"revision": REVISIONS[self.name]} if self.is_built_in else {}
        return CellBias(bias, tuple(numbers.items()), tuple(tensors.items()), report, origin, former_digest)

    def _tensors(self, bias: Bias, numbers: dict[str, float], inputs: Inputs) -> dict[str, Tensor]:
        """Traced once for all values of the floats, unless a parameter starts from one: a grid has thousands."""
        key = (bias, *numbers, *(array.shape for array in inputs))
        if key not in self._declared:
            try:
                self._declared[key] = probing.declared_tensors(bias, numbers, inputs, traces_numbers=True)
            except TypeError:
                self._declared[key] = None
        shared: dict[str, Tensor] | None = self._declared[key]
        return probing.declared_tensors(bias, numbers, inputs) if shared is None else shared

    def _check(self, bias: Bias, numbers: dict[str, float], sizes: Architecture) -> str:
        key = (bias, tuple(numbers.items()), sizes.kind, sizes.d_model, sizes.heads, sizes.d_k, sizes.d_v)
        if key not in self._checked:
            found = dict(probing.faults(bias, numbers, sizes))
            future = found.pop("future", None) if sizes.kind == "encoder" else None
            if found:
                raise InputError(f"logit_bias {self.name!r}: " + ". Also, ".join(found.values()))
            leaks = (
                "no leak of padding (it sees the future, as an encoder may)"
                if future
                else "no leak of the future or of padding"
            )
            self._checked[key] = f"Checked logit_bias {self.name!r}: right shapes, finite gradients, {leaks}"
        return self._checked[key]


def find_bias(name: Any, folder: Path) -> BiasSource:
    """From a built-in name, `file.py:function`, or a function itself."""
    use_every_core()
    if callable(name):
        return BiasSource(getattr(name, "__name__", "bias"), name)
    if isinstance(name, str) and name in BIASES:
        return BiasSource(name, BIASES[name])
    if isinstance(name, str) and (named := named_file(name, folder)):
        return BiasSource(name, function_in(*named), named[0])
    raise InputError(f"unknown logit_bias {name!r}. {suggestion(str(name), ['none', *BIASES, 'file.py:function'])}")
