import itertools
import json
import pickle
import subprocess
import sys

import meshio
import numpy as np
import pytest
import shapely
import skfem
from scipy.spatial import ConvexHull

from probpde.errors import InputError
from probpde.io.inputs.shapes import read_shape
from probpde.model.geometry.polyhedra import Polyhedron
from probpde.model.geometry.shapes import Ball, Polygons, Prism, build_polygon

L_VERTICES = [[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]]
CUBE = np.array(list(itertools.product((0.0, 1.0), repeat=3)))
CUBE_FACES = ConvexHull(CUBE).simplices  # In both orientations.
UTM_OFFSET = np.array([500_000.0, 6_000_000.0, 0.0])


def build_cubes(*placements):
    """Return the polyhedron with one cube surface for each (corner, side length)."""
    vertices = np.concatenate([np.add(corner, side * CUBE) for corner, side in placements])
    return Polyhedron(vertices, np.concatenate([CUBE_FACES + 8 * index for index in range(len(placements))]))


def compute_volume(shape):
    """Return the volume from the divergence theorem."""
    quadrature = shape.sample_surface(300)
    return quadrature.areas @ np.vecdot(quadrature.points - shape.bounds[0], quadrature.normals) / shape.dimension


# Each shape with its surface area and its volume.
SHAPES = {
    "interval": (Ball([1], 2), 2, 4),
    "disc": (Ball([1, 2], 2), 4 * np.pi, 4 * np.pi),
    "sphere": (Ball([1, 2, 3], 2), 16 * np.pi, 32 * np.pi / 3),
    "L shape": (build_polygon(L_VERTICES), 8, 3),
    "clockwise with repeats": (build_polygon([L_VERTICES[0], *L_VERTICES[::-1], L_VERTICES[0]]), 8, 3),
    "large offset": (build_polygon(L_VERTICES + UTM_OFFSET[:2]), 8, 3),
    "frame and island": (Polygons(shapely.box(0, 0, 5, 5) - shapely.box(1, 1, 4, 4) | shapely.box(2, 2, 3, 3)), 36, 17),
    "cylinder": (Prism(Ball([0, 0], 1), [1], [4]), 6 * np.pi, 2 * np.pi),  # Without caps, two thirds of the volume.
    "slab": (Prism(Ball([0], 1), [0, 0], [2, 3]), 12, 4),
    "cube": (build_cubes((UTM_OFFSET, 2)), 24, 8),
    "cavity and island": (build_cubes((0, 5), (1, 3), (2, 1)), 210, 99),
}


@pytest.mark.parametrize(("shape", "area", "volume"), SHAPES.values(), ids=SHAPES)
def test_surface_quadrature_matches_measures_and_queries(shape, area, volume):
    quadrature = shape.sample_surface(500)
    shape = pickle.loads(pickle.dumps(shape))
    assert shape.dimension == 1 or 330 < len(quadrature.areas) < 750
    assert quadrature.areas.sum() == pytest.approx(area)
    assert compute_volume(shape) == pytest.approx(volume)
    for step in (-1e-6, 1e-6):
        points = quadrature.points + step * quadrature.normals
        distances, normals = shape.find_nearest_surface(points)
        assert (shape.contains(points) == (step < 0)).all()
        np.testing.assert_allclose(distances, 1e-6, atol=1e-14 + 1e-15 * np.abs(points).max())
        np.testing.assert_allclose(normals, quadrature.normals, atol=1e-12)
    no_points = np.empty((0, shape.dimension))
    assert (shape.contains(no_points).shape, shape.find_nearest_surface(no_points)[1].shape) == ((0,), no_points.shape)


@pytest.mark.parametrize(
    ("name", "exact"), [("sphere", 112 * np.pi / 3), ("L shape", 31 / 3), ("cavity and island", 5705 / 3)]
)
def test_surface_quadrature_is_exact_for_quadratic(name, exact):
    quadrature = SHAPES[name][0].sample_surface(2000)
    assert quadrature.areas @ quadrature.points[:, 0] ** 2 == pytest.approx(exact, rel=1e-12)


def test_surface_quadrature_samples_smallest_face():
    assert len(np.unique(build_polygon([[0, 0], [1, 0], [1, 1e-9], [0, 1]]).sample_surface(1).normals, axis=0)) == 4
    quadrature = build_cubes((0, 1), (2, 1e-5)).sample_surface(50)
    assert np.count_nonzero(quadrature.points[:, 0] > 1.5) == 12


