"""What the families that learn from sequences of tokens share: tasks, training, scoring, decoding and predicting."""
