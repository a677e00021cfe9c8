"""A unit under `--per`: its scenes, the grids of its home scene, and its fields' choices."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from rasterbatch_workers.core.arrays import Floats, Ints
from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.periods import Times
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.core.windows import Rows
from rasterbatch_workers.geometry import lattice
from rasterbatch_workers.geometry.lattice import Extension
from rasterbatch_workers.pixels import scaling
from rasterbatch_workers.pixels.layers import scene_like, scenes_of
from rasterbatch_workers.pixels.mosaic import Target
from rasterbatch_workers.pixels.proximity import Proximity
from rasterbatch_workers.pixels.scene import Scene
from rasterbatch_workers.storage.unit_io import UnitIO
from rasterbatch_workers.tasks.period_files import PeriodFiles
from rasterbatch_workers.tasks.period_reader import PeriodReader, Sources
from rasterbatch_workers.tasks.scene_choice import SceneChoice

if TYPE_CHECKING:
    from rasterbatch_workers.tasks.unit import PixelOptions, SceneWindows, Workspace


class Period:
    """The scenes of one slice of a unit. It belongs to the unit's thread."""

    def __init__(
        self,
        unit: Unit,
        files: PeriodFiles,
        unit_io: UnitIO,
        workspace: "Workspace",
        options: "PixelOptions",
    ) -> None:
        """Open the home scene, or the first other one if that is optional and gone."""
        assert isinstance(unit.windows, np.ndarray)
        self._unit, self._files, self._unit_io = unit, files, unit_io
        self._workspace, self._options, self._rows = workspace, options, np.sort(unit.windows)
        self._choice: SceneChoice | None = None
        self._alike: dict[tuple[int, tuple[str, ...]], Scene] = {}
        self._homes: dict[tuple[str, ...], tuple[Scene, Extension]] = {}
        """The home scene on each of its grids, by the names of the output bands."""
        self.scenes: list[Scene] = []
        """The same on grids that are extended to hold the fields; none if every scene is gone."""
        names = [redact(unit.assets[scene.assets[0]].uri) for scene in unit.scenes]
        for self._home in sorted(range(len(names)), key=lambda each: names[each] != unit.name):
            if rasters := files.rasters(self._home):
                own = self._unit_of(self._home)
                for scene in scenes_of(own, rasters, options.band_selection, options.grid_mode):
                    extension = lattice.extended(scene.grid, self._boxes(scene), scene.block_shape)
                    self._homes[scene.names] = scene, extension
                    self.scenes.append(scene.on_grid(extension.grid))
                break

    def _unit_of(self, number: int) -> Unit:
        assets = tuple(self._unit.assets[each] for each in self._unit.scenes[number].assets)
        return self._unit._replace(assets=assets)

    def _boxes(self, home: Scene) -> Floats:
        return self._workspace.mask_cache.boxes(self._unit.name, home.grid, self._rows)

    def home_grid(self, scene: Scene) -> GeoBox:
        """Return the grid of one of `scenes` as it was before it was extended."""
        return self._homes[scene.names][0].grid

    def widened(self, scene: Scene, frames: Ints, metres: float) -> Ints:
        """Return the frames on one of `scenes` with a margin, which may reach past its grid."""
        home, (_, left, top) = self._homes[scene.names]
        moved = np.array([left, top, 0, 0])
        return Proximity(home.uri, home.grid, "--margin").widened(frames - moved, metres) + moved

    def check_reach(self, scene: Scene, frames: Ints, sized: Ints) -> None:
        """Raise ObjectError if frames of a fixed size may need scenes that the unit lacks."""
        home, (_, left, top) = self._homes[scene.names]
        corners, ends = sized[:, :2], sized[:, :2] + sized[:, 2:]
        leaves = (corners < (left, top)) | (ends > np.add(home.grid[:2], (left, top)))
        reached = self.widened(scene, frames, self._unit.reach_m)
        beyond = (corners < reached[:, :2]) | (ends > reached[:, :2] + reached[:, 2:])
        if (leaves & beyond).any():
            detail = (
                f"--size reaches past it and over {self._unit.reach_m:,.0f} m from a field, "
                "where no other scenes were sought; add a --margin of half the window's width"
            )
            raise ObjectError(home.uri, Reason.UNSUITABLE, detail)

    def times(self, rows: Rows) -> tuple[Times, Floats]:
        """Return when each pass saw each field, as passes x fields, and the fields' longitudes."""
        assert self._choice is not None
        longitudes = self._workspace.mask_cache.longitudes(rows, self._unit.reach_m)
        return self._choice.times(rows), longitudes

    def choose(self, rows: Rows) -> Rows:
        """Choose the scenes of a slice's fields, and return the fields that lie on any raster."""
        mask_cache, reach_m = self._workspace.mask_cache, self._unit.reach_m
        self._choice = SceneChoice(self._unit, rows, mask_cache, reach_m, self._grid_of)
        home, _ = next(iter(self._homes.values()))
        boxes = self._boxes(home)[np.searchsorted(self._rows, rows)]
        within = ((boxes[:, :2] >= 0) & (boxes[:, 2:] <= home.grid[:2])).all(axis=1)
        return self._choice.on_a_raster(self._home, within & (self._unit.grid is None))

    def _grid_of(self, number: int) -> GeoBox | None:
        home, _ = next(iter(self._homes.values()))
        scene = self._scene_like(home, number)
        return scene.grid if scene else None

    def _scene_like(self, home: Scene, number: int) -> Scene | None:
        if (key := (number, home.names)) not in self._alike:
            if (rasters := self._files.rasters(number)) is None:
                return None
            selection, grid_mode = self._options.band_selection, self._options.grid_mode
            scene = scene_like(home, self._unit_of(number), rasters, selection, grid_mode)
            for layer in scene.layers:
                described = scaling.describe(layer.asset.name, layer.scaling)
                self._unit_io.notes["values", layer.asset.uri] = described
            self._alike[key] = scene
        return self._alike[key]

    def reader(self, placed: "SceneWindows") -> PeriodReader:
        """Return the reader of one of `scenes`, for the fields that were last chosen."""
        assert self._choice is not None
        (home, extension), workspace = self._homes[placed.scene.names], self._workspace
        section_bytes = workspace.budget.total_bytes // 4
        with_assets = self._options.grid_mode == "assets"
        sources = Sources(
            scene=functools.partial(self._scene_like, home),
            box=functools.cache(functools.partial(self._box, home.grid)),
            expect=self._files.expect,
        )
        return PeriodReader(
            Target(home, with_assets, section_bytes // 4, workspace.memory_bytes),
            extension,
            placed.window_masks,
            self._choice,
            sources,
            method=self._options.composite or "median",
            section_bytes=section_bytes,
        )

    def _box(self, grid: GeoBox, number: int) -> Floats:
        if (footprint := self._unit.scenes[number].footprint) is None:
            return np.full(4, np.nan)
        return self._workspace.mask_cache.footprint_box(footprint, grid)

    def suppliers(self, rows: Rows) -> Ragged:
        """Return the scenes that have supplied data to each of some fields."""
        if self._choice is None:
            return Ragged.of_sizes(np.empty(0), np.zeros(len(rows)))
        return self._choice.suppliers(rows)

    def names(self, row: int, scenes: set[int]) -> list[str]:
        """Return the names of some scenes of a field, by pass and with the best of each first."""
        assert self._choice is not None
        return self._choice.names(row, scenes)
