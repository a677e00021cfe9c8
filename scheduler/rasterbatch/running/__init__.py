"""Feeding units to workers: how many at once, how fast, and within which budget."""
