"""Objects with odd names, and objects that GCS stores with gzip."""

import gzip

import pytest

import rasterbatch
from rasterbatch_workers.storage.backend import Span
from tests.inputs.loading import with_store
from tests.storage.clouds.samples import PIXELS, READERS, content, failures, means

GZIPPED = pytest.mark.parametrize("gzipped", ["transcoded", "no-transform"])


@READERS
def test_gdal_and_our_client_find_the_same_object_under_an_odd_name(clouds, root, tmp_path, reader):
    names = ["a b+c%20#?&é.tif", "a//b.tif"]
    for name in names:
        clouds.put(f"{root}/{name}", content("large.tif"))

    rasterbatch.run(source=root, out=tmp_path, reader=reader)

    assert means(tmp_path) == pytest.approx([PIXELS["large.tif"].mean()] * len(names))


@GZIPPED
@pytest.mark.parametrize("span", [None, Span(0, 500), Span(0, 5000)])
def test_an_object_that_gcs_stores_with_gzip_is_read_decompressed(clouds, gzipped, span):
    data = b"0123456789" * 100
    version = str(clouds.put("gs://box/a", gzip.compress(data)))
    clouds.configure(gzipped=gzipped)

    async def read(store):
        return await store.read("gs://box/a", span), store.meter.usage.requests["get"]

    body, gets = with_store(read)

    assert body == (data[slice(*span or [None])], len(data), version)
    assert gets == clouds.take_counts()["get"]


@GZIPPED
def test_a_small_raster_that_gcs_stores_with_gzip_is_read(clouds, tmp_path, gzipped):
    clouds.put("gs://box/small.tif", gzip.compress(content("small.tif")))
    clouds.configure(gzipped=gzipped)

    rasterbatch.run(source="gs://box", out=tmp_path)

    assert means(tmp_path) == pytest.approx([PIXELS["small.tif"].mean()])


@GZIPPED
def test_a_large_raster_that_gcs_stores_with_gzip_is_unsuitable(clouds, tmp_path, gzipped):
    clouds.put("gs://box/large.tif", gzip.compress(content("large.tif")))
    clouds.configure(gzipped=gzipped)

    (failure,) = failures(tmp_path, source="gs://box")

    assert failure["reason"] == "unsuitable"
    assert "upload it without gzip" in str(failure)
