"""Verdicts, minimal sets and statistics: tables in, tables out."""
