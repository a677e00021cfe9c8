"""Scripted faults: each is survived or named, and every attempt is counted."""

import json
import os
import time

import pytest

import rasterbatch
from rasterbatch_workers.gdal import settings
from rasterbatch_workers.storage import retry
from tests.support.rasters import TILED, fields, geotiff, large, noise, rows, square

READERS = pytest.mark.parametrize("reader", ["auto", "gdal"])
TRANSIENT = ["slowdown", "429", "500", "reset", "cut"]
FIELDS = fields(near=square(5, 5, 200), far=square(700, 700, 200))


def expected_means(pixels):
    return [pixels[0, 700:900, 700:900].mean(), pixels[0, 5:205, 5:205].mean()]


def failed_run(*arguments, **options):
    with pytest.raises(rasterbatch.RunFailed) as raised:
        rasterbatch.run(*arguments, **options)
    return raised.value.record


@READERS
@pytest.mark.parametrize("skip", [0, 1, 2], ids=["header", "first read", "later read"])
@pytest.mark.parametrize("fault", TRANSIENT)
def test_a_blip_is_retried_and_counted(bucket, tmp_path, reader, fault, skip):
    bucket.put("a.tif", geotiff(large(), **TILED))
    bucket.fault(fault, skip=skip, times=2)

    record = rasterbatch.run(bucket.uri(), out=tmp_path, reader=reader, **FIELDS)

    assert [row["mean"] for row in rows(tmp_path)] == pytest.approx(expected_means(large()))
    assert record["requests"] == bucket.counts()
    assert bucket.counts()["list"] == 1
    assert record["throttles"] == (2 if fault in ("slowdown", "429") else 0)


@READERS
@pytest.mark.parametrize("fault", ["stall", "stall_body"])
def test_a_stall_is_noticed(bucket, tmp_path, monkeypatch, reader, fault):
    assert retry.STALL_TIMEOUT_S <= 20  # libcurl's speed check adds up to 5 s of its own.
    monkeypatch.setattr(retry, "STALL_TIMEOUT_S", 0.3)
    monkeypatch.setitem(settings.THREAD_OPTIONS, "GDAL_HTTP_LOW_SPEED_TIME", "1")
    bucket.put("a.tif", geotiff(noise()))
    bucket.fault(fault)

    record = rasterbatch.run(bucket.uri(), out=tmp_path, reader=reader)

    assert (record["retries"], record["requests"]) == (1, bucket.counts())
    assert rows(tmp_path)[0]["mean"] == pytest.approx(noise().mean())


@READERS
def test_retries_do_not_stack(bucket, tmp_path, reader):
    bucket.put("a.tif", geotiff(large(), **TILED))
    bucket.fault("500", times=None, min_offset=100_000)

    record = failed_run(
        bucket.uri(), out=tmp_path, reader=reader, **fields(one=square(700, 700, 5))
    )

    assert sum(request.status == 500 for request in bucket.log()) == 8
    assert record["failure_reasons"] == {"unavailable": 1}
    assert rows(tmp_path) == []


