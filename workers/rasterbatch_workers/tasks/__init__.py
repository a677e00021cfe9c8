"""What is made of the pixels of a window."""
