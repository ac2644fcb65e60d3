"""Base meshes, compared with the exact measures of their domains, materials and boundary patches."""

import pickle

import numpy as np
import pytest
import scipy.spatial
from helpers import LINE, SQUARE
from hypothesis import given, settings
from hypothesis import strategies as st

import probpde
from probpde.errors import SolveError
from probpde.numerics.simplex import find_neighbours
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.meshing.boundary import embed_facet_points
from probpde.solvers.galerkin.meshing.generation import generate_mesh, get_unmeshable_reason
from probpde.solvers.galerkin.meshing.labelling import label_mesh, sample_cells
from probpde.solvers.galerkin.meshing.partition import Partition
from probpde.solvers.galerkin.meshing.quality import compute_volumes

CUBE = {**SQUARE, "z": [0, 1]}
PERIODIC = {"range": [0, 1], "periodic": True}
PI = np.pi
UNIT_BALL = 4 / 3 * PI
L_SHAPE = {"polygon": [[0, 0], [1, 0], [1, 0.5], [0.5, 0.5], [0.5, 1], [0, 1]]}


def describe_ball(radius, *centre):
    return {"ball": {"centre": list(centre), "radius": radius}}


def format_ball(radius, *centre):
    """Return the predicate of a disc or a ball, or of a cylinder along the axis whose `centre` is None."""
    squares = [f"({name} - {value})^2" for name, value in zip("xyz", centre, strict=False) if value is not None]
    return f"({' + '.join(squares)} < {radius}^2)"


def build_system(domain, material=None, conditions=None, **options):
    """Return a system whose conductivity is 2 where the predicate `material` holds."""
    equation = f"div(where({material}, 2, 1)*grad(u)) = 1" if material else "laplace(u) = 1"
    conditions = {**(conditions or {}), "boundary": "u = 0"}
    problem = probpde.Problem(fields=["u"], equations=equation, domain=domain, conditions=conditions, **options)
    return problem._inverse_problem.systems[0]


def mesh_system(system, **values):
    return generate_mesh(system, values, np.ones(system.domain.dimension))


def compute_material_volume(system, mesh, **values):
    """Return the volume of the cells at whose centres the conductivity is 2."""
    centres = sample_cells(mesh)[:, 0]
    jacobian, _ = system.equations[0].evaluate_with_jacobian(centres, values)
    return compute_volumes(mesh)[jacobian.weights.max(axis=1) == 2].sum()


def assert_conforming(mesh, domain):
    """Assert that neighbours map their common facet to the same points, up to a period."""
    neighbours = find_neighbours(mesh.cells)
    cells, facets = np.nonzero(neighbours >= 0)
    others = neighbours[cells, facets]
    other_facets = (neighbours[others] == cells[:, None]).argmax(axis=1)
    facet_points = np.random.default_rng(0).dirichlet(np.ones(mesh.dimension), 3)
    differences = mesh.map_points(cells, embed_facet_points(facets, facet_points))
    differences -= mesh.map_points(others, embed_facet_points(other_facets, facet_points))
    differences /= domain.widths
    assert np.abs(differences - np.round(differences) * domain.periodic).max() < 1e-9


def write_hull(path, points):
    facets = [
        "facet normal 0 0 0\nouter loop\n"
        + "".join(f"vertex {x!r} {y!r} {z!r}\n" for x, y, z in points[simplex].tolist())
        + "endloop\nendfacet\n"
        for simplex in scipy.spatial.ConvexHull(points).simplices
    ]
    path.write_text(f"solid hull\n{''.join(facets)}endsolid hull\n")
    return {"file": str(path)}


def draw_sphere_points(count):
    directions = np.random.default_rng(0).normal(size=(count, 3))
    return 0.5 + 0.4 * directions / np.linalg.norm(directions, axis=1, keepdims=True)


