"""What the global engine gains from weak functionals and from optimal points, at a fixed number of points.

python benchmarks/designs.py
"""

import itertools
import time
from typing import NamedTuple

import numpy as np
from harness import compute_rms

import probpde
from probpde.numerics.functionals import Functionals
from probpde.solvers.global_engine.solver import GlobalSolver
from probpde.solvers.protocols import AbstractField

SQUARE = {"x": [0, 1], "y": [0, 1]}
ZERO_DIRICHLET = {"boundary": "u = 0"}
L_SHAPE = {"polygon": [[0.5, 0.5], [0.5, 0], [1, 0], [1, 1], [0, 1], [0, 0.5]]}
PROBLEMS = {
    "smooth source": {"equations": "-laplace(u) = exp(2*x*y)"},
    "narrow source": {"equations": "-laplace(u) = 1 + 1500*exp(-((x - 0.41)^2 + (y - 0.66)^2)/0.02^2)"},
    "boundary layer": {"equations": "-laplace(u) + 50*u_x = 1"},
    "inclusion": {"equations": "-div(where((x - 0.5)^2 + (y - 0.5)^2 < 0.05, 10, 1)*grad(u)) = 1"},
    "L shape": {"equations": "-laplace(u) = 1", "outline": L_SHAPE},
    "point source": {"equations": "-laplace(u) + 5*u = delta(x - 0.3, y - 0.6)"},
}


def build_problem(arguments, **solver):
    arguments = {"conditions": ZERO_DIRICHLET} | arguments
    return probpde.Problem(fields=["u"], domain=SQUARE, solver=solver, **arguments)


class UnverifiedSolve(NamedTuple):
    solver: GlobalSolver
    field: AbstractField
    cpu_seconds: float


def solve_unverified(arguments, **settings):
    """Fit the global solver and solve, without the verification that would rescale the variance."""
    system = build_problem(arguments, engine="global", **settings)._inverse_problem.systems[0]
    start = time.process_time()
    solver = GlobalSolver.create_initial_solver(system, {}).fit_settings({})
    field = solver.solve({})
    return UnverifiedSolve(solver, field, time.process_time() - start)


def compare_functionals():
    """Print the error and the cost of weak functionals against those of pointwise ones."""
    print("| Problem | Points | Error, points | Error, weak | Time, weak over points | `auto` takes |")
    print("|---" * 6 + "|")
    test_points = np.random.default_rng(0).uniform(0, 1, (600, 2))
    test_points = test_points[test_points.max(axis=1) > 0.5]
    functionals = Functionals.from_points(test_points)
    for name, arguments in PROBLEMS.items():
        reference = probpde.solve(build_problem(arguments, tolerance=2e-4), strict=False).mean(test_points)
        for point_count in (64, 256):
            pointwise = solve_unverified(arguments, points=point_count, functionals="points")
            weak = solve_unverified(arguments, points=point_count, functionals="weak")
            automatic = solve_unverified(arguments, points=point_count, functionals="auto")
            pointwise_error = compute_rms(pointwise.field.evaluate_mean(functionals) - reference) / reference.std()
            weak_error = compute_rms(weak.field.evaluate_mean(functionals) - reference) / reference.std()
            time_ratio = weak.cpu_seconds / pointwise.cpu_seconds
            selected = automatic.solver.description["functionals"]
            print(
                f"| {name} | {point_count} | {pointwise_error:.1e} | {weak_error:.1e} "
                f"| {time_ratio:.1f} | {selected} |",
                flush=True,
            )


def measure_layout_gain(rng, is_smooth, point_count):
    """Return the variance and the error at six random sensors with the Halton layout, over those with the optimal."""
    sensors = rng.uniform(0.1, 0.9, (6, 2))
    a, b, c = rng.uniform(-5, 5, 3)
    wave = f"exp(sin({a}*x + {b}*y + {c}))"
    if is_smooth:
        arguments = {"equations": f"laplace(u) = laplace({wave})", "conditions": {"boundary": f"u = {wave}"}}
    else:
        arguments = {"equations": f"-laplace(u) = {wave}"}
    arguments["data"] = {"file": {"x": sensors[:, 0], "y": sensors[:, 1], "u": np.zeros(6)}, "noise": 1}
    reference = probpde.solve(build_problem(arguments, tolerance=1e-5), strict=False).mean(sensors)
    functionals = Functionals.from_points(sensors)

    def score_layout(layout):
        field = solve_unverified(arguments, points=point_count, layout=layout, kernel="matern72", length=1).field
        return field.evaluate_variance(functionals).mean() / field.amplitude, compute_rms(
            field.evaluate_mean(functionals) - reference
        )

    return np.divide(score_layout("halton"), score_layout("optimal"))


def compare_layouts(repeat_count=7):
    """Print the median gains of the optimal layout, over random problems."""
    print("\n| Solution | Points | Gain in variance at the sensors | Gain in error at the sensors |\n|---|---|---|---|")
    for regularity, point_count in itertools.product(("smooth", "singular corners"), (25, 49, 100)):
        rng = np.random.default_rng(0)
        gains = [measure_layout_gain(rng, regularity == "smooth", point_count) for _ in range(repeat_count)]
        variance_gain, error_gain = np.median(gains, axis=0)
        print(f"| {regularity} | {point_count} | {variance_gain:.1f} | {error_gain:.1f} |", flush=True)


if __name__ == "__main__":
    compare_functionals()
    compare_layouts()
