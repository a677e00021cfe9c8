"""The output folder: results that survive a kill, and the knowledge of what is done."""
