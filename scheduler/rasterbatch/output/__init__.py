"""The output folder: results that survive a killed run, and the record of finished units."""
