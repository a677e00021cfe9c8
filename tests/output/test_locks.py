import rasterbatch
from rasterbatch.output import locks
from tests.support.rasters import geotiff, noise


def test_a_damaged_lease_lapses(bucket, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_S", 0.2)
    bucket.put("in/a.tif", geotiff(noise()))
    bucket.put("out/_state/locks/0-of-1", "")

    assert rasterbatch.run(bucket.uri("in"), out=bucket.uri("out"))["status"] == "ok"
