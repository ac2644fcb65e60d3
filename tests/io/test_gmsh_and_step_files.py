"""The shapes and the regions that are read from Gmsh and STEP files."""

import pickle
import re
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shape_files import (
    BORE_RADIUS,
    LENGTH,
    STEEL_RADIUS,
    draw_pipe_points,
    encode_pipe_step,
    encode_step,
    extract_fixture,
    extract_mesh,
    import_occ,
    write_pipe,
)

from probpde import InputError
from probpde.io.inputs.cell_splitting import split_elements
from probpde.io.inputs.shapes import read_shape
from probpde.model.geometry.meshed_shapes import SimplexMesh
from probpde.model.geometry.simplices import Simplices
from probpde.model.geometry.untangling import untangle_mesh
from probpde.numerics.simplex import get_lattice

FIRST_ORDER_FILES = ["triangle3", "tetra4", "hexahedron8"]
CURVED_FILES = ["triangle6", "quad8", "quad9", "tetra10", "hexahedron20", "hexahedron27", "step"]


def measure_regions(shape):
    return {region.label: region.simplices.compute_measures().sum() for region in shape.regions}


def read_step_text(tmp_path, text):
    (tmp_path / "part.stp").write_text(text)
    return read_shape(tmp_path / "part.stp")


@pytest.mark.parametrize("name", FIRST_ORDER_FILES + CURVED_FILES)
def test_regions_have_their_exact_measures_and_points(tmp_path, name):
    shape = pickle.loads(pickle.dumps(read_shape(write_pipe(name, tmp_path))))
    tolerance = 4e-2 if name in FIRST_ORDER_FILES else 1e-3
    length = LENGTH if shape.dimension == 3 else 1
    areas = {"steel": STEEL_RADIUS**2 - BORE_RADIUS**2, "Glass wool": 1 - STEEL_RADIUS**2, "bore": 0.8, "skin": 2}
    measures = measure_regions(shape)
    for label, area in areas.items():
        assert measures[label] == pytest.approx(np.pi * area * length, rel=tolerance)

    radii = np.linspace(0.3, 1.1, 400)
    radii = radii[np.abs(radii[:, None] - [BORE_RADIUS, STEEL_RADIUS, 1]).min(axis=1) > tolerance]
    points = draw_pipe_points(shape.dimension, radii)
    assert shape.contains(points).tolist() == ((radii > BORE_RADIUS) & (radii < 1)).tolist()
    assert shape.regions[0].evaluate_level_set(points) == pytest.approx(STEEL_RADIUS - radii, abs=2 * tolerance)

    interface = shape.regions[0].interface.facets
    points = interface.map_points(np.full((1, shape.dimension), 1 / shape.dimension))[:, 0]
    offsets = 1e-12 * shape.regions[0].evaluate_level_set_gradient(points)
    for sign in (-1, 1):
        assert shape.regions[0].evaluate_level_set(points + sign * offsets) == pytest.approx(sign * 1e-12, abs=1e-13)

    surface = shape.sample_surface(500)
    assert shape.contains(surface.points - 1e-8 * surface.normals).all()
    assert not shape.contains(surface.points + 1e-8 * surface.normals).any()
    distances, normals = shape.find_nearest_surface(surface.points + 1e-6 * surface.normals)
    assert distances == pytest.approx(1e-6, rel=1e-3)
    assert normals == pytest.approx(surface.normals, abs=1e-5)


@pytest.mark.parametrize("name", ["triangle3", "triangle6", "quad9"])
def test_cell_may_be_in_several_groups_and_unnamed_group_has_its_tag(tmp_path, name):
    measures = measure_regions(read_shape(extract_mesh(name, tmp_path)))
    assert list(measures) == ["steel", "Glass wool", "domain", "bore", "skin", "face77"]
    assert measures["domain"] == pytest.approx(measures["steel"] + measures["Glass wool"])


@given(st.permutations(range(18)))
@settings(max_examples=20, derandomize=True, deadline=None)
def test_hexahedra_split_conformingly_for_any_numbering(numbering):
    grid = np.reshape(numbering, (3, 3, 2))
    points = np.empty((18, 3))
    points[grid.ravel()] = list(np.ndindex(grid.shape))
    corners = [(0, 0), (1, 0), (1, 1), (0, 1)]
    nodes = [[grid[i + a, j + b, k] for k in (0, 1) for a, b in corners] for i, j in np.ndindex(2, 2)]
    cells = np.sort(split_elements("hexahedron", np.array(nodes), points).vertex_indices, axis=1)
    mesh = SimplexMesh(cells, Simplices(points[cells], 3))
    assert mesh.defect is None
    assert mesh.cells.compute_measures().sum() == pytest.approx(4)
    assert mesh.boundary.facets.compute_measures().sum() == pytest.approx(16)


@pytest.mark.parametrize("shift", range(4))
def test_concave_quadrilateral_is_split_at_its_reflex_corner(shift):
    points = np.roll([[0, 0], [2, 0], [0.5, 0.5], [0, 2]], shift, axis=0)
    cells = split_elements("quad", np.arange(4)[None], points).vertex_indices
    assert Simplices(points[cells], 2).compute_measures() == pytest.approx([0.5, 0.5])


