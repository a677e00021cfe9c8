"""An object opened by GDAL: pinned to one version, traced, and reopened after a failure."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar
from xml.sax.saxutils import escape

from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import CRSError, RasterioError
from rasterio.io import DatasetReader
from rasterio.windows import Window

from rasterbatch_workers.bridge import Bridge
from rasterbatch_workers.errors import BatchError, ObjectError, Reason, overwritten
from rasterbatch_workers.gdal import library, settings
from rasterbatch_workers.gdal.trace import Trace
from rasterbatch_workers.messages import Asset
from rasterbatch_workers.readers import headers, layout
from rasterbatch_workers.readers.headers import Header
from rasterbatch_workers.readers.layout import Block, Encoding
from rasterbatch_workers.readers.precedents import Answers, Precedents
from rasterbatch_workers.readers.raster import Grid, Info, Pixels, Rect, Version
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.access import S3Access
from rasterbatch_workers.storage.backend import Body, Span
from rasterbatch_workers.storage.local import read_file, stat_file
from rasterbatch_workers.storage.redaction import redact
from rasterbatch_workers.storage.uris import is_web, scheme, split_bucket

T = TypeVar("T")
GDAL_ERRORS = (RasterioError, CPLE_BaseError, CRSError)
_IDENTITY = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
_READDIR = "GDAL_DISABLE_READDIR_ON_OPEN"
_HEADERS = "GDAL_HTTP_HEADERS"
_STAGED_NAME = re.compile(r"'?(/vsisparse/)?/vsimem/rasterbatch-\d+/[\w.]+'?")
# Another run in this process may refill GDAL's cache between our clearing it and our open.
_PROBES = 30
_LOCAL_HEAD_BYTES = 2**15
_folder_numbers = itertools.count()


class _WithoutCrs(DatasetReader):  # type: ignore[misc]
    """Skips building the CRS, for jobs that do not need it or know it already."""

    def read_crs(self) -> None:
        return None

    @property
    def crs(self) -> None:
        return None


class GdalRaster:
    """A Raster whose every read is GDAL's.

    `copies` holds the files that were fetched whole; the others are read through GDAL's drivers.
    """

    def __init__(
        self,
        asset: Asset,
        copies: Mapping[str, Body],
        bridge: Bridge,
        *,
        with_crs: bool,
        first_read_bytes: int,
        precedents: Precedents | None = None,
    ) -> None:
        self.asset, self._copies, self._bridge = asset, copies, bridge
        self._with_crs, self._first_read_bytes = with_crs, first_read_bytes
        self._precedents = None if asset.sidecars else precedents
        self._trace = Trace(asset.uri, bridge.store.meter, bridge.stopping.is_set)
        self._files = contextlib.ExitStack()
        self._dataset: Any = None
        self._access: S3Access | None = None
        self.remote = bool(scheme(asset.uri)) and asset.uri not in copies
        self.head = b""
        """The first bytes of the object, as far as they are at hand."""
        self.version = Version(0, None)
        self.header: Header | None = None
        self._known = Answers()
        self.info = self.call(lambda dataset: _describe(asset.uri, dataset, self._known))
        answers = Answers(self.info.grid.crs, self.info.has_mask)
        # Only now is it sure that no request failed, and that GDAL answered for this very header.
        if self._precedents and self.header and answers != self._known:
            self.confirm_version()
            self._precedents.keep_answers(self.header, answers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._dataset = None
        self._files.close()

    def call(self, use: Callable[[Any], T]) -> T:
        """Return `use(dataset)`, repeating it on a fresh dataset as the retry policy allows."""
        for attempts in itertools.count(1):
            self._bridge.check()
            try:
                return self._attempt(use)
            except ObjectError as error:
                self.close()  # GDAL has cached the failure, or the short answer.
                self._bridge.back_off(_without_query(error, self.asset.uri), attempts)
                if self._access:
                    s3 = self._bridge.store.connections.s3
                    s3.learn(error, self._access)
                    self._bridge.wait(partial(s3.access, self.asset.uri))
            except BaseException:
                self.close()
                raise
        raise AssertionError("unreachable")

    def _attempt(self, use: Callable[[Any], T]) -> T:
        # Any file may be a VRT that names remote ones, but a TIFF at hand sends no request.
        quiet = not self.remote and not self.asset.uri.lower().endswith(".vrt")
        try:
            if quiet:
                return use(self._dataset or self._open())
            waits = self._dataset is None or len(self.head) < self.version.size
            with self._bridge.waiting() if waits else contextlib.nullcontext(), self._trace:
                return use(self._dataset or self._open())
        except GDAL_ERRORS as error:
            self.confirm_version()
            detail = _STAGED_NAME.sub("it", redact(str(error.__cause__ or error)))
            raise ObjectError(self.asset.uri, Reason.CORRUPT, detail) from error

    def read(self, rects: Sequence[Rect], bands: Sequence[int]) -> Iterator[Pixels]:
        self._bridge.notes.append(("read", "gdal"))
        for rect in rects:
            yield self.call(partial(self._read, rect, list(bands)))

    def _read(self, rect: Rect, bands: list[int], dataset: Any) -> Pixels:
        window = None if rect == self.info.grid.rect else Window(*rect)
        values = dataset.read(bands, window=window)
        if not self.info.has_mask:
            return Pixels(values)
        return Pixels(values, dataset.read_masks(bands, window=window) == 0)

    def encoding(self) -> Encoding | None:
        """Return the encoding of a raster that the block reader can read, else None."""
        header = self.header or Header.of(self.head)
        return self.call(lambda dataset: layout.encoding_of(dataset, self.info, header))

    def locate(self, blocks: Sequence[Block]) -> list[Span]:
        return self.call(lambda dataset: layout.locate(dataset, self.info, blocks))

    def confirm_version(self) -> None:
        """Raise if a local file changed since it was opened; remote reads check as they go."""
        uri, etag = self.asset.uri, self.version.etag
        if etag and not scheme(uri) and uri not in self._copies and stat_file(uri).etag != etag:
            raise overwritten(uri)

    def _open(self) -> Any:
        uri, names = self.asset.uri, self.asset.sidecars or ()
        if uri.startswith("s3://") and self.remote:
            self._access = self._bridge.store.connections.s3.latest_access(uri)
            library.set_options(settings.s3_options(self._access, split_bucket(uri)[0]))
        first = self._first_bytes(uri, self._first_read_bytes)
        beside = {name: self._first_bytes(name, settings.CHUNK_BYTES) for name in names}
        used = tuple(body.etag for name, body in beside.items() if sidecars.changes_results(name))
        self.head, self.version = first.data, Version(first.size, first.etag, used)
        is_tiff = self.head.startswith(headers.SIGNATURES)
        if not uri.lower().endswith(".vrt") and self.head.lstrip().startswith(b"<"):
            # An error page, or a VRT in disguise that would pull in other paths.
            raise ObjectError(uri, Reason.CORRUPT, "it holds XML or HTML, not a raster")
        if uri in self._copies or (beside and self.remote):
            path, options = self._stage({uri: first, **beside}), {}
        else:
            path = settings.vsi_path(uri) or uri
            options = _continuing_from(first) if self.remote and is_tiff else {}
        if beside:
            options[_READDIR] = "TRUE" if scheme(uri) else "FALSE"
        library.set_options(options)
        try:
            dataset = self._open_path(path, is_tiff=is_tiff)
            if beside:
                _ = dataset.mask_flag_enums  # GDAL looks for a mask file only when first asked.
            return dataset
        finally:
            library.set_options({name: settings.THREAD_OPTIONS.get(name) for name in options})

    def _open_path(self, path: str, *, is_tiff: bool) -> Any:
        if is_tiff:
            header = Header.of(self.head)
            if header.form.is_volume:  # GDAL ignores ImageDepth, and misreads the blocks.
                detail = "it is a volume (ImageDepth above 1); store its slices as bands"
                raise ObjectError(self.asset.uri, Reason.UNSUITABLE, detail)
            if self._precedents:
                self.header, self._known = header, self._precedents.answers(header)
        reader = DatasetReader if self._with_crs and self._known.crs is None else _WithoutCrs
        self._dataset = dataset = reader(path, driver="GTiff" if is_tiff else None)
        self._files.callback(dataset.close)
        return dataset

    def _first_bytes(self, uri: str, size_bytes: int) -> Body:
        """Return the start of a file, and keep it in GDAL's cache for the open that follows."""
        if uri in self._copies:
            return self._copies[uri]
        if not scheme(uri):
            return read_file(uri, Span(0, min(size_bytes, _LOCAL_HEAD_BYTES)))
        path = settings.vsi_path(uri) or uri
        library.set_options({"GDAL_INGESTED_BYTES_AT_OPEN": str(size_bytes)})
        for _ in range(_PROBES):
            responses = self._trace.responses
            handle = self._files.enter_context(library.Handle(path))
            if self._trace.failed:
                raise ObjectError(uri, Reason.UNAVAILABLE, "the trace has the cause")
            if handle and self._trace.responses > responses:
                size, etag = self._trace.size, self._trace.etag
                return Body(handle.read(min(size, size_bytes)), size, etag)
            library.forget(path)  # The answer came from what someone else left in the cache.
        raise BatchError(
            f"GDAL sent no request for {redact(uri)}; check its credentials and options"
        )

    def _stage(self, files: Mapping[str, Body]) -> str:
        """Put a raster and exactly its sidecars in a folder of their own, and return its path.

        GDAL then finds the sidecars without listing or guessing names on the store.
        """
        folder = f"/vsimem/rasterbatch-{next(_folder_numbers)}/"
        raster = (
            "raster." + self.asset.uri.partition("?")[0].rpartition(".")[2].replace("/", "")[:5]
        )
        self._files.callback(library.remove_folder, folder)
        for uri, body in files.items():
            name = raster if uri == self.asset.uri else sidecars.renamed(uri, raster)
            data = _link(uri, body.size) if self.remote else body.data
            self._files.enter_context(library.MemoryFile(folder + name, data))
        return ("/vsisparse/" if self.remote else "") + folder + raster


