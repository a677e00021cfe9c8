"""Which pixels of a grid belong to each window."""
