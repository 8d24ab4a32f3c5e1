"""What every kind of plug-in shares: binding it to its options, checking it, calling it and finding it again."""
