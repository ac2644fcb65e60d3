"""Reading shapes from WKT and GeoJSON files."""

import pytest

from probpde import InputError
from probpde.io.inputs.shapes import read_shape


@pytest.mark.parametrize(
    "text",
    [
        "SRID=27700;POLYGON((0 0,2 0,2 1,0 1,0 0))",
        "Polygon ((0 0, 1 0, 1 1, 0 1, 0 0))\r\n\r\nPolygon ((1 0, 2 0, 2 1, 1 1, 1 0))\r\n",
        "POLYGON (\n(0 0, 2 0,\n2 1, 0 1, 0 0)\n)\n",
    ],
)
def test_read_shape_accepts_wkt_from_databases_and_gis(tmp_path, text):
    (tmp_path / "site.wkt").write_bytes(text.encode("utf-16"))
    assert read_shape(tmp_path / "site.wkt").geometry.area == 2


@pytest.mark.parametrize(
    ("name", "text", "hint"),
    [
        ("site.shp", "", "as GeoJSON"),
        ("part.IGES", "", "as STEP"),
        ("corners.csv", "x,y\n0,0\n1,0\n0,1\n", r"polygon = \[\["),
        ("corners.txt", "0 0\n1 0\n0 1\n", "read like POLYGON"),
        ("open.wkt", "POLYGON ((0 0, 1 0, 0 1))", "repeat the first point"),
        ("open.geojson", '{"type": "Polygon", "coordinates": [[[0, 0], [1, 0], [0, 1]]]}', "repeat the first point"),
        ("arc.wkt", "CURVEPOLYGON (CIRCULARSTRING (0 0, 1 0, 0 0))", "straight segments"),
        ("arcs.wkt", "GEOMETRYCOLLECTION (POLYGON ((0 0, 1 0, 0 1, 0 0)), CIRCULARSTRING (0 0, 1 1, 2 0))", "arcs"),
        ("huge.wkt", "POLYGON ((0 0, 1e308 0, 0 1e308, 0 0))", "beyond 1e"),
    ],
)
def test_read_shape_error_includes_hint(tmp_path, name, text, hint):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}: .*{hint}"):
        read_shape(tmp_path / name)
