from xorjax.engine.compiler import cached_bytes  # noqa: F401  FORWARD
