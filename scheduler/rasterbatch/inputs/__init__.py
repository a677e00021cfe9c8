"""The tables that users hand in: fields, windows and the rows of manifests."""
