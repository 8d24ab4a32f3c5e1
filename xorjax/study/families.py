"""The kinds of model. Each is one package and one `Family` record, and nothing else asks which one it has."""

from collections.abc import Mapping
from typing import Any

from xorjax.core.errors import CheckpointError
from xorjax.study.family_block import BLOCK
from xorjax.study.family_custom import CUSTOM
from xorjax.study.family_transformer import TRANSFORMER
from xorjax.study.spec import Family

FAMILIES = [BLOCK, TRANSFORMER, CUSTOM]
"""To add a family, append its record. The first is that of a study which implies no other."""


def family_of(description: Mapping[str, Any]) -> Family:
    """Finds the family of a saved model."""
    kind, is_plug_in = description["config"]["kind"], "kind" in description["task"].get("plug_ins", {})
    for family in FAMILIES:
        if family.takes_plug_ins if is_plug_in else kind in family.kinds:
            return family
    raise CheckpointError(f"the model is of the kind {kind!r}, which no family here has")
