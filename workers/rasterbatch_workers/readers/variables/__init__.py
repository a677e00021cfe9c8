"""Reading NetCDF, HDF5 and GRIB files as variables with steps of time."""
