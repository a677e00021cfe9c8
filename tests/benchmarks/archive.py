"""The benchmark's files. Each is made once; hard links turn a few of them into many objects."""

import csv
import functools
import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from tests.benchmarks import synthetic

BUCKET = "archive"
MOSAIC_SIDE = 24_576

_DELIVERED_FIELDS = 200
_DISTINCT_SCENES = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """The inputs that every contender gets."""

    description: str
    source: str
    manifest: Path
    fields: Path | None = None
    windows: Path | None = None
    objects: int
    header_bytes: int
    """The first read that suits these files best, which peers are told."""

    def flags(self) -> list[str]:
        files = {"--manifest": self.manifest, "--fields": self.fields, "--windows": self.windows}
        return [word for flag, path in files.items() if path for word in (flag, str(path))]


@dataclass(frozen=True, slots=True)
class Archive:
    """A folder of rasters, named by S3 URIs or, if `local`, by their paths."""

    folder: Path
    striped: bool = False
    local: bool = False

    @property
    def served(self) -> Path:
        """The folder whose subfolders are buckets."""
        return self.folder / "buckets"

    def small(self, count: int) -> Workload:
        links = {f"{_delivery(n)}_sr.tif": self._image(n % _DELIVERED_FIELDS) for n in range(count)}
        return self._workload(
            "small", links, f"{count:,} four-band files of 150 kB, whole", header_bytes=2**18
        )

    def singles(self, count: int) -> Workload:
        links = {f"{_field_id(n)}/{day(0)}_sr.tif": self._image(n) for n in range(count)}
        text = f"{count:,} four-band files of 150 kB, no two on one grid, whole"
        return self._workload("singles", links, text, header_bytes=2**18)

    def deliveries(self, count: int) -> Workload:
        links = {}
        for n in range(count):
            field = n % _DELIVERED_FIELDS
            write_mask = functools.partial(synthetic.write_cloud_mask, field=field)
            links[f"{_delivery(n)}_sr.tif"] = self._image(field)
            links[f"{_delivery(n)}_udm2.tif"] = self.made(f"udm2-{field}.tif", write_mask)
        wanted = range(min(count, _DELIVERED_FIELDS))
        fields = self._fields(
            f"delivered-{len(wanted)}",
            lambda: np.array(list(map(synthetic.delivery_field, wanted))),
        )
        text = f"{count:,} pairs of an image and its cloud mask, one field each"
        return self._workload("deliveries", links, text, header_bytes=2**18, fields=fields)

    def fields(self, count: int) -> Workload:
        fields = self._fields("farms", synthetic.farm_fields)
        return self._scenes(count, "396 fields in 12 farms", fields=fields)

    def parcels(self, count: int) -> Workload:
        fields = self._fields("parcels", synthetic.parcels)
        return self._scenes(count, "19,600 neighbouring parcels", fields=fields)

    def points(self, count: int) -> Workload:
        def write(path: Path) -> None:
            pixels = np.random.default_rng(3).integers(synthetic.SCENE_SIDE, size=(4 * count, 2))
            with path.open("w", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(["id", "uri", "col_off", "row_off", "width", "height"])
                for n, (col, row) in enumerate(pixels):
                    writer.writerow(
                        [f"p{n}", self._source("scenes") + _scene(n // 4), col, row, 1, 1]
                    )

        windows = self._rewritten(f"points-{count}.csv", write)
        return self._scenes(count, "4 scattered pixels", windows=windows)

    def thumbnails(self, count: int) -> Workload:
        # One file would not do: ext4 allows it 65,000 links.
        originals = [self.thumbnail(seed) for seed in range(20)]
        links = {f"{_delivery(n)}.tif": originals[n % 20] for n in range(count)}
        return self._workload("thumbnails", links, f"{count:,} tiny files", header_bytes=2**14)

    def thumbnail(self, seed: int) -> Path:
        write = functools.partial(synthetic.write_thumbnail, seed=seed)
        return self.made(f"thumbnail-{seed}.tif", write)

    def mosaic(self) -> Workload:
        original = self.made("mosaic.tif", lambda path: synthetic.write_mosaic(path, MOSAIC_SIDE))
        text = f"one raster of {2 * MOSAIC_SIDE**2 / 1e6:,.0f} MB when decoded"
        return self._workload("mosaic", {"mosaic.tif": original}, text, header_bytes=2**15)

    def made(self, name: str, write: Callable[[Path], None]) -> Path:
        """Return the path of a generated file, calling `write` if there is none yet."""
        path = self.folder / "originals" / name
        if not path.exists():
            _write_whole(path, write)
            if (size := path.stat().st_size) > 10e6:
                print(f"made {name}, {size / 1e6:.0f} MB", file=sys.stderr)
        return path

    @property
    def _layout(self) -> str:
        return "striped" if self.striped else "tiled"

    def _source(self, name: str) -> str:
        root = f"{self.served}/" if self.local else "s3://"
        return f"{root}{BUCKET}/{self._layout}/{name}/"

    def _rewritten(self, name: str, write: Callable[[Path], object]) -> Path:
        """Return the path of an input that holds URIs, and so depends on where the archive is."""
        path = self.folder / "inputs" / f"{self._layout}-{'local' if self.local else 's3'}-{name}"
        _write_whole(path, write)
        return path

    def _image(self, field: int) -> Path:
        write = functools.partial(synthetic.write_image, field=field, striped=self.striped)
        return self.made(f"image-{self._layout}-{field}.tif", write)

    def _fields(self, name: str, draw: Callable[[], np.ndarray]) -> Path:
        def write(path: Path) -> None:
            geometries = draw()
            ids = [_field_id(n) for n in range(len(geometries))]
            synthetic.write_geoparquet(path, {"id": ids}, geometries, synthetic.CRS)

        return self.made(f"{name}.parquet", write)

    def _scenes(
        self, count: int, work: str, *, fields: Path | None = None, windows: Path | None = None
    ) -> Workload:
        originals = [
            self.made(
                f"scene-{self._layout}-{seed}.tif",
                functools.partial(synthetic.write_scene, seed=seed, striped=self.striped),
            )
            for seed in range(_DISTINCT_SCENES)
        ]
        return self._workload(
            "scenes",
            {_scene(n): originals[n % _DISTINCT_SCENES] for n in range(count)},
            f"{count:,} scenes of {synthetic.SCENE_SIDE:,}² pixels, {work} in each",
            header_bytes=2**17 if self.striped else 2**14,
            fields=fields,
            windows=windows,
        )

    def _workload(
        self,
        name: str,
        links: Mapping[str, Path],
        description: str,
        *,
        header_bytes: int,
        fields: Path | None = None,
        windows: Path | None = None,
    ) -> Workload:
        for key, original in links.items():
            path = self.served / BUCKET / self._layout / name / key
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.hardlink_to(original)
        source = self._source(name)
        uris = json.dumps(sorted(source + key for key in links))
        return Workload(
            description=description,
            source=source,
            manifest=self._rewritten(f"{name}-{len(links)}.json", lambda p: p.write_text(uris)),
            fields=fields,
            windows=windows,
            objects=len(links),
            header_bytes=header_bytes,
        )


def day(number: int) -> date:
    return date(2024, 4, 1) + timedelta(days=number)


def _field_id(number: int) -> str:
    return f"f{number:05}"


def _delivery(number: int) -> str:
    days, field = divmod(number, _DELIVERED_FIELDS)
    return f"{_field_id(field)}/{day(days)}"


def _scene(number: int) -> str:
    days, band = divmod(number, 8)
    return f"{day(days)}/B{band + 1:02}.tif"


def _write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Write under another name first, so that an interrupted run leaves nothing to be reused."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"draft-{os.getpid()}-{path.name}")
    write(draft)
    draft.replace(path)
