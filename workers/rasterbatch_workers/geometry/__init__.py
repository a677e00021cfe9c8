"""Which pixels of a grid belong to which window."""
