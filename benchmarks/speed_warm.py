"""One workload in a warm process, for `speed.py`. Prints its time in units as JSON.

A unit is the time of `scipy.linalg.cholesky` on a 1024 × 1024 matrix, in the same process, on one thread.
A workload is a function that returns a description of its accuracy.
"""

import contextlib
import json
import statistics
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import scipy.linalg
from harness import compute_rms
from threadpoolctl import threadpool_limits

import probpde
from probpde.numerics.functionals import Functionals
from probpde.solvers.global_engine.solver import GlobalSolver

SQUARE = {"fields": ["u"], "domain": {"x": [0, 1], "y": [0, 1]}, "conditions": {"boundary": "u = 0"}}
TEST_POINTS = np.random.default_rng(0).random((2500, 2))


def _format_accuracy(mean, sd, exact):
    return f"error {compute_rms(mean - exact):.0e}, sd {compute_rms(sd):.0e}"


def _build_solve_workload(arguments, points, exact):
    def run_workload():
        solution = probpde.solve(probpde.Problem(**arguments))
        return _format_accuracy(solution.mean(points), solution.sd(points), exact)

    return run_workload


def build_infer_workload(problem_path):
    return lambda: f"{probpde.infer(probpde.load(problem_path)).summary()['ess'].min():.0f} effective draws"


def build_cubic_workload(_):
    arguments = SQUARE | {
        "equations": ["-laplace(u) + u^3 = -laplace(exact) + exact^3"],
        "define": {"exact": "sin(pi*x)*sin(pi*y) + 2*sin(4*pi*x)*sin(4*pi*y)"},
        "solver": {"tolerance": 1e-6, "branches": "first"},
    }
    points = TEST_POINTS[:400]
    exact = np.sin(np.pi * points).prod(axis=1) + 2 * np.sin(4 * np.pi * points).prod(axis=1)
    return _build_solve_workload(arguments, points, exact)


def build_burgers_workload(_):
    arguments = {
        "fields": ["u"],
        "equations": ["u_t + u*u_x = 0.02*u_xx"],
        "domain": {"x": [-1, 1], "t": [0, 1]},
        "conditions": {"t = 0": "u = -sin(pi*x)", "boundary": "u = 0"},
    }
    points = TEST_POINTS[:400] * [2, 1] - [1, 0]
    # The Cole-Hopf formula.
    nodes, weights = np.polynomial.hermite.hermgauss(120)
    source_points = points[:, :1] - np.sqrt(4 * 0.02 * points[:, 1:]) * nodes
    weights = weights * np.exp(-np.cos(np.pi * source_points) / (2 * np.pi * 0.02))
    exact = -(np.sin(np.pi * source_points) * weights).sum(axis=1) / weights.sum(axis=1)
    return _build_solve_workload(arguments, points, exact)


_POISSON = SQUARE | {
    "equations": ["laplace(u) = laplace(exact)"],
    "define": {"exact": "sin(pi*x)*sin(2*pi*y)*exp(x)"},
    "solver": {"points": 1024},
}
_POISSON_EXACT = np.sin(np.pi * TEST_POINTS * [1, 2]).prod(axis=1) * np.exp(TEST_POINTS[:, 0])


def build_fixed_workload(_):
    return _build_solve_workload(_POISSON, TEST_POINTS, _POISSON_EXACT)


def build_unverified_workload(_):
    """What linpde-gp does: one kernel, with no fitting of it and no check of the sd against a finer solve."""
    system = probpde.Problem(**_POISSON)._inverse_problem.systems[0]
    functionals = Functionals.from_points(TEST_POINTS)

    def run_workload():
        field = GlobalSolver.create_initial_solver(system, {}).solve({})
        return _format_accuracy(
            field.evaluate_mean(functionals), np.sqrt(field.evaluate_variance(functionals)), _POISSON_EXACT
        )

    return run_workload


def build_likelihood_workload(problem_path):
    arguments = tomllib.loads(Path(problem_path).read_text()) | {"solver": {"points": 1024, "engine": "global"}}
    with contextlib.chdir(Path(problem_path).parent):
        log_likelihood = probpde.likelihood(probpde.Problem(**arguments))
    rng = np.random.default_rng(0)

    def run_workload():
        log_likelihood(rng.normal([-0.5, 0.8, 4], 0.01))
        return ""

    return run_workload


WORKLOADS = {
    "infer": build_infer_workload,
    "cubic": build_cubic_workload,
    "burgers": build_burgers_workload,
    "fixed": build_fixed_workload,
    "fixed-unchecked": build_unverified_workload,
    "likelihood": build_likelihood_workload,
}
QUOTED_ALTERNATIVES = {
    "infer": "40, hand-tuned banded elements",
    "cubic": "700, NonLinPDEs-GPsolver, error 3e-7, no sd",
    "burgers": "8000, the same, error 6e-3",
    "fixed": "100, linpde-gp, no check",
    "fixed-unchecked": "100, linpde-gp",
    "likelihood": "1, the Cholesky alone",
}


def _measure_seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main(name, problem_path):
    matrix = np.eye(1024) + 1
    run_workload = WORKLOADS[name](problem_path)
    accuracy = run_workload()
    cholesky_seconds = []
    seconds = []
    for _ in range(7):
        with threadpool_limits(1):
            cholesky_seconds += [_measure_seconds(lambda: scipy.linalg.cholesky(matrix)) for _ in range(5)]
        seconds.append(_measure_seconds(run_workload))
    unit = statistics.median(cholesky_seconds)
    print(json.dumps({"units": statistics.median(seconds) / unit, "unit": unit, "accuracy": accuracy}))


if __name__ == "__main__":
    main(*sys.argv[1:])
