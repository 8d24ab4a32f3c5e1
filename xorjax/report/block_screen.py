from xorjax.report.screen import set_lines as set_lines  # FORWARD
