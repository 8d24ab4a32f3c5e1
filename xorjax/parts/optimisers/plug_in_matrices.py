from xorjax.plugins.matrices import matrices_of as matrices_of  # FORWARD
