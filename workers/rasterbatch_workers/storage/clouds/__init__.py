"""Google Cloud Storage, Azure and Planetary Computer."""
