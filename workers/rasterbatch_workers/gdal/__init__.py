"""GDAL under our control: its settings, its requests and its threads."""
