"""Daily runs into one output folder on S3. Arguments: the variant, the days, and a JSON file."""

import json
import os
import sys
import time
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from rasterio.transform import from_origin

import rasterbatch
from tests.benchmarks.measurement import SECONDS, Figures
from tests.support.bucket import Bucket, scripted_s3
from tests.support.isolation import isolate
from tests.support.rasters import PIXEL, WEST, fields, geotiff, noise, square

FIELDS, DELIVERIES_A_DAY = 2000, 200
_FIELDS_ACROSS, _FIELD_PIXELS = 50, 4
_FIRST_DAY = date(2025, 1, 1)


def _fields(first: int) -> dict[str, Any]:
    """Return the fields from number `first` on, which lie side by side in rows."""
    places = {n: divmod(n, _FIELDS_ACROSS) for n in range(first, first + FIELDS)}
    size = _FIELD_PIXELS
    return fields(
        **{f"f{n}": square(col * size, row * size, size) for n, (row, col) in places.items()}
    )


def _deliver(bucket: Bucket, variant: str, day: int) -> dict[str, Any]:
    """Store one day's objects, and return the options of its run."""
    when, side = _FIRST_DAY + timedelta(day), _FIELDS_ACROSS * _FIELD_PIXELS
    if variant == "deliveries":
        # One file that covers all of the day's fields is stored under the key of each.
        first = day * DELIVERIES_A_DAY % FIELDS
        keys = [f"in/f{n}/{when}.tif" for n in range(first, first + DELIVERIES_A_DAY)]
        top = square(0, first // _FIELDS_ACROSS * _FIELD_PIXELS, 1).bounds[3]
        height = DELIVERIES_A_DAY // _FIELDS_ACROSS * _FIELD_PIXELS
        data = geotiff(
            noise(day, (1, height, side)), transform=from_origin(WEST, top, PIXEL, PIXEL)
        )
        template = "{id}/{date}.tif"
    else:
        keys, template = [f"in/{when}.tif"], "{date}.tif"
        data = geotiff(noise(day, (1, side, side)))
    bucket.put_many(keys, data)
    etag = bucket.etag(keys[0])
    manifest = [{"uri": bucket.uri(key), "size": len(data), "etag": etag} for key in keys]
    uri = bucket.put(f"manifests/{when}.json", json.dumps(manifest))
    return {"manifest": uri, "template": template, **_fields(day if variant == "changing" else 0)}


def _days(bucket: Bucket, variant: str, days: int) -> Iterator[Figures]:
    for day in range(days):
        options = _deliver(bucket, variant, day)
        bucket.clear_log()
        started, started_cpu = time.perf_counter(), time.process_time()
        # Probes for sidecars cost the same every day, and would hide the folder's requests.
        record = rasterbatch.run(
            bucket.uri("in"), out=bucket.uri("out"), processes=0, probe_sidecars=False, **options
        )
        seconds, cpu_s = time.perf_counter() - started, time.process_time() - started_cpu
        log = bucket.log()
        written = (r.headers for r in log if r.kind == "put")
        lengths = (v for each in written for k, v in each.items() if k.lower() == "content-length")
        yield {
            SECONDS: seconds,
            "CPU s": cpu_s,
            "Rows": record["rows"],
            "Requests": len(log),
            "kB read": sum(request.bytes_sent for request in log) / 1e3,
            "kB written": sum(map(int, lengths)) / 1e3,
            "Files in results/": len(bucket.keys("out/results/")),
            "Files in _state/": len(bucket.keys("out/_state/")),
        }


def main(variant: str, days: str, out: str) -> None:
    isolate()
    with scripted_s3() as server, server.bucket() as bucket:
        os.environ["AWS_ENDPOINT_URL"] = server.endpoint
        Path(out).write_text(json.dumps(list(_days(bucket, variant, int(days)))))


if __name__ == "__main__":
    main(*sys.argv[1:])
