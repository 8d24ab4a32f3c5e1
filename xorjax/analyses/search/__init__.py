"""Searches for the smallest model that solves a task. smallest.py has the way in."""
