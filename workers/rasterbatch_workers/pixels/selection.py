"""Which bands and formulas a task gets, and how their values are scaled."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rasterbatch_workers.pixels.formulas import Band, Formula

ALL_ASSETS = "*"


@dataclass(frozen=True, slots=True, kw_only=True)
class BandSelection:
    """Which values a task gets. The overrides are by asset name, or under ALL_ASSETS."""

    bands: tuple[int, ...] = ()
    formulas: Mapping[str, Formula] = field(default_factory=dict)
    where: Formula | None = None
    assets: tuple[str, ...] = ()
    """The assets whose bands are output; where empty, those that `where` does not use."""
    raw: bool = False
    resolution_m: float | None = None
    """The size of the pixels to work on; None for those of each raster."""
    resampling: str | None = None
    counts_classes: bool = False
    """Whether the statistics take the values for classes, which resampling must not blend."""
    scale: Mapping[str, float] = field(default_factory=dict)
    offset: Mapping[str, float] = field(default_factory=dict)
    nodata: Mapping[str, float] = field(default_factory=dict)
    indices: tuple[str, ...] = ()
    """The names of the formulas that are known indices."""
    masks: frozenset[str] = frozenset()
    """The assets of one unit that are cloud masks, which no override for all assets applies to."""

    @property
    def all_formulas(self) -> list[Formula]:
        """The formulas of the outputs, and the condition."""
        return [*self.formulas.values(), *([self.where] if self.where else [])]

    @property
    def formula_assets(self) -> tuple[str, ...]:
        """The assets that formulas name: those of outputs first, then those of the condition."""
        outputs = {asset for formula in self.formulas.values() for asset in formula.assets}
        return (*sorted(outputs), *sorted(self.where.assets - outputs if self.where else ()))

    def named_bands(self, asset: str) -> list[int]:
        """Return the bands of an asset that the formulas or the condition use."""
        bands = (band for formula in self.all_formulas for band in formula.bands)
        return [band.number for band in bands if band.asset in (asset, "")]

    def nodata_for(self, asset: str) -> float | None:
        """Return the nodata value that the user gave for an asset."""
        return self.nodata.get(asset, None if asset in self.masks else self.nodata.get(ALL_ASSETS))

    def override_for(self, overrides: Mapping[str, float], asset: str) -> float | None:
        """Return the user's override for an asset, given `self.scale` or `self.offset`.

        An override that names no asset is meant for measurements. It does not apply to an asset
        that only the condition or `near()` tests, because scaling would corrupt a mask's classes.
        """
        if asset in overrides or not overrides or asset in self.masks or self._only_tested(asset):
            return overrides.get(asset)
        return overrides.get(ALL_ASSETS)

    def _only_tested(self, asset: str) -> bool:
        terms = (term for formula in self.formulas.values() for term in formula.terms)
        return (
            asset in self.formula_assets
            and not any(isinstance(term, Band) and term.asset == asset for term in terms)
            and not self._is_output_as_stored(asset)
        )

    def _is_output_as_stored(self, asset: str) -> bool:
        return asset in self.assets and (bool(self.bands) or not self.formulas)

    def only_in_condition(self, asset: str) -> bool:
        """Return whether an asset is used by `where` but by no output, like a cloud mask."""
        return (
            self.where is not None
            and asset in self.where.assets
            and not (
                any(asset in formula.assets for formula in self.formulas.values())
                or self._is_output_as_stored(asset)
            )
        )
