"""The GDAL environment of code that does not use us: what to set, and what is set."""
