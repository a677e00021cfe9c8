"""Globs and templates, and the dates and ids that they find in keys."""
