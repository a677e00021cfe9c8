import contextlib
import os

import rasterbatch
from rasterbatch_workers.storage import local
from tests.support.rasters import geotiff, noise


def test_a_file_that_vanishes_during_a_listing_hides_no_other(tmp_path, monkeypatch):
    for name in ("kept.tif", "draft"):
        (tmp_path / name).touch()
    items = list(os.scandir(tmp_path))
    (tmp_path / "draft").unlink()

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda _: contextlib.nullcontext(items))
        page = local.list_folder(str(tmp_path))

    assert [entry.uri for entry in page.entries] == [str(tmp_path / "kept.tif")]


def test_a_link_to_itself_does_not_stop_a_listing(tmp_path):
    (tmp_path / "a.tif").write_bytes(geotiff(noise()))
    (tmp_path / "loop").symlink_to("loop")

    assert rasterbatch.run(tmp_path, out=tmp_path / "out")["objects"]["ok"] == 1
