import random
from collections import Counter

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from rasterbatch.planning import hashing
from rasterbatch.planning.shuffle import MAX_PREFIX_GROUPS, shuffle

keys = st.lists(st.sampled_from(["a", "b", "ab", "é", "c d"]), min_size=1, max_size=5).map("/".join)
uri_sets = st.sets(keys.map("s3://bucket/{}.tif".format), max_size=60).map(sorted)
seeds = st.integers(0, 2**63 - 1)
quick = settings(max_examples=60, deadline=None)


def dealt(uris, seed=0):
    column = pa.array(uris, pa.string())
    return shuffle(column, hashing.of_column(column), seed)


def ordered(uris, seed=0):
    return [uris[number] for number in dealt(uris, seed).order]


def takes_turns(names):
    """Whether no name gets two ahead of another that has more to come."""
    seen, rounds = Counter(), []
    for name in names:
        rounds.append(seen[name])
        seen[name] += 1
    return rounds == sorted(rounds)


@quick
@given(uri_sets, seeds)
def test_the_order_holds_every_uri_and_ignores_the_input_order(uris, seed):
    order = ordered(uris, seed)

    assert sorted(order) == uris
    assert ordered(random.Random(seed).sample(uris, len(uris)), seed) == order


@quick
@given(uri_sets, seeds)
def test_every_folder_deals_out_its_subfolders_in_turn(uris, seed):
    paths = [tuple(uri.split("/")[3:-1]) for uri in ordered(uris, seed)]

    for folder in {path[:depth] for path in paths for depth in range(4)}:
        depth = len(folder)
        assert takes_turns(path[: depth + 1] for path in paths if path[:depth] == folder)


def test_a_seed_gives_the_same_order_in_every_release():
    uris = [f"s3://b/{tile}/{day}.tif" for tile in "xyz" for day in range(3)]

    assert " ".join(uri[7:10] for uri in ordered(uris, 7)) == "x/1 y/0 z/1 x/0 y/1 z/0 x/2 y/2 z/2"
    assert ordered(uris, 8) != ordered(uris, 7)


def test_many_prefixes_share_lanes_with_their_neighbours():
    result = dealt([f"s3://b/{number:03}/a.tif" for number in range(200)])

    assert len(result.prefix_names) == MAX_PREFIX_GROUPS
    assert result.prefix_groups.tolist() == sorted(result.prefix_groups.tolist())
