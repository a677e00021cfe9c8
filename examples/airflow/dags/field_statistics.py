"""Daily field statistics: list once, read the last days in shards, then check the manifest."""

from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.sdk import Param, dag, task

import rasterbatch

# Scenes can arrive late. Days that are already done are not read again.
LOOK_BACK = timedelta(days=14)


@dag(
    schedule="@daily",
    catchup=False,
    # A retried shard does only what is still missing.
    default_args={"retries": 2},
    # Two runs of one shard cannot share an output folder.
    max_active_runs=1,
    params={
        "source": Param("s3://bucket/ndvi", type="string"),
        "template": Param("{date}.tif", type="string"),
        "manifest": Param("s3://bucket/manifests/ndvi.parquet", type="string"),
        "fields": Param("s3://bucket/fields.geojson", type="string"),
        "id_column": Param("name", type="string"),
        "out": Param("s3://bucket/statistics", type="string"),
        "shards": Param(4, type="integer", minimum=1),
    },
)
def field_statistics() -> None:
    @task
    def build_manifest(params: dict[str, Any]) -> list[int]:
        rasterbatch.build_manifest(params["source"], out=params["manifest"])
        return list(range(params["shards"]))

    @task
    def read_shard(index: int, params: dict[str, Any], logical_date: datetime | None = None) -> str:
        # A run that is triggered by hand may have no logical date.
        day = (logical_date or datetime.now(UTC)).date()
        record = rasterbatch.run(
            params["source"],
            manifest=params["manifest"],
            require_manifest=True,
            template=params["template"],
            start=str(day - LOOK_BACK),
            end=str(day),
            # Days without a scene are no reason to fail.
            allow_empty=True,
            per="day",
            fields=params["fields"],
            id_column=params["id_column"],
            out=params["out"],
            shard=(index, params["shards"]),
        )
        return record["run_id"]

    @task
    def reconcile(params: dict[str, Any]) -> dict[str, int]:
        """Return how many objects came, went or changed while the shards ran."""
        found = rasterbatch.reconcile_manifest(params["source"], manifest=params["manifest"])
        return found["counts"]

    read_shard.expand(index=build_manifest()) >> reconcile()


field_statistics()
