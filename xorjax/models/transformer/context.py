"""What a call of the Transformer knows beside its tokens, and the taps and the dropout that go by a module's name."""

from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
from jax import Array

from xorjax.core.config import TRACED
from xorjax.models.architecture import TargetPositions
from xorjax.models.transformer.config import NO_MASK, USUAL_ROPE_BASE, TransformerConfig, fields_marked
from xorjax.models.transformer.decoding import DecodingStep
from xorjax.parts import noise
from xorjax.plugins.finding import is_plug_in
from xorjax.plugins.scanning import Form, Scanning

MASK_NAMES = fields_marked(TRACED, unless=NO_MASK)
Masks = namedtuple("Masks", MASK_NAMES)  # type: ignore[misc]
"""The traced fields of a `TransformerConfig`. Where one is a Python value, what it turns off is not built.

A field that holds a name, such as `norm`, is a `Choice` here. A `rope_base` of 0 stands for the usual one.
"""


class Context(NamedTuple):
    """Goes down through all the modules, beside the config. Whatever is not a plain flag or size may be traced."""

    masks: Any
    numbers: Mapping[str, Any] = {}
    """The parts' traced options."""
    values: Any = None
    """The numbers that come with the input's tokens, of shape (batch, values)."""
    stream: Any = None
    """Dropout's random stream, or None for no dropout."""
    part: Any = 0
    """Which part of a batch this is, where devices share one."""
    is_padded: bool = True
    """False promises that no token is padding, which saves the masks."""
    may_have_gaps: bool = False
    """Whether padding may come before a real token. In xorjax's own data it never does."""
    scan_form: Form = "parallel"
    may_fuse: bool = False
    """Whether attention to a long input may be cuDNN's. It promises that no real token comes after padding."""
    target_positions: TargetPositions | None = None
    """The only positions whose logits are wanted. The last layer computes no others."""
    decoding: DecodingStep | None = None
    shown_queries: int | None = None
    """How many queries of a long input "intermediates" must cover, if not all."""
    taps: Mapping[str, Callable[[Array], Array]] = {}
    """Maps an activation's name to a function that gets the batch's array and gives the one to go on with."""
    depth: int = 0
    """How many modules lie above the Transformer. Their names must not change its dropout."""
    max_length: int = 0
    """The Transformer's attribute of that name, which it fills in."""

    def at_targets(self, x: Array) -> Array:
        """Keeps the target positions of an array that has the positions on its last axis but one."""
        return self.target_positions.of(x) if self.target_positions else x


def mask_values(config: TransformerConfig) -> dict[str, Any]:
    """Gives the value of each of the `Masks` in one model."""
    values = {name: getattr(config, name) for name in MASK_NAMES}
    values |= {key: config.dropout for key in ("embedding_dropout", "attention_dropout") if values[key] is None}
    if config.rope_base == USUAL_ROPE_BASE:
        values["rope_base"] = 0.0
    # A plug-in is no mask. The module calls it in the place of these.
    stand_ins = {"positions": "none", "norm_type": "layer"}
    return values | {key: name for key, name in stand_ins.items() if is_plug_in(values[key])}


def plain_context(config: TransformerConfig) -> Context:
    """Makes the context of a model that runs alone, in which nothing is traced."""
    values = mask_values(config).values()
    return Context(Masks._make({value: True} if isinstance(value, str) else value for value in values))


def masked_context(settings: Mapping[str, Any]) -> Context:
    """Makes the context of one run of a group, from the settings that a `SharedModel` is given."""
    switches = {name: value for name, value in settings.items() if "." in name}
    return Context(Masks._make(settings[name] for name in MASK_NAMES), settings["options"] | switches)


def full_name(module: nn.Module, context: Context, *names: str) -> str:
    """Names a place in a module, as in "decoder.0.self.weights"."""
    return ".".join([*module.path[context.depth :], *names])


def tapped(module: nn.Module, name: str, x: Array, context: Context) -> Array:
    """Hands an activation of this module to whoever asked for it, and gives what comes back. Training asks for none."""
    tap = context.taps.get(full_name(module, context, name))
    return x if tap is None else tap(x)


def with_scanning(module: nn.Module, context: Context, call: Callable[..., Any]) -> Any:
    """Gives `call(scanning=...)`, in which a part's taps and states count as this module's."""
    prefix, step = full_name(module, context, ""), context.decoding
    scanning = Scanning(
        form=context.scan_form,
        is_padded=context.is_padded,
        tap=(lambda name, x: tapped(module, name, x[None], context)[0]) if context.taps else None,
        wanted=lambda name: prefix + name in context.taps,
        replaced={name.removeprefix(prefix) for name in context.taps if name.startswith(prefix)},
        states=dict(module.get_variable("cache", "states", {})) if step else None,
        is_first=step and step.position == 0,
    )
    result = call(scanning=scanning)
    if step:
        module.put_variable("cache", "states", scanning.states)
    return result


def dropout(
    module: nn.Module, x: Array, rate: Any, context: Context, *site: str, rows: noise.Rows | None = None
) -> Array:
    """Applies this module's dropout. Some rows, such as the targets', draw what they would among all the others."""
    if rows is None and (targets := context.target_positions) and x.shape[-2] == targets.size:
        rows = noise.Rows(targets.positions, targets.length)
    return noise.dropout(x, rate, context.stream, full_name(module, context, *site), context.part, rows)
