from xorjax.engine.devices import widest_lanes  # noqa: F401  FORWARD
