from datetime import UTC, datetime

import pyarrow as pa
import pytest

from rasterbatch.catalog.model import COLUMNS, Catalog
from rasterbatch.catalog.reconcile import compare, refresh

MASK, OVERVIEWS = {"uri": "a.msk", "etag": "1"}, {"uri": "a.ovr", "etag": "1"}
NOON = datetime(2024, 6, 1, 12, tzinfo=UTC)


def catalog(*rows, **extra_columns):
    objects = pa.Table.from_pylist(list(rows), pa.schema(COLUMNS))
    return Catalog(
        objects, {name: pa.chunked_array([values]) for name, values in extra_columns.items()}
    )


def named(*uris):
    return catalog(*({"uri": uri} for uri in uris))


def test_keys_on_one_side_only_are_reported_in_order():
    differences = compare(named("d", "b", "c"), named("z", "b", "a"))

    assert differences.only_in_listing.to_pylist() == ["a", "z"]
    assert differences.only_in_manifest.to_pylist() == ["c", "d"]


def test_either_side_may_be_empty():
    one = catalog({"uri": "a", "etag": "1", "sidecars": []})

    assert compare(named(), one).only_in_listing.to_pylist() == ["a"]
    assert compare(one, named()).only_in_manifest.to_pylist() == ["a"]
    assert not compare(named(), named())
    assert (len(refresh(named(), one)), len(refresh(one, named()))) == (1, 0)


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        ({"etag": "1", "size": 1}, {"etag": "2", "size": 1}, True),
        ({"etag": "1", "modified": NOON}, {"etag": "1", "modified": NOON.replace(day=2)}, False),
        ({"size": 1}, {"etag": "2", "size": 2}, True),
        ({"modified": NOON}, {"size": 2, "modified": NOON.replace(day=2)}, True),
        ({"modified": NOON}, {"modified": NOON.replace(microsecond=5000)}, False),
        ({}, {"etag": "2", "sidecars": [MASK]}, False),
        ({"sidecars": []}, {"sidecars": [MASK]}, True),
        ({"sidecars": [OVERVIEWS]}, {"sidecars": [MASK]}, True),
        ({"sidecars": [MASK]}, {"sidecars": [MASK | {"etag": "2"}]}, True),
        ({"sidecars": [MASK, OVERVIEWS]}, {"sidecars": [OVERVIEWS, MASK]}, False),
    ],
)
def test_the_best_evidence_on_both_sides_decides_a_change(before, after, changed):
    same = {"uri": "same", "sidecars": [OVERVIEWS]}

    differences = compare(
        catalog(same, {"uri": "a", **before}), catalog({"uri": "a", **after}, same)
    )

    assert differences.changed.to_pylist() == (["a"] if changed else [])


def test_refresh_keeps_what_was_read_only_for_unchanged_objects():
    known = {"etag": "1", "layout": b"x", "scene": "s"}
    previous = catalog(*({"uri": uri, **known} for uri in "abc"), crop=["rye", "oat", "pea"])
    current = catalog({"uri": "b", "etag": "2"}, {"uri": "a", "etag": "1"}, {"uri": "new"})

    fresh = refresh(previous, current)

    assert fresh.objects.select(["uri", *known]).to_pydict() == {
        "uri": ["b", "a", "new"],
        "etag": ["2", "1", None],
        "layout": [None, b"x", None],
        "scene": ["s", "s", None],
    }
    assert fresh.extra_columns["crop"].to_pylist() == ["oat", "rye", None]
