"""The engine: cells x seeds -> plan -> compiled training -> a record for each run."""
