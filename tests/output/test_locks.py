import asyncio

import rasterbatch
from rasterbatch.output import locks
from rasterbatch.output.folder import Folder
from rasterbatch_workers.core.errors import OutputError
from tests.inputs.loading import with_store
from tests.support.rasters import geotiff, noise


def test_a_damaged_lease_lapses(bucket, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_S", 0.2)
    bucket.put("in/a.tif", geotiff(noise()))
    bucket.put("out/_state/locks/0-of-1", "")

    assert rasterbatch.run(bucket.uri("in"), out=bucket.uri("out"))["status"] == "ok"


def test_a_lease_that_another_run_has_taken_over_is_not_deleted(bucket):
    uri = bucket.uri("out/_state/locks/0-of-1")

    async def lose_lease(store):
        async with locks.claim(Folder(bucket.uri("out"), store), (0, 1)):
            await store.write(uri, b"another run")
        return await store.read(uri)

    assert with_store(lose_lease).data == b"another run"


def test_renewals_go_on_after_one_has_failed():
    class FailsOnce:
        def __init__(self):
            self.renewals, self.renewed = 0, asyncio.Event()

        async def renew(self):
            self.renewals += 1
            if self.renewals == 1:
                raise OutputError("the store is unavailable")
            self.renewed.set()

        async def release(self):
            pass

    async def hold():
        lock = FailsOnce()
        async with locks._held(lock), asyncio.timeout(10):
            await lock.renewed.wait()
        return lock.renewals

    assert asyncio.run(hold()) >= 2
