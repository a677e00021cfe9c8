from fsspec.implementations.memory import MemoryFileSystem

import rasterbatch
from tests.support.rasters import geotiff, noise


def test_a_store_librarys_own_exception_is_retried(tmp_path, monkeypatch):
    uri = f"memory://{tmp_path.name}/a.tif"
    MemoryFileSystem().pipe_file(uri, geotiff(noise()))
    cat_file, faults = MemoryFileSystem.cat_file, [RuntimeError("HTTP 503")]

    def flaky(*arguments, **options):
        if faults:
            raise faults.pop()
        return cat_file(*arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", flaky)

    record = rasterbatch.run(manifest=[uri], out=tmp_path)

    assert (record["objects"]["ok"], record["retries"]) == (1, 1)