TANGENT_HOLES = {"first": describe_ball(0.2, 0.2, 0.5), "second": describe_ball(0.1, 0.5, 0.5)}
# name: (domain, shapes, volume, largest cell count)
SHAPES = {
    "plate": ({"x": [0, 100], "y": [0, 100], "z": [0, 0.01]}, {}, 100, 200),
    "logarithmic": ({"x": {"range": [0.1, 1e4], "scale": "log"}, "y": [0, 40]}, {}, 399_996, 40),
    "rectilinear": (SQUARE, {"outline": L_SHAPE}, 0.75, 40),
    "sliver": (SQUARE, {"outline": {"polygon": [[0, 0], [1, 1], [0.999, 1]]}}, 5e-4, 40),
    "tangent holes": (SQUARE, {"holes": TANGENT_HOLES}, 1 - 0.05 * PI, 100),
    "small hole": (SQUARE, {"holes": {"well": describe_ball(1e-3, 0.4, 0.5)}}, 1 - 1e-6 * PI, 200),
    "map coordinates": (
        {"x": [5e6, 5e6 + 100], "y": [4e5, 4e5 + 80]},
        {"holes": {"well": describe_ball(20, 5e6 + 100, 4e5)}},
        8000 - 100 * PI,
        60,
    ),
    "rod": ({**SQUARE, "z": [0, 200]}, {"outline": describe_ball(0.5, 0.5, 0.5)}, 50 * PI, 700),
    "ball": (CUBE, {"outline": describe_ball(0.5, 0.5, 0.5, 0.5)}, PI / 6, 200),
    "microscopic cavity": (
        {name: [0, 1e-6] for name in "xyz"},
        {"holes": {"cavity": describe_ball(2e-7, 4e-7, 5e-7, 5e-7)}},
        1e-18 * (1 - 0.008 * UNIT_BALL),
        500,
    ),
}


@pytest.mark.parametrize(("domain", "shapes", "volume", "max_cell_count"), SHAPES.values(), ids=SHAPES)
def test_mesh_fills_domain_with_few_cells(domain, shapes, volume, max_cell_count, capfd):
    system = build_system(domain, **shapes)
    meshed = mesh_system(system)
    assert compute_volumes(meshed.mesh).sum() == pytest.approx(volume, rel=5e-5, abs=0)
    assert len(meshed.mesh) <= max_cell_count
    assert meshed.geometry_error < 1e-4
    assert meshed.move_mesh is None
    assert_conforming(meshed.mesh, system.domain)
    assert capfd.readouterr() == ("", "")


# name: (domain, predicate, its volume, largest cell count)
MATERIALS = {
    "laminate": (LINE, "sin(8*pi*x) > 0", 0.5, 8),
    "nearly coincident planes": (SQUARE, "x < 1/3 or (x < 0.333333333 and y < 0.5)", 1 / 3, 32),
    "oblique film": (SQUARE, "abs(y - 0.3 - 0.31*x) < 1e-4", 2e-4, 60),
    "coating": (SQUARE, "abs(sqrt((x - 0.5)^2 + (y - 0.5)^2) - 0.3) < 1e-4", 1.2e-4 * PI, 80),
    "rounded rectangle": (
        SQUARE,
        "max(abs(x - 0.5) - 0.2, 0)^2 + max(abs(y - 0.5) - 0.1, 0)^2 < 0.01",
        0.2 + 0.01 * PI,
        80,
    ),
    "rotated ellipse": (SQUARE, "((x + y - 1)/0.6)^2 + ((x - y)/0.05)^2 < 1", 0.015 * PI, 150),
    "sector": (SQUARE, "abs(atan2(y - 0.5, x - 0.5)) < pi/4", 0.25, 50),
    "disc at a periodic face": ({"x": PERIODIC, "y": [0, 1]}, format_ball(0.3, 0, 0.5), 0.045 * PI, 60),
    "periodic wave": ({"x": PERIODIC, "y": [0, 1]}, "y < 0.3 + 0.1*sin(2*pi*x + 1)", 0.3, 150),
    "wavy film": (SQUARE, "abs(y - 0.4 - 0.1*sin(2*pi*x)) < 0.002", 0.004, 200),
    "speck": (SQUARE, "(x - 0.43)^4 + (y - 0.57)^4 < 0.003^4", 3.708149 * 0.003**2, 600),
    "blind cylinder": (CUBE, f"{format_ball(0.2, None, 0.5, 0.4)} and x < 0.7", 0.028 * PI, 400),
    "dipping layer": (CUBE, "abs(z - 0.3 - 0.1*x - 0.2*y) < 0.001", 0.002, 600),
    "hemisphere and box": (
        CUBE,
        f"{format_ball(0.3, 0.6, 0.6, 1)} or max(abs(x - 0.3), abs(y - 0.3), abs(z - 0.3)) < 0.1",
        0.0135 * UNIT_BALL + 0.008,
        500,
    ),
    "sphere that touches a face": (CUBE, format_ball(0.2, 0.5, 0.5, 0.2), 0.008 * UNIT_BALL, 600),
    "periodic sphere": ({**CUBE, "x": PERIODIC}, format_ball(0.3, 0.5, 0.5, 0.5), 0.027 * UNIT_BALL, 700),
    "dome": (CUBE, "z < 0.6 - (x - 0.5)^2 - (y - 0.5)^2", 0.6 - 1 / 6, 600),
}


