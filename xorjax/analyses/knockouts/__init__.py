"""Scores trained Transformers without each of their heads and layers."""
