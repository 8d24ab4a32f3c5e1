# ruff: noqa: I001  FORWARD
from xorjax.models.custom import PART_KINDS  # noqa: F401  FORWARD
from xorjax.models.custom import CustomConfig  # noqa: F401  FORWARD
