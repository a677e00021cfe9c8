"""Whole-process benchmarks beside other tools. Run `python -m tests.benchmarks --help`."""
