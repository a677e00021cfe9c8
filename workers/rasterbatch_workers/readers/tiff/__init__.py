"""The block reader, which fetches and decodes the blocks of a TIFF without GDAL."""
