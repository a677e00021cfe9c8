"""Windows that belong to one object only: by a `uri` column, or by a template's `{id}`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rasterbatch.catalog.model import Catalog
from rasterbatch_workers.core.arrays import Flags, Ints, group_starts
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.windows import Rows, Windows


@dataclass(frozen=True, slots=True)
class Pairing:
    """The windows, grouped by the object that they name.

    The last group is empty, and is the group of every object that no window names.
    """

    of_object: Ints
    """The group of each catalog row."""
    rows: Rows
    """The windows, group by group."""
    edges: Ints
    """Group `g` is `rows[edges[g] : edges[g + 1]]`."""
    common: Rows
    """The windows that apply to every object."""

    @classmethod
    def of(cls, catalog: Catalog, windows: Windows) -> "Pairing | None":
        if not windows:
            return None
        if windows.uris is not None and windows.uris.null_count < len(windows):
            window_names, object_names = windows.uris, catalog.objects["uri"]
        elif (paired_ids := catalog.column("field")) is not None:
            window_names, object_names = windows.ids.cast(pa.string()), paired_ids
        else:
            return None
        encoded = pc.dictionary_encode(window_names)
        group, groups = encoded.indices.fill_null(-1).to_numpy(), len(encoded.dictionary)
        rows = np.argsort(group, kind="stable")
        edges = np.searchsorted(group[rows], np.arange(groups + 2))
        of_object = pc.index_in(object_names, encoded.dictionary).fill_null(groups).to_numpy()
        return cls(of_object, rows, edges, rows[: edges[0]])

    def windows(self, sources: NDArray[np.int32]) -> Rows:
        """Return the sorted windows of a unit, which may be named through any of its objects."""
        groups = dict.fromkeys(self.of_object[sources].tolist())
        parts = [self.rows[self.edges[group] : self.edges[group + 1]] for group in groups]
        if len(parts) == 1 and not len(self.common):
            return parts[0]
        return np.sort(np.concatenate([self.common, *parts]))

    def counts(self, sources: Ragged, chosen: Flags | None = None) -> Ints:
        """Return how many windows, of the `chosen` ones, each unit has."""
        counted = np.ones(len(self.rows), bool) if chosen is None else chosen[self.rows]
        before = np.append(0, np.cumsum(counted))[self.edges]
        owners, groups = sources.owners(), self.of_object[sources.flat()]
        # Several objects of one unit may name the same group, whose windows count once.
        order = np.lexsort((groups, owners))
        distinct = order[group_starts(owners[order], groups[order])]
        own = np.bincount(owners[distinct], np.diff(before)[groups[distinct]], len(sources))
        return own.astype(np.int64) + int(before[0])
