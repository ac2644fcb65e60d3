"""Anisotropic refinement towards creases, patches and point sources."""

import numpy as np
import pytest
from helpers import SQUARE, assert_error_within_sd, build_problem
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import erfc, exp1

import probpde
from probpde.numerics.functionals import Functionals
from probpde.numerics.simplex import find_neighbours, get_lattice
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.point_location import PointLocator
from probpde.solvers.galerkin.solver import GalerkinSolver

CUBE = {**SQUARE, "z": [0, 1]}
L_SHAPE = {"polygon": [[0, 0], [1, 0], [1, 0.5], [0.5, 0.5], [0.5, 1], [0, 1]]}


def create_solver(*arguments, **keys):
    pde_system = build_problem(*arguments, **keys)._inverse_problem.systems[0]
    return GalerkinSolver.create_initial_solver(pde_system.spatial_system or pde_system, {}, for_inference=False)


@pytest.fixture(scope="module")
def cube_solver():
    return create_solver("laplace(u) = 1", "u = 0", CUBE)


@pytest.mark.parametrize(
    ("equation", "conditions", "keys", "patch_count", "crease_count"),
    [
        ("laplace(u) = 1", "u = 0", {}, 6, 12),
        ("laplace(u) = 1", "u = 0", {"outline": L_SHAPE}, 8, 18),
        ("laplace(u) = 1", {"z = 0 and (x - 0.5)^2 + (y - 0.5)^2 < 0.04": "u = 0", "boundary": "dn(u) = 0"}, {}, 7, 13),
        ("div(where(z < 0.4, 1, 5)*grad(u)) = 1", "u = 0", {}, 11, 20),
    ],
)
def test_patches_and_creases_are_those_of_the_geometry(equation, conditions, keys, patch_count, crease_count):
    features = create_solver(equation, conditions, CUBE, **keys).problem.surface_features
    assert (features.patches.shape[1], features.creases.shape[1]) == (patch_count, crease_count)


@settings(max_examples=10)
@given(seed=st.integers(0, 10_000))
def test_splits_at_any_fraction_are_conforming_and_locate_points(cube_solver, seed):
    generator = np.random.default_rng(seed)
    mesh = cube_solver.mesh
    for _ in range(3):
        shape = len(mesh), 6
        mesh = mesh.split_edges(generator.uniform(0.1, 0.9, shape) * (generator.random(shape) < 0.02))
    assert mesh.volumes.sum() == pytest.approx(6)
    assert (mesh.root_facets[find_neighbours(mesh.cells) < 0] >= 0).all()
    points = generator.random((200, 3))
    cells, barycentric = mesh.find_descendants(*cube_solver.problem.locator.locate_points(points))
    assert barycentric.min() > -1e-9
    np.testing.assert_allclose(mesh.geometry.map_points(cells, barycentric[:, None])[:, 0], points, atol=1e-12)


def test_points_in_thin_curved_cells_are_located_in_their_own_cell(cube_solver):
    def map_to_shell(points):
        x, y, z = np.moveaxis(points, -1, 0)
        return np.stack([x, y, 0.003 * z + 0.6 * (x - 0.5) ** 2 + 0.4 * (y - 0.5) ** 2 + 0.3 * x**3], axis=-1)

    base = cube_solver.mesh.base
    nodes = map_to_shell(get_lattice(3, 3) @ base.corners)
    shell = BaseMesh(base.cells, map_to_shell(base.corners), np.arange(len(base)), nodes, geometry_order=3)
    generator = np.random.default_rng(0)
    expected_cells = generator.integers(len(shell), size=500)
    points = shell.map_points(expected_cells, generator.dirichlet(np.ones(4), (500, 1)))[:, 0]
    cells, _ = PointLocator(shell, np.zeros(len(shell), dtype=int)).locate_points(points)
    np.testing.assert_array_equal(cells, expected_cells)


def test_re_entrant_edge_with_mixed_conditions_is_resolved_by_layers():
    """The solution is like r^(1/3)."""
    angle = "atan2((y - 0.5)*cos(5*pi/4) - (x - 0.5)*sin(5*pi/4), (x - 0.5)*cos(5*pi/4) + (y - 0.5)*sin(5*pi/4))"
    problem = build_problem(
        "laplace(u) = 0",
        {"y = 0.5 and x > 0.5": "dn(u) = 0", "z = 0": "dn(u) = 0", "z = 1": "dn(u) = 0", "boundary": "u = exact"},
        CUBE,
        outline=L_SHAPE,
        define={"exact": f"((x - 0.5)^2 + (y - 0.5)^2)^(1/6)*sin(({angle} + 3*pi/4)/3)"},
        solver={"tolerance": 0.01},
    )
    solution = probpde.solve(problem)
    points = np.random.default_rng(0).random((400, 3))
    points = points[points[:, :2].min(axis=1) < 0.5]
    offsets = (points[:, 0] - 0.5) + 1j * (points[:, 1] - 0.5)
    expected = np.abs(offsets) ** (1 / 3) * np.sin((np.angle(offsets / np.exp(1.25j * np.pi)) + 0.75 * np.pi) / 3)
    assert_error_within_sd(solution, points, expected, tolerance=0.01)
    assert int(solution._branch_solution.solver.description["unknowns"]) < 8000


def test_sd_covers_the_error_beside_a_well():
    domain = {"x": [0, 1000], "y": [0, 1000], "t": [0, 1]}
    problem = build_problem(
        "u_t = 1e4*laplace(u) + delta(x - 480, y - 510)", {"t = 0": "u = 0", "boundary": "u = 0"}, domain
    )
    radii = np.geomspace(0.05, 200, 30)
    points = np.column_stack([480 + 0.6 * radii, 510 + 0.8 * radii, np.full(30, 0.8)])
    solution = probpde.solve(problem)
    assert solution.engine == "galerkin"
    assert_error_within_sd(solution, points, exp1(radii**2 / (4e4 * 0.8)) / (4e4 * np.pi))


def test_cells_follow_the_singularity_of_a_point_source_in_three_dimensions():
    conditions = {"t = 0": "u = 0", "boundary": "u = 0"}
    equation = "u_t = laplace(u) + delta(x - 0.45, y - 0.5, z - 0.55)"
    solver = create_solver(equation, conditions, {**CUBE, "t": [0, 0.005]}, solver={"tolerance": 0.05})
    radii = np.geomspace(1e-4, 0.005, 12)
    points = np.array([0.45, 0.5, 0.55, 0.005]) + np.outer(radii, [0.48, 0.6, 0.64, 0])
    means = solver.solve({}).evaluate_mean(Functionals.from_points(points, 0))
    np.testing.assert_allclose(means, erfc(radii / np.sqrt(0.02)) / (4 * np.pi * radii), rtol=0.05)
    assert len(solver.mesh) < 4000
