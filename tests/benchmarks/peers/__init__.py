"""The scripts that rasterbatch is timed against. Imports are timed too, so each keeps them few."""

import sys


class _HideUnusedPackages:
    """Spares the peers the cost of packages that merely happen to be installed.

    If it finds boto3, rasterio builds a session for every Env, which includes each call of
    `rasterize` or `mask`. If it finds pandas, pyarrow imports it.
    """

    def find_spec(self, name: str, *_: object) -> None:
        if name in ("boto3", "pandas"):
            raise ModuleNotFoundError(f"{name} is hidden from the benchmark's peers", name=name)


sys.meta_path.insert(0, _HideUnusedPackages())
