"""Reading the state of format 1 as that of format 2, which the next finalizing then stores.

Format 1 has a ledger for each results file, under the same name. An entry holds the sums of the
versions of a unit's objects, and names the stored set of windows that it was computed for.
"""
