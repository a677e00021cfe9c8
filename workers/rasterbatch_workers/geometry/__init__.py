"""Coordinate systems, reprojection and the antimeridian."""
