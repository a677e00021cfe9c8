"""An object opened by GDAL: pinned to one version, traced, and reopened after a failure."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import CRSError, RasterioError
from rasterio.io import DatasetReader
from rasterio.windows import Window

from rasterbatch_workers.core.errors import BatchError, ObjectError, Reason, overwritten
from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.core.raster import Pixels, RasterMetadata, ReadCost, Version
from rasterbatch_workers.core.read_options import ReadOptions
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.units import Asset
from rasterbatch_workers.core.uris import is_vrt, is_web, scheme
from rasterbatch_workers.gdal import capi, settings
from rasterbatch_workers.gdal.authorization import Authorization, thread_options
from rasterbatch_workers.gdal.sources import Sources
from rasterbatch_workers.gdal.trace import Trace
from rasterbatch_workers.readers import staging
from rasterbatch_workers.readers.checksums import Checksums, DamagedBlock
from rasterbatch_workers.readers.gdal_cost import gdal_cost
from rasterbatch_workers.readers.tiff import headers, layout
from rasterbatch_workers.readers.tiff.header_cache import HeaderCache
from rasterbatch_workers.readers.tiff.headers import Header
from rasterbatch_workers.readers.tiff.layout import Block, Encoding
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.backend import Body, Span
from rasterbatch_workers.storage.local import read_file, stat_file
from rasterbatch_workers.storage.unit_io import UnitIO

T = TypeVar("T")
GDAL_ERRORS = (RasterioError, CPLE_BaseError, CRSError)
_IDENTITY = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
_READDIR = "GDAL_DISABLE_READDIR_ON_OPEN"
_HEADERS = "GDAL_HTTP_HEADERS"
_NETCDF_SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive",
    b"\x1f\x8b": "compressed with gzip",
    b"BZh": "compressed with bzip2",
    b"7z\xbc\xaf": "a 7z archive",
}
# The number of attempts to make GDAL fetch a header afresh. Another run in this process may refill
# GDAL's cache between our clearing it and our open.
_MAX_HEADER_FETCHES = 30
_LOCAL_HEAD_BYTES = 2**15
_DEFAULT_OPTIONS = ReadOptions()


class NeedsCopy(Exception):
    """The object can be read only from a whole copy in memory.

    GDAL reads a remote NetCDF file on a thread of its own, which has none of our options and
    whose requests we could neither count nor check.
    """


class DatasetWithoutCrs(DatasetReader):  # type: ignore[misc]
    """A dataset that skips parsing the CRS, for when it is not needed or is already cached."""

    def read_crs(self) -> None:
        return None

    @property
    def crs(self) -> None:
        return None


class _RecordingDataset(DatasetReader):  # type: ignore[misc]
    """A dataset that records full-resolution reads, so that their blocks can be verified."""

    full_resolution_reads: list[tuple[PixelWindow, Sequence[int]]] | None = None

    def read(self, indexes: Any = None, *arguments: Any, **options: Any) -> Any:
        values = super().read(indexes, *arguments, **options)
        # A resampled read may use an overview, and so never fetch the full-resolution blocks.
        if self.full_resolution_reads is not None and options.get("out_shape") is None:
            window = options.get("window") or ((0, None), (0, None))
            ranges = window.toranges() if isinstance(window, Window) else window
            (top, bottom), (left, right) = ranges
            left, top = math.floor(left or 0), math.floor(top or 0)
            right, bottom = math.ceil(right or self.width), math.ceil(bottom or self.height)
            bands = self.indexes if indexes is None else np.atleast_1d(indexes).tolist()
            self.full_resolution_reads.append(
                (PixelWindow(left, top, right - left, bottom - top), bands)
            )
        return values


class GdalRaster:
    """A Raster that reads all pixels through GDAL.

    `copies` holds the files that were fetched whole. GDAL fetches the other files itself.
    """

    def __init__(
        self,
        asset: Asset,
        copies: Mapping[str, Body],
        unit_io: UnitIO,
        *,
        with_crs: bool,
        first_read_bytes: int,
        header_cache: HeaderCache | None = None,
        read_options: ReadOptions = _DEFAULT_OPTIONS,
    ) -> None:
        self.asset, self._copies, self._unit_io, self._read_options = (
            asset,
            copies,
            unit_io,
            read_options,
        )
        self._with_crs, self._first_read_bytes = with_crs, first_read_bytes
        self._header_cache = None if asset.sidecars else header_cache
        self._sources = Sources(asset.uri)
        traced = self._sources if is_vrt(asset.uri) else None
        self._trace = Trace(asset.uri, unit_io.store.meter, unit_io.stopping.is_set, traced)
        self._files = contextlib.ExitStack()
        self._dataset: Any = None
        self._overviews: dict[int, Any] = {}
        self._open_options: dict[str, str] = {}
        self._checksums: Checksums | None = None
        self._decoded_bytes = 0
        self.remote = bool(scheme(asset.uri)) and asset.uri not in copies
        self.authorization = Authorization(asset.uri, unit_io, remote=self.remote)
        self.head = b""
        """The first bytes of the object, which were read when it was opened."""
        self._version = Version(0, None)
        self.header: Header | None = None
        self._cached_crs: str | None = None
        self.info = self.call(lambda dataset: describe(asset.uri, dataset, self._cached_crs))
        # Cache the CRS only after `call` has returned, which shows that no request failed, and
        # after checking that the file has not changed since its header was read.
        if self._header_cache and self.header and self.info.grid.crs != self._cached_crs:
            self.confirm_version()
            self._header_cache.keep_crs(self.header, self.info.grid.crs)

    @property
    def version(self) -> Version:
        """The object's version, with the sources that have been read so far."""
        return self._version._replace(sources=self._sources.found())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._dataset, self._checksums, self._decoded_bytes = None, None, 0
        self._overviews.clear()
        self._sources.release()
        self._files.close()

    def call(self, use: Callable[[Any], T]) -> T:
        """Return `use(dataset)`, repeating it on a fresh dataset as the retry policy allows."""
        for attempts in itertools.count(1):
            self._unit_io.check()
            try:
                return self._attempt_on_current_sources(use)
            except ObjectError as error:
                self.close()  # GDAL has cached the failure, or the truncated response.
                failure = self.authorization.explain(_without_query(error, self.asset.uri))
                self._unit_io.back_off(failure, attempts)
                self.authorization.renew()
                if self.remote and self.asset.uri.startswith("s3://"):
                    # The scheduler may have sent new keys in the meantime.
                    s3 = self._unit_io.store.connections.s3
                    self._unit_io.wait(partial(s3.access, self.asset.uri))
            except BaseException:
                self.close()
                raise
        raise AssertionError("unreachable")

    def _attempt_on_current_sources(self, use: Callable[[Any], T]) -> T:
        while True:  # Each source is evicted only a few times.
            try:
                result = self._attempt(use)
            except ObjectError:
                # An old header with new blocks looks like a damaged file.
                if not self._sources.evict_stale():
                    raise
            else:
                if not self._sources.evict_stale():
                    return result
            self.close()

    def _attempt(self, use: Callable[[Any], T]) -> T:
        # Any file may be a VRT that refers to remote files, but a local or copied TIFF sends no
        # request and needs no trace.
        sends_no_requests = not self.remote and not is_vrt(self.asset.uri)
        try:
            if sends_no_requests:
                return use(self._dataset or self._open())
            waits = self._dataset is None or len(self.head) < self._version.size
            waiting = self._unit_io.waiting() if waits else contextlib.nullcontext()
            with waiting, self.authorization.applied(), self._trace:
                return use(self._dataset or self._open())
        except (*GDAL_ERRORS, DamagedBlock) as error:
            self.confirm_version()
            raise self._as_object_error(error) from error

    def _as_object_error(self, error: BaseException) -> ObjectError:
        """Return the error for a raster that GDAL cannot open or decode."""
        uri = self.asset.uri
        for signature, kind in _ARCHIVES.items():
            if self.head.startswith(signature):
                return ObjectError(uri, Reason.UNSUITABLE, f"it is {kind}; unpack it first")
        detail = staging.without_folders(redact(str(error.__cause__ or error)))
        companions = sidecars.companions(uri)
        if companions and companions[0] not in (self.asset.sidecars or ()):
            detail += f"; its format may need {companions[0]} beside it, which is missing"
        return ObjectError(uri, Reason.CORRUPT, detail)

    def overview_dataset(self, position: int) -> Any:
        """Within `call`, return an overview. Its header is in GDAL's cache already."""
        if position not in self._overviews:
            path, driver = self._dataset.name, self._dataset.driver
            with thread_options(self._open_options):
                overview = DatasetWithoutCrs(path, driver=driver, OVERVIEW_LEVEL=position)
            self._files.callback(overview.close)
            self._overviews[position] = overview
        return self._overviews[position]

    def read(
        self, rects: Sequence[PixelWindow], bands: Sequence[int], overview: int | None = None
    ) -> Iterator[Pixels]:
        self._unit_io.notes["read", self.asset.uri] = "gdal"
        for rect in rects:
            pixels = self.call(partial(self._read, rect, list(bands), overview))
            self.confirm_version()
            self._release_blocks(pixels.values.nbytes)
            yield pixels

    def _read(self, rect: PixelWindow, bands: list[int], overview: int | None, full: Any) -> Pixels:
        dataset = full if overview is None else self.overview_dataset(overview)
        window = None if rect == self.info.grid.rect else Window(*rect)
        values = dataset.read(bands, window=window)
        mask = dataset.read_masks(bands, window=window) == 0 if self.info.has_mask else None
        if overview is None:
            self._check_blocks(rect, bands)
        return Pixels(values, mask)

    def call_user_function(self, use: Callable[[Any], T]) -> T:
        """As `call`, for a user's function. The blocks that it has read are verified afterwards."""

        def verified(dataset: Any) -> T:
            reads: list[tuple[PixelWindow, Sequence[int]]] = []
            dataset.full_resolution_reads = reads
            result = use(dataset)
            for rect, bands in reads:
                self._check_blocks(rect, bands)
            return result

        return self.call(verified)

    def _check_blocks(self, rect: PixelWindow, bands: Sequence[int]) -> None:
        """Within `call`, verify the blocks under `rect`, unless the user asked for GDAL alone."""
        if self._read_options.reader == "gdal":
            return
        if self._checksums is None:
            dataset, may_have_mask_file = self._dataset, self.info.has_mask and self.asset.sidecars
            masks = (
                (path for path in dataset.files if path.lower().endswith(".msk"))
                if may_have_mask_file
                else iter(())
            )
            self._checksums = Checksums(dataset, next(masks, None))
            self._files.callback(self._checksums.close)
        self._checksums.check(rect, bands)

    def _release_blocks(self, decoded_bytes: int) -> None:
        """Close the dataset if its blocks exceed our share of GDAL's block cache.

        When we run inside another program, that program sets the size of the cache. Closing a
        dataset is the only way to evict just its blocks. The next read opens the dataset again.
        """
        self._decoded_bytes += decoded_bytes
        share_bytes = self._read_options.block_cache_bytes
        if self._decoded_bytes > share_bytes and capi.block_cache_used_bytes() > share_bytes:
            self.close()

    def cost(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> ReadCost:
        return gdal_cost(self, rects, bands)

    def encoding(self) -> Encoding | None:
        """Return the encoding of a raster that the block reader can read, else None."""
        header = self.header or Header.of(self.head)
        return self.call(lambda dataset: layout.encoding_of(dataset, self.info, header))

    def locate(self, blocks: Sequence[Block]) -> list[Span]:
        """Return the byte range of each TIFF block. The range of a sparse block is empty."""
        return self.call(lambda dataset: layout.locate(dataset, self.info, blocks))

    def confirm_version(self) -> None:
        """Raise if a local file changed since it was opened; remote reads check as they go."""
        uri, etag = self.asset.uri, self._version.etag
        if etag and not scheme(uri) and uri not in self._copies and stat_file(uri).etag != etag:
            raise overwritten(uri)

    def _open(self) -> Any:
        uri, names = self.asset.uri, self.asset.sidecars or ()
        if uri.startswith("s3://") and self.remote:
            access = self._unit_io.store.connections.s3.latest_access(uri)
            capi.set_options(settings.s3_options(access))
        first = self._first_bytes(uri, self._first_read_bytes)
        condition = self._trace.condition
        sidecar_heads = {name: self._first_bytes(name, settings.CHUNK_BYTES) for name in names}
        used = tuple(
            body.etag for name, body in sidecar_heads.items() if sidecars.changes_results(name)
        )
        version = Version(first.size, first.etag, used)
        if self._version.etag and version != self._version:
            raise overwritten(uri)
        self.head, self._version = first.data, version
        is_tiff = self.head.startswith(headers.SIGNATURES)
        if not is_vrt(uri) and self.head.lstrip().startswith(b"<"):
            # This is an error page, or a VRT under another extension that could read other paths.
            raise ObjectError(uri, Reason.CORRUPT, "it holds XML or HTML, not a raster")
        if self.remote and self.head.startswith(_NETCDF_SIGNATURES):
            raise NeedsCopy
        # Drivers for other formats probe for sidecars by name, even when directory listing is off.
        wants_files = bool(sidecar_heads) or not (is_tiff or is_vrt(uri))
        path, options = self.authorization.path(uri), {}
        if uri in self._copies or (wants_files and self.remote):
            alias = self.authorization.alias
            files = {alias(name): body for name, body in {uri: first, **sidecar_heads}.items()}
            path = staging.stage(alias(uri), files, self._files, linked=self.remote)
        if self.remote and not is_vrt(uri):
            # Closing a NON_CACHED handle evicts the header from GDAL's cache. Disable that during
            # the open; the handle that fetched the header is still open and evicts it later.
            options["CPL_VSIL_CURL_NON_CACHED"] = ""
            options |= {} if sidecar_heads else _version_pin_options(condition)
        if wants_files:
            options[_READDIR] = "FALSE" if sidecar_heads and not scheme(uri) else "TRUE"
        self._open_options = options
        with thread_options(options):
            dataset = self._open_path(path, is_tiff=is_tiff)
            if wants_files:
                _ = dataset.mask_flag_enums  # GDAL looks for a mask file only when first asked.
                _overviews_of(dataset)  # The same holds for a file of overviews.
            if not (scheme(uri) or is_tiff or is_vrt(uri)):
                # A driver finds the other files of a local raster itself, under any name.
                others = (file for file in dataset.files if file not in names)
                self._sources.add_files(filter(sidecars.changes_results, others))
            return dataset

    def _open_path(self, path: str, *, is_tiff: bool) -> Any:
        if is_tiff:
            header = Header.of(self.head)
            if header.tag_layout.is_volume:  # GDAL ignores ImageDepth, and misreads the blocks.
                detail = "it is a volume (ImageDepth above 1); store its slices as bands"
                raise ObjectError(self.asset.uri, Reason.UNSUITABLE, detail)
            if self._header_cache:
                self.header, self._cached_crs = header, self._header_cache.crs(header)
        reader = (
            _RecordingDataset if self._with_crs and self._cached_crs is None else DatasetWithoutCrs
        )
        self._dataset = dataset = reader(path, driver="GTiff" if is_tiff else None)
        self._files.callback(dataset.close)
        return dataset

    def _first_bytes(self, uri: str, size_bytes: int) -> Body:
        """Return the start of a file, and keep it in GDAL's cache for the open that follows."""
        if uri in self._copies:
            return self._copies[uri]
        if not scheme(uri):
            return read_file(uri, Span(0, min(size_bytes, _LOCAL_HEAD_BYTES)))
        path = self.authorization.path(uri)
        capi.set_options({"GDAL_INGESTED_BYTES_AT_OPEN": str(size_bytes)})
        for _ in range(_MAX_HEADER_FETCHES):
            responses = self._trace.responses
            handle = self._files.enter_context(capi.Handle(path))
            if self._trace.failed:
                raise ObjectError(uri, Reason.UNAVAILABLE, "the trace has the cause")
            if handle and self._trace.responses > responses:
                size, etag = self._trace.size, self._trace.etag
                return Body(handle.read(min(size, size_bytes)), size, etag)
            # GDAL sent no request, so it used an old cache entry. Evict that entry and try again.
            capi.evict(path)
        raise BatchError(
            f"GDAL sent no request for {redact(uri)}; check its credentials and options"
        )


def gdal_finds(uri: str, unit_io: UnitIO) -> bool:
    """Return whether a remote file exists, asking through GDAL and with its credentials."""
    trace = Trace(uri, unit_io.store.meter, unit_io.stopping.is_set)
    authorization = Authorization(uri, unit_io, remote=True)
    path = authorization.path(uri)
    try:
        with unit_io.waiting(), authorization.applied(), trace, capi.Handle(path) as file:
            return bool(file)
    except ObjectError as error:
        if error.means_absent:
            return False
        raise


def _version_pin_options(condition: str) -> dict[str, str]:
    """Return the options under which GDAL's requests fail for any other version of a file."""
    # GDAL strips the quotes of an ETag unless each header ends in CRLF. If the user's headers use
    # GDAL's comma-separated syntax, we add no condition, and only the trace compares versions.
    others = capi.option(_HEADERS) or ""
    if not condition or (others and not others.endswith("\r\n")):
        return {}
    return {_HEADERS: f"{others}{condition}\r\n"}


def _without_query(error: ObjectError, uri: str) -> ObjectError:
    """Return the error without the URL's query, which may hold a secret.

    GDAL's messages name a file by the text after the last slash of its URL, and `redact` does not
    recognise that text as a URL.
    """
    name = uri.replace(" ", "%20").rpartition("/")[2]
    if is_web(uri) and "?" in uri and name and name in error.detail:
        return ObjectError(error.uri, error.reason, redact(error.detail).replace(name, "it"))
    return error


def describe(uri: str, dataset: Any, cached_crs: str | None) -> RasterMetadata:
    dtypes = set(dataset.dtypes)
    if not dtypes and dataset.subdatasets:
        detail = "it holds several variables; name a NetCDF or HDF5 file's variables with --assets"
        raise ObjectError(uri, Reason.UNSUITABLE, detail)
    if len(dtypes) != 1 or any("complex" in dtype for dtype in dtypes):
        found = ", ".join(sorted(dtypes)) or "no bands"
        raise ObjectError(uri, Reason.UNSUITABLE, f"bands must share one real type; found {found}")
    dtype = dtypes.pop()
    c, a, b, f, d, e = dataset.get_transform()
    transform = a, b, c, d, e, f
    crs = cached_crs if dataset.crs is None else dataset.crs.to_wkt() or None
    roles = dataset.colorinterp
    points, control_crs = dataset.gcps if transform == _IDENTITY else ((), None)
    return RasterMetadata(
        GeoBox(dataset.width, dataset.height, None if transform == _IDENTITY else transform, crs),
        dtype,
        dataset.block_shapes[0],
        dataset.nodatavals,
        dataset.scales,
        dataset.offsets,
        roles.index(ColorInterp.alpha) + 1
        if ColorInterp.alpha in roles and dataset.count > 1
        else None,
        _has_mask(dataset, dtype),
        tuple(text or None for text in dataset.descriptions) if any(dataset.descriptions) else (),
        _palette(dataset) if roles[0] is ColorInterp.palette else (),
        tuple((point.col, point.row, point.x, point.y, point.z or 0.0) for point in points),
        control_crs.to_wkt() if control_crs else None,
        _overviews_of(dataset),
    )


def _palette(dataset: Any) -> tuple[tuple[int, ...], ...]:
    try:
        return tuple(dataset.colormap(1).values())
    except ValueError:  # A band can claim a palette that the file does not hold.
        return ()


def _overviews_of(dataset: Any) -> tuple[tuple[int, bool], ...]:
    """Return each overview's factor, and whether it may have blended values."""
    # To list its overviews, a VRT would open its sources.
    if dataset.driver == "VRT" or not dataset.count or not (factors := dataset.overviews(1)):
        return ()
    of_file = (
        dataset.get_tag_item("OVERVIEW_RESAMPLING", "IMAGE_STRUCTURE")
        or dataset.get_tag_item("OVR_RESAMPLING_ALG")
        or dataset.get_tag_item("resampling", "rio_overview")
        # GDAL's tools take the nearest pixel of a paletted band by default.
        or ("NEAREST" if dataset.colorinterp[0] is ColorInterp.palette else "")
    )
    methods = (
        dataset.get_tag_item("RESAMPLING", bidx=1, ovr=position) or of_file
        for position in range(len(factors))
    )
    blends = (not method.upper().startswith(("NEAR", "MODE")) for method in methods)
    return tuple(zip(factors, blends, strict=True))


def _has_mask(dataset: Any, dtype: str) -> bool:
    plain = {MaskFlags.all_valid, MaskFlags.per_dataset | MaskFlags.alpha}
    # rasterio hands nodata over as a double, which cannot hold every 64-bit integer.
    if not dtype.endswith("int64") or all(
        nodata is not None and abs(nodata) < 2**53 for nodata in dataset.nodatavals
    ):
        plain.add(MaskFlags.nodata)
    # The public `mask_flag_enums` takes a third as long as the open.
    return not plain.issuperset(dataset._mask_flags())
