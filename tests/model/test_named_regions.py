"""The solids and faces of shape files, as predicates in formulas."""

import pickle

import numpy as np
import pytest
from helpers import build_problem
from shape_files import (
    BORE_RADIUS,
    LENGTH,
    STEEL_RADIUS,
    build_pipe_problem,
    draw_pipe_points,
    extract_mesh,
    write_pipe,
)

import probpde
from probpde import InputError
from probpde.model.observations.quantities import Quantity

# Two unit squares. The nodes 7 and 8 give the second a taller side, which the first does not share.
TWO_SQUARES = """$MeshFormat\n2.2 0 8\n$EndMeshFormat
$PhysicalNames\n4\n2 1 "{0}"\n2 2 "{1}"\n1 3 "{2}"\n1 4 "{3}"\n$EndPhysicalNames
$Nodes\n8\n1 0 0 0\n2 1 0 0\n3 2 0 0\n4 0 1 0\n5 1 1 0\n6 2 1 0\n7 1 1.5 0\n8 2 1.5 0\n$EndNodes
$Elements\n4\n1 3 2 1 1 1 2 5 4\n2 3 2 2 2 2 3 {4}\n3 1 2 3 3 1 4\n4 1 2 4 4 2 5\n$EndElements
"""


def build_squares_problem(tmp_path, labels=("left", "right", "inlet", "joint"), is_conforming=True, **overrides):
    path = tmp_path / "squares.msh"
    path.write_text(TWO_SQUARES.format(*labels, "6 5" if is_conforming else "8 7"), encoding="utf-8")
    keys = {"equation": "laplace(u) = 1", "domain": {"x": [0, 2], "y": [0, 1.5]}, "outline": {"file": str(path)}}
    return build_problem(**keys | overrides)


def get_namespace(problem):
    return problem._inverse_problem.experiments[0].namespace


def integrate(problem, formula):
    namespace = get_namespace(problem)
    domain = problem._inverse_problem.domain
    quantity = Quantity(namespace.parse_scalar(formula), namespace.derivative_symbols, domain)
    return quantity.evaluate(domain.lower[None], {}, lambda functionals: np.zeros(len(functionals)), 1)[0][0]


@pytest.fixture(scope="module")
def step_problem(tmp_path_factory):
    return pickle.loads(pickle.dumps(build_pipe_problem(write_pipe("step", tmp_path_factory.mktemp("step")))))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("integral(1, over=bore)", 2 * np.pi * BORE_RADIUS * LENGTH),
        ("integral(z, over=bore or skin)", np.pi * (1 + BORE_RADIUS) * LENGTH**2),
        ("integral(1, over=bore and z > 0.2)", 2 * np.pi * BORE_RADIUS * (LENGTH - 0.2)),
        ("integral(x*normal(x), over=skin)", np.pi * LENGTH),
        ("integral(where(skin, 1, 0), over=boundary)", 2 * np.pi * LENGTH),
        ("integral(where(steel, x^2 + y^2, 0))", np.pi / 2 * (STEEL_RADIUS**4 - BORE_RADIUS**4) * LENGTH),
        ("integral(1, over=Glass_wool)", np.pi * (1 - STEEL_RADIUS**2) * LENGTH),
        ("integral(1, over=steel and z = 0)", np.pi * (STEEL_RADIUS**2 - BORE_RADIUS**2)),
    ],
)
def test_integrals_over_step_regions_match_closed_forms(step_problem, formula, expected):
    assert integrate(step_problem, formula) == pytest.approx(expected, rel=5e-4 if "z >" in formula else 1e-4)


def test_integral_over_a_face_stops_at_the_box_and_at_a_hole(tmp_path):
    domain = {"x": [0, 1], "y": [-1, 1], "z": [0, LENGTH]}
    holes = {"notch": {"polygon": [[0.8, -2], [2, -2], [2, 2], [0.8, 2]]}}
    problem = build_pipe_problem(write_pipe("step", tmp_path), domain=domain, holes=holes)
    assert integrate(problem, "integral(1, over=skin)") == pytest.approx(2 * np.arcsin(0.8) * LENGTH, rel=1e-3)


def test_sensors_on_curved_step_surfaces_are_inside(step_problem):
    domain = step_problem._inverse_problem.domain
    radii = np.repeat([BORE_RADIUS, 1], 200)
    assert domain.contains(draw_pipe_points(3, radii)).all()
    assert np.isfinite(domain.compute_normals(draw_pipe_points(3, radii))).all()
    assert not domain.contains(draw_pipe_points(3, radii + np.repeat([-2e-3, 2e-3], 200))).any()


