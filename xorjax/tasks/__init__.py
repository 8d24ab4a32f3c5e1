"""Tasks and the readers of users' files. Nothing here knows of models or loads JAX."""
