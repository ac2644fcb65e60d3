"""Steady nonlinear problems on the Galerkin engine, against closed forms."""

import pickle

import numpy as np
import pytest
from helpers import (
    LINE,
    SQUARE,
    assert_error_within_sd,
    assert_moments_match,
    build_problem,
    compute_moments,
    draw_random_points,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq

import probpde
from probpde.errors import BranchEndError, DegenerateError, FailureCode, SolveError
from probpde.numerics.functionals import Functionals
from probpde.solvers import solution_search
from probpde.solvers.discrete_equations import FixedLinearisationPoint
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.solution_search import SolutionSearch

X = np.linspace(0, 1, 41)
CUBE = SQUARE | {"z": [0, 1]}
ALL_BRANCHES = {"engine": "galerkin"}
FIRST_BRANCH = {"engine": "galerkin", "branches": "first"}
BRATU_FOLD = 3.513830719


def solve_bratu(lam, x=X):
    """Return the lower and the upper solution of u_xx + lam·exp(u) = 0 with zero ends."""
    roots = [brentq(lambda c: c - np.sqrt(2 * lam) * np.cosh(c / 4), *ends) for ends in [(0, 4.7987), (4.7987, 99)]]
    return [-2 * np.log(np.cosh((x - 0.5) * c / 2) / np.cosh(c / 4)) for c in roots]


def find_first_branch(values, equation, conditions="u = 0", domain=LINE, solver=FIRST_BRANCH, **options):
    problem = build_problem(equation, conditions, domain, solver=solver, **options)
    return SolutionSearch(problem._inverse_problem.systems[0]).find_new_branches(values)[0]


def evaluate_branch(branch, values):
    return branch.solve(values).evaluate_mean(Functionals.from_points(X[:, None]))


@pytest.fixture(scope="module")
def bratu_branch():
    return find_first_branch({"lam": 2.0}, "u_xx + lam*exp(u) = 0", parameters={"lam": "Uniform(0.1, 5)"})


def test_both_solutions_of_bratu_are_found():
    solution = probpde.solve(build_problem("u_xx + 2*exp(u) = 0", solver=ALL_BRANCHES))
    assert solution.engine == "galerkin"
    for branch, exact in zip(solution.branches, solve_bratu(2), strict=True):
        assert_error_within_sd(branch, X, exact)


@given(st.floats(0.2, 3.4))
@settings(max_examples=5, deadline=None, derandomize=True)
def test_continuation_stays_on_its_branch(bratu_branch, lam):
    actual = evaluate_branch(bratu_branch.clone_for_worker(), {"lam": lam})
    np.testing.assert_allclose(actual, solve_bratu(lam)[0], atol=1e-5)


def test_continuation_locates_the_fold(bratu_branch):
    branch = bratu_branch.clone_for_worker()
    with pytest.raises(BranchEndError):
        branch.solve({"lam": 3.8})
    assert branch.folds[0]["lam"] == pytest.approx(BRATU_FOLD, abs=1e-3)


def test_nearby_solves_share_one_factorisation_and_ignore_the_cache(bratu_branch, monkeypatch):
    matrices = []
    factorise = Discretisation.factorise_matrix

    def record_factorisation(discretisation, matrix, solve_count=1):
        matrices.append(matrix)
        return factorise(discretisation, matrix, solve_count)

    monkeypatch.setattr(Discretisation, "factorise_matrix", record_factorisation)
    unpickled = pickle.loads(pickle.dumps(bratu_branch))
    results = [evaluate_branch(unpickled, {"lam": lam}) for lam in (2.1, 1.9, 2.05)]
    assert len(matrices) == 1
    np.testing.assert_array_equal(results[-1], evaluate_branch(bratu_branch.clone_for_worker(), {"lam": 2.05}))


def test_branch_on_a_moving_mesh_ignores_the_cache():
    equation = "diff(where(x < depth, 1, 4)*(1 + u^2)*u_x, x) = -5"
    branch = find_first_branch({"depth": 0.4}, equation, parameters={"depth": "Uniform(0.3, 0.6)"})
    results = []
    for solver in (branch.clone_for_worker(), pickle.loads(pickle.dumps(branch))):
        fields = [solver.solve({"depth": depth}) for depth in (0.4, 0.42)]
        results.append([field.evaluate_variance(Functionals.from_points(X[:, None])) for field in fields])
    np.testing.assert_array_equal(*results)


def test_reused_jacobian_does_not_carry_a_branch_past_its_bifurcation():
    options = {"parameters": {"lam": "Uniform(-9, 9)"}, "guess": {"u": "0.4*sin(pi*x)"}}
    branch = find_first_branch({"lam": 0.1}, "u_xx + (pi^2 + lam)*u - u^3 = 0", **options)
    assert evaluate_branch(branch, {"lam": 0.1}).max() == pytest.approx((0.4 / 3) ** 0.5, rel=0.01)
    # The first chord step lands next to the zero solution, and the later ones converge to it.
    with pytest.raises(BranchEndError):
        branch.solve({"lam": -0.1})


def test_large_second_newton_step_fails_the_finer_solve(bratu_branch):
    start = FixedLinearisationPoint(bratu_branch.clone_for_worker().solve({"lam": 3.0}).detached_mean)
    solver = bratu_branch.linear_solver.with_linearisation_point(start)
    assert solver.run_finer_solve({"lam": 3.0}).failure is None
    assert solver.run_finer_solve({"lam": 3.6}).failure.code == FailureCode.NEAR_FOLD


def test_state_may_not_cross_a_pole_or_leave_the_domain_of_a_formula():
    branch = find_first_branch({}, "u_xx = 30*u/(0.1 + u) + sqrt(u + 5)", "u = 9")
    equations = branch.linear_solver.build_discrete_equations({})
    with pytest.raises(DegenerateError):
        equations.validate_state(equations.project_function(lambda functionals: functionals.points[:, 0] - 0.47))
    with pytest.raises(SolveError, match="no finite value") as caught:
        equations.validate_state(equations.project_function(lambda functionals: functionals.points[:, 0] - 9))
    assert type(caught.value) is SolveError


def test_peak_between_the_values_at_the_nodes_fails_the_finer_solve():
    branch = find_first_branch({}, "u_xx + 1e4*exp(-((u - 0.4321)/1e-5)^2) = 0", "u = x")
    assert branch.run_finer_solve({}).failure.code == FailureCode.UNRESOLVED_NONLINEARITY


def test_temperature_dependent_conductivity_in_three_dimensions():
    problem = build_problem("div((1 + u)*grad(u)) = 0", "u = sqrt(3 + 2*(x*y + z)) - 1", CUBE, solver=FIRST_BRANCH)
    points = draw_random_points(CUBE)
    x, y, z = points.T
    assert_error_within_sd(probpde.solve(problem), points, np.sqrt(3 + 2 * (x * y + z)) - 1)


def test_navier_stokes_flow_matches_kovasznay():
    decay = 20 - np.sqrt(400 + 4 * np.pi**2)
    equations = ["u*u_x + v*u_y + p_x = laplace(u)/40", "u*v_x + v*v_y + p_y = laplace(v)/40", "u_x + v_y = 0"]
    velocity = [f"u = 1 - exp({decay}*x)*cos(2*pi*y)", f"v = {decay}/(2*pi)*exp({decay}*x)*sin(2*pi*y)"]
    conditions = {"boundary": velocity, "x = 0 and y = 0": "p = 0"}
    solver = FIRST_BRANCH | {"tolerance": 0.01}
    solution = probpde.solve(build_problem(equations, conditions, SQUARE, fields=["u", "v", "p"], solver=solver))
    points = draw_random_points(SQUARE)
    x, y = points.T
    assert_error_within_sd(solution, points, 1 - np.exp(decay * x) * np.cos(2 * np.pi * y), 0.01, "u")
    assert_error_within_sd(solution, points, (1 - np.exp(2 * decay * x)) / 2, 0.01, "p")


def test_eigenvalue_is_found_as_a_nonlinear_scalar():
    problem = build_problem(["u_xx + lam*u = 0", "integral(u) = 1"], scalars=["lam"], solver=FIRST_BRANCH)
    assert_error_within_sd(probpde.solve(problem), X, np.pi / 2 * np.sin(np.pi * X), field="u")


def test_refinement_starts_from_the_mesh_on_which_a_solution_was_found():
    """On the base mesh, the fronts of this solution are pinned elsewhere, and finer levels then lose it."""
    conditions = {"x = 0 or x = 1": "u = 1", "y = 0 or y = 1": "u = -1"}
    options = {"guess": {"u": "1"}, "solver": FIRST_BRANCH | {"tolerance": 0.03}}
    solution = probpde.solve(build_problem("-0.04*laplace(u) + (u^3 - u)/0.04 = 0", conditions, SQUARE, **options))
    assert solution.verified
    assert solution.mean([[0.5, 0.5]])[0] == pytest.approx(1, abs=0.01)


def test_search_falls_back_to_collocation_without_a_mesh(monkeypatch):
    calls = []

    def fail_to_mesh(*args, **kwargs):
        calls.append(args)
        raise SolveError("no mesh")

    arguments = {}, "div(where(x < 0.5, 1, 2)*grad(u)) = u^3", "u = 1", SQUARE, {"branches": "first"}
    monkeypatch.setattr(solution_search.GalerkinSolver, "create_initial_solver", fail_to_mesh)
    assert find_first_branch(*arguments).description["engine"] == "local"
    assert len(calls) == 1


def test_transient_problem_starts_from_a_nonlinear_steady_state():
    problem = build_problem(
        "u_t = u_xx + 2*exp(u)", {"t = 0": "steady", "boundary": "u = 0"}, LINE | {"t": [0, 1]}, solver=ALL_BRANCHES
    )
    points = np.column_stack([X, np.linspace(0, 1, len(X))])
    assert_error_within_sd(probpde.solve(problem), points, solve_bratu(2)[0])


def test_fit_of_a_radiating_wall_with_a_moving_interface_matches_quadrature():
    def compute_temperatures(depth, x):
        surface = (1e4 / 5.67e-8 + 300**4) ** 0.25
        return surface + 1e4 * ((1 - np.maximum(x, depth)) / 100 + np.maximum(depth - x, 0) / 20)

    x = np.array([0.05, 0.2, 0.8])
    measurements = compute_temperatures(0.42, x) + np.array([1.0, -2.0, 0.5])
    problem = build_problem(
        "diff(k*u_x, x) = 0",
        {"x = 0": "k*dn(u) = 1e4", "x = 1": "-k*dn(u) = 5.67e-8*(u^4 - 300^4)"},
        define={"k": "where(x < depth, 20, 100)"},
        parameters={"depth": "Uniform(0.25, 0.75)"},
        data=[{"file": {"x": x, "u": measurements}, "noise": 2}],
        solver=FIRST_BRANCH,
    )
    posterior = probpde.infer(problem)
    depths = np.linspace(0.35, 0.5, 1001)
    log_density = -(((compute_temperatures(depths[:, None], x) - measurements) / 2) ** 2).sum(axis=1) / 2
    assert_moments_match(posterior.draws["depth"], *compute_moments(depths, log_density))
    assert not posterior.warnings
