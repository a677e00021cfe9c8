"""Staging a raster and its known sidecars in an in-memory folder for GDAL to open.

GDAL then finds the sidecars without listing, and its guesses at other names never reach the store.
"""

import contextlib
import itertools
import re
from collections.abc import Mapping
from xml.sax.saxutils import escape

from rasterbatch_workers.core.uris import is_web
from rasterbatch_workers.gdal import capi, settings
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.backend import Body

_FOLDER = re.compile(r"(/vsisparse/)?/vsimem/rasterbatch-\d+/")
_UNSAFE = re.compile(r"[^\w.-]", re.ASCII)
_LONGEST_NAME = 200
_folder_numbers = itertools.count()


def stage(
    raster: str, files: Mapping[str, Body], cleanup: contextlib.ExitStack, *, linked: bool
) -> str:
    """Stage `files` in a folder that lasts until `cleanup` closes; return the path of `raster`.

    With `linked`, each staged file is a link to the remote file. Otherwise each body must be
    complete.
    """
    folder = f"/vsimem/rasterbatch-{next(_folder_numbers)}/"
    # Some formats take their georeferencing from the name, as SRTM does from N45E015.hgt.
    path = raster.partition("?")[0] if is_web(raster) else raster
    name = _UNSAFE.sub("_", path.rpartition("/")[2])[-_LONGEST_NAME:] or "raster"
    cleanup.callback(capi.remove_folder, folder)
    for uri, body in files.items():
        staged = name if uri == raster else sidecars.renamed(uri, raster, name)
        data = _link(uri, body.size) if linked else body.data
        cleanup.enter_context(capi.MemoryFile(folder + staged, data))
    return ("/vsisparse/" if linked else "") + folder + name


def without_folders(message: str) -> str:
    """Return one of GDAL's messages without the staging folders, which mean nothing to a user."""
    return _FOLDER.sub("", message)


def _link(uri: str, size: int) -> bytes:
    """Return the XML of a `/vsisparse/` file that links to the whole of a remote file."""
    return (
        f"<VSISparseFile><Length>{size}</Length><SubfileRegion>"
        f"<Filename>{escape(settings.vsi_path(uri) or uri)}</Filename>"
        "<DestinationOffset>0</DestinationOffset><SourceOffset>0</SourceOffset>"
        f"<RegionLength>{size}</RegionLength></SubfileRegion></VSISparseFile>"
    ).encode()
