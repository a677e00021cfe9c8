"""Pixels, masks and geometry against rasterio."""
