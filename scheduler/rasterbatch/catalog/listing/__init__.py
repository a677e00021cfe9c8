"""Listing a store in parallel, and only where a pattern can match."""
