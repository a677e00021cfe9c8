"""Finding scenes through a STAC API."""
