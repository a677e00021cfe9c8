"""One clear NDVI value per field and day, from overlapping tiles to a table and a plot.

The same job finds its scenes in three ways: by a STAC search, by listing, and by a manifest.
Run it with `python examples/crop_monitoring.py`. It needs no account and no network.
"""

from typing import Any

from tiles import COLLECTION, SOURCE, demo_season

import rasterbatch

TEMPLATE = "S2A_{tile}_{date}_{version}_L2A/{asset}.tif"


def main() -> None:
    with demo_season("crop_monitoring") as (folder, stac_url):
        job: dict[str, Any] = {
            "fields": folder / "fields.geojson",
            "id_column": "name",
            "keep": "crop",
            "start": "2025-04-01",
            "end": "2025-09-30",
            "expr": "ndvi",
            "where": "clear",
            "per": "day",
            "stats": "mean,median,std",
        }
        results = folder / "by-search"
        show(rasterbatch.run(stac=stac_url, collection=COLLECTION, out=results, **job))

        # Without a catalogue, a template says which files form a scene, and on which date.
        job["template"] = TEMPLATE
        show(rasterbatch.run(SOURCE, out=folder / "by-listing", **job))

        manifest = folder / "manifest.parquet"
        rasterbatch.build_manifest(SOURCE, out=manifest)
        show(rasterbatch.run(SOURCE, manifest=manifest, out=folder / "by-manifest", **job))

    table, picture = folder / "ndvi.csv", folder / "ndvi.png"
    rasterbatch.export(results, table, wide=True, min_valid=0.8)
    rasterbatch.plot(results, picture)
    print(f"The table is {table}\nThe plot is {picture}")


def show(record: rasterbatch.RunRecord) -> None:
    requests = record["requests"]
    print(
        f"By {record['discovery']['path']}: {record['status']}, {record['rows']} rows\n"
        f"  requests  {requests['list']} LIST, {requests['head']} HEAD, {requests['get']} GET\n"
        f"  read      {record['bytes_read'] / 1e6:.1f} MB in {record['timings']['wall_s']:.1f} s\n"
        f"  on S3     ${record['cost_usd']:.6f}\n"
    )


if __name__ == "__main__":
    main()