def test_check_lists_regions_with_their_sizes(step_problem):
    text = repr(step_problem)
    assert "lengths in the STEP file of outline are in mm" in text
    assert 'Glass_wool: solid "Glass wool", volume 0.8011, x from -1 to 1, y from -1 to 1, z from 0 to 0.5' in text
    assert "face2: face, area 1.037, x from -0.7 to 0.7, y from -0.7 to 0.7, z = 0" in text
    assert "T_xx*where(steel, 20, 1)" in text


@pytest.mark.parametrize("scale", [1e-3, 0.1, 1 / 2.54, 10, 1e3])
def test_step_outline_in_another_unit_than_the_domain_is_rejected(tmp_path, scale):
    domain = {"x": [-scale, scale], "y": [-scale, scale], "z": [0, LENGTH * scale]}
    with pytest.raises(InputError, match=r"lengths in this file are in mm, and its size .* does not match \[domain\]"):
        build_pipe_problem(write_pipe("step", tmp_path), domain=domain)


def test_faces_of_a_hole_and_of_an_extruded_mesh(tmp_path):
    hole = {"pipe": {"file": str(extract_mesh("quad9", tmp_path))}}
    domain = {"x": [-2, 2], "y": [-2, 2], "z": [0, 1]}
    conditions = {"pipe_skin": "u = 1", "boundary": "u = 0"}
    problem = build_problem("laplace(u) = 0", conditions, domain, holes=hole)
    assert list(get_namespace(problem).regions) == ["pipe_bore", "pipe_skin", "pipe_face77"]
    assert integrate(problem, "integral(1, over=pipe_skin)") == pytest.approx(2 * np.pi, rel=1e-4)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (("Hot side", "Hot_side", "2nd (a)", "Wärme"), ["Hot_side_solid", "Hot_side", "face_2nd_a", "Wärme"]),
        (("u", "k", "boundary", "not"), ["u_solid", "k_solid", "boundary_face", "not_face"]),
        (("part", "u_x", "part", "?"), ["part", "u_x_solid", "part_face", "face"]),
    ],
)
def test_labels_become_names_that_clash_with_nothing(tmp_path, labels, names):
    problem = build_squares_problem(tmp_path, labels, equation="k*laplace(u) = 1", define={"k": 2})
    assert list(get_namespace(problem).regions) == names


def test_column_may_have_the_name_of_a_region(tmp_path):
    table = {"x": [0.5, 1.5, 1.6], "y": [0.5] * 3, "u": [1, 2, 3], "left": [3, 4, 0]}
    data = [{"file": table, "value": "u", "observe": "where(left, left, 2*left)*u", "where": "left > 0", "noise": 1}]
    problem = build_squares_problem(tmp_path, data=data)._inverse_problem
    predictions, _ = problem.data_blocks[0].observation.evaluate({}, lambda functionals: functionals.weights[:, 0], 0)
    assert predictions.tolist() == [3, 8]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"equation": "laplace(u) = where(inlet, 1, 0)"}, "the face 'inlet' has no volume"),
        ({"conditions": {"joint": "u = 1", "boundary": "u = 0"}}, "'joint' cannot be used, since it lies inside"),
        ({"conditions": {"inlett": "u = 1", "boundary": "u = 0"}}, "did you mean 'inlet'"),
        ({"conditions": {"inlet": "u = 1", "x = 0": "u = 0", "boundary": "u = 0"}}, "overlap"),
        ({"equation": "laplace(u) = where(left, 1, 0)", "is_conforming": False}, "without sharing a face"),
    ],
)
def test_misused_region_is_named(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        build_squares_problem(tmp_path, **overrides)


def test_mesh_that_does_not_conform_is_still_an_outline(tmp_path):
    problem = build_squares_problem(tmp_path, is_conforming=False)
    assert integrate(problem, "integral(1, over=boundary)") == pytest.approx(7)
    assert integrate(problem, "integral(1, over=inlet)") == pytest.approx(1)


def test_local_engine_finds_the_interface_of_a_solid(tmp_path):
    problem = build_squares_problem(
        tmp_path,
        equation="div(where(left, 3, 1)*grad(u)) = 0",
        conditions={"inlet": "u = 1", "x = 2": "u = 0", "boundary": "dn(u) = 0"},
        solver={"engine": "local"},
    )
    solution = probpde.solve(problem)
    assert solution.verified
    assert solution.mean([[0.5, 0.3], [1.5, 0.6]]) == pytest.approx([0.875, 0.375], abs=1e-4)