@pytest.mark.parametrize(("domain", "material", "volume", "max_cell_count"), MATERIALS.values(), ids=MATERIALS)
def test_mesh_follows_interfaces(domain, material, volume, max_cell_count):
    system = build_system(domain, material)
    meshed = mesh_system(system)
    assert compute_material_volume(system, meshed.mesh) == pytest.approx(volume, rel=1e-4)
    assert compute_volumes(meshed.mesh).sum() == pytest.approx(1, rel=1e-5)
    assert len(meshed.mesh) <= max_cell_count
    assert_conforming(meshed.mesh, system.domain)
    # A periodic face is not a boundary.
    assert not meshed.boundary.normals[:, list(system.domain.periodic)].any()
    assert meshed.boundary.areas.sum() == pytest.approx(2 * system.domain.periodic.count(False), rel=0.02)


def test_mesh_follows_kinks_of_table():
    tables = {
        "depth": {"file": {"x": [0, 0.3, 0.5, 1], "depth": [0.2, 0.6, 0.3, 0.4]}, "argument": "x", "value": "depth"}
    }
    system = build_system(SQUARE, "y < depth(x)", tables=tables)
    mesh = mesh_system(system).mesh
    assert compute_material_volume(system, mesh) == pytest.approx(0.12 + 0.09 + 0.175, rel=1e-12)
    assert not len(mesh.curved_cells)


# Multiples of 0.1 make the discs touch each other and the box.
DISCS = st.tuples(st.integers(1, 3), st.integers(0, 10), st.integers(0, 10)).map(lambda disc: np.array(disc) / 10)


@settings(max_examples=15)
@given(st.lists(DISCS, min_size=1, max_size=3))
def test_union_of_random_discs_has_exact_area(discs):
    import shapely

    system = build_system(SQUARE, " or ".join(format_ball(*disc) for disc in discs))
    union = shapely.union_all([shapely.Point(disc[1:]).buffer(disc[0], quad_segs=512) for disc in discs])
    expected = union.intersection(shapely.box(0, 0, 1, 1)).area
    assert compute_material_volume(system, mesh_system(system).mesh) == pytest.approx(expected, rel=1e-5)


DISC = {"outline": describe_ball(0.5, 0.5, 0.5)}
# name: (domain, shapes, selector, its measure)
PATCHES = {
    "heater": (CUBE, {}, "z = 1 and abs(x - 0.3) < 0.1 and y < 0.7", 0.14),
    "narrow strip": (SQUARE, {}, "y = 0 and abs(x - 0.3) < 1e-5", 2e-5),
    "by normal": (SQUARE, DISC, "normal(x) > 0.3", np.arccos(0.3)),
    "electrode": (CUBE, DISC, "x > 0.95 and abs(z - 0.5) < 0.1", 0.2 * np.arccos(0.9)),
    "two faces": (CUBE, {}, "(z = 1 and x + y < 0.5) or (x = 0 and y + z < 0.6)", 0.305),
    "outline in the box": (SQUARE, {"outline": L_SHAPE}, "outline", 4),
}