def _continuing_from(first: Body) -> dict[str, str]:
    """Return the options for opening a remote file whose first bytes a held handle has fetched."""
    # That handle purges the cache in the end. Those that GDAL opens in passing would do it now.
    options = {"CPL_VSIL_CURL_NON_CACHED": ""}
    # Where the user has headers of their own, the trace alone compares ETags.
    if first.etag and not first.etag.startswith("W/") and not library.option(_HEADERS):
        # GDAL strips the quotes unless the value ends in CRLF.
        options[_HEADERS] = f'If-Match: "{first.etag}"\r\n'
    return options


def _without_query(error: ObjectError, uri: str) -> ObjectError:
    """GDAL calls a file by what follows the last slash of its URL, which `redact` cannot spot."""
    name = uri.replace(" ", "%20").rpartition("/")[2]
    if is_web(uri) and "?" in uri and name and name in error.detail:
        return ObjectError(error.uri, error.reason, redact(error.detail).replace(name, "it"))
    return error


def _link(uri: str, size: int) -> bytes:
    """Return a `/vsisparse/` file that stands for the whole of a remote one."""
    return (
        f"<VSISparseFile><Length>{size}</Length><SubfileRegion>"
        f"<Filename>{escape(settings.vsi_path(uri) or uri)}</Filename>"
        "<DestinationOffset>0</DestinationOffset><SourceOffset>0</SourceOffset>"
        f"<RegionLength>{size}</RegionLength></SubfileRegion></VSISparseFile>"
    ).encode()


