import json
from itertools import chain
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from rasterbatch.inputs import documents

TEXT = st.text('a",\\{}[] é\n', max_size=6)
VALUES = st.recursive(
    TEXT | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries({"uri": inner}),
    max_leaves=6,
)


@settings(deadline=None)
@given(st.lists(VALUES, max_size=12), st.sampled_from([None, 1]))
def test_batches_hold_what_one_parse_would(values, indent):
    with patch.object(documents, "_BATCH_BYTES", 24):
        array = documents.json_batches(json.dumps(values, indent=indent).encode())
        assert list(chain.from_iterable(array)) == values

        document = json.dumps({"features": values, "crs": 1}, indent=indent).encode()
        pieces = list(chain.from_iterable(documents.json_batches(document)))
        assert [value for piece in pieces for value in piece["features"]] == values
        assert pieces[-1]["crs"] == 1


def test_brackets_inside_text_are_not_nesting():
    documents.check_depth(json.dumps(['"' + "[" * 100, "\\", "{" * 100]).encode())
