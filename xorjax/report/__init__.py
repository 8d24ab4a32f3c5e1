"""What a reader sees: tables, terminal screens and progress."""
