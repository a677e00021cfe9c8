"""KML as a table with one row per placemark.

OGR is not used: it parses the file again for each folder, and cuts integers off at 32 bits.
"""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any
from xml.etree.ElementTree import Element

from rasterbatch.inputs import columns, tables
from rasterbatch.inputs.geojson import from_geojson
from rasterbatch.inputs.layers import choose_layer, refuse_layer
from rasterbatch.inputs.markup import parse_xml, text_of

# The columns have the names that OGR, and therefore QGIS and GeoPandas, give them.
_COLUMNS = {
    "Name": "name",
    "description": "description",
    "timestamp": "TimeStamp/when",
    "begin": "TimeSpan/begin",
    "end": "TimeSpan/end",
}
_SHAPES = ("Point", "LineString", "LinearRing", "Track", "Polygon")
_SPACED_COMMA = re.compile(r" ?, ?")

Geometry = dict[str, Any]
"""A geometry in the form of GeoJSON."""


def read_kml(data: bytes, layer: str | None) -> tables.Table:
    """Return the placemarks of all folders, or those in and below the folders named `layer`."""
    root = parse_xml(data)
    for element in root.iter():
        element.tag = element.tag.rpartition(":")[2]
    features = [
        {"id": mark.get("id"), "properties": _properties(mark), "geometry": _geometry(mark)}
        for mark in _placemarks(root, layer)
    ]
    not_text = {
        field.get("name", "")
        for field in root.iter("SimpleField")
        if not field.get("type", "string").endswith("string")
    }
    table = from_geojson([features])
    declared = not_text.intersection(table.arrow.column_names)
    return replace(table, untyped=[name for name in declared if columns.is_text(table.arrow[name])])


def _placemarks(root: Element, layer: str | None) -> list[Element]:
    """Return the wanted placemarks in the order of the file."""
    if layer is None:
        return list(root.iter("Placemark"))
    folders: dict[str, list[Element]] = {}
    for element in root.iter():
        if element.tag in ("Document", "Folder") and (name := text_of(element.find("name"))):
            folders.setdefault(name, []).append(element)
    if not folders:
        refuse_layer(layer)
    chosen = folders[choose_layer(list(folders), layer)]
    # A folder may lie inside another of the same name, and its placemarks count once.
    return list(dict.fromkeys(mark for folder in chosen for mark in folder.iter("Placemark")))


def _properties(placemark: Element) -> dict[str, str | None]:
    properties = {name: text_of(placemark.find(path)) for name, path in _COLUMNS.items()}
    for item in placemark.iterfind("ExtendedData//*[@name]"):
        properties[item.attrib["name"]] = text_of(item.find("value") if len(item) else item)
    return properties


def _geometry(placemark: Element) -> Geometry | None:
    """Return a placemark's shapes as one geometry; None where any of them is malformed."""
    with suppress(ValueError, IndexError):
        parts = [_shape(element) for element in _shape_elements(placemark)]
        kind = parts[0]["type"]
        if len(parts) == 1:
            return parts[0]
        if all(part["type"] == kind for part in parts):
            return {"type": f"Multi{kind}", "coordinates": [part["coordinates"] for part in parts]}
        return {"type": "GeometryCollection", "geometries": parts}
    return None


def _shape_elements(placemark: Element) -> list[Element]:
    rings = set(placemark.iterfind(".//Polygon//LinearRing"))
    return [each for each in placemark.iter() if each.tag in _SHAPES and each not in rings]


def _shape(element: Element) -> Geometry:
    if element.tag == "Point":
        return {"type": "Point", "coordinates": _points(element)[0]}
    if element.tag == "Polygon":
        outer = element.findall("outerBoundaryIs/LinearRing")[0]
        rings = [outer, *element.iterfind("innerBoundaryIs/LinearRing")]
        return {"type": "Polygon", "coordinates": [_points(ring) for ring in rings]}
    return {"type": "LineString", "coordinates": _points(element)}


def _points(element: Element) -> list[tuple[float, float]]:
    """Return longitudes and latitudes, without altitudes."""
    if element.tag == "Track":
        points = [(point.text or "").split() for point in element.iterfind("coord")]
    else:
        # KML forbids spaces around commas, but Google Earth accepts them.
        text = _SPACED_COMMA.sub(",", " ".join(element.findtext("coordinates", "").split()))
        points = [point.split(",") for point in text.split()]
    return [(float(point[0]), float(point[1])) for point in points]
