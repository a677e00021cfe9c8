"""What `--filter`, `--collection` and `--keep` do with the properties of scenes."""

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.model import PROPERTY_PREFIX, Catalog, rename_reserved
from rasterbatch.catalog.selection import Selection
from rasterbatch.inputs.columns import flags
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.windows import Windows

_IN_RESULTS = ("scene", "asset")
_OWN_COLUMNS = (*_IN_RESULTS, "platform", "tile", "processed", "size", "modified")
_MAX_NAMES_SHOWN = 100


def named_columns(catalog: Catalog) -> dict[str, pa.ChunkedArray]:
    """Return every column that a user can name."""
    own = {n: catalog.objects[n] for n in _OWN_COLUMNS if n in catalog.objects.column_names}
    renamed = {
        name.removeprefix("manifest_"): column for name, column in catalog.extra_columns.items()
    }
    return own | renamed | catalog.properties | catalog.extra_columns


def with_kept(catalog: Catalog, selection: Selection) -> Catalog:
    """Return the catalog with the properties that `--keep` names among its extra columns."""
    if not (len(catalog) and selection.keep):
        return catalog
    columns = _require(catalog, "--keep", selection.keep, selection.windows)
    present = (*_IN_RESULTS, *catalog.extra_columns)
    kept = rename_reserved({name: columns[name] for name in selection.keep if name not in present})
    return Catalog(catalog.objects, catalog.extra_columns | kept)


def filtered(catalog: Catalog, selection: Selection) -> Catalog:
    """Return the rows that pass `--filter`."""
    if not (len(catalog) and selection.filter):
        return catalog
    columns = _require(catalog, "--filter", selection.filter.names, None)
    return catalog.filter(selection.filter.evaluate(columns))


def in_collections(catalog: Catalog, selection: Selection) -> Catalog:
    """Return the rows of a manifest that are in the selection's collections."""
    if not (len(catalog) and selection.collections):
        return catalog
    if (column := named_columns(catalog).get("collection")) is None:
        if selection.stac:
            return catalog
        raise InputError("the manifest names no collections; leave out --collection")
    wanted = pa.array(selection.collections)
    return catalog.filter(flags(pc.is_in(column.cast(pa.string()), wanted)))


def without_properties(catalog: Catalog) -> Catalog:
    names = [PROPERTY_PREFIX + name for name in catalog.properties]
    return Catalog(catalog.objects.drop_columns(names), catalog.extra_columns)


def _require(
    catalog: Catalog, flag: str, names: tuple[str, ...], windows: Windows | None
) -> dict[str, pa.ChunkedArray]:
    columns = named_columns(catalog)
    if not (absent := [name for name in names if name not in columns]):
        return columns
    known = f"the scenes have {_listed(list(columns))}"
    if windows and windows.attributes:
        known = f"the fields have {_listed(list(windows.attributes))}, and {known}"
    hint = "; put text in quotes" if flag == "--filter" else ""
    raise InputError(f"{flag} names {', '.join(absent)}, which no scene has{hint}; {known}")


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
    return (", ".join(sorted(names)[:_MAX_NAMES_SHOWN]) or "no properties") + more
