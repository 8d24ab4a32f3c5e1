"""FORWARD: this whole file."""

from typing import Any

from xorjax.models.transformer import parts
from xorjax.models.transformer.architecture import TransformerNetwork  # noqa: F401  FORWARD


def cached_elements(sizes: Any) -> int:
    return parts.cached_elements(sizes.config, len(sizes.output_ids))


def scores_held(sizes: Any, length: int) -> int:
    return parts.scores_held(sizes.config, length)


def scores_computed(sizes: Any, length: int) -> int:
    return parts.scores_computed(sizes.config, length)
