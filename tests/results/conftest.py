import warnings

import pytest

from tests.results.folders import day, folder_of, store_outlines
from tests.support.rasters import square

with warnings.catch_warnings():
    # NumPy itself ignores this warning of compiled modules, but pytest resets its filter.
    warnings.filterwarnings("ignore", "numpy.ndarray size changed")
    import netCDF4  # noqa: F401


@pytest.fixture
def season(tmp_path):
    """Two fields on two days, as a run per day writes them. South has no row on the second."""
    first = {
        "id": ["south", "north"],
        "date": [day(0), day(0)],
        "band": ["ndvi", "ndvi"],
        "count": [5, 10],
        "mean": [-0.3, 0.25],
        "std": [0.1, 0.2],
        "histogram": [
            [{"value": 4.0, "count": 5}],
            [{"value": 4.0, "count": 3}, {"value": 5.0, "count": 7}],
        ],
        "valid_fraction": [0.5, 1.0],
        "scenes": [["A"], ["A", "B"]],
        "crop": ["maize", "wheat"],
        "eo:cloud_cover": [1.0, 1.0],
    }
    second = {name: values[1:] for name, values in first.items()}
    second |= {"date": [day(5)], "mean": [0.75], "scenes": [["C"]], "eo:cloud_cover": [9.0]}
    stats = ["count", "mean", "std", "histogram", "valid_fraction"]
    keep = ["crop", "eo:cloud_cover"]
    folder = folder_of(tmp_path / "season", [second, first], stats=stats, keep=keep, per="day")
    store_outlines(folder, ["north", "south"], [square(0, 0, 4), square(0, 8, 4)])
    return folder
