"""A bias function's options, as validated fields."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError, create_model

from xorjax.errors import InputError
from xorjax.fields import Config, function_options
from xorjax.models.biases.plug_in import GIVEN


def option_fields(function: Callable[..., Any]) -> dict[str, Any]:
    fields = function_options(function, GIVEN)
    if not inspect.signature(function).parameters.keys() & set(GIVEN):
        raise InputError(f"a bias takes some of the arguments {', '.join(GIVEN)}, by those names")
    return fields


def validated_options(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(create_model("Options", __base__=Config, **option_fields(function)).model_validate(dict(given)))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"the bias's option {problem['loc'][0]!r}: {problem['msg']}") from None
