"""The sources of a VRT on GCS or Azure are named as the store's own client names them."""

import rasterbatch
from rasterbatch_workers.gdal.sources import Sources
from tests.storage.clouds.test_identities import vrt, with_store
from tests.support.rasters import geotiff, noise


def test_a_source_has_the_version_that_the_store_reports(clouds, root, tmp_path, monkeypatch):
    reported, found = [], Sources.found
    monkeypatch.setattr(Sources, "found", lambda self: reported.append(found(self)) or reported[-1])
    tile = f"{root}/tiles/a b.tif"
    clouds.put(tile, geotiff(noise()))
    clouds.put(f"{root}/a.vrt", vrt("tiles/a b.tif", relative=True))

    rasterbatch.run(manifest=[f"{root}/a.vrt"], out=tmp_path, processes=0)

    assert reported[-1] == ((tile, with_store(lambda store: store.stat(tile)).etag),)
