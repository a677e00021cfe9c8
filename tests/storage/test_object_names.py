import pytest

import rasterbatch
from tests.support.rasters import geotiff, large, rows


@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_keys_that_look_like_relative_paths_read_their_own_objects(bucket, tmp_path, reader):
    keys = ["a/b.tif", "a//b.tif", "/a/b.tif", "x/../a/b.tif", "a/./b.tif", "./a/b.tif"]
    expected = {bucket.put(key, geotiff(large() * 0 + n)): n for n, key in enumerate(keys)}

    record = rasterbatch.run(bucket.uri(), out=tmp_path, reader=reader)

    assert {row["uri"]: row["mean"] for row in rows(tmp_path)} == expected
    assert record["requests"] == bucket.counts()
