"""Shortening start-up by skipping imports, for use only in rasterbatch's own processes."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

# pyarrow, pyogrio and rasterio import these if they are installed, at 0.2 to 0.4 s each.
_UNUSED = ("pandas", "geopandas", "boto3")


class _ImportBlocker(NamedTuple):
    names: tuple[str, ...]

    def find_spec(self, name: str, *_: object) -> None:
        if name in self.names:
            raise ModuleNotFoundError(name=name)


@contextlib.contextmanager
def lean_imports(names: tuple[str, ...] = _UNUSED) -> Iterator[None]:
    """Make importing `names` fail within the block, so that libraries skip these extras."""
    sys.meta_path.insert(0, blocker := _ImportBlocker(names))
    try:
        yield
    finally:
        sys.meta_path.remove(blocker)


def import_arrow() -> None:
    """Import pyarrow without pandas, which it then imports only for a conversion that needs it."""
    with lean_imports():
        import pyarrow

        pyarrow.array([])


def restore_boto3() -> None:
    """Give rasterio the boto3 that `lean_imports` kept from it, for a user's own `AWSSession`."""
    import rasterio.session

    with contextlib.suppress(ImportError):
        rasterio.session.boto3 = importlib.import_module("boto3")
