"""The rows of an output folder as users want them: ordered, reshaped, in files and in plots."""