def test_ball_has_normal_at_centre_and_does_not_import_shapely():
    assert np.linalg.norm(Ball([0, 0], 1).find_nearest_surface(np.zeros((1, 2)))[1]) == 1
    code = (
        "import sys; from probpde.model.geometry.shapes import Ball; "
        "Ball([0, 0], 1).sample_surface(9); exit('shapely' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("seed", range(3))
def test_voxel_polyhedron_contains_exactly_its_interior_grid_points(seed):
    filled = np.random.default_rng(seed).random((4, 4, 4)) < 0.7
    corners = np.argwhere(filled)
    # Triangles split along the same diagonal on opposite faces, so that those between two blocks cancel.
    faces = [[0, 1, 3], [0, 2, 3], [0, 1, 5], [0, 4, 5], [0, 2, 6], [0, 4, 6]]
    faces = np.concatenate([faces, 7 - np.array(faces)])
    shape = Polyhedron(
        np.concatenate([CUBE + corner for corner in corners]),
        np.concatenate([faces + 8 * index for index in range(len(corners))]),
    )
    points = np.array(list(itertools.product(np.arange(-0.5, 4.6, 0.25), repeat=3)))
    padded = np.pad(filled, 1)
    neighbour_indices = [np.floor(points + 0.9 + 0.2 * corner).astype(int) for corner in CUBE]
    is_neighbour_filled = [padded[tuple(indices.T)] for indices in neighbour_indices]
    np.testing.assert_array_equal(shape.contains(points), np.all(is_neighbour_filled, axis=0))
    assert compute_volume(shape) == pytest.approx(filled.sum())


@pytest.mark.parametrize("vertex_count", [4, 30, 1000])
def test_convex_polyhedron_matches_its_half_spaces(vertex_count):
    generator = np.random.default_rng(vertex_count)
    vertices = generator.normal(size=(vertex_count, 3))
    vertices *= [3, 1, 0.3] / np.linalg.norm(vertices, axis=1, keepdims=True)
    hull = ConvexHull(vertices)
    shape = Polyhedron(vertices, hull.simplices)
    edges = vertices[generator.choice(hull.simplices, 500)[:, :2]]
    near_surface = np.concatenate([edges[:, 0], edges.mean(axis=1)]) + 1e-9 * generator.normal(size=(1000, 3))
    points = np.concatenate([near_surface, generator.uniform(*shape.bounds, size=(1000, 3))])
    depths = -(points @ hull.equations[:, :3].T + hull.equations[:, 3]).max(axis=1)
    np.testing.assert_array_equal(shape.contains(points), depths > 0)
    errors = (shape.find_nearest_surface(points)[0] - depths)[depths > 0]
    assert np.abs(errors[depths[depths > 0] < 1e-4]).max(initial=0) < 1e-14
    assert -1e-14 < errors.min() <= errors.max() < 0.02
    assert compute_volume(shape) == pytest.approx(hull.volume)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: build_polygon([]), "at least 3"),
        (lambda: build_polygon([[0, 0], [1, 1], [0, 0]]), "at least 3"),
        (lambda: build_polygon([[0, 0], [0.1, 0.3], [0.3, 0.9]]), "zero area"),
        (lambda: build_polygon([[0, 0], [1, 1], [1, 0], [0, 1]]), r"crosses or touches itself at \(0.5, 0.5\)"),
        (lambda: build_polygon([[0, 0], [1, 1], [1, np.nan]]), "two finite numbers"),
        (lambda: Ball([0, 0], 0), "radius"),
        (lambda: Polyhedron(CUBE, CUBE_FACES[1:]), "not closed: 3 edges"),
        (lambda: build_cubes((0, 1), (0, 1)), "no volume"),
    ],
)
def test_invalid_shape_raises_input_error(build, message):
    with pytest.raises(InputError, match=message):
        build()


def build_feature(geometry):
    return {"type": "Feature", "properties": {}, "geometry": geometry and shapely.geometry.mapping(geometry)}