def _describe(uri: str, dataset: Any, known: Answers) -> Info:
    dtypes = set(dataset.dtypes)
    if len(dtypes) != 1 or any("complex" in dtype for dtype in dtypes):
        found = ", ".join(sorted(dtypes)) or "no bands"
        raise ObjectError(uri, Reason.UNSUITABLE, f"bands must share one real type; found {found}")
    dtype = dtypes.pop()
    c, a, b, f, d, e = dataset.get_transform()
    transform = a, b, c, d, e, f
    crs = known.crs if dataset.crs is None else dataset.crs.to_wkt() or None
    roles = dataset.colorinterp if dataset.count > 1 else ()
    return Info(
        Grid(dataset.width, dataset.height, None if transform == _IDENTITY else transform, crs),
        dtype,
        dataset.block_shapes[0],
        dataset.nodatavals,
        dataset.scales,
        dataset.offsets,
        roles.index(ColorInterp.alpha) + 1 if ColorInterp.alpha in roles else None,
        _has_mask(dataset, dtype) if known.has_mask is None else known.has_mask,
    )


def _has_mask(dataset: Any, dtype: str) -> bool:
    plain = {MaskFlags.all_valid, MaskFlags.per_dataset | MaskFlags.alpha}
    # rasterio hands nodata over as a double, which cannot hold every 64-bit integer.
    if not dtype.endswith("int64") or all(
        nodata is not None and abs(nodata) < 2**53 for nodata in dataset.nodatavals
    ):
        plain.add(MaskFlags.nodata)
    # The public `mask_flag_enums` takes a third as long as the open.
    return not plain.issuperset(dataset._mask_flags())
