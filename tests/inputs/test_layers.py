"""Fields files with several layers or folders, and files that are taken for something else."""

import io
import zipfile

import geopandas
import pytest
import shapely

import rasterbatch
from rasterbatch.inputs.fields import load_fields
from rasterbatch_workers.core.errors import InputError
from tests.inputs.loading import saved, with_store

SQUARE = shapely.box(5, 52, 6, 53)
HOLED = SQUARE - shapely.box(5.2, 52.2, 5.4, 52.4)


def load(location, layer=None, id_column="name"):
    return with_store(load_fields, location, id_column=id_column, crs=None, layer=layer)


def names(location, layer=None):
    return load(location, layer).ids.to_pylist()


def frame(name, shape=SQUARE):
    return geopandas.GeoDataFrame({"name": [name]}, geometry=[shape], crs=4326)


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def placemark(name, data=""):
    point = "<Point><coordinates> 5, 52,0 </coordinates></Point>"
    return f"<Placemark><name>{name}</name><ExtendedData>{data}</ExtendedData>{point}</Placemark>"


def folder(name, *content):
    return f"<Folder><name>{name}</name>{''.join(content)}</Folder>"


KML = (
    '<kml xmlns="http://www.opengis.net/kml/2.2"><Document xsi:schemaLocation="undeclared">'
    + folder("north", placemark("a"), folder("hill", placemark("b")))
    + folder("south", placemark("c", '<Data name="plot"><value>1.10</value></Data>'))
    + placemark("d")
    + "</Document></kml>"
)


@pytest.mark.parametrize("content", [KML, zipped({"doc.kml": KML})], ids=["kml", "kmz"])
def test_the_folders_of_kml_are_read_together_unless_one_is_named(tmp_path, content):
    path = saved(tmp_path / "f", content)

    assert names(path) == ["a", "b", "c", "d"]
    assert list(load(path).geometries) == [shapely.Point(5, 52)] * 4
    assert load(path).attributes["plot"].to_pylist() == [None, None, "1.10", None]
    assert names(path, "north") == ["a", "b"]
    with pytest.raises(InputError, match="give --layer one of north, hill, south"):
        load(path, "east")


def test_kml_gives_the_shapes_and_numbers_that_were_written(tmp_path):
    line = shapely.LineString([(1, 2), (3, 4)])
    shapes = [HOLED, HOLED | shapely.box(7, 52, 8, 53), line, SQUARE | line]
    given = geopandas.GeoDataFrame({"area": [1.5, 2, 3, 4]}, geometry=shapes, crs=4326)
    given.to_file(path := str(tmp_path / "f.kml"), driver="KML")

    fields = load(path, id_column=None)

    assert shapely.equals(fields.geometries, shapes).all()
    assert fields.attributes["area"].to_pylist() == [1.5, 2, 3, 4]


def test_a_layer_is_chosen_by_name_in_a_job_file(tmp_path):
    for name in ("north", "south"):
        frame(name).to_file(path := str(tmp_path / "f.gpkg"), layer=name)
    job = rasterbatch.load_job(saved(tmp_path / "j.toml", 'fields = "f.gpkg"\nlayer = "east"'))

    assert names(path, "South") == ["south"]
    with pytest.raises(InputError, match=r"\(north, south\); choose one with --layer"):
        load(path)
    with pytest.raises(InputError, match="no layer named 'east'; give --layer one of north, south"):
        rasterbatch.plan(tmp_path, **job)


def test_no_layer_of_gml_is_silently_left_out(tmp_path):
    point = "<gml:Point><gml:coordinates>5,52</gml:coordinates></gml:Point>"
    members = "".join(
        f"<gml:featureMember><{name}><name>{name}</name><at>{point}</at></{name}></gml:featureMember>"
        for name in ("north", "south")
    )
    text = (
        f'<FeatureCollection xmlns:gml="http://www.opengis.net/gml">{members}</FeatureCollection>'
    )
    path = saved(tmp_path / "f.gml", text)

    assert names(path, "south") == ["south"]
    with pytest.raises(InputError, match="choose one with --layer"):
        load(path)


def test_each_shapefile_of_a_zip_archive_is_a_layer(tmp_path):
    for name in ("North", "south"):
        frame(name).to_file(tmp_path / f"{name}.shp")
    files = {f"farm/{file.name}": file.read_bytes() for file in tmp_path.iterdir()}
    path = saved(tmp_path / "f.zip", zipped(files))

    assert names(path, "North") == names(str(tmp_path / "North.shp"), "North") == ["North"]
    with pytest.raises(InputError, match=r"\(North, south\); choose one with --layer"):
        load(path)


def test_the_vertices_of_a_gpx_track_are_no_second_layer(tmp_path):
    track = shapely.MultiLineString([[(5, 52), (6, 53)]])
    frame("walk", track).to_file(path := str(tmp_path / "f.gpx"))

    assert list(load(path).geometries) == [track]
    assert len(load(path, "track_points", None)) == 2


def test_the_geo_column_of_earth_engine_is_geojson_in_degrees(tmp_path):
    cell = shapely.to_geojson(HOLED).replace('"', '""')
    path = saved(tmp_path / "f.csv", f'system:index,name,.geo\n00000,a,"{cell}"\n00001,b,\n')

    fields = load(path, id_column="system:index")

    assert (fields.ids.to_pylist(), list(fields.geometries)) == (["00000", "00001"], [HOLED, None])
    assert "WGS 84" in fields.crs
    with pytest.raises(InputError, match="leave out --layer"):
        load(path, "north")


@pytest.mark.parametrize("option", ["fields", "windows", "manifest"])
@pytest.mark.parametrize(
    "content",
    [zipped({"xl/workbook.xml": ""}), zipped({"content.xml": ""}), b"\xd0\xcf\x11\xe0\xa1\xb1"],
    ids=["xlsx", "ods", "xls"],
)
def test_a_spreadsheet_is_refused_as_one(tmp_path, option, content):
    with pytest.raises(InputError, match=r"it is a spreadsheet.*save the sheet as CSV"):
        rasterbatch.plan(tmp_path, **{option: saved(tmp_path / "sheet", content)})


@pytest.mark.parametrize("name", ["item.json", "list.TXT", "items.ndjson.gz", "m.parquet"])
def test_a_manifest_given_as_source_is_pointed_to_its_option(tmp_path, name):
    with pytest.raises(InputError, match="give a file that names rasters as --manifest"):
        rasterbatch.plan(saved(tmp_path / name, {"type": "Feature"}))
