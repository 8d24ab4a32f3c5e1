"""A Flax module of the user's own, Linen or NNX. Its config is here, and loads no JAX."""

from typing import Literal

from xorjax.core.config import Config
from xorjax.plugins.finding import PartName

PART_KINDS = {"kind": "xorjax.models.custom.contract:MODULES"}
"""The key that holds the module, with where its kind of part lies."""


class CustomConfig(Config):
    """A Flax module of your own. Its fields are its options."""

    kind: PartName
    """The class, or `file.py:Class`."""
    layout: Literal["decoder", "encoder"] = "decoder"
    """A decoder must not see later tokens, and writes its answers one at a time. Unset: the class's own `layout`,
    if it has one."""
