# ruff: noqa: I001  FORWARD
from xorjax.models.custom.cost import CACHED_ELEMENTS  # noqa: F401  FORWARD
from xorjax.models.custom.architecture import CustomNetwork  # noqa: F401  FORWARD
