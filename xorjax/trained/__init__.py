"""Trained models, as `fit`, `load` and `Results.model` give them."""
