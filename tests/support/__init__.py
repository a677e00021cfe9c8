"""What the tests and benchmarks stand on: an isolated environment, loopback stores, rasters."""
