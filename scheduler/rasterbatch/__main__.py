"""`python -m rasterbatch`."""

from rasterbatch.cli import main

main()
