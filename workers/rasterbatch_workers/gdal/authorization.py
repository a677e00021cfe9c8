"""Giving GDAL the same access as our own client to GCS, Azure and Planetary Computer."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from functools import partial

from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.core.uris import is_web
from rasterbatch_workers.gdal import capi, settings
from rasterbatch_workers.storage.clouds.access import CloudAccess
from rasterbatch_workers.storage.clouds.blobs import as_azure_uri
from rasterbatch_workers.storage.unit_io import UnitIO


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


class _GcsToken:
    """The token that GDAL has for `/vsigs/` paths, and so sends to no other host that a VRT names.

    GDAL keeps a path's options for the whole process. The token is therefore set only while our
    threads need it, and only threads that set GDAL_HTTP_AUTH to BEARER send it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._access: CloudAccess | None = None
        self._former: str | None = None

    @contextlib.contextmanager
    def applied(self, access: CloudAccess) -> Iterator[None]:
        """Give GDAL the token of `access`, unless GDAL already has one that expires later."""
        prefix, name = settings.GCS_PREFIX, settings.BEARER_OPTION
        with self._lock:
            current = self._access
            if current is None:
                former = capi.path_option(prefix, name)
                self._former = None if former == capi.option(name) else former
            if current is None or (
                access.token != current.token and access.expires_at >= current.expires_at
            ):
                capi.set_path_option(prefix, name, access.token)
                self._access = access
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    capi.set_path_option(prefix, name, self._former)
                    self._access = None


_GCS_TOKEN = _GcsToken()


class Authorization:
    """The access with which GDAL reads one raster.

    The methods do nothing unless the raster is on GCS, Azure or Planetary Computer.
    """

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

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give GDAL the access within the context, so that the next raster does not inherit it."""
        with contextlib.ExitStack() as stack:
            if self._access:
                options = settings.cloud_options(self._uri, self._access)
                if options.pop(settings.BEARER_OPTION, None):
                    stack.enter_context(_GCS_TOKEN.applied(self._access))
                stack.enter_context(thread_options(options))
            yield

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