OVERLAPPING_GEOMETRIES = [
    shapely.box(0, 0, 2, 1),
    shapely.force_3d(shapely.box(0, 0, 1, 2), 7),
    shapely.Point(9, 9),
    None,
]
POLYGON_FILES = {
    "geometry.json": shapely.to_geojson(shapely.Polygon(L_VERTICES)),
    "feature.GeoJSON": "\ufeff" + json.dumps(build_feature(shapely.Polygon(L_VERTICES))),
    "collection.geojson": json.dumps(
        {"type": "FeatureCollection", "features": list(map(build_feature, OVERLAPPING_GEOMETRIES))}
    ),
    "polygon.wkt": shapely.Polygon(L_VERTICES).wkt + "\n",
    "collection.txt": f"GEOMETRYCOLLECTION ({shapely.MultiPolygon([shapely.Polygon(L_VERTICES)])}, POINT (9 9))",
}


@pytest.mark.parametrize("name", POLYGON_FILES)
def test_read_shape_parses_geojson_and_wkt(tmp_path, name):
    (tmp_path / name).write_text(POLYGON_FILES[name], encoding="utf-8")
    assert read_shape(tmp_path / name).geometry.equals(shapely.Polygon(L_VERTICES))


@pytest.mark.parametrize("cell_type", ["Tri1", "Tri2", "Quad1", "Quad2", "Tet1", "Tet2", "Hex1", "Hex2"])
def test_read_shape_extracts_mesh_boundary(tmp_path, cell_type):
    linear_mesh = getattr(skfem, f"Mesh{cell_type[:-1]}1")().refined(2)
    getattr(skfem, f"Mesh{cell_type}").from_mesh(linear_mesh).save_vtk(tmp_path / "unit.vtu")
    shape = read_shape(tmp_path / "unit.vtu")
    assert shape.dimension == linear_mesh.dim()
    assert (compute_volume(shape), shape.sample_surface(9).areas.sum()) == pytest.approx((1, 2 * linear_mesh.dim()))


@pytest.mark.parametrize(
    ("name", "points", "cells", "volume"),
    [
        ("text.stl", CUBE, {"triangle": CUBE_FACES}, 1),
        ("loose.obj", CUBE[CUBE_FACES].reshape(-1, 3), {"triangle": np.arange(36).reshape(-1, 3)}, 1),
        ("raised.vtk", CUBE[1::2], {"line": [[0, 3]], "quad": [[0, 1, 3, 2]]}, 1),
        ("overlapping.vtk", CUBE[1::2], {"triangle": [[0, 1, 2], [0, 1, 3]]}, 0.75),
        ("mixed.vtu", CUBE, {"wedge": [[0, 2, 4, 1, 3, 5]], "pyramid": [[2, 3, 5, 4, 6]]}, 5 / 6),
    ],
)
def test_read_shape_supports_other_mesh_formats(tmp_path, name, points, cells, volume):
    meshio.write_points_cells(tmp_path / name, points, cells)
    assert compute_volume(read_shape(tmp_path / name)) == pytest.approx(volume)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("cut.geojson", '{"type": "Poly', "not valid GeoJSON"),
        ("other.json", '{"a": 1}', "'type' is missing"),
        ("list.json", "[[0, 0]]", "not valid GeoJSON"),
        ("none.geojson", '{"type": "FeatureCollection", "features": []}', "no polygon"),
        ("blank.wkt", "", "not valid WKT"),
        ("empty.wkt", "POLYGON EMPTY", "no polygon"),
        ("line.wkt", "LINESTRING (0 0, 1 1)", "no polygon"),
        ("bow.wkt", "POLYGON ((0 0, 1 1, 1 0, 0 1, 0 0))", "crosses"),
        ("nan.wkt", "POLYGON ((0 0, 1 nan, 1 0, 0 0))", "invalid coordinate"),
        ("corrupt.vtu", "nonsense", "cannot be read as a mesh"),
        ("corrupt.msh", "nonsense", "cannot be read as a mesh"),
        ("cut.ply", "ply\nformat ascii 1.0\n", "ends within its header"),
        ("cut.off", "OFF\n# a comment\n", "ends within its header"),
        ("drawing.dwg", "nonsense", "suffix"),
        ("points.obj", "v 0 0 0\nv 1 0 0\n", "no faces"),
        ("short.obj", "v 0 0 0\nv 1 0 0\nf 1 2 3\n", "refer to points"),
        ("thin.obj", "v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3\n", "zero area"),
        ("open.obj", "v 0 0 0\nv 1 0 0\nv 0 1 1\nf 1 2 3\n", "not closed"),
        ("absent.stl", None, "check the name"),
    ],
)
def test_read_shape_raises_input_error_without_printing(tmp_path, capsys, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_shape(tmp_path / name)
    assert capsys.readouterr() == ("", "")
