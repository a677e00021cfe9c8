"""Opening a file of variables, by its signature."""

import contextlib
from collections.abc import Iterator

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.raster import Version
from rasterbatch_workers.readers import staging
from rasterbatch_workers.readers.gdal_raster import GDAL_ERRORS
from rasterbatch_workers.readers.variables import conventions, grib, netcdf3
from rasterbatch_workers.readers.variables.arrays import Unsuitable, Variable, Variables
from rasterbatch_workers.readers.variables.stored import StoredFile
from rasterbatch_workers.storage.unit_io import UnitIO

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# HDF5 may begin after a block of the user's, whose size is a power of two.
_HDF5_STARTS = (0, *(2**power for power in range(9, 18)))
_DAMAGE = (OSError, LookupError, ValueError, RuntimeError, TypeError, *GDAL_ERRORS)


class VariableFile:
    """One version of a NetCDF, HDF5 or GRIB file, which many threads may read at once.

    It has no variables if it is in another format.
    """

    def __init__(self, uri: str, unit_io: UnitIO) -> None:
        self.stored = StoredFile(uri, unit_io)
        self.version = Version(self.stored.size, self.stored.etag)
        with contextlib.ExitStack() as cleanup, self.decoding():
            self.variables = self._read_variables(unit_io, cleanup)
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def variable(self, name: str) -> Variable:
        """Return a variable, or raise ObjectError if it is absent or cannot be read."""
        uri, found = self.stored.uri, self.variables.get(name)
        if found is None:
            detail = f"it has no variable {name}; its variables are {', '.join(self.variables)}"
            raise ObjectError(uri, Reason.MISSING, detail)
        if isinstance(found, Unsuitable):
            raise ObjectError(uri, Reason.UNSUITABLE, f"cannot read the variable {name}: {found}")
        return found

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        """Turn the errors of the libraries into that of a damaged file."""
        try:
            yield
        except _DAMAGE as error:
            detail = staging.without_folders(str(error.__cause__ or error))
            raise self.stored.corrupt(f"it cannot be decoded: {detail}") from error

    def _read_variables(self, unit_io: UnitIO, cleanup: contextlib.ExitStack) -> Variables:
        head = self.stored.head
        if head.startswith(netcdf3.SIGNATURES):
            arrays = netcdf3.read_arrays(self.stored, unit_io)
            return conventions.variables_of(arrays, unit_io, is_netcdf=True)
        if any(head.startswith(_HDF5_SIGNATURE, start) for start in _HDF5_STARTS):
            from rasterbatch_workers.readers.variables import hdf5

            arrays = hdf5.read_arrays(self.stored, unit_io, cleanup)
            is_netcdf = any(len(each.shape) > 1 and all(each.dimensions) for each in arrays)
            return conventions.variables_of(arrays, unit_io, is_netcdf=is_netcdf)
        if grib.SIGNATURE.search(head[:1024]):
            return grib.read_variables(self.stored, unit_io)
        return {}
