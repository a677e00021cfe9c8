"""How one unit is read and computed: store access, the GDAL environment, readers, tasks."""
