import gzip
import json
import re

import pandas as pd
import pyarrow as pa
import pytest

from rasterbatch.inputs.rectangles import load_windows
from rasterbatch_workers.core.errors import InputError
from tests.inputs.loading import encoded, requests, saved, with_store

HEADER = "id,col_off,row_off,width,height\n"
CLEAN = HEADER + "007,0,-5,10,12\nb,3,4,5,6\n"
ROWS = [
    {"id": "007", "col_off": 0, "row_off": -5, "width": 10, "height": 12},
    {"id": "b", "col_off": 3, "row_off": 4, "width": 5.0, "height": 6},
]
RECTS = [[0, -5, 10, 12], [3, 4, 5, 6]]
SAVED_AS = {
    "csv": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "header spelling": CLEAN.replace("id,col_off", "ID,Col Off"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "title": "Width\nWindows, June\n\n" + CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "decimal points": CLEAN.replace(",12", ",12.0"),
    "gzip": gzip.compress(CLEAN.encode()),
    "json": ROWS,
    "wrapped json": {"windows": ROWS},
    "json lines": "\n".join(map(json.dumps, ROWS)),
    "parquet": pa.Table.from_pylist(ROWS),
}


def load(location, source=None, id_column=None):
    return with_store(load_windows, location, source=source, id_column=id_column)


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_same_windows(tmp_path, form):
    windows = load(saved(tmp_path / "windows", SAVED_AS[form]))

    assert (windows.ids.to_pylist(), windows.rects.tolist()) == (["007", "b"], RECTS)


@pytest.mark.parametrize("make", [list, pd.DataFrame, pa.Table.from_pylist])
def test_tables_in_memory_are_accepted(make):
    assert load(make(ROWS)).rects.tolist() == RECTS


def test_a_remote_file_costs_one_get(bucket):
    load(bucket.put("windows.csv", CLEAN))

    assert requests(bucket) == {"get": 1}


@pytest.mark.parametrize(
    ("written", "ids"),
    [(("7", "8"), [7, 8]), (("7.0", "8.0"), [7, 8]), (("1.1", "1.10"), ["1.1", "1.10"])],
)
def test_ids_are_integers_only_where_nothing_is_lost(tmp_path, written, ids):
    text = HEADER + "".join(f"{value},0,0,1,1\n" for value in written)

    assert load(saved(tmp_path / "w.csv", text)).ids.to_pylist() == ids


def test_without_ids_rows_are_numbered_and_other_columns_kept(tmp_path):
    text = "col_off;row_off;width;height;area\n0;0;1;1;1,5\n0;0;1;1;NA\n"

    windows = load(saved(tmp_path / "w.csv", text))

    assert windows.ids.to_pylist() == [0, 1]
    assert windows.attributes["area"].to_pylist() == [1.5, None]


def test_uris_are_absolute_or_relative_to_the_source():
    given = ["a #1.tif", "./b.tif", "s3a://other/c.tif", "/data/x/../d.tif", "", None]

    windows = load([ROWS[0] | {"uri": uri} for uri in given], source="s3://b/p")

    full = ["s3://b/p/a #1.tif", "s3://b/p/b.tif", "s3://other/c.tif", "/data/d.tif", None, None]
    assert windows.uris.to_pylist() == full


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + "c,1.5,0,1,1", "col_off is '1.5' in data row 3; write a whole number"),
        (CLEAN + "c,1.000,0,1,1", "without digit grouping"),
        (CLEAN + "c,0,0,0,1", "width is '0' in data row 3"),
        (CLEAN + "c,0,0,1,", "height is empty in data row 3"),
        (CLEAN + "c,0,3000000000,1,1", "row_off is '3000000000'"),
        (CLEAN + ",0,0,1,1", "id is empty in data row 3"),
        (CLEAN + "c,0,0", "has 3 cells where 5 are expected"),
        (CLEAN + "Total,3,-1,15,18", "a spreadsheet's total"),
        ([ROWS[0] | {"width": True}], "width is True"),
        ([ROWS[0] | {"uri": "a.tif"}], "give the SOURCE"),
        ("col_off,row_off,width\n1,2,3", "no column named height"),
        ("col_off,row_off,width,width\n1,2,3,4", "2 columns named 'width'"),
        (HEADER, "no rows"),
        ("", "it is empty"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (gzip.compress(CLEAN.encode())[:-9], "gzip data is damaged"),
        (encoded(pa.Table.from_pylist(ROWS))[:-9], "Parquet data is damaged"),
        ('[\n{"col_off": 1,', "line 2 is not valid JSON"),
        ("[" * 100_000, "limit of 64 levels"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_input_is_refused_with_file_and_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"^windows .*bad.csv: .*{re.escape(cause)}"):
        load(saved(tmp_path / "bad.csv", content))


def test_a_decompression_bomb_is_refused(tmp_path):
    bomb = gzip.compress(bytes(2**20)) * 100

    with pytest.raises(InputError, match="200 times its size"):
        load(saved(tmp_path / "w.csv.gz", bomb))


def test_a_signed_query_never_reaches_a_message(bucket):
    with pytest.raises(InputError, match="cannot be read") as caught:
        load(f"{bucket.endpoint}/{bucket.name}/gone.csv?X-Amz-Signature=secret")

    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("last", ["south", '"south', '"south"'])
def test_a_stray_quote_never_swallows_rows(tmp_path, last):
    text = f'col_off,row_off,width,height,note\n0,0,1,1,"north\n0,0,2,2,{last}\n'

    with pytest.raises(InputError, match="""the quote that opens '"north' is never closed"""):
        load(saved(tmp_path / "w.csv", text))


@pytest.mark.parametrize("separator", ",;\t|")
def test_a_quoted_cell_may_span_lines(tmp_path, separator):
    text = 'note,col_off,row_off,width,height\n"a\n""b""" ,0,0,1,1\n5" wide,0,0,2,"2"'

    windows = load(saved(tmp_path / "w.csv", text.replace(",", separator)))

    assert windows.attributes["note"].to_pylist() == ['a\n"b"', '5" wide']


@pytest.mark.parametrize("padding", ["", "x"])
def test_a_long_first_row_is_read_whatever_its_alphabet(tmp_path, padding):
    name = padding + "é" * 40_000

    assert load(saved(tmp_path / "w.csv", f"{HEADER}{name},0,0,1,1")).ids.to_pylist() == [name]


def test_a_json_column_of_mixed_types_is_text_however_long_the_file(tmp_path):
    ids = [*range(30_000), *(f"w{n}" for n in range(30_000))]

    windows = load(saved(tmp_path / "w.json", [ROWS[0] | {"id": each} for each in ids]))

    assert windows.ids.to_pylist() == list(map(str, ids))
