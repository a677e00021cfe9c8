"""Formulas, scenes, chips, functions and streams."""
