"""The benchmarks' entry point."""

from tests.support.isolation import isolate

if __name__ == "__main__":
    isolate()  # Before GDAL is loaded.

    from tests.benchmarks.cli import main

    raise SystemExit(main())
