"""`solver.points` on the Galerkin engine, with the code paths for a million unknowns forced onto a few thousand."""

import tomllib

import numpy as np
import pytest
import scale
from helpers import SQUARE, build_problem, compute_rms

import probpde
from probpde.linalg import finite_element_solver
from probpde.numerics import memory, solver_progress
from probpde.solvers.galerkin.assembly import sum_cell_matrices

pytest.importorskip("ngsolve")


def load_spec(name, points):
    return tomllib.loads(scale.format_problem_file(scale.PROBLEMS[name], points, "galerkin"))


@pytest.mark.parametrize(("name", "points"), [("corner", 3000), ("advection-3d", 3500)])
def test_requested_points_are_solved_iteratively_with_progress_and_a_calibrated_sd(name, points, monkeypatch):
    monkeypatch.setattr(finite_element_solver, "_estimate_direct_cost", lambda *arguments: np.inf)
    monkeypatch.setattr(solver_progress, "_MIN_REPORTED_UNKNOWNS", points // 2)
    spec = load_spec(name, points)
    messages = []
    solution = probpde.solve(probpde.Problem(**spec), progress=messages.append)
    test_points = scale.draw_test_points(spec)
    errors = solution.mean(test_points.to_numpy()) - scale.compute_exact_solution(spec, "u", test_points)
    assert len(solution.points) == pytest.approx(points, rel=0.1)
    assert 0.05 < compute_rms(errors / solution.sd(test_points.to_numpy())) < 2
    assert any(message.startswith("Assembling") for message in messages)
    assert any(message.startswith("Solving for") and message.endswith("%") for message in messages)


def test_galerkin_points_that_exceed_the_memory_are_refused_before_any_solve(monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 16e9)
    monkeypatch.delattr(finite_element_solver, "LinearSolver")
    with pytest.raises(probpde.InputError, match=r"solver\.points: solving on 5,000,000 points .* GB"):
        probpde.solve(probpde.Problem(**load_spec("diffusion-3d", 5_000_000)))


def test_galerkin_refinement_stops_at_the_memory_limit(monkeypatch):
    limit = memory.estimate_galerkin_bytes(3000, 1, 2, 4, is_transient=False)
    monkeypatch.setattr(memory, "has_available_bytes", lambda required_bytes: required_bytes < limit)
    problem = build_problem("laplace(u) = 1", "u = 0", SQUARE, solver={"engine": "galerkin", "tolerance": 1e-11})
    with pytest.raises(probpde.UnresolvedError, match="GB of memory") as caught:
        probpde.solve(problem)
    assert caught.value.result is not None


def test_cell_matrices_sum_to_a_sorted_matrix_that_stores_its_zeros():
    random = np.random.default_rng(0)
    shapes = [(7, 3, 3), (0, 3, 3), (5, 1, 4)]
    blocks = [
        (random.integers(9, size=(cells, rows)), random.integers(9, size=(cells, columns)), matrices)
        for cells, rows, columns in shapes
        for matrices in [random.integers(-1, 2, (cells, rows, columns)).astype(float)]
    ]
    expected, counts = np.zeros((2, 10, 10))
    for rows, columns, matrices in blocks:
        np.add.at(expected, (rows[:, :, None], columns[:, None]), matrices)
        np.add.at(counts, (rows[:, :, None], columns[:, None]), 1)
    matrix = sum_cell_matrices(blocks, 10)
    assert np.array_equal(matrix.toarray(), expected)
    assert np.array_equal(matrix.indices, np.nonzero(counts)[1])
    assert sum_cell_matrices([], 10).nnz == 0
