"""Chooses the group that trains some cells."""

from collections.abc import Sequence
from typing import Any

from xorjax.engine.group import Group
from xorjax.training.block import BlockGroup
from xorjax.training.custom import CustomGroup
from xorjax.training.transformer import TransformerGroup


def covering(cells: Sequence[Any]) -> Group:
    """Makes the group for cells that have one family and one `static_key`."""
    groups: dict[str, Any] = {"block": BlockGroup, "transformer": TransformerGroup, "custom": CustomGroup}
    group: Group = groups[cells[0].family].covering(cells)
    return group
