"""A Flax module of the user's own, Linen or NNX."""
