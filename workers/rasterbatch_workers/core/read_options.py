"""The options that say how objects are fetched."""

from dataclasses import dataclass
from typing import Literal

SidecarSearch = Literal["listed", "trusted", "unmasked", "probe"]
"""Which remote objects a worker probes for sidecars that discovery has not found.

"listed" probes no object. "trusted" probes objects without georeferencing. "unmasked" also probes
objects that have no nodata value or mask. "probe" probes every object.
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class ReadOptions:
    """How bytes are fetched; none of it changes a result."""

    reader: Literal["auto", "gdal"] = "auto"
    partial_blocks: bool = False
    sidecars: SidecarSearch = "trusted"
    cache: str | None = None
    cache_bytes: int = 0
    memory_bytes: int = 2**30
    """What one worker may use for pixels and geometry."""
    cores: int = 1

    @property
    def block_cache_bytes(self) -> int:
        """The part of `memory_bytes` that GDAL's decoded blocks may take."""
        return min(2**27, self.memory_bytes // 8)
