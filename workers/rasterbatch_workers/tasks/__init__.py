"""The tasks, which turn the pixels of windows into results."""
