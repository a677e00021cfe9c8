"""The values and errors that every layer uses. It imports no other part of rasterbatch."""
