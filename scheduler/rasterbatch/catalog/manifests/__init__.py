"""Reading and writing manifests: our own, tables, S3 Inventory and STAC."""
