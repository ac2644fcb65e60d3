"""Bisection of meshes, point location, and the polynomial spaces on them."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import Delaunay

from probpde.numerics.simplex import find_neighbours, get_lattice
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.mesh import Mesh
from probpde.solvers.galerkin.point_location import PointLocator
from probpde.solvers.galerkin.space import Space, get_gauss_rule


def build_unit_cube_mesh(dimension, generator, interior_count=5):
    corners = list(itertools.product([0.0, 1.0], repeat=dimension))
    vertices = np.vstack([corners, generator.uniform(0.1, 0.9, (interior_count, dimension))])
    if dimension == 1:
        return BaseMesh.from_vertices(vertices, np.lib.stride_tricks.sliding_window_view(np.argsort(vertices[:, 0]), 2))
    return BaseMesh.from_vertices(vertices, Delaunay(vertices).simplices)


def bend_points(points):
    """A quadratic map, which curved cells of order 2 represent exactly."""
    return points + 0.15 * np.roll(points, 1, axis=-1) ** 2


def bend_mesh(base):
    nodes = bend_points(get_lattice(base.dimension, 2) @ base.corners)
    return BaseMesh(base.cells, bend_points(base.corners), np.arange(len(base)), nodes, geometry_order=2)


def refine_randomly(base, generator, pass_count=3):
    mesh = Mesh.from_base(base, np.ones(base.dimension))
    for _ in range(pass_count):
        mesh = mesh.refine(2 * (generator.random(len(mesh)) < 0.2))
    return mesh


def locate_in_mesh(mesh, points):
    locator = PointLocator(mesh.base, np.zeros(len(mesh.base), dtype=int))
    return mesh.find_descendants(*locator.locate_points(points))


def compute_worst_aspect_ratio(mesh):
    corners = mesh.geometry.corners
    diameters = np.linalg.norm(corners[:, :, None] - corners[:, None], axis=-1).max(axis=(1, 2))
    return np.max(diameters**mesh.dimension / mesh.volumes)


@settings(max_examples=15)
@given(dimension=st.sampled_from([1, 2, 3]), seed=st.integers(0, 10_000))
def test_bisection_is_conforming_nested_and_preserves_volume(dimension, seed):
    generator = np.random.default_rng(seed)
    parent = refine_randomly(build_unit_cube_mesh(dimension, generator), generator, pass_count=2)
    bisection_counts = generator.integers(1, 4, len(parent)) * (generator.random(len(parent)) < 0.2)
    mesh = parent.refine(bisection_counts)
    corners = mesh.geometry.corners
    assert (np.diff(mesh.cells) > 0).all()
    assert len(np.unique(corners.reshape(-1, dimension).round(12), axis=0)) == mesh.cells.max() + 1

    # A hanging vertex would leave a facet without a neighbour inside the cube.
    cells, facets = np.nonzero(find_neighbours(mesh.cells) < 0)
    facet_centres = (corners[cells].sum(axis=1) - corners[cells, facets]) / dimension
    np.testing.assert_allclose(np.abs(facet_centres - 0.5).max(axis=1), 0.5)
    root_facets = mesh.root_facets[cells, facets]
    assert (root_facets >= 0).all()
    assert (find_neighbours(mesh.base.cells)[mesh.roots[cells], root_facets] < 0).all()

    parent_cells, _ = parent.find_descendants(mesh.roots, mesh.root_corners.mean(axis=1))
    assert (mesh.root_corners @ np.linalg.inv(parent.root_corners[parent_cells])).min() > -1e-9
    assert mesh.volumes.sum() == pytest.approx(math.factorial(dimension))
    np.testing.assert_allclose(np.bincount(parent_cells, mesh.volumes), parent.volumes)
    assert (mesh.volumes <= (1 + 1e-9) * (parent.volumes / 2.0**bisection_counts)[parent_cells]).all()


@pytest.mark.parametrize("dimension", [2, 3])
def test_repeated_bisection_at_a_corner_stays_local_and_keeps_cell_shapes(dimension):
    mesh = Mesh.from_base(build_unit_cube_mesh(dimension, np.random.default_rng(0), 0), np.ones(dimension))
    initial_aspect_ratio = compute_worst_aspect_ratio(mesh)
    for _ in range(10):
        mesh = mesh.refine(dimension * (mesh.cells[:, 0] == 0))
    assert mesh.volumes.min() < 2.0 ** (-9 * dimension)
    assert len(mesh) < 10 * 6**dimension
    assert compute_worst_aspect_ratio(mesh) < 4 * initial_aspect_ratio


def test_bisection_measures_edges_in_axis_scales():
    base = build_unit_cube_mesh(2, np.random.default_rng(0), 0)
    mesh = Mesh.from_base(base, np.array([1, 0.1])).refine(np.full(len(base), 8))
    width, height = np.ptp(mesh.geometry.corners, axis=1).mean(axis=0)
    assert 4 < width / height < 20


@pytest.mark.parametrize("is_curved", [False, True])
@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_located_points_map_back_to_themselves(dimension, is_curved):
    generator = np.random.default_rng(dimension)
    base = build_unit_cube_mesh(dimension, generator)
    points = generator.random((300, dimension))
    points[:50, 0] = 0
    points[50:100, -1] = 1
    points = np.vstack([points, base.corners[:, 0]])
    if is_curved:
        base, points = bend_mesh(base), bend_points(points)
    mesh = refine_randomly(base, generator)
    cells, barycentric = locate_in_mesh(mesh, points)
    assert barycentric.min() > -1e-9
    np.testing.assert_allclose(mesh.geometry.map_points(cells, barycentric[:, None])[:, 0], points, atol=1e-11)


def test_many_points_are_located_in_a_graded_mesh():
    generator = np.random.default_rng(0)
    mesh = refine_randomly(build_unit_cube_mesh(2, generator), generator, pass_count=6).geometry
    points = generator.random((1 + 2_000_000 // len(mesh), 2))
    cells, barycentric = PointLocator(mesh, np.zeros(len(mesh), dtype=int)).locate_points(points)
    assert barycentric.min() > -1e-9
    np.testing.assert_allclose(np.vecmat(barycentric, mesh.corners[cells]), points, atol=1e-11)


def test_point_on_an_interface_gets_its_material_and_one_outside_the_nearest_cell():
    base = BaseMesh.from_vertices(np.array([[0.0], [0.4], [1.0]]), np.array([[0, 1], [1, 2]]))
    points = np.array([[0.4], [0.4], [0.1], [1.3]])
    cells, barycentric = PointLocator(base, np.array([0, 1])).locate_points(points, np.array([0, 1, 1, 1]))
    assert cells.tolist() == [0, 1, 0, 1]
    np.testing.assert_allclose(barycentric, [[0, 1], [1, 0], [0.75, 0.25], [-0.5, 1.5]], atol=1e-12)


@pytest.mark.parametrize(("dimension", "order"), [(1, 7), (2, 1), (2, 4), (2, 7), (3, 2), (3, 5)])
def test_space_reproduces_polynomials_and_their_gradients(dimension, order):
    generator = np.random.default_rng(order)
    mesh = refine_randomly(build_unit_cube_mesh(dimension, generator), generator, pass_count=1)
    space = Space.from_cells(mesh.cells, order)
    slopes = generator.uniform(-1, 1, (dimension, 4))
    nodes = space.element.nodes @ mesh.geometry.corners
    nodal_values = ((0.5 + nodes @ slopes) ** order).sum(axis=-1)
    cell_coefficients = np.linalg.solve(space.element.tabulate(space.element.nodes)[:, 0], nodal_values.T).T
    coefficients = cell_coefficients[space.owners]
    assert space.size == len(np.unique(nodes.reshape(-1, dimension).round(10), axis=0))

    points = generator.random((100, dimension))
    cells, barycentric = locate_in_mesh(mesh, points)
    table = np.matvec(space.element.tabulate(barycentric), coefficients[space.cell_dofs[cells]])
    gradients = np.linalg.solve(mesh.geometry.compute_jacobians(cells, barycentric), table[:, 1:, None])[..., 0]
    np.testing.assert_allclose(table[:, 0], ((0.5 + points @ slopes) ** order).sum(axis=1), atol=1e-8)
    np.testing.assert_allclose(gradients, order * (0.5 + points @ slopes) ** (order - 1) @ slopes.T, atol=1e-7)


@pytest.mark.parametrize(("dimension", "order"), [(1, 6), (2, 6), (3, 4)])
def test_space_is_contained_in_that_of_the_next_order(dimension, order):
    generator = np.random.default_rng(0)
    cells = build_unit_cube_mesh(dimension, generator).cells
    space, finer_space = Space.from_cells(cells, order), Space.from_cells(cells, order + 1)
    coefficients = generator.standard_normal(space.size)
    finer_coefficients = np.zeros(finer_space.size)
    finer_coefficients[finer_space.find_dofs(space)] = coefficients
    barycentric = generator.dirichlet(np.ones(dimension + 1), len(cells))
    np.testing.assert_allclose(
        np.matvec(finer_space.element.tabulate(barycentric), finer_coefficients[finer_space.cell_dofs]),
        np.matvec(space.element.tabulate(barycentric), coefficients[space.cell_dofs]),
        atol=1e-10,
    )


@pytest.mark.parametrize("degree", [1, 4, 9])
@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_gauss_rule_integrates_monomials_of_its_degree(dimension, degree):
    barycentric, weights = get_gauss_rule(dimension, degree)
    for exponents in np.rint(degree * get_lattice(dimension, degree)).astype(int).tolist():
        expected = math.prod(map(math.factorial, exponents)) / math.factorial(degree + dimension)
        assert weights @ np.prod(barycentric**exponents, axis=1) == pytest.approx(expected, rel=1e-9, abs=0)
