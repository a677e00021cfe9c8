"""Opening rasters and reading rectangles of them."""