def test_untangling_repairs_a_cell_with_two_edges_on_a_circle():
    vertices = np.array([[1, 0], [0.5**0.5, 0.5**0.5], [0, 1], [0, 0]])
    cells = np.array([[0, 1, 2], [0, 2, 3]])
    nodes = get_lattice(2, 2) @ vertices[cells]
    nodes[0, [1, 4]] /= np.linalg.norm(nodes[0, [1, 4]], axis=1, keepdims=True)
    mesh = SimplexMesh(cells, Simplices(nodes, 2, 2))
    repaired, parents = untangle_mesh(mesh, np.zeros(2, dtype=int))
    assert mesh.cells.compute_distortions().min() < 0.05 < repaired.cells.compute_distortions().min()
    assert repaired.defect is None
    assert sorted(parents) == [0, 0, 1, 1]
    assert repaired.cells.compute_measures().sum() == pytest.approx(mesh.cells.compute_measures().sum(), rel=1e-12)


@pytest.mark.parametrize("name", ["triangle3", "quad9", "step"])
@pytest.mark.parametrize("fraction", [0.3, 0.995])
def test_truncated_file_is_rejected_silently(tmp_path, capfd, name, fraction):
    path = write_pipe(name, tmp_path)
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    capfd.readouterr()
    with pytest.raises(InputError, match=f"{path.name}: the file is truncated"):
        read_shape(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"(?s).*", "solid part", "not a STEP file"),
        (r"#100 = [^;]*;", "", "the entity #100 is missing"),
        (r"MANIFOLD_SOLID_BREP", "NOTHING", "no solid"),
        (r"\.MILLI\.", ".FEMTO.", "unit of length"),
        (r"ADVANCED_FACE\(", "ADVANCED_FACE((", "export"),
    ],
)
def test_damaged_step_file_is_rejected_silently(tmp_path, capfd, pattern, replacement, message):
    text = re.sub(pattern, replacement, encode_pipe_step())
    capfd.readouterr()
    with pytest.raises(InputError, match=f"part.stp: .*{message}"):
        read_step_text(tmp_path, text)
    assert capfd.readouterr() == ("", "")


def test_step_file_without_ngsolve_names_the_alternatives(tmp_path, monkeypatch):
    text = encode_pipe_step() + " "
    monkeypatch.setitem(sys.modules, "netgen", None)
    with pytest.raises(InputError, match="needs NGSolve"):
        read_step_text(tmp_path, text)


INCH = """( CONVERSION_BASED_UNIT('INCH',#9001) LENGTH_UNIT() NAMED_UNIT(#9003) );
#9001 = LENGTH_MEASURE_WITH_UNIT(LENGTH_MEASURE(25.4),#9002);
#9003 = DIMENSIONAL_EXPONENTS(1.,0.,0.,0.,0.,0.,0.);
#9002 = ( LENGTH_UNIT() NAMED_UNIT(*) SI_UNIT(.MILLI.,.METRE.) )"""


@pytest.mark.parametrize(
    ("unit", "entity"), [("m", "( LENGTH_UNIT() NAMED_UNIT(*) SI_UNIT($,.METRE.) )"), ("inch", INCH)]
)
def test_step_lengths_are_the_numbers_in_the_file(tmp_path, unit, entity):
    text = encode_step(import_occ().Box((0, 0, 0), (1, 2, 3)))
    shape = read_step_text(tmp_path, re.sub(r"\( LENGTH_UNIT[^;]*", entity, text))
    assert shape.cad_model.unit == unit
    assert shape.bounds[1] == pytest.approx([1, 2, 3])
    assert list(measure_regions(shape)) == ["solid1", *(f"face{number}" for number in range(1, 7))]


def test_assembly_is_glued_and_its_instances_keep_their_names(tmp_path):
    import_occ()
    head, _, tail = extract_fixture("assembly.step", tmp_path).read_text().rpartition("ADVANCED_FACE(''")
    shape = read_step_text(tmp_path, f"{head}ADVANCED_FACE('lid'{tail}")
    measures = measure_regions(shape)
    assert [measures[label] for label in ("Brick", "solid1", "solid2", "lid")] == pytest.approx([2, 1, 1, 1])
    assert shape.regions[3].simplices.compute_bounds() == pytest.approx(np.array([[1, 0, 1], [2, 1, 1]]))
    assert shape.sample_surface(1).areas.sum() == pytest.approx(10)


@pytest.mark.parametrize(("start", "message"), [(0.5, "solids overlap"), (1 + 2e-6, "without sharing a face")])
def test_solids_that_overlap_or_almost_touch_are_rejected(tmp_path, start, message):
    occ = import_occ()
    text = encode_step(occ.Compound([occ.Box((0, 0, 0), (1, 1, 1)), occ.Box((start, 0, 0), (2, 1, 1))]))
    with pytest.raises(InputError, match=message):
        read_step_text(tmp_path, text)
