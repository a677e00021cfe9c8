"""What to read and in what order. Everything here takes values and returns values."""
