"""Checks that the contenders computed the same thing. A fast wrong answer is not a result."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import rasterio
from rasterio.io import DatasetReader
from rasterio.session import DummySession

STATISTICS = ("count", "mean", "min", "max", "std")
COVERAGE_WEIGHTED = "exactextract"

Outputs = Mapping[str, Path]
Columns = dict[str, np.ndarray]


class Disagreement(Exception):
    """A contender's output is not what the others, or the inputs, say it should be."""


def same_rows(
    outputs: Outputs,
    *,
    keys: Sequence[str] = ("uri", "id", "band"),
    values: Sequence[str] = STATISTICS,
) -> str:
    """Compare every `results/` folder with the first that takes pixels by their centres."""
    names = sorted(outputs, key=lambda name: name == COVERAGE_WEIGHTED)
    expected_keys, expected = _read_rows(outputs[names[0]] / "results", keys, values)
    for name in names[1:]:
        found_keys, found = _read_rows(outputs[name] / "results", keys, values)
        if not found_keys.equals(expected_keys):
            raise Disagreement(
                f"the {len(found_keys):,} rows of {name} are not the "
                f"{len(expected_keys):,} of {names[0]}"
            )
        compare = _near_by_coverage if name == COVERAGE_WEIGHTED else _equal
        for column, agrees in compare(found, expected).items():
            if not agrees.all():
                row = int(agrees.argmin())
                raise Disagreement(
                    f"{column} differs in {(~agrees).sum():,} rows, such as "
                    f"{found_keys.slice(row, 1).to_pylist()[0]}: {found[column][row]} from {name}, "
                    f"{expected[column][row]} from {names[0]}"
                )
    note = _summary(outputs, f"{len(expected_keys):,} rows")
    if COVERAGE_WEIGHTED in names[1:]:
        note += (
            f" {COVERAGE_WEIGHTED} weights edge pixels, so its count need only be within half an"
            " outline, its mean and std within a quarter of the std, and its range no narrower."
        )
    return note


def same_uris(outputs: Outputs, *, uris: Sequence[str]) -> str:
    """Check that each Parquet manifest names exactly `uris`."""
    for name, out in outputs.items():
        found = pq.read_table(f"{out}.parquet", columns=["uri"])["uri"].to_pylist()
        if sorted(found) != sorted(uris):
            raise Disagreement(f"the {len(found):,} keys of {name} are not the bucket's")
    return f"Each found exactly the bucket's {len(uris):,} keys."


def same_chips(outputs: Outputs) -> str:
    """Compare the valid pixels of all chips, whatever their names and margins."""
    first, *others = outputs
    expected = sorted(map(_fingerprint, outputs[first].rglob("*.tif")))
    for name in others:
        if sorted(map(_fingerprint, outputs[name].rglob("*.tif"))) != expected:
            raise Disagreement(f"the chips of {name} are not those of {first}")
    return _summary(outputs, f"{len(expected):,} chips")


def row_count(outputs: Outputs, *, rows: int) -> str:
    for name, out in outputs.items():
        if (found := len(pq.read_table(out / "results", columns=["uri"]))) != rows:
            raise Disagreement(f"{name} wrote {found:,} rows, not {rows:,}")
    return f"Rows written, as expected: {rows:,}."


def _summary(outputs: Outputs, compared: str) -> str:
    if len(outputs) == 1:
        return f"There was nothing to compare the {compared} with."
    return f"All agree on {compared}."


def _read_rows(
    folder: Path, keys: Sequence[str], values: Sequence[str]
) -> tuple[pa.Table, Columns]:
    try:
        table = pq.read_table(folder, columns=[*keys, *values])
    except (OSError, pa.ArrowInvalid) as error:
        raise Disagreement(f"cannot read {folder}: {error}") from error
    key_table = pa.table({key: table[key].cast(pa.string()).fill_null("") for key in keys})
    order = pc.sort_indices(key_table, [(key, "ascending") for key in keys])
    columns = {name: table[name].take(order).cast(pa.float64()).to_numpy() for name in values}
    return key_table.take(order), columns


def _equal(found: Columns, expected: Columns) -> Columns:
    # The tolerance allows for a formula that is evaluated in single precision.
    return {
        name: np.isclose(found[name], wanted, rtol=1e-6, atol=1e-6, equal_nan=True)
        for name, wanted in expected.items()
    }


def _near_by_coverage(found: Columns, expected: Columns) -> Columns:
    difference = {name: np.abs(found[name] - expected[name]) for name in STATISTICS}
    return {
        "count": difference["count"] <= 2 * np.sqrt(expected["count"]),
        "mean": difference["mean"] <= expected["std"] / 4,
        "std": difference["std"] <= expected["std"] / 4,
        # Every pixel whose centre is inside a field is at least partly covered by it.
        "min": found["min"] <= expected["min"],
        "max": found["max"] >= expected["max"],
    }


def _fingerprint(chip: Path) -> tuple[int, int]:
    # `rasterio.open` would build a boto3 session for each of thousands of chips.
    with rasterio.Env(session=DummySession()), DatasetReader(chip) as dataset:
        values = dataset.read(masked=True).compressed()
    return values.size, int(values.sum(dtype=np.float64))
