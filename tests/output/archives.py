"""A small STAC archive and a set of fields, which change at random as real ones do."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyproj
import shapely
from rasterio.transform import from_origin

from tests.support.rasters import CRS, NORTH, PIXEL, WEST, fields, geotiff, noise, square

ASSETS = ("blue", "nir", "red")
SIDE = 32
TILES = {"west": 0, "middle": 24, "east": 4000}
"""The first column of each tile. The first two overlap."""
_TO_LONLAT = pyproj.Transformer.from_crs(CRS, "EPSG:4326", always_xy=True)


@dataclass(frozen=True)
class Scene:
    name: str
    tile: str
    day: int
    offset: float = 0.0
    folder: str = "first"
    footprint_width: int = SIDE
    cloud: int = 0


@dataclass
class Archive:
    root: Path
    chance: object
    with_footprints: bool
    scenes: dict = field(default_factory=dict)
    outlines: dict = field(default_factory=dict)
    removed: dict = field(default_factory=dict)
    changed: set = field(default_factory=set)
    """The scenes that the next manifest must name, because they are new or have changed."""

    def start(self):
        self.add_scene("west")
        self.add_scene()
        # This field never moves, so that some field always touches some raster.
        self.outlines["anchor"] = square(2, 2, 3)
        self.add_field()
        self.add_field()

    def add_scene(self, tile=None):
        name, tile = f"s{len(self.scenes)}", tile or self.chance.choice(list(TILES))
        self._store(Scene(name, tile, self.chance.randint(1, 3)), ASSETS)

    def overwrite_asset(self):
        self._store(self._any_scene(), [self.chance.choice(ASSETS)])

    def move_assets(self):
        scene = self._any_scene()
        self._store(replace(scene, folder=scene.folder + "+"), ASSETS)

    def correct_item(self):
        corrections = {"offset": [0.0, -100.0], "day": [1, 2, 3], "footprint_width": [8, SIDE]}
        corrections["cloud"] = [0, 50]
        name = self.chance.choice(list(corrections))
        self._store(replace(self._any_scene(), **{name: self.chance.choice(corrections[name])}), [])

    def add_field(self):
        self.outlines[f"f{len(self.outlines) + len(self.removed)}"] = self._any_square()

    def redraw_field(self):
        if names := self._movable():
            self.outlines[self.chance.choice(names)] = self._any_square()

    def remove_field(self):
        if names := self._movable():
            name = self.chance.choice(names)
            self.removed[name] = self.outlines.pop(name)

    def restore_field(self):
        if self.removed:
            name, outline = self.removed.popitem()
            self.outlines[name] = self.chance.choice([outline, outline, self._any_square()])

    def change(self):
        kinds = [self.add_scene, self.overwrite_asset, self.move_assets, self.correct_item]
        kinds += [self.add_field, self.redraw_field, self.remove_field, self.restore_field]
        for _ in range(self.chance.randint(1, 3)):
            self.chance.choice(kinds)()

    def job(self, names, *, with_footprints=True):
        """Return the keywords of a run over the present fields and the named scenes."""
        footprints = with_footprints and self.with_footprints
        items = [self._item(self.scenes[name], footprints) for name in sorted(names)]
        manifest = self.root / "items.json"
        manifest.write_text(json.dumps({"type": "FeatureCollection", "features": items}))
        options = {"manifest": manifest, "verify": True, "allow_empty": True, "processes": 0}
        return options | fields(**self.outlines)

    def _store(self, scene, assets):
        transform = from_origin(WEST + TILES[scene.tile] * PIXEL, NORTH, PIXEL, PIXEL)
        for asset in assets:
            (path := self._path(scene, asset)).parent.mkdir(exist_ok=True)
            path.write_bytes(geotiff(noise(self.chance.randrange(10**6)), transform=transform))
        self.scenes[scene.name] = scene
        self.changed.add(scene.name)

    def _path(self, scene, asset):
        return self.root / scene.folder / f"{scene.name}_{asset}.tif"

    def _item(self, scene, with_footprint):
        left = WEST + TILES[scene.tile] * PIXEL
        box = shapely.box(left, NORTH - SIDE * PIXEL, left + scene.footprint_width * PIXEL, NORTH)
        outline = shapely.transform(box, _TO_LONLAT.transform, interleaved=False)
        described = {"type": "image/tiff", "raster:bands": [{"scale": 1, "offset": scene.offset}]}
        return {
            "type": "Feature",
            "stac_version": "1.0.0",
            "id": scene.name,
            "geometry": shapely.geometry.mapping(outline) if with_footprint else None,
            "properties": {
                "datetime": f"2024-06-0{scene.day}T10:00:00Z",
                "platform": "sat",
                "grid:code": scene.tile,
                "cloud": scene.cloud,
            },
            "assets": {a: {"href": str(self._path(scene, a)), **described} for a in ASSETS},
        }

    def _any_scene(self):
        return self.scenes[self.chance.choice(sorted(self.scenes))]

    def _any_square(self):
        tile = self.chance.choice(list(TILES.values()))
        return square(tile + self.chance.randrange(SIDE), self.chance.randrange(SIDE - 4), 4)

    def _movable(self):
        return sorted(set(self.outlines) - {"anchor"})
