# ruff: noqa: I001  FORWARD
from xorjax.models.architecture import Network  # noqa: F401  FORWARD
from xorjax.models.architecture import batch_elements  # noqa: F401  FORWARD
