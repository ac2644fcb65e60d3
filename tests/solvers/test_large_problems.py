"""The code paths for a million points, forced onto problems with a few thousand."""

import tomllib

import numpy as np
import pytest
import scale
from helpers import SQUARE, build_problem, compute_rms, draw_random_points, select_inside_points
from typer.testing import CliRunner

import probpde
from probpde.cli import app
from probpde.linalg import gmres, multigrid
from probpde.numerics import memory
from probpde.numerics.functionals import Functionals
from probpde.solvers.local_engine import linear_solver
from probpde.solvers.local_engine import system as local_system
from probpde.solvers.local_engine.solver import LocalSolver
from probpde.solvers.local_engine.system import Factorisation

EXTRA_PROBLEMS = {
    "point condition": lambda: build_problem(
        "laplace(u) = x - y", {"boundary": "dn(u) = 0", "x = 0 and y = 0": "u = 1"}, SQUARE
    ),
    "periodic": lambda: build_problem(
        "laplace(u) = sin(2*pi*x)", "u = y", {"x": {"range": [0, 1], "periodic": True}, "y": [0, 1]}
    ),
    "advection": lambda: build_problem("40*u_x + 20*y*u_y - laplace(u) = 1", "u = 0", SQUARE),
    "offset": lambda: build_problem("laplace(u) = 1", "u = 1e6", SQUARE),
    "equations out of order": lambda: build_problem(
        ["laplace(v) = 1e-6*u", "-laplace(u) = 1"], ["u = 0", "v = 0"], SQUARE, fields=["u", "v"]
    ),
    "scalar": lambda: build_problem(["laplace(u) = c", "integral(u, over=domain) = 1"], "u = 0", SQUARE, scalars=["c"]),
}


def load_spec(name, points):
    return tomllib.loads(scale.format_problem_file(scale.PROBLEMS[name], points))


def force_iterative_solver(monkeypatch):
    monkeypatch.setattr(linear_solver, "_MAX_LU_SIZE", {2: 1, 3: 1})
    monkeypatch.setattr(multigrid, "_MIN_ENTRIES_TO_COARSEN", 2000)
    monkeypatch.setattr(local_system, "_ITERATIVE_DRAW_COUNT", 20)


def solve_by_lu(pde_problem, growth=4):
    """Solve on cells of two sizes, as after refinement."""
    uniform = LocalSolver.create_coarsest_solver(
        pde_problem._inverse_problem.systems[0], {}, for_inference=False, growth=growth
    )
    tree = uniform.tree.split_cells(np.flatnonzero(uniform.tree.cells.centres.sum(axis=1) < 0.6))
    return LocalSolver(pde_problem._inverse_problem.systems[0], tree, {}, for_inference=False).solve({})


def solve_again(field):
    rows, rhs = field.system.collocation.assemble_rows({})
    return Factorisation(field.system, rows)(rhs, {})


def create_probe_functionals(pde_problem, field=0):
    domain = pde_problem._inverse_problem.domain
    box = dict(zip(domain.coordinates, zip(domain.lower, domain.upper, strict=True), strict=True))
    return Functionals.from_points(select_inside_points(pde_problem, draw_random_points(box, 60)), field)


@pytest.mark.parametrize("name", ["diffusion", "inclusion", "system", "diffusion-3d", *EXTRA_PROBLEMS])
def test_iterative_solver_matches_lu(name, monkeypatch):
    pde_problem = EXTRA_PROBLEMS[name]() if name in EXTRA_PROBLEMS else probpde.Problem(**load_spec(name, 10_000))
    direct_field = solve_by_lu(pde_problem, 0.6 if "3d" in name else 3)
    functionals = create_probe_functionals(pde_problem, len(pde_problem._inverse_problem.fields) - 1)
    force_iterative_solver(monkeypatch)
    field = solve_again(direct_field)
    first_row = functionals[:1]
    expected = direct_field.evaluate_mean(functionals)
    assert compute_rms(field.evaluate_mean(functionals) - expected) < 1e-9 * expected.std() + 1e-15 * compute_rms(
        expected
    )
    assert field.evaluate_covariance(first_row, first_row) == pytest.approx(
        direct_field.evaluate_covariance(first_row, first_row), rel=1e-3
    )
    assert compute_rms(field.evaluate_variance(functionals) ** 0.5) == pytest.approx(
        compute_rms(direct_field.evaluate_variance(functionals) ** 0.5), rel=0.3
    )
    assert isinstance(field.factorisation._solver._iterative_solver._preconditioner, multigrid._Level)


