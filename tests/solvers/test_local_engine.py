"""The steady local engine: its stencils, its cell tree, and problems that are not smooth."""

import numpy as np
import pytest
import scipy.sparse
from helpers import (
    LINE,
    SQUARE,
    assert_error_within_sd,
    build_problem,
    compute_rms,
    draw_random_points,
    select_inside_points,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from test_global_engine import KNOWN

import probpde
from probpde.gp.kernels import Polyharmonic
from probpde.gp.stencils import StencilSolver
from probpde.numerics.functionals import Functionals, Term
from probpde.solvers.local_engine.cell_tree import CellTree
from probpde.solvers.local_engine.solver import LocalSolver

LOCAL = {"engine": "local"}
L_SHAPE = {"polygon": [[0, 0], [0, -1], [1, -1], [1, 1], [-1, 1], [-1, 0]]}
CENTRED_SQUARE = {"x": [-1, 1], "y": [-1, 1]}


@pytest.mark.parametrize("name", [name for name in KNOWN if name not in ("3-D", "4-D")])
def test_local_engine_matches_closed_form(name):
    equation, conditions, domain, exact = KNOWN[name]
    points = draw_random_points(domain, 1000)
    assert_error_within_sd(
        probpde.solve(build_problem(equation, conditions, domain, solver=LOCAL)), points, exact(*points.T)
    )


def test_local_engine_solves_robin_problem_in_ball():
    cube = dict.fromkeys("xyz", (-1, 1))
    exact = "exp(x)*cos(y) + z^2"
    shape = {"outline": {"ball": {"centre": [0, 0, 0], "radius": 1}}, "define": {"e": exact}}
    pde_problem = build_problem(
        "laplace(u) = 2", "dn(u) + u = dn(e) + e", cube, solver={**LOCAL, "tolerance": 0.005}, **shape
    )
    points = select_inside_points(pde_problem, draw_random_points(cube))
    x, y, z = points.T
    assert_error_within_sd(probpde.solve(pde_problem), points, np.exp(x) * np.cos(y) + z**2, 0.005)


def test_three_point_stencil_is_standard_second_difference():
    neighbours = Functionals.from_points(np.array([[[0.0], [-1], [1], [0], [0]]]))
    neighbours.weights[:, 3:] = 0
    weights = StencilSolver(Polyharmonic(5), 2)(lambda _: neighbours, 1, (Term(0, (2,)),))[0].weights
    np.testing.assert_allclose(weights[0, 0], [-2, 1, 1, 0, 0], atol=1e-9)


@given(st.integers(0, 10_000))
def test_stencils_with_neumann_data_are_exact_for_polynomials(seed):
    generator = np.random.default_rng(seed)
    points = generator.uniform(-0.7, 0.7, (1, 34, 2))
    x, y = points[0].T
    weights = np.vstack([np.tile([1, 0], (28, 1)), np.tile([0, 1], (6, 1))])[None].astype(float)
    neighbours = Functionals(points, (Term(0, (0, 0)), Term(0, (1, 0))), weights)
    data = np.r_[(3 + x * y + 2 * x**2 + x**3 * y)[:28], (y + 4 * x + 3 * x**2 * y)[28:]]
    terms = Term(0, (0, 0)), Term(0, (1, 1)), Term(0, (2, 0))
    stencils = StencilSolver(Polyharmonic(5), 4)(lambda _: neighbours, 1, terms)[0]
    np.testing.assert_allclose(stencils.weights[0] @ data, [3, 1, 4], atol=1e-7)
    np.testing.assert_allclose(stencils.leave_one_out_weights[0] @ data, 0, atol=1e-7)
    assert np.linalg.eigvalsh(stencils.covariance[0]).min() > 0


@settings(max_examples=15)
@given(st.integers(0, 10_000))
def test_cell_tree_covers_domain_and_stays_balanced(seed):
    generator = np.random.default_rng(seed)
    domain = build_problem("laplace(u) = 0", domain=SQUARE)._inverse_problem.domain
    tree = CellTree.from_domain(domain, (3, 4))
    for _ in range(5):
        tree = tree.split_cells(np.array([tree.depth.argmax(), generator.integers(len(tree))]))
    cells = tree.cells
    touching = np.all(
        (cells.lower[:, None] <= cells.upper + 1e-12) & (cells.lower <= cells.upper[:, None] + 1e-12), axis=-1
    )
    assert cells.volumes.sum() == pytest.approx(1)
    assert np.abs(tree.depth[:, None] - tree.depth)[touching].max() == 1


def test_adjoint_covariance_matches_dense_formula_and_sampled_variance():
    pde_system = build_problem("-laplace(u) + 5*u_x = exp(2*x*y)", domain=SQUARE)._inverse_problem.systems[0]
    field = LocalSolver.create_coarsest_solver(pde_system, {}, for_inference=False).solve({})
    system = field.system
    functionals = Functionals.from_points(draw_random_points(SQUARE, 15))
    matrix = system.operator.build_matrix(system.collocation.assemble_rows({})[0]).toarray()
    gain = system.operator.build_matrix(functionals) @ np.linalg.inv(matrix)
    dense = gain @ scipy.sparse.diags_array(field.row_variance) @ gain.T
    covariance = field.evaluate_covariance(functionals, functionals)
    np.testing.assert_allclose(np.triu(covariance, 1), np.triu(dense, 1), atol=1e-6 * dense.max())
    np.testing.assert_allclose(field.evaluate_variance(functionals), np.diagonal(covariance), rtol=0.4)


def compute_corner_factors(x, y):
    return np.hypot(x, y) ** (2 / 3), 2 / 3 * np.arctan2(y - x, x + y)


@pytest.mark.parametrize("condition_type", ["Dirichlet", "Neumann"])
def test_refinement_concentrates_points_at_reentrant_corner(condition_type):
    wave = "cos" if condition_type == "Dirichlet" else "sin"
    exact = f"(x^2 + y^2)^(1/3)*{wave}(2/3*atan2(y - x, x + y))"
    conditions = {"boundary": f"u = {exact}"} | ({"x = 0 or y = 0": "dn(u) = 0"} if condition_type == "Neumann" else {})
    pde_problem = build_problem("laplace(u) = 0", conditions, CENTRED_SQUARE, outline=L_SHAPE)
    solution = probpde.solve(pde_problem)
    points = select_inside_points(pde_problem, draw_random_points(CENTRED_SQUARE, 400))
    magnitude, angle = compute_corner_factors(*points.T)
    assert_error_within_sd(solution, points, magnitude * getattr(np, wave)(angle))
    assert solution.engine == "local"
    assert np.mean(np.hypot(*solution.points.T) < 0.2) > 5 * np.pi * 0.2**2 / 4


def test_solve_handles_dirichlet_neumann_transition_within_face():
    conditions = {
        "y = 0 and x > 0": "u = 0",
        "y = 0 and x <= 0": "dn(u) = 0",
        "boundary": "u = (x^2 + y^2)^0.25*sin(atan2(y, x)/2)",
    }
    domain = {"x": [-1, 1], "y": [0, 1]}
    points = draw_random_points(domain)
    x, y = points.T
    assert_error_within_sd(
        probpde.solve(build_problem("laplace(u) = 0", conditions, domain)), points, np.sqrt(x + 1j * y).imag
    )


def test_source_narrower_than_initial_spacing_is_resolved():
    x = np.linspace(0.01, 0.99, 50)
    spike = build_problem("-u_xx = 1 + exp(-((x - 0.37)/1e-5)^2)/(1e-5*sqrt(pi))")
    assert_error_within_sd(probpde.solve(spike), x, x * (1 - x) / 2 + np.minimum(x * 0.63, 0.37 * (1 - x)))
    exact = "-log((x - 0.37)^2 + (y - 0.6)^2)/(4*pi)"
    spot = build_problem("-laplace(u) = exp(-((x - 0.37)^2 + (y - 0.6)^2)/1e-3^2)/(pi*1e-3^2)", f"u = {exact}", SQUARE)
    points = draw_random_points(SQUARE)
    assert_error_within_sd(probpde.solve(spot), points, -np.log(np.hypot(*(points - [0.37, 0.6]).T)) / (2 * np.pi))


def test_narrow_source_is_resolved_on_large_background():
    x = np.linspace(0.01, 0.99, 99)
    rate = np.sqrt(1000)
    equation = "-u_xx + 1000*u = 1000*(300 + x) + 20*exp(-((x - 0.375)/1e-4)^2)/(1e-4*sqrt(pi))"
    exact = 300 + x + 10 / rate * np.exp(-rate * np.abs(x - 0.375))
    assert_error_within_sd(probpde.solve(build_problem(equation, "u = 300 + x")), x, exact, reference_error=1e-5)


def test_narrow_dirichlet_segment_is_resolved_on_large_offset():
    conditions = {"y = 0": "u = 300 + where(abs(x - 0.4) < 0.002, 1, 0)", "boundary": "u = 300"}
    points = draw_random_points({"x": [0, 1], "y": [0.01, 1]})
    n = np.pi * np.arange(1, 2001)
    x, y = points.T[..., None]
    y_factors = np.exp(-n * y) * np.expm1(-2 * n * (1 - y)) / np.expm1(-2 * n)
    exact = 300 + (2 * (np.cos(0.398 * n) - np.cos(0.402 * n)) / n * np.sin(n * x) * y_factors).sum(axis=1)
    solution = probpde.solve(build_problem("laplace(u) = 0", conditions, SQUARE, solver={"tolerance": 0.01}))
    assert_error_within_sd(solution, points, exact, 0.02)


@pytest.mark.parametrize("engine", ["auto", "local"])
@pytest.mark.parametrize(
    ("equation", "conditions", "domain"),
    [
        ("u_xx + 4*pi^2*u = 1", "u = 0", LINE),
        ("u_xx + 25*pi^2*u = 0", "u = 0", LINE),
        ("laplace(u) + 5*pi^2*u = 1", "u = 0", SQUARE),
    ],
)
def test_non_unique_solution_is_reported(engine, equation, conditions, domain):
    with pytest.raises(probpde.UnresolvedError, match="unique"):
        probpde.solve(build_problem(equation, conditions, domain, solver={"engine": engine, "max_points": 700}))


def test_incompatible_neumann_problem_with_point_condition_is_not_verified():
    conditions = {"boundary": "dn(u) = 0", "x = 0 and y = 0": "u = 0"}
    with pytest.raises(probpde.UnresolvedError):
        probpde.solve(build_problem("laplace(u) = x", conditions, SQUARE, solver={"max_points": 700}))


def test_steady_solve_is_invariant_to_units_and_offsets():
    def solve_scaled(length, size, offset):
        domain = {"x": [1e3 * length, 1001 * length], "y": [0, length]}
        equation = f"-laplace(u)*{length}^2 = {size}"
        solution = probpde.solve(build_problem(equation, f"u = {offset * size}", domain, solver=LOCAL))
        points = (draw_random_points(SQUARE) + np.array([1e3, 0])) * length
        return solution.mean(points) / size - offset, solution.sd(points) / size

    mean, sd = solve_scaled(1, 1, 0)
    other_mean, other_sd = solve_scaled(1e-6, 1e-4, 1e6)
    assert compute_rms(mean - other_mean) < compute_rms(sd)
    assert compute_rms(other_sd) == pytest.approx(compute_rms(sd), rel=0.5)


def test_fixed_point_count_is_respected_with_calibrated_sd():
    pde_problem = build_problem("laplace(u) = 0", "u = atan2(y, x)", SQUARE, solver={**LOCAL, "points": 400})
    solution = probpde.solve(pde_problem)
    points = draw_random_points(SQUARE)
    assert 300 <= len(solution.points) <= 520
    assert 0.1 < compute_rms((solution.mean(points) - np.arctan2(*points.T[::-1])) / solution.sd(points)) < 2


def test_engine_mismatch_is_not_verified(monkeypatch):
    from probpde.solvers.global_engine.posterior import GlobalField

    original_mean = GlobalField.evaluate_mean
    # The global engine's verification cannot detect this fault, since it affects neither boundary nor derivatives.
    monkeypatch.setattr(
        GlobalField,
        "evaluate_mean",
        lambda field, functionals: (
            original_mean(field, functionals) * (1.3 if functionals.terms == (Term(0, (0,)),) else 1)
        ),
    )
    assert probpde.solve(build_problem("-u_xx = 1", solver={"engine": "global"})).verified
    with pytest.raises(probpde.UnresolvedError, match="disagree"):
        probpde.solve(build_problem("-u_xx = 1"))
