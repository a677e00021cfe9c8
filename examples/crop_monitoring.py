"""NDVI over a season for each field, without cloudy pixels: once by listing, once by manifest.

Run it with `python examples/crop_monitoring.py`. It needs no account and no network.
"""

from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from archive import FIELDS, SOURCE, demo_archive
from matplotlib.figure import Figure

import rasterbatch

LEAST_CLEAR_SHARE = 0.3


def main() -> None:
    with demo_archive("crop_monitoring") as folder:
        job: dict[str, Any] = {
            "fields": folder / "fields.geojson",
            "id_column": "name",
            "template": "{id}/{date}_{asset}.tif",
            "expr": "ndvi=(sr.b4 - sr.b3) / (sr.b4 + sr.b3)",
            "where": "udm2.b1 == 1",
            "stats": "mean,p10,p90",
        }
        show(rasterbatch.run(SOURCE, out=folder / "by-listing", **job))

        manifest = folder / "manifest.parquet"
        rasterbatch.build_manifest(SOURCE, out=manifest)
        show(rasterbatch.run(SOURCE, manifest=manifest, out=folder / "by-manifest", **job))

    plot(folder / "by-manifest" / "results", folder / "ndvi.png")
    print(f"Results and records are in {folder}; the plot is {folder / 'ndvi.png'}")


def show(record: rasterbatch.RunRecord) -> None:
    requests = record["requests"]
    print(
        f"By {record['discovery']['path']}: {record['status']}\n"
        f"  objects   {record['objects']['ok']} read, giving {record['rows']} rows\n"
        f"  requests  {requests['list']} LIST, {requests['head']} HEAD, {requests['get']} GET\n"
        f"  read      {record['bytes_read'] / 1e6:.1f} MB in {record['timings']['wall_s']:.1f} s\n"
        f"  on S3     ${record['cost_usd']:.6f}\n"
    )


def plot(results: Path, picture: Path) -> None:
    rows = pq.read_table(results).sort_by("date").to_pylist()
    clear = [row for row in rows if row["valid_fraction"] >= LEAST_CLEAR_SHARE]
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for field in FIELDS:
        own = [row for row in clear if row["id"] == field.name]
        dates, mean, low, high = ([row[c] for row in own] for c in ("date", "mean", "p10", "p90"))
        axes.plot(dates, mean, marker=".", label=field.name)
        axes.fill_between(dates, low, high, alpha=0.2)
    axes.set(title="NDVI of clear pixels: mean, and 10th to 90th percentile", ylim=(0, 1))
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(picture, dpi=120)


if __name__ == "__main__":
    main()
