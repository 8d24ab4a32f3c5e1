from xorjax.training.planning import make_group as covering  # noqa: F401  FORWARD
