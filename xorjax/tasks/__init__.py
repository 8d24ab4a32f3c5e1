"""Tasks: pure data, with no knowledge of models, studies or files."""