@pytest.mark.parametrize(("domain", "shapes", "selector", "measure"), PATCHES.values(), ids=PATCHES)
def test_facets_follow_conditions(domain, shapes, selector, measure):
    system = build_system(domain, conditions={selector: "u = 1"}, **shapes)
    boundary = mesh_system(system).boundary
    is_selected = system.conditions.find_condition_indices(boundary) == 0
    assert boundary.areas[is_selected].sum() == pytest.approx(measure, rel=1e-5)


def test_grid_has_only_planes_that_matter():
    system = build_system(SQUARE, "x > 2 and y < 0.77", {"y = 0": "u = where(x < 0.6, 1, 2)"})
    corners = mesh_system(system).mesh.corners
    assert np.isclose(corners[..., 0], 0.6).any()
    assert not np.isclose(corners[..., 1], 0.77).any()


def test_grid_follows_limits_of_integrals():
    problem = probpde.Problem(
        fields=["u"],
        scalars=["q"],
        equations=["laplace(u) = 1", "q = integral(u_y(y=0), x, 0.13, 0.37)"],
        domain=SQUARE,
        conditions={"boundary": "u = 0"},
        predict={"mass": {"observe": "integral(where(y > 0.71, u, 0))"}},
    )
    corners = mesh_system(problem._inverse_problem.systems[0]).mesh.corners
    for axis, position in [(0, 0.13), (0, 0.37), (1, 0.71)]:
        assert np.isclose(corners[..., axis], position).any()


def test_cells_follow_axis_scales():
    mesh = generate_mesh(build_system(SQUARE), {}, np.array([4.0, 1.0])).mesh
    np.testing.assert_allclose(np.ptp(mesh.corners, axis=1), np.tile([0.5, 0.125], (32, 1)))


def test_polyhedron_is_meshed_exactly(tmp_path):
    points = draw_sphere_points(12)
    mesh = mesh_system(build_system(CUBE, holes={"cavity": write_hull(tmp_path / "hull.stl", points)})).mesh
    assert compute_volumes(mesh).sum() == pytest.approx(1 - scipy.spatial.ConvexHull(points).volume, rel=1e-12)


def test_finely_faceted_polyhedron_is_refused(tmp_path):
    system = build_system(CUBE, outline=write_hull(tmp_path / "hull.stl", draw_sphere_points(800)))
    assert "1596 triangles is too costly" in get_unmeshable_reason(system)
    with pytest.raises(SolveError, match="too costly"):
        mesh_system(system)


def test_singular_surface_is_refused():
    with pytest.raises(SolveError, match=r"cannot follow the surface .* near x = 0\.43"):
        mesh_system(build_system(SQUARE, "(x - 0.43)^2 > (y - 0.57)^2 + (x - 0.43)^3"))


def test_netgen_mesh_is_independent_of_earlier_ones():
    system = build_system(CUBE, format_ball(0.3, 0.5, 0.5, 1))
    first = mesh_system(system).mesh
    mesh_system(build_system(CUBE, "z < 0.3 + 0.1*x + 0.2*y"))
    np.testing.assert_array_equal(mesh_system(system).mesh.curved_nodes, first.curved_nodes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"material": "x < 0.3"}, "does not follow a material interface"),
        ({"material": format_ball(1e-3, 0.31, 0.12)}, "misses a material interface"),
        ({"material": "abs(x - 0.31) < 1e-5"}, "misses a material interface"),
        ({"conditions": {"y = 0 and x < 0.3": "u = 1"}}, "does not follow the edge of a boundary condition"),
        ({"conditions": {"y = 0 and abs(x - 0.3) < 1e-4": "u = 1"}}, "misses the part of the boundary"),
        ({"holes": {"well": describe_ball(1e-3, 0.31, 0.12)}}, "misses a hole"),
        ({"outline": L_SHAPE}, "extends outside the domain|has a gap"),
    ],
)
def test_labelling_rejects_mesh_of_other_geometry(options, message):
    grid = mesh_system(build_system(SQUARE)).mesh
    with pytest.raises(SolveError, match=message):
        label_mesh(grid, Partition(build_system(SQUARE, **options), {}))


