"""Gives the engine the loss, the batches and the evaluation of each family of models, and keeps what it trains."""
