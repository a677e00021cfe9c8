"""The spectral indices that `--expr` knows by name, as formulas over common band names."""

from typing import NamedTuple


class Index(NamedTuple):
    formula: str
    needs_reflectance: bool = False
    """Whether the formula has a constant, so that a scale does not cancel out."""


def _normalised_difference(one: str, other: str) -> Index:
    return Index(f"({one} - {other}) / ({one} + {other})")


# Output folders store these formulas, so a changed formula no longer matches its folders.
INDICES = {
    "ndvi": _normalised_difference("nir", "red"),
    "evi": Index("2.5 * (nir - red) / (nir + 6 * red - 7.5 * blue + 1)", True),
    "evi2": Index("2.5 * (nir - red) / (nir + 2.4 * red + 1)", True),
    "savi": Index("1.5 * (nir - red) / (nir + red + 0.5)", True),
    "msavi": Index("(2 * nir + 1 - sqrt((2 * nir + 1) ** 2 - 8 * (nir - red))) / 2", True),
    "gndvi": _normalised_difference("nir", "green"),
    "ndre": _normalised_difference("nir", "rededge1"),
    "ndwi": _normalised_difference("green", "nir"),
    "ndmi": _normalised_difference("nir", "swir16"),
    "nbr": _normalised_difference("nir", "swir22"),
    "ndsi": _normalised_difference("green", "swir16"),
    "bsi": _normalised_difference("(swir16 + red)", "(nir + blue)"),
}
