import io
import math
import struct
import subprocess
import sys
import zipfile

import geopandas
import numpy as np
import pyarrow as pa
import pyogrio
import pyproj
import pytest
import shapely

from rasterbatch.inputs.fields import load_fields
from rasterbatch_workers.core.errors import InputError
from tests.inputs.loading import requests, saved, with_store

SQUARES = [shapely.box(5, 52, 6, 53), shapely.box(7, 52, 8, 53)]
BOW_TIE = shapely.Polygon([(0, 0), (2, 2), (2, 0), (0, 2)])
ARC = struct.pack("<BII6d", 1, 8, 3, 0, 0, 1, 1, 2, 0)


def load(location, id_column=None, crs=None):
    return with_store(load_fields, location, id_column=id_column, crs=crs)


def frame():
    return geopandas.GeoDataFrame({"plot": ["007", "b"]}, geometry=SQUARES, crs=4326)


def feature(shape, **members):
    return {"type": "Feature", "geometry": shape and shape.__geo_interface__, **members}


def collection(*features, **members):
    return {"type": "FeatureCollection", "features": features, **members}


def epsg(fields):
    return pyproj.CRS(fields.crs).to_epsg()


@pytest.mark.parametrize(
    "name",
    [
        "rasterstats/polygons.shp",
        "rasterstats/lines.shp",
        "rasterstats/points_noproj.shp",
        "fiboa/ai4sf/1_vietnam_areas.gpkg",
        "fiboa/nl/brpgewaspercelen_definitief_2023.gpkg",
        "fiboa/dk_2024_fiboa_0_2.parquet",
        "fiboa-spec/example.json",
        "fiboa-spec/example.parquet",
    ],
)
def test_real_files_give_what_geopandas_reads(shared_data, name):
    path = shared_data / name
    expected = (geopandas.read_parquet if path.suffix == ".parquet" else geopandas.read_file)(path)

    fields = load(str(path))

    assert shapely.equals(fields.geometries, expected.geometry.to_numpy()).all()
    assert fields.ids.to_pylist() == list(range(len(expected)))
    assert (fields.crs and pyproj.CRS(fields.crs)) == expected.crs


@pytest.mark.parametrize("extension", ["geojson", "geojsonl", "gpkg", "fgb", "gml", "shp.zip"])
def test_formats_are_recognised_without_their_extension(tmp_path, extension):
    frame().to_file(path := tmp_path / f"f.{extension}")

    fields = load(saved(tmp_path / "fields", path.read_bytes()), "PLOT")

    by_id = dict(zip(map(str, fields.ids.to_pylist()), fields.geometries, strict=True))
    assert shapely.equals([by_id["007"], by_id["b"]], SQUARES).all()
    assert pyproj.CRS(fields.crs).equals(4326, ignore_axis_order=True)


def test_kml_and_a_zipped_geodatabase_are_read(tmp_path):
    frame().to_file(tmp_path / "f.kml", driver="KML")
    frame().to_file(tmp_path / "f.gdb", driver="OpenFileGDB")
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for path in (tmp_path / "f.gdb").iterdir():
            archive.write(path, path.relative_to(tmp_path))

    for location in (str(tmp_path / "f.kml"), saved(tmp_path / "f.zip", packed.getvalue())):
        assert shapely.equals(load(location).geometries, SQUARES).all()


@pytest.mark.parametrize("encoding", ["WKB", "geoarrow"])
def test_both_encodings_of_geoparquet_are_read(tmp_path, encoding):
    given = frame().to_crs(3857)
    given.loc[0, "geometry"] = None
    given.to_parquet(path := tmp_path / "f.parquet", geometry_encoding=encoding)

    fields = load(str(path))

    assert (list(fields.geometries), epsg(fields)) == (list(given.geometry), 3857)


@pytest.mark.parametrize(
    "make",
    [
        lambda given: given,
        lambda given: given.rename_geometry("outline").set_index("plot"),
        lambda given: given.geometry,
        lambda given: given.to_arrow(),
        lambda given: given.to_arrow(geometry_encoding="geoarrow"),
        lambda given: given.__geo_interface__,
        lambda given: list(given.geometry),
        lambda given: pa.table({"geometry": given.geometry.to_wkb()}),
    ],
)
def test_fields_in_memory_are_accepted(make):
    assert list(load(make(frame())).geometries) == SQUARES


def test_a_remote_shapefile_costs_one_get_per_part(bucket, tmp_path):
    frame().to_file(tmp_path / "f.shp")
    for path in tmp_path.iterdir():
        if path.suffix != ".cpg":
            bucket.put(path.name.upper(), path)

    fields = load(bucket.uri("F.SHP"), "plot")

    assert (fields.ids.to_pylist(), epsg(fields)) == (["007", "b"], 4326)
    assert requests(bucket) == {"get": 5}


def test_csv_takes_wkt_or_longitude_and_latitude(tmp_path):
    points = load(saved(tmp_path / "a.csv", "Plots\nLatitude;Longitude\n52,25;5,125\n;\n1;NA\n"))
    shapes = load(saved(tmp_path / "b.csv", f'id,WKT\n007,"{SQUARES[0]}"\n'), "id")

    assert (list(points.geometries), epsg(points)) == ([shapely.Point(5.125, 52.25), None], 4326)
    assert (shapes.geometries[0], shapes.ids.to_pylist(), shapes.crs) == (SQUARES[0], ["007"], None)


def test_feature_ids_and_fids_can_be_the_id(tmp_path):
    frame().to_file(path := tmp_path / "f.gpkg")

    assert load(str(path), "fid").ids.to_pylist() == [1, 2]
    assert load(collection(feature(SQUARES[0], id=41)), "id").ids.to_pylist() == [41]