def test_rounding_error_includes_iterative_solver_error(monkeypatch):
    pde_problem = probpde.Problem(**load_spec("hole", 10_000))
    direct_field = solve_by_lu(pde_problem)
    functionals = create_probe_functionals(pde_problem)
    force_iterative_solver(monkeypatch)
    monkeypatch.setattr(gmres, "_TARGET_RESIDUAL", 1e-4)
    monkeypatch.setattr(
        gmres.GmresSolver, "solve_approximately", lambda self, rhs, _, trans="N": self._apply_preconditioner(rhs, trans)
    )
    monkeypatch.setattr(gmres, "_MAX_REFINEMENT_STEPS", 30)
    field = solve_again(direct_field)
    error = compute_rms(field.evaluate_mean(functionals) - direct_field.evaluate_mean(functionals))
    assert (
        100 * compute_rms(direct_field.estimate_rounding_error(functionals))
        < error
        < 2 * compute_rms(field.estimate_rounding_error(functionals))
    )


def test_stalled_iteration_falls_back_to_lu_or_reports_memory(monkeypatch):
    pde_problem = probpde.Problem(**load_spec("hole", 10_000))
    direct_field = solve_by_lu(pde_problem)
    functionals = create_probe_functionals(pde_problem)
    force_iterative_solver(monkeypatch)
    # This cycle returns no correction, whatever the residual.
    monkeypatch.setattr(multigrid._Level, "solve", lambda self, rhs, trans="N": 0 * rhs)
    np.testing.assert_allclose(
        solve_again(direct_field).evaluate_mean(functionals), direct_field.evaluate_mean(functionals), atol=1e-11
    )
    monkeypatch.setattr(memory, "has_available_bytes", lambda required_bytes: required_bytes < 1e6)
    with pytest.raises(ArithmeticError, match=r"iteration does not converge.* LU .* GB of memory"):
        solve_again(direct_field)


@pytest.mark.parametrize("name", ["hole", "corner"])
def test_one_pass_refinement_reaches_point_count_with_calibrated_sd(name, monkeypatch):
    force_iterative_solver(monkeypatch)
    monkeypatch.setattr(linear_solver, "_MAX_LU_SIZE", {2: 700})
    monkeypatch.setattr(LocalSolver, "max_point_counts", {2: 300})
    spec = load_spec(name, 1400)
    solution = probpde.solve(probpde.Problem(**spec))
    points = scale.draw_test_points(spec)
    assert len(solution.points) == pytest.approx(1400, rel=0.15)
    assert (
        0.1
        < compute_rms((solution.mean(points) - scale.compute_exact_solution(spec, "u", points)) / solution.sd(points))
        < 1.5
    )


def test_iterative_solver_does_not_hide_resonance(monkeypatch):
    force_iterative_solver(monkeypatch)
    pde_problem = build_problem(
        "laplace(u) + 5*pi^2*u = 1", "u = 0", SQUARE, solver={"engine": "local", "max_points": 450}
    )
    with pytest.raises(probpde.UnresolvedError, match="unique"):
        probpde.solve(pde_problem)


@pytest.mark.parametrize(("engine", "points", "free_bytes"), [("local", 5_000_000, 16e9), ("global", 4000, 3e8)])
def test_point_count_exceeding_memory_is_rejected_before_solving(engine, points, free_bytes, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "get_available_bytes", lambda: free_bytes)
    file = tmp_path / "problem.toml"
    file.write_text(scale.format_problem_file(scale.PROBLEMS["diffusion"], points).replace("local", engine))
    result = CliRunner().invoke(app, ["solve", str(file), "--out", str(tmp_path / "out")], catch_exceptions=False)
    assert result.exit_code == 2
    assert all(word in result.output for word in ("solver.points", "GB", "fewer"))


def test_refinement_stops_at_memory_limit(monkeypatch):
    monkeypatch.setattr(
        memory, "has_available_bytes", lambda required_bytes: required_bytes < memory.estimate_stencil_bytes(2500, 1, 2)
    )
    pde_problem = build_problem("laplace(u) = 1", "u = 0", SQUARE, solver={"engine": "local", "tolerance": 1e-9})
    with pytest.raises(probpde.UnresolvedError, match="GB of memory") as caught:
        probpde.solve(pde_problem)
    assert caught.value.result.mean([[0.5, 0.5]]) == pytest.approx(-0.0736713, rel=1e-3)


def test_available_memory_respects_container_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    for name, text in {"max": "max", "current": "7000", "stat": "anon 4000\ninactive_file 2000"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert memory.get_available_bytes() > 1e6
    (tmp_path / "memory.max").write_text("9000\n")
    assert memory.get_available_bytes() == 4000
