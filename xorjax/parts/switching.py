# ruff: noqa: I001  FORWARD
from xorjax.parts import Choice  # noqa: F401  FORWARD
from xorjax.parts import choose  # noqa: F401  FORWARD
from xorjax.parts import may_be_on  # noqa: F401  FORWARD
from xorjax.parts import switch  # noqa: F401  FORWARD
