"""The metrics by which runs are scored."""
