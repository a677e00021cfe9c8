"""Showing GDAL a raster and exactly its sidecars, in a folder of their own.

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
    """Return the path of `raster` in a folder that holds `files`, and lasts until `cleanup` closes.

    With `linked`, each file stands for the remote one; otherwise its body must be whole.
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
    """Return a `/vsisparse/` file that stands for the whole of a remote one."""
    return (
        f"<VSISparseFile><Length>{size}</Length><SubfileRegion>"
        f"<Filename>{escape(settings.vsi_path(uri) or uri)}</Filename>"
        "<DestinationOffset>0</DestinationOffset><SourceOffset>0</SourceOffset>"
        f"<RegionLength>{size}</RegionLength></SubfileRegion></VSISparseFile>"
    ).encode()
