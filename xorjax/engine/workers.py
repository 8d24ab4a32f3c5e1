from xorjax.engine.compiler import jitted  # noqa: F401  FORWARD
