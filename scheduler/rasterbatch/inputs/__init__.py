"""Reading the tables that users supply: fields, windows and the rows of manifests."""
