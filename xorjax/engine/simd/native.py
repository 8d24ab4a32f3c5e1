from xorjax.engine.simd.kernel import this_cpu as this_cpu  # FORWARD
