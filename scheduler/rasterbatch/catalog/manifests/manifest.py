"""The result of reading a manifest, whatever its format."""

from dataclasses import dataclass

import numpy as np

from rasterbatch.catalog.model import Catalog, KeyReading
from rasterbatch_workers.core.arrays import Flags

MISSING_ASSET_SIZE = -1
"""The `size` of a placeholder row for a wanted asset that a STAC Item does not have."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    """A manifest's objects, before any pattern or time range is applied."""

    catalog: Catalog
    format: str
    key_reading: KeyReading = "uri"
    duplicates: int = 0
    is_listing: bool = False
    """Whether the manifest lists every file, including sidecars and other non-rasters."""

    # Only our own format records how it was built.
    level: str | None = None
    source: str | None = None
    glob: str | None = None
    template: str | None = None
    outputs: bool = False

    @property
    def rasters_only(self) -> bool:
        """Whether files that are not rasters must be left out of a job."""
        return self.is_listing or self.outputs


def missing_assets(catalog: Catalog) -> Flags:
    """Return which rows are placeholders for a missing asset, rather than real objects."""
    if (sizes := catalog.column("size")) is None:
        return np.zeros(len(catalog), bool)
    return np.asarray(sizes.to_numpy() == MISSING_ASSET_SIZE)
