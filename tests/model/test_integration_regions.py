"""Quadrature rules for the scalars' equations, and the factorisation of a matrix with a dense border."""

import numpy as np
import pytest
import scipy.sparse
import shapely
from helpers import SQUARE, build_problem
from hypothesis import given, settings
from hypothesis import strategies as st

from probpde.linalg.sparse_lu import Factoriser
from probpde.model.geometry.cut_cell_quadrature import build_gauss_quadrature
from probpde.model.geometry.polyhedra import Polyhedron
from probpde.model.geometry.surface_charts import build_surface_chart
from probpde.model.pde.integration_regions import (
    BoundaryRegion,
    InteriorRegion,
    QuadratureMesh,
    build_boundary_selector,
    label_as_smooth,
)

SEEDS = st.integers(0, 2**32 - 1)
FEW_EXAMPLES = settings(max_examples=12, deadline=None, derandomize=True)


@FEW_EXAMPLES
@given(SEEDS)
def test_quadrature_rules_match_shapely_on_a_polygon(seed):
    generator = np.random.default_rng(seed)
    corners = generator.uniform(0.2, 0.49, 9) * np.exp(2j * np.pi * (np.arange(9) + generator.uniform(0, 0.7, 9)) / 9)
    corners = np.column_stack([corners.real, corners.imag]) + 0.5
    domain = build_problem(
        "laplace(u) = 1", domain=SQUARE, outline={"polygon": corners.tolist()}
    )._inverse_problem.domain
    polygon = shapely.Polygon(corners)
    mesh = QuadratureMesh.create_uniform(domain, 1600)
    interior_rule = InteriorRegion().build_quadrature_rule(mesh, label_as_smooth, {})
    assert interior_rule.weights.sum() == pytest.approx(polygon.area, rel=3e-4)
    assert interior_rule.weights @ interior_rule.points / polygon.area == pytest.approx(
        polygon.centroid.coords[0], rel=3e-4
    )
    boundary_rule = BoundaryRegion(build_boundary_selector("over", "outline", domain)).build_quadrature_rule(
        mesh, label_as_smooth, {}
    )
    assert boundary_rule.weights.sum() == pytest.approx(polygon.length, rel=1e-6)
    assert boundary_rule.weights @ (boundary_rule.points * boundary_rule.normals).sum(axis=1) == pytest.approx(
        2 * polygon.area, rel=1e-6
    )


@FEW_EXAMPLES
@given(st.floats(-np.pi, np.pi), st.floats(0.05, 3), st.sampled_from([2, 3]))
def test_boundary_rule_gives_the_area_of_a_spherical_cap(angle, half_angle, dimension):
    box = {name: [-1, 1.13 if name == "y" else 1] for name in "xyz"[:dimension]}
    ball = {"centre": [0] * dimension, "radius": 1}
    model = build_problem("laplace(u) = 1", domain=box, outline={"ball": ball})._inverse_problem
    half_angle = max(half_angle, 0.3) if dimension == 3 else half_angle
    predicate = model.experiments[0].namespace.parse_predicate(f"x*cos({angle}) + y*sin({angle}) > cos({half_angle})")
    rule = BoundaryRegion(build_boundary_selector("where", predicate, model.domain)).build_quadrature_rule(
        QuadratureMesh.create_uniform(model.domain, 14**dimension), label_as_smooth, {}
    )
    # The predicate is tested just inside the boundary, which narrows a small cap by more than 1e-8 of its size.
    radius = np.linalg.norm(rule.points, axis=1).mean()
    assert radius == pytest.approx(1, abs=1e-10)
    expected = (
        pytest.approx(2 * np.arccos(np.cos(half_angle) / radius), rel=1e-8)
        if dimension == 2
        else pytest.approx(2 * np.pi * (1 - np.cos(half_angle)), rel=3e-3)
    )
    assert rule.weights.sum() == expected


def test_surface_chart_gives_the_area_of_a_tetrahedron():
    tetrahedron = Polyhedron(
        np.vstack([np.zeros(3), np.eye(3)]), np.array([[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]])
    )
    points, weights = build_gauss_quadrature(
        build_surface_chart(tetrahedron), lambda points: np.zeros(len(points), dtype=int), 0
    )
    assert weights.sum() == pytest.approx(1.5 + np.sqrt(3) / 2)
    assert weights @ points[:, 0] == pytest.approx((1 + np.sqrt(3) / 2) / 3)


@FEW_EXAMPLES
@given(SEEDS, st.booleans())
def test_factoriser_solves_a_bordered_matrix_with_a_singular_sparse_block(seed, is_singular):
    generator = np.random.default_rng(seed)
    size = 150
    sparse_block = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size)).toarray()
    sparse_block[[0, -1], [0, -1]] -= is_singular
    matrix = np.block([[generator.random((2, size + 2))], [sparse_block, generator.random((size, 2))]])
    factors = Factoriser((np.arange(2), size + np.arange(2)))(scipy.sparse.csr_array(matrix))
    rhs = generator.standard_normal((size + 2, 3))
    assert matrix @ factors.solve(rhs) == pytest.approx(rhs, abs=1e-6)
    assert matrix.T @ factors.solve(rhs, trans="T") == pytest.approx(rhs, abs=1e-6)