@READERS
def test_causes_are_told_apart_and_the_rest_goes_on(bucket, tmp_path, reader):
    whole = geotiff(large(), **TILED)
    uris = [
        bucket.put(f"{name}.tif", whole)
        for name in ("good", "denied", "archived", "expired", "slowdown")
    ]
    uris += [bucket.put("corrupt.tif", whole[: len(whole) // 2]), bucket.put("page.tif", "<html>")]
    uris += [bucket.put("empty.tif", b""), bucket.uri("missing.tif")]
    for name in ("denied", "archived", "expired", "slowdown"):
        bucket.fault(name, key=f"{name}.tif", times=None)

    record = failed_run(manifest=uris, out=tmp_path, reader=reader)

    assert {row["uri"].rpartition("/")[2]: row["reason"] for row in rows(tmp_path, "failures")} == {
        "archived.tif": "archived",
        "corrupt.tif": "corrupt",
        "denied.tif": "denied",
        "empty.tif": "corrupt",
        "expired.tif": "expired_credentials",
        "missing.tif": "missing",
        "page.tif": "corrupt",
        "slowdown.tif": "throttled",
    }
    assert [row["uri"] for row in rows(tmp_path)] == uris[:1]
    assert (record["status"], record["requests"]) == ("failed", bucket.counts())
    assert bucket.counts()["list"] == 0


@READERS
@pytest.mark.parametrize("fault", TRANSIENT)
def test_a_failure_deep_in_the_header_never_loses_the_georeferencing(
    bucket, tmp_path, reader, fault
):
    import rasterio

    path = tmp_path / "a.tif"
    path.write_bytes(geotiff(large(), **TILED))
    with rasterio.open(path, "r+") as raster:  # Moves the directory to the end of the file.
        raster.update_tags(padding="x" * 100_000)
        raster.nodata = 0
    bucket.put("a.tif", path)
    for skip in range(1, 4):
        bucket.fault(fault, skip=skip)

    rasterbatch.run(bucket.uri(), out=tmp_path / "out", reader=reader, **FIELDS)

    assert [row["mean"] for row in rows(tmp_path / "out")] == pytest.approx(expected_means(large()))


@READERS
@pytest.mark.parametrize("skip", [1, 2])
def test_an_overwrite_during_a_read_never_mixes_versions(bucket, tmp_path, reader, skip):
    plain = TILED | {"compress": None}
    bucket.put("a.tif", geotiff(large(1), **plain))
    bucket.fault("overwrite", skip=skip, data=geotiff(large(2), **plain))

    record = rasterbatch.run(bucket.uri(), out=tmp_path, reader=reader, **FIELDS)

    assert [row["mean"] for row in rows(tmp_path)] == pytest.approx(expected_means(large(2)))
    assert record["stale"] == [bucket.uri("a.tif")]
    assert record["requests"] == bucket.counts()


@READERS
def test_an_object_that_keeps_changing_is_named(bucket, tmp_path, reader):
    bucket.put("a.tif", geotiff(large(), **TILED))
    for version in range(1, 6):
        bucket.fault("overwrite", min_offset=100_000, data=geotiff(large(version), **TILED))

    record = failed_run(
        bucket.uri(), out=tmp_path, reader=reader, **fields(one=square(700, 700, 5))
    )

    assert record["failure_reasons"] == {"changed": 1}


@READERS
@pytest.mark.parametrize("pixels", [noise(), large()], ids=["small", "large"])
def test_a_stale_manifest_is_recorded_and_the_current_object_read(bucket, tmp_path, reader, pixels):
    uri = bucket.put("a.tif", geotiff(pixels))

    record = rasterbatch.run(
        manifest=[{"uri": uri, "size": 500, "etag": "old"}], out=tmp_path, reader=reader
    )

    assert rows(tmp_path)[0]["mean"] == pytest.approx(pixels.mean())
    assert (record["objects"]["stale"], record["stale"]) == (1, [uri])


def test_missing_objects_are_warnings_up_to_half(bucket, tmp_path):
    uris = [bucket.put("a.tif", geotiff(noise())), bucket.uri("b.tif"), bucket.uri("c.tif")]

    tolerated = rasterbatch.run(manifest=uris[:2], out=tmp_path / "half")
    too_many = failed_run(manifest=uris, out=tmp_path / "more")
    allowed = rasterbatch.run(manifest=uris, out=tmp_path / "allowed", max_missing=0.7)

    assert "b.tif" in tolerated["warnings"][0]
    assert "--max-missing" in too_many["error"]
    assert allowed["objects"]["missing"] == 2


@READERS
@pytest.mark.parametrize(
    ("trouble", "reason"),
    [("keys", "missing"), ("credentials", "denied"), ("endpoint", "unreachable")],
)
def test_when_everything_fails_alike_the_run_stops_and_says_why(
    bucket, tmp_path, reader, trouble, reason
):
    from tests.support.isolation import closed_address

    if trouble == "credentials":
        bucket.configure(access_keys=["another"])
    endpoint = f"http://{closed_address()}" if trouble == "endpoint" else None
    uris = [bucket.uri(f"{number}.tif") for number in range(5000)]

    record = failed_run(
        manifest=uris, out=tmp_path, reader=reader, processes=0, endpoint_url=endpoint
    )

    assert reason in record["error"]
    assert record["objects"]["pending"] > 4800
    assert record["requests"] == bucket.counts()


def test_a_rerun_gets_past_the_objects_that_always_fail(bucket, tmp_path):
    bucket.put_many([f"bad/{number}.tif" for number in range(60)], b"not a raster")
    bucket.put_many([f"good/{number}.tif" for number in range(60)], geotiff(noise()))
    bucket.fault("denied", key="good/59.tif")
    failed_run(bucket.uri(), out=tmp_path, concurrency=1)

    record = failed_run(bucket.uri(), out=tmp_path, concurrency=1)

    assert (record["objects"]["ok"], record["objects"]["failed"]) == (1, 60)
    assert len(rows(tmp_path, "failures")) == 60


def crash_on_request(window):
    if "poison" in window.uri:
        os._exit(13)
    time.sleep(0.01)
    return {"mean": window.pixels.mean()}


def test_an_object_that_always_crashes_its_worker_is_named(bucket, tmp_path):
    good = [bucket.put(f"{number:02}.tif", geotiff(noise(number))) for number in range(12)]
    poison = bucket.put("poison.tif", geotiff(noise()))

    record = failed_run(bucket.uri(), out=tmp_path, task=crash_on_request, processes=1)

    assert [row["uri"] for row in rows(tmp_path)] == good
    [failure] = rows(tmp_path, "failures")
    assert (failure["uri"], failure["reason"]) == (poison, "crashed")
    assert "exit code 13" in failure["message"]
    assert record["requests_are_lower_bound"]


class TestCredentials:
    @READERS
    @pytest.mark.parametrize("processes", [0, 1])
    def test_they_are_renewed_when_they_expire_mid_run(
        self, bucket, tmp_path, monkeypatch, reader, processes
    ):
        """The first call of the credential process gives keys that the store stops accepting."""
        script = tmp_path / "credentials.sh"
        keys = {
            "Version": 1,
            "AccessKeyId": "key-%s",
            "SecretAccessKey": "s3cr3t",
            "SessionToken": "t0k3n",
        }
        script.write_text(
            f"echo >> {script}.calls; printf '{json.dumps(keys)}' $(wc -l < {script}.calls)"
        )
        (config := tmp_path / "config").write_text(
            f"[profile farm]\ncredential_process = sh {script}\n"
        )
        monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
        uris = [bucket.put(f"{number}.tif", geotiff(large(), **TILED)) for number in range(4)]

        def expire(window):
            bucket.configure(expired_keys=["key-1"])
            return {"count": window.pixels.count()}

        options = {"profile": "farm", "processes": processes, "concurrency": 1, "reader": reader}
        record = rasterbatch.run(bucket.uri(), out=tmp_path / "out", task=expire, **options)

        assert [row["uri"] for row in rows(tmp_path / "out")] == uris
        assert (
            "key-2"
            in [request for request in bucket.log() if request.by_gdal][-1].headers["authorization"]
        )
        assert record["requests"] == bucket.counts()
        assert not any(secret in json.dumps(record) for secret in ("s3cr3t", "t0k3n", "key-"))

    @READERS
    @pytest.mark.parametrize(
        ("settings", "options"),
        [
            ({"public": True, "access_keys": []}, {"anonymous": True}),
            ({"requester_pays": True}, {"requester_pays": True}),
            ({"region": "eu-central-1"}, {"region": "eu-central-1"}),
            ({"region": "eu-central-1"}, {}),
        ],
        ids=["anonymous", "requester pays", "region given", "region followed"],
    )
    def test_both_clients_use_the_one_configuration(
        self, bucket, tmp_path, reader, settings, options
    ):
        bucket.put("a.tif", geotiff(large(), **TILED))
        bucket.configure(**settings)

        record = rasterbatch.run(bucket.uri(), out=tmp_path, reader=reader, **options, **FIELDS)

        assert [row["mean"] for row in rows(tmp_path)] == pytest.approx(expected_means(large()))
        assert record["requests"] == bucket.counts()

    def test_having_none_is_a_clear_error(self, bucket, tmp_path, monkeypatch):
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

        with pytest.raises(rasterbatch.InputError, match="--anonymous"):
            rasterbatch.run(bucket.uri(), out=tmp_path)


class TestBudgets:
    @READERS
    @pytest.mark.parametrize("remote_out", [False, True], ids=["local", "s3"])
    def test_a_limit_is_never_passed_and_reruns_finish_the_job(
        self, bucket, tmp_path, reader, remote_out
    ):
        bucket.put_many([f"in/{number}.tif" for number in range(25)], geotiff(large(), **TILED))
        bucket.fault(TRANSIENT, share=0.05, key="in/*")
        out, done, stops = bucket.uri("out") if remote_out else tmp_path, 0, 0

        while done < 25:
            bucket.clear_log()
            try:
                record = rasterbatch.run(
                    bucket.uri("in"), out=out, reader=reader, max_requests=80, **FIELDS
                )
            except rasterbatch.BudgetSpent as stop:
                record, stops = stop.record, stops + 1
                assert record["status"] == "over_budget"
            assert sum(bucket.counts().values()) <= 80
            assert record["requests"] == bucket.counts()
            assert record["objects"]["skipped"] == done
            assert record["objects"]["ok"] > 0 or record["objects"]["skipped"] == 25
            done += record["objects"]["ok"]

        assert stops > 0

    def test_discovery_is_within_the_budget(self, bucket, tmp_path):
        bucket.put_many([f"{number}.tif" for number in range(200)])
        bucket.configure(page_size=10)

        with pytest.raises(rasterbatch.BudgetSpent):
            rasterbatch.run(bucket.uri(), out=tmp_path, max_requests=5)

        assert sum(bucket.counts().values()) <= 5

    @pytest.mark.parametrize("processes", [0, 2])
    def test_cost_is_limited_at_the_given_prices(self, bucket, tmp_path, processes):
        bucket.put_many([f"{number}.tif" for number in range(100)], geotiff(noise()))

        with pytest.raises(rasterbatch.BudgetSpent) as stop:
            rasterbatch.run(
                bucket.uri(),
                out=tmp_path,
                max_cost=0.5,
                prices="get=10,list=100",
                processes=processes,
            )

        assert stop.value.record["cost_usd"] == pytest.approx(0.1 + 0.01 * bucket.counts()["get"])
        assert 35 <= bucket.counts()["get"] <= 40

    def test_a_budget_that_just_suffices_is_enough(self, bucket, tmp_path):
        bucket.put_many([f"{number}.tif" for number in range(20)], geotiff(noise()))

        record = rasterbatch.run(bucket.uri(), out=tmp_path, max_requests=21)

        assert record["objects"]["ok"] == 20

    def test_a_function_that_reads_for_itself_cannot_pass_the_limit(self, bucket, tmp_path):
        bucket.put("a.tif", geotiff(large(), **TILED))

        def every_other_block(dataset, windows):
            blocks = [window for _, window in dataset.block_windows()]
            return {"sum": sum(int(dataset.read(window=block).sum()) for block in blocks[::-2])}

        with pytest.raises(rasterbatch.BudgetSpent):
            rasterbatch.run(
                bucket.uri(), out=tmp_path, task=every_other_block, processes=0, max_requests=10
            )

        assert sum(bucket.counts().values()) <= 10
