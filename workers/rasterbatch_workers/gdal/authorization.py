"""Lending GDAL the access that our own client has to GCS, Azure and Planetary Computer."""

import contextlib
import html
import re
from collections.abc import Iterator, Mapping
from functools import partial

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.uris import is_web, scheme
from rasterbatch_workers.gdal import capi, settings
from rasterbatch_workers.storage.backend import Body
from rasterbatch_workers.storage.clouds.blobs import as_azure_uri
from rasterbatch_workers.storage.unit_io import UnitIO

_SOURCE_ON_ANOTHER_STORE = re.compile(r"(?i)Source(?:Filename|Dataset)[^<]*(://|/vsi(?!gs/))")
_CDATA_START = "<![CDATA["


@contextlib.contextmanager
def thread_options(options: Mapping[str, str]) -> Iterator[None]:
    """Set GDAL options for this thread, and afterwards put back the values that they had."""
    former = {name: capi.option(name) for name in options}
    capi.set_options(options)
    try:
        yield
    finally:
        capi.set_options(dict.fromkeys(options))
        # A value that the environment gives is not copied, since the environment may change.
        capi.set_options({n: old for n, old in former.items() if capi.option(n) != old})


class Authorization:
    """The access with which GDAL reads one raster. On any other store its methods do nothing."""

    def __init__(self, uri: str, unit_io: UnitIO, *, remote: bool) -> None:
        self._uri, self._unit_io = uri, unit_io
        self._authorizer = unit_io.store.connections.authorizer(uri) if remote else None
        self._access = self._authorizer.latest(uri) if self._authorizer else None

    def alias(self, uri: str) -> str:
        """Return the URI under which GDAL is to open the raster or one of its sidecars."""
        # GDAL's driver for Azure keeps the token out of the path, and so out of GDAL's messages.
        return as_azure_uri(uri) if self._access and is_web(uri) else uri

    def path(self, uri: str) -> str:
        return settings.vsi_path(self.alias(uri)) or uri

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for GDAL's calls. The thread's next raster must not get the token."""
        if self._access is None:
            return contextlib.nullcontext()
        return thread_options(settings.cloud_options(self._uri, self._access))

    def explain(self, error: ObjectError) -> ObjectError:
        """Return `error`, or the error of an expired token where a new token could cure it."""
        if self._authorizer and self._access:
            return self._authorizer.explain(error, self._access)
        return error

    def renew(self) -> None:
        """Take the current token, before the raster is opened again."""
        if self._authorizer:
            self._unit_io.wait(partial(self._unit_io.store.authorize, self._uri))
            self._access = self._authorizer.latest(self._uri)

    def check_sources(self, first: Body) -> None:
        """Refuse a VRT on GCS that names other stores, since libcurl would send them the token.

        A VRT that is longer than `first` costs one more GET.
        """
        is_exposed = self._access and self._access.token and scheme(self._uri) == "gs"
        if not is_exposed or not self._uri.lower().endswith(".vrt"):
            return
        whole = first
        if len(first.data) < first.size:
            whole = self._unit_io.wait(
                partial(self._unit_io.store.read, self._uri, etag=first.etag)
            )
        text = html.unescape(whole.data.decode(errors="replace").replace(_CDATA_START, ""))
        if _SOURCE_ON_ANOTHER_STORE.search(text):
            detail = (
                "the VRT names files outside GCS, which must not get its token; copy it to disk"
            )
            raise ObjectError(self._uri, Reason.UNSUITABLE, detail)
