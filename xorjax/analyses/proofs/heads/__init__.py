"""Decides how many heads an attention-only Transformer needs for a truth table: by a proof, or by finding weights."""
