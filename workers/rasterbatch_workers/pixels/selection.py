"""Which bands and formulas a task gets, and how their values are scaled."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rasterbatch_workers.pixels.formulas import Formula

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
    scale: Mapping[str, float] = field(default_factory=dict)
    offset: Mapping[str, float] = field(default_factory=dict)
    nodata: Mapping[str, float] = field(default_factory=dict)

    @property
    def formula_assets(self) -> tuple[str, ...]:
        """The assets that formulas name: those of outputs first, then those of the condition."""
        outputs = {asset for formula in self.formulas.values() for asset in formula.assets}
        return (*sorted(outputs), *sorted(self.where.assets - outputs if self.where else ()))

    def named_bands(self, asset: str) -> list[int]:
        """Return the bands of an asset that the formulas or the condition use."""
        formulas = [*self.formulas.values(), *([self.where] if self.where else [])]
        return [band.number for f in formulas for band in f.bands if band.asset in (asset, "")]

    def override_for(self, overrides: Mapping[str, float], asset: str) -> float | None:
        """Return the user's override for an asset, given `self.scale` or `self.offset`.

        An override that names no asset is meant for measurements. It does not apply to an asset
        that only the condition uses, because scaling would corrupt a cloud mask's classes.
        """
        if asset in overrides or not overrides or self.only_in_condition(asset):
            return overrides.get(asset)
        return overrides.get(ALL_ASSETS)

    def only_in_condition(self, asset: str) -> bool:
        """Return whether an asset is used by `where` but by no output, like a cloud mask."""
        return (
            self.where is not None
            and asset in self.where.assets
            and not (
                any(asset in formula.assets for formula in self.formulas.values())
                or (asset in self.assets and (bool(self.bands) or not self.formulas))
            )
        )
