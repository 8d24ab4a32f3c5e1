"""Proofs that no weights make a model solve a truth table."""
