"""A task of your own: how much of each field grows below, near and above its median.

Run it with `python examples/productivity_zones.py`. It needs no account and no network.
"""

import numpy as np
import pyarrow.parquet as pq
from archive import SOURCE, demo_archive

import rasterbatch

ZONES = ("low", "average", "high")
MARGIN = 0.04


def zones(window: rasterbatch.Window) -> dict[str, float] | None:
    """Return the hectares in each zone, or no row for a view that is cloudy or of bare soil."""
    ndvi = window.pixels[0].compressed()
    if len(ndvi) < 0.95 * window.inside.sum() or np.median(ndvi) < 0.6:
        return None
    zone = np.digitize(ndvi / np.median(ndvi), [1 - MARGIN, 1 + MARGIN])
    hectares = np.bincount(zone, minlength=len(ZONES)) * abs(window.transform.determinant) / 10_000
    return dict(zip(ZONES, hectares.tolist(), strict=True))


def main() -> None:
    with demo_archive("productivity_zones") as folder:
        rasterbatch.run(
            SOURCE,
            out=folder / "zones",
            fields=folder / "fields.geojson",
            id_column="name",
            template="{id}/{date}_{asset}.tif",
            expr="ndvi=(sr.b4 - sr.b3) / (sr.b4 + sr.b3)",
            where="udm2.b1 == 1",
            task=zones,
        )
    results = pq.read_table(folder / "zones" / "results")
    means = results.group_by("id").aggregate([(zone, "mean") for zone in ZONES]).sort_by("id")
    print(f"{'hectares':8}", *(f"{zone:>8}" for zone in ZONES))
    for row in means.to_pylist():
        print(f"{row['id']:8}", *(f"{row[f'{zone}_mean']:8.2f}" for zone in ZONES))


if __name__ == "__main__":
    main()
