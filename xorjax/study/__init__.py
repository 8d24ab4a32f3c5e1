"""Studies: from a file or a call to validated cells. Nothing here loads JAX."""
