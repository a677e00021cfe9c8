"""Fields that are loaded in batches, and files that are too large for the memory."""

import numpy as np
import pyarrow as pa
import pytest
import shapely

from rasterbatch.inputs import fields, headroom
from rasterbatch_workers.core.errors import InputError
from tests.inputs.loading import saved, with_store

BOXES = [shapely.box(n, 0, n + 1, 1) for n in range(10)]


def load(location, **options):
    return with_store(fields.load_fields, location, id_column=None, crs="EPSG:4326", **options)


def test_rows_keep_their_numbers_across_batches(monkeypatch):
    monkeypatch.setattr(fields, "BATCH_BYTES", 2500)

    loaded = load([*BOXES, None, BOXES[0]])

    assert (list(loaded.geometries), list(loaded.problems)) == ([*BOXES, None, BOXES[0]], [10])
    assert pa.array(loaded.wkb, pa.binary()).to_pylist()[9:] == [BOXES[9].wkb, None, BOXES[0].wkb]
    with pytest.raises(InputError, match="feature 11 has the bounds"):
        load([*BOXES, shapely.Point(0, 5000)])


def test_a_file_that_cannot_be_loaded_within_the_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(headroom, "_SMALL_BYTES", 0)
    path = saved(tmp_path / "f.parquet", pa.table({"geometry": shapely.to_wkb(np.array(BOXES))}))

    with pytest.raises(InputError, match=r"--memory is too small .* give about \d+MiB"):
        load(path, memory_bytes=2**26)
    assert len(load(path, memory_bytes=2**40)) == 10
