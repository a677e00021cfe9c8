"""Recommending and checking GDAL settings for code that uses rasterio or GDAL directly."""