def test_a_null_or_unknown_id_is_refused():
    given = collection(feature(SQUARES[0], id=1), feature(SQUARES[1]))

    with pytest.raises(InputError, match="id is empty in data row 2"):
        load(given, "id")
    with pytest.raises(InputError, match="no column named plot; its columns are id"):
        load(given, "plot")


def test_metres_labelled_as_degrees_need_a_stated_crs(shared_data):
    path = str(shared_data / "rasterstats/featurecollection.geojson")

    with pytest.raises(InputError, match=r"cannot be longitudes.*--fields-crs"):
        load(path)
    assert epsg(load(path, crs="EPSG:9674")) == 9674


def test_the_crs_member_of_old_geojson_is_honoured():
    crs = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}

    assert epsg(load(collection(feature(shapely.Point(5e5, 6e6)), crs=crs))) == 32633


def test_bad_geometries_are_named_and_never_fatal():
    flat = shapely.Polygon([(0, 0), (1, 1), (2, 2)])
    given = [BOW_TIE, None, shapely.Polygon(), shapely.Point(math.inf, 1), flat]
    malformed = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [[[0]]]}}

    fields = load(collection(*map(feature, given), malformed, feature(shapely.Point(1, 2, 3))))

    assert (fields.geometries[0].is_valid, fields.geometries[0].area) == (True, 2)
    assert list(fields.geometries[1:]) == [None] * 5 + [shapely.Point(1, 2)]
    kinds = [problem.partition(":")[0] for problem in fields.problems.values()]
    assert kinds == ["repaired"] + ["unusable"] * 5


@pytest.mark.parametrize(
    ("given", "bounds"),
    [
        (shapely.box(179.9, 0, -179.9, 1), (179.9, 0, 180.1, 1)),
        (shapely.LineString([(-179.9, 0), (179.9, 1)]), (179.9, 0, 180.1, 1)),
        (shapely.box(-180, -90, 180, 90), (-180, -90, 180, 90)),
        (shapely.box(-180, 0, 180, 1), (-180, 0, 180, 1)),
        (shapely.box(-179, -80, 179, 80), (-179, -80, 179, 80)),
        (shapely.box(179, 0, 180, 1) | shapely.box(-180, 0, -179, 1), (-180, 0, 180, 1)),
        (shapely.box(350, 0, 351, 1), (350, 0, 351, 1)),
    ],
)
def test_only_a_small_shape_across_the_antimeridian_is_unwrapped(given, bounds):
    fields = load([given], crs="EPSG:4326")

    assert (fields.geometries[0].bounds, fields.problems) == (pytest.approx(bounds), {})


def test_curves_become_lines(tmp_path):
    path = str(tmp_path / "f.gpkg")
    pyogrio.raw.write(
        path, np.array([ARC], object), [], [], geometry_type="Unknown", crs="EPSG:3857"
    )

    assert load(path).geometries[0].length == pytest.approx(math.pi, rel=0.01)


@pytest.mark.parametrize(
    "values",
    [
        ["CIRCULARSTRING (0 0,1 1,2 0)", None, SQUARES[0].wkt],
        [ARC.hex(), None, SQUARES[0].wkb_hex],
        [ARC, None, SQUARES[0].wkb],
    ],
    ids=["wkt", "hexadecimal", "wkb"],
)
def test_curves_in_a_table_become_lines(values):
    arc, *others = load(pa.table({"geometry": values})).geometries

    assert (arc.length, others) == (pytest.approx(math.pi, rel=0.01), [None, SQUARES[0]])


def test_a_curve_inside_a_collection_is_refused_with_the_cause():
    with pytest.raises(InputError, match="a geometry collection holds a curve"):
        load(pa.table({"wkt": ["GEOMETRYCOLLECTION (CIRCULARSTRING (0 0,1 1,2 0))"]}))


def test_several_layers_are_ambiguous_unless_one_has_geometry(tmp_path):
    frame().to_file(path := str(tmp_path / "f.gpkg"), layer="north")
    pyogrio.write_dataframe(frame().drop(columns="geometry"), path, layer="notes")
    assert len(load(path)) == 2

    frame().to_file(path, layer="south")
    with pytest.raises(InputError, match=r"2 layers with geometry \(north, south\)"):
        load(path)


def test_a_damaged_file_is_refused(tmp_path):
    frame().to_file(path := tmp_path / "f.gpkg")

    with pytest.raises(InputError, match=r"cut\.gpkg: it is damaged"):
        load(saved(tmp_path / "cut.gpkg", path.read_bytes()[:2000]))


def test_a_file_cannot_make_ogr_fetch(bucket, tmp_path):
    url = f"{bucket.endpoint}/{bucket.name}/other.geojson"
    layer = f"<OGRVRTLayer name='a'><SrcDataSource>{url}</SrcDataSource></OGRVRTLayer>"
    linked = collection(feature(SQUARES[0]), crs={"type": "link", "properties": {"href": url}})
    for content in (f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>", linked, url):
        with pytest.raises(InputError):
            load(saved(tmp_path / "f.geojson", content))

    frame().to_file(gml := tmp_path / "f.gml")
    schema = f"{url}?SERVICE=WFS&amp;REQUEST=DescribeFeatureType&amp;TYPENAME=f"
    assert len(load(saved(gml, gml.read_text().replace("f.xsd", schema)))) == 2
    assert requests(bucket) == {}


def test_heavy_libraries_load_only_when_an_input_needs_them():
    code = (
        "import sys, rasterbatch.catalog.discover, rasterbatch.inputs.rectangles;"
        "print(*sys.modules)"
    )

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"pyogrio", "pyproj", "shapely", "pyarrow.dataset", "pandas"} & set(loaded)
