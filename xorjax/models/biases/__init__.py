"""Logit biases: plain functions that add terms to the logits of self-attention."""