def test_labelling_rejects_folded_mesh():
    vertices = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [1.5, 0.5]])
    mesh = BaseMesh.from_vertices(vertices, np.array([[0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]]))
    with pytest.raises(SolveError, match="inverted"):
        label_mesh(mesh, Partition(build_system(SQUARE), {}))


# name: (domain, shapes, predicate, its volume as a function of `a`, another value of `a`)
MOTIONS = {
    "layer": (CUBE, DISC, "z < a", lambda a: a * PI / 4, 0.85),
    "rectangle": (SQUARE, {}, "abs(x - a) < 0.1 and abs(y - 0.5) < 0.2", lambda a: 0.08, 0.7),
    "half-disc": (SQUARE, {}, "x^2 + (y - a)^2 < 0.04", lambda a: 0.02 * PI, 0.55),
    "coating": (SQUARE, {}, "abs(sqrt((x - 0.5)^2 + (y - 0.5)^2) - a/2) < 1e-3", lambda a: 2e-3 * PI * a, 0.6),
    "wave": (SQUARE, {}, "y < 0.5 + a/4*sin(pi*x)", lambda a: 0.5 + a / (2 * PI), 0.7),
    "sphere": (CUBE, {}, "(x - a)^2 + (y - 0.5)^2 + (z - 0.5)^2 < (a/2)^2", lambda a: UNIT_BALL * a**3 / 8, 0.43),
}


@pytest.mark.parametrize(("domain", "shapes", "material", "get_volume", "value"), MOTIONS.values(), ids=MOTIONS)
def test_mesh_moves_smoothly_with_interface(domain, shapes, material, get_volume, value):
    system = build_system(domain, material, parameters={"a": "Uniform(0, 1)"}, **shapes)
    meshed = mesh_system(system, a=0.4)
    move_mesh = pickle.loads(pickle.dumps(meshed.move_mesh))
    np.testing.assert_allclose(move_mesh({"a": 0.4}).corners, meshed.mesh.corners, atol=1e-8)

    before, moved, after = (move_mesh({"a": value + step}) for step in (-1e-4, 0, 1e-4))
    assert np.array_equal(moved.cells, meshed.mesh.cells)
    assert compute_material_volume(system, moved, a=value) == pytest.approx(get_volume(value), rel=1e-4)
    assert compute_volumes(moved).sum() == pytest.approx(compute_volumes(meshed.mesh).sum(), rel=1e-6)
    assert np.abs(sample_cells(before) - 2 * sample_cells(moved) + sample_cells(after)).max() < 1e-6
    assert_conforming(moved, system.domain)
    with pytest.raises(SolveError, match=r"cannot follow the interfaces to a = 9\.5"):
        move_mesh({"a": 9.5})


def test_interface_that_enters_domain_stops_motion():
    system = build_system(SQUARE, "x < a", parameters={"a": "Uniform(-1, 1)"})
    move_mesh = mesh_system(system, a=-0.5).move_mesh
    assert len(move_mesh({"a": -0.1})) == 32
    with pytest.raises(SolveError, match="an interface would cross a cell"):
        move_mesh({"a": 1e-5})


def test_mesh_moves_with_jump_in_boundary_data():
    conditions = {"y = 1": "u = where(x < a, 1, 0)"}
    system = build_system(SQUARE, conditions=conditions, parameters={"a": "Uniform(0, 1)"})
    corners = mesh_system(system, a=0.4).move_mesh({"a": 0.567}).corners
    assert np.isclose(corners, [0.567, 1]).all(axis=2).any()
