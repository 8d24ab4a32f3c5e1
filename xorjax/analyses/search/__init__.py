"""Searches for the smallest Transformer that solves a task."""
