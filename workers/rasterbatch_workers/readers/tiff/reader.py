"""Deciding whether the block reader can serve an object, and with which layout."""

from functools import partial

from rasterbatch_workers.core.raster import Raster, Version
from rasterbatch_workers.readers.ranges import RangeReader
from rasterbatch_workers.readers.source import Source, how_opened
from rasterbatch_workers.readers.tiff.blocks import BlockRaster
from rasterbatch_workers.readers.tiff.headers import Header
from rasterbatch_workers.readers.tiff.layout import Layout


def open_blocks(source: Source) -> Raster | None:
    """Return a block reader, or None unless the object is a TIFF that it supports."""
    context, unit_io, uri = source.context, source.unit_io, source.fetched.asset.uri
    blocks = partial(
        BlockRaster, partial_blocks=context.read_options.partial_blocks, notes=unit_io.notes
    )
    layout, overview = _known_layout(source), source.overview
    if layout and overview is not None:
        layout = layout.overviews[overview] if overview < len(layout.overviews) else None
    if layout:
        copy = source.fetched.copies.get(uri)
        unit_io.notes["opened", uri] = how_opened(uri, remote=False) if copy else "index"
        ranges = RangeReader(uri, layout.version, copy.data if copy else b"", unit_io)
        return blocks(layout.info, layout.encoding, layout.locate, ranges)
    full, raster = source.gdal, source.gdal_level
    if not (encoding := raster.encoding()):
        return None
    is_cacheable = source.fetched.copies and overview is None
    if is_cacheable and full.header and not source.lacks_georeferencing(full):
        context.header_cache.keep_layout(full.header, full.info, encoding, full.locate)
    ranges = RangeReader(uri, raster.version, raster.head, unit_io)
    return blocks(raster.info, encoding, raster.locate, ranges)


def _known_layout(source: Source) -> Layout | None:
    """Return the layout of an object that needs no open: from an index or the header cache."""
    asset, copies, _ = source.fetched
    copy = copies.get(asset.uri)
    layout = Layout.from_bytes(asset.layout) if asset.layout else None
    if layout and layout.info.overviews is None and source.context.needs_full_metadata(asset):
        layout = None
    # Without a copy to compare with, a stale index is noticed when the blocks are read.
    if layout and layout.version.etag and (not copy or copy.etag == layout.version.etag):
        return layout
    if not copy or asset.sidecars:
        return None
    return source.context.header_cache.layout(Header.of(copy.data), Version(copy.size, copy.etag))
