"""Runs the example DAG with `airflow dags test` and checks what it did. `run.sh` starts this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import rasterbatch
from tests.support import rasters
from tests.support.bucket import Bucket, scripted_s3
from tests.support.isolation import isolate

SCENES, SHARDS = 12, 3


def airflow(home: str, *arguments: str) -> None:
    # An inherited setting could name a real database or secrets store.
    inherited = {name: v for name, v in os.environ.items() if not name.startswith("AIRFLOW")}
    settings = {
        "AIRFLOW_HOME": home,
        "AIRFLOW__CORE__DAGS_FOLDER": str(Path(__file__).with_name("dags")),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW__USAGE_DATA_COLLECTION__ENABLED": "False",
        "AIRFLOW__METRICS__OTEL_ON": "False",
        "AIRFLOW__METRICS__STATSD_ON": "False",
        "AIRFLOW__TRACES__OTEL_ON": "False",
        "SCARF_ANALYTICS": "false",
    }
    command = [sys.executable, "-m", "airflow", *arguments]
    subprocess.run(command, env=inherited | settings, stdout=sys.stderr, check=True)


def fill(bucket: Bucket) -> dict[str, object]:
    """Store an archive and two fields, and return the DAG's parameters."""
    for scene in range(SCENES):
        bucket.put(f"ndvi/2025-06-{scene + 1:02}.tif", rasters.geotiff(rasters.noise(scene)))
    farm = rasters.fields(north=rasters.square(2, 2, 8), south=rasters.square(2, 20, 8))
    crs = {"type": "name", "properties": {"name": rasters.CRS}}
    collection = {"type": "FeatureCollection", "crs": crs, "features": farm["fields"]}
    return {
        "source": bucket.uri("ndvi"),
        "manifest": bucket.uri("manifests/ndvi.parquet"),
        "fields": bucket.put("fields.geojson", json.dumps(collection)),
        "out": bucket.uri("statistics"),
        "shards": SHARDS,
    }


def main(home: str) -> None:
    isolate()
    with scripted_s3() as server, server.bucket() as bucket:
        os.environ["AWS_ENDPOINT_URL"] = server.endpoint
        parameters = fill(bucket)
        airflow(home, "db", "migrate")
        # The first day has no scenes to read, and the second has them all.
        for day in ("2025-05-01", "2025-06-12"):
            airflow(home, "dags", "test", "field_statistics", day, "--conf", json.dumps(parameters))
        archive = [request for request in bucket.log() if request.key.startswith("ndvi")]
        total = rasterbatch.show_run(bucket.uri("statistics"))
    found = {
        "status": total["status"],
        "rows": total["rows"],
        "LIST": sum(request.kind == "list" for request in archive),
        "GET": sum(request.kind == "get" for request in archive),
    }
    # The manifest and the reconciliation list once a day each, and the shards never.
    # The manifest has no footprints, so each scene costs a GET for its header and one for pixels.
    expected = {"status": "ok", "rows": 2 * SCENES, "LIST": 4, "GET": 2 * SCENES}
    if found != expected:
        sys.exit(f"expected {expected}, found {found}")
    print(f"The DAG ran in {SHARDS} shards: {found}")


if __name__ == "__main__":
    main(sys.argv[1])
