from xorjax.analyses.diagnostics import step_flops as step_flops  # FORWARD
