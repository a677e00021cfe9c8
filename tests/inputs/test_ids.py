"""Ids and attributes reach results and functions as they are stored."""

import struct
import uuid
from decimal import Decimal

import geopandas
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import shapely

import rasterbatch
from rasterbatch.inputs.fields import load_fields
from rasterbatch_workers.core.errors import InputError
from tests.inputs.loading import saved, with_store
from tests.support.rasters import geotiff, rows

POINTS = [shapely.Point(5, 52), shapely.Point(7, 52)]
NOT_UTF8 = pa.array([b"Pe\xf1as", b"a"]).view(pa.string())


def load(location, **options):
    return with_store(load_fields, location, **{"id_column": "plot", "crs": None, **options})


def written(path, ids, **options):
    geopandas.GeoDataFrame({"plot": ids}, geometry=POINTS, crs=4326).to_file(path, **options)
    return str(path)


def without_cpg(path, ids, encoding, language=0):
    written(path, ids, encoding=encoding)
    path.with_suffix(".cpg").unlink()
    dbf = path.with_suffix(".dbf").read_bytes()
    path.with_suffix(".dbf").write_bytes(dbf[:29] + bytes([language]) + dbf[30:])
    return str(path)


@pytest.fixture
def raster(tmp_path):
    return saved(tmp_path / "a.tif", geotiff(np.ones((1, 4, 4), "uint8")))


def windows(ids):
    return pa.table(
        {"id": ids, "col_off": [0, 1], "row_off": [0, 0], "width": [1, 1], "height": [1, 1]}
    )


@pytest.mark.parametrize("extension", ["shp", "gpkg", "fgb", "kml", "gml", "gpx", "geojson"])
@pytest.mark.parametrize(
    "ids",
    [
        ["Peñas", "畑"],
        ["007", "008"],
        ["1.10", "1e5"],
        ["true", "false"],
        ["NA", "1"],
        ["2024-01-01", "2024-01-02"],
        ["18446744073709551615", "1"],
        [2**53 + 1, 1],
    ],
    ids=str,
)
def test_every_format_keeps_the_spelling_of_ids(tmp_path, extension, ids):
    options = {"gpx": {"GPX_USE_EXTENSIONS": "YES"}, "kml": {"driver": "LIBKML"}}
    column = "ogr_plot" if extension == "gpx" else "plot"

    fields = load(
        written(tmp_path / f"f.{extension}", ids, **options.get(extension, {})), id_column=column
    )

    assert sorted(map(str, fields.ids.to_pylist())) == sorted(map(str, ids))
    assert fields.attributes[column].to_pylist() == fields.ids.to_pylist()


@pytest.mark.parametrize(
    ("ids", "encoding", "language"),
    [(["Peñas", "Über"], "ISO-8859-1", 0), (["Поле", "Луг"], "CP1251", 0xC9)],
)
def test_a_shapefile_without_a_cpg_is_in_its_language_or_latin_1(tmp_path, ids, encoding, language):
    assert load(without_cpg(tmp_path / "f.shp", ids, encoding, language)).ids.to_pylist() == ids


@pytest.mark.parametrize("language", [0, 0x57])
def test_undeclared_utf_8_is_read_unless_a_value_contradicts_it(tmp_path, language):
    ids = ["Peñas, Łąka, 田", "b#"]
    path = without_cpg(tmp_path / "f.shp", ids, "UTF-8", language)
    assert load(path).ids.to_pylist() == ids

    dbf = tmp_path / "f.dbf"
    dbf.write_bytes(dbf.read_bytes().replace(b"b#", b"b\xe9"))
    with pytest.raises(InputError, match=r"may be UTF-8; put a \.cpg file"):
        load(path)


@pytest.mark.parametrize("ids", [[2**53 + 1, 7], ["18446744073709551615", "7"]])
def test_the_wide_numbers_of_a_shapefile_are_not_rounded(tmp_path, ids):
    path = written(tmp_path / "f.shp", [0, 0])
    header = struct.pack("<4BIHH20x", 3, 124, 1, 1, 2, 97, 24)
    columns = struct.pack("<11sc4xB15x11sc4xB15x", b"crop", b"C", 3, b"plot", b"N", 20)
    records = "".join(f" rye{value:>20}" for value in ids).encode()
    (tmp_path / "f.dbf").write_bytes(header + columns + b"\r" + records + b"\x1a")

    assert load(path).ids.to_pylist() == ids


def test_values_of_mixed_types_keep_their_spelling():
    points = {"geometry": [point.wkt for point in POINTS]}

    assert load({"plot": [1.5, True], **points}).ids.to_pylist() == ["1.5", "true"]
    with pytest.raises(InputError, match="plot is empty in data row 3"):
        load(pd.DataFrame({"plot": [1, "a", pd.NA], "x": 0, "y": 0}))


@pytest.mark.parametrize("task", ["stats", "chips"])
@pytest.mark.parametrize(
    "ids",
    [
        pa.array([2**64 - 1, 2**64 - 2], pa.uint64()),
        pa.array([Decimal("1.10"), Decimal("12345678901234567890.01")]),
        pa.array([b"\xfe\x00", b"\xff\x00"], pa.binary(2)),
        pa.array([uuid.UUID(int=2**128 - n).bytes for n in (1, 2)], pa.uuid()),
    ],
    ids=lambda ids: str(ids.type),
)
def test_ids_of_any_type_reach_the_results_and_are_resumed(tmp_path, raster, task, ids):
    job = {"windows": saved(tmp_path / "w", windows(ids)), "out": tmp_path / "out", "task": task}

    rasterbatch.run(raster, processes=0, **job)
    again = rasterbatch.run(raster, processes=0, **job)

    assert sorted(row["id"] for row in rows(job["out"])) == sorted(ids.to_pylist())
    assert again["objects"]["skipped"] == 1


def test_text_that_is_not_utf_8_never_reaches_the_results(tmp_path, raster):
    manifest = pa.table({"uri": [raster, raster], "owner": NOT_UTF8})

    with pytest.raises(InputError, match="the column id holds text that is not UTF-8"):
        rasterbatch.run(
            raster, windows=saved(tmp_path / "w", windows(NOT_UTF8)), out=tmp_path / "o"
        )
    with pytest.raises(InputError, match="the column owner holds text that is not UTF-8"):
        rasterbatch.run(manifest=saved(tmp_path / "m", manifest), out=tmp_path / "o")
