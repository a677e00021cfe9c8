"""The `chips` task: one georeferenced, masked GeoTIFF per window."""

import hashlib
import math
import re
from typing import Any

import numpy as np

from rasterbatch_workers.pixels.scene import Scene, hide
from rasterbatch_workers.pixels.values import Calibration, either
from rasterbatch_workers.readers.raster import Pixels
from rasterbatch_workers.tasks import geotiffs
from rasterbatch_workers.tasks.geotiffs import Profile
from rasterbatch_workers.tasks.window import Frame

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]+")
_READABLE_CHARACTERS = 48


def chip_name(frame: Frame, repeat: int) -> str:
    """Return a file name that is safe on any store, and differs whenever the window does.

    `repeat` tells apart the frames of one raster that share an id.
    """
    digest = hashlib.blake2b(
        repr((frame.uri, frame.id, repeat)).encode(), digest_size=8
    ).hexdigest()
    stem = frame.uri.rpartition("/")[2].rpartition(".")[0]
    words = (
        _UNSAFE.sub("-", str(word))[:_READABLE_CHARACTERS].strip("-_")
        for word in (frame.id, stem)
        if word is not None
    )
    return "_".join([*filter(None, words), digest]) + ".tif"


def encode(frame: Frame, scene: Scene, stored: list[Pixels]) -> tuple[bytes, int]:
    """Return a chip and its number of pixels that are valid in every band.

    The bands of one asset keep their type, with scale and offset as tags. Anything else becomes
    float32 physical values with NaN for nodata.
    """
    plain = scene.plain_layer()
    physical = scene.physical(stored)
    excluded = either(~frame.inside, scene.excluded(physical))
    calibration: Calibration | None = None
    nodata: float | None
    if plain is None:
        values, hidden = scene.outputs(physical, excluded)
        values, nodata = values.astype(np.float32), math.nan
    else:
        calibration = scene.layers[plain].calibration
        values, hidden = hide(
            scene.shown(plain, Pixels(stored[plain].values, physical[plain].hidden)), excluded
        )
        nodata = _shared_nodata(calibration, values.dtype)
    assert hidden is not None
    if values.dtype.kind == "f":
        hidden = hidden | np.isnan(values)
    values = np.where(hidden, values.dtype.type(nodata or 0), values)
    valid = ~hidden.any(axis=0)
    profile = Profile(scene.grid.crs, values.dtype.name, scene.names, nodata)
    if calibration and calibration.rescales:
        count = len(values)
        profile = profile._replace(
            scales=calibration.scales[:count], offsets=calibration.offsets[:count]
        )
    mask = valid if nodata is None and not valid.all() else None
    return geotiffs.encode(profile, frame.transform, values, mask), int(np.count_nonzero(valid))


def _shared_nodata(calibration: Calibration, dtype: np.dtype[Any]) -> float | None:
    """Return the one value that can mark every hidden pixel, if there is such a value."""
    if dtype.kind == "f":
        return math.nan
    nodata, limits = calibration.nodata[0], np.iinfo(dtype)
    usable = (
        nodata is not None
        and len(set(calibration.nodata)) == 1
        and limits.min <= nodata <= limits.max
        and nodata == int(nodata)
        # GDAL writes a longer one with an exponent, and reads back only its first digit.
        and abs(nodata) <= 2**53
    )
    return nodata if usable else None
