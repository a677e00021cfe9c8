"""A stand-in for a user's own code, which rasterbatch and the rasterio script both call."""

from typing import Any

import numpy as np


def texture(window: Any) -> dict[str, float]:
    values = window.pixels[0].compressed().astype(np.float64)
    return {"valid": values.size, "roughness": float(np.abs(np.diff(values)).mean())}
