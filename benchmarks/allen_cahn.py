"""A seeded study of the coverage of `probpde.infer` on the Allen-Cahn problem, which has three solutions.

    python benchmarks/allen_cahn.py [--first 0] [--count 100] [--noise 0.1] [--workers 2] [--cache DIR] [--verbose]

−δΔu + (u³ − u)/δ = 0 on the unit square, with u = 1 at x = 0 and 1 and u = −1 at y = 0 and 1. Each seed draws δ and a
branch from the prior and simulates 16 measurements. The references are from scikit-fem. The exit status is 1 if under
90% of the 95% credible intervals cover the true value.
"""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
import skfem
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import CubicSpline
from scipy.sparse.linalg import splu
from skfem.models import laplace

MIN_DELTA = 0.02
MAX_DELTA = 0.15
BRANCHES = ("saddle", "positive", "negative")
SENSORS = np.array([(i / 5, j / 5) for i in range(1, 5) for j in range(1, 5)])
# The study passes if this fraction of the 95% intervals cover the true value.
_MIN_COVERAGE = 0.9


class Discretisation:
    """Equal square cells. Every solution is even about both centre lines, so an even count needs only a quarter."""

    def __init__(self, cells, degree):
        self.is_quarter = cells % 2 == 0
        lines = np.linspace(0, 0.5, cells // 2 + 1) if self.is_quarter else np.linspace(0, 1, cells + 1)
        element = {1: skfem.ElementQuad1, 2: skfem.ElementQuad2}[degree]()
        self.basis = skfem.Basis(skfem.MeshQuad.init_tensor(lines, lines), element, intorder=2 * degree + 2)
        self.stiffness = laplace.assemble(self.basis)
        self.boundary_distances = np.minimum(self.basis.doflocs, 1 - self.basis.doflocs).round(12)
        self.free_dofs = np.flatnonzero(self.boundary_distances.min(axis=0) > 0)
        x, y = self.basis.doflocs.round(12)
        self.transposition = np.empty(len(x), int)  # the permutation that exchanges x and y
        self.transposition[np.lexsort((x, y))] = np.lexsort((y, x))

    def build_initial_guess(self, delta, branch):
        x, y = self.boundary_distances
        u = np.sign(y - x)
        u[self.free_dofs] = np.tanh((y - x)[self.free_dofs] / (2 * delta)) if branch == "saddle" else 1
        return u

    def solve_newton(self, initial_guess, delta, branch):
        reaction_form = skfem.LinearForm(lambda v, w: (w.u**3 - w.u) * v)
        derivative_form = skfem.BilinearForm(lambda du, v, w: w.derivative * du * v)
        diffusion = delta**2 * self.stiffness
        free = self.free_dofs
        u = initial_guess.copy()
        for _ in range(50):
            values = np.asarray(self.basis.interpolate(u))
            residual = diffusion @ u + reaction_form.assemble(self.basis, u=values)
            jacobian = diffusion + derivative_form.assemble(self.basis, derivative=3 * values**2 - 1)
            step = splu(jacobian[free][:, free].tocsc(), "MMD_AT_PLUS_A", 0.01).solve(residual[free])
            u[free] -= step / max(1, 2 * np.abs(step).max())
            if branch == "saddle":  # it is unstable, to a mode that this symmetry excludes
                u = (u - u[self.transposition]) / 2
            if np.abs(step).max() < 1e-5:
                return u
        raise RuntimeError(f"the {branch} branch did not converge at δ = {delta}")

    def follow_branch(self, deltas, branch):
        """Return the nodal values at each δ, by continuation with a secant predictor."""
        solutions = [self.solve_newton(self.build_initial_guess(deltas[0], branch), deltas[0], branch)]
        secant = 0
        for delta, step in zip(deltas[1:], np.diff(deltas), strict=True):
            solutions.append(self.solve_newton(solutions[-1] + step * secant, delta, branch))
            secant = (solutions[-1] - solutions[-2]) / step
        return np.array(solutions)

    def evaluate_at(self, u, points):
        points = np.asarray(points, float)
        if self.is_quarter:
            points = np.minimum(points, 1 - points)
        return u @ self.basis.probes(points.T).T

    def to_negative_branch(self, positive):
        return -positive[..., self.transposition]


def solve_reference(delta, branch, cells=80, degree=2):
    """Return one solution, as a function of (n, 2) points. `cells` is along one side, and `degree` is 1 or 2."""
    if branch not in BRANCHES:
        raise ValueError(f"the branch must be one of {BRANCHES}, not {branch!r}")
    discretisation = Discretisation(cells, degree)
    u = discretisation.solve_newton(discretisation.build_initial_guess(delta, branch), delta, branch)
    if branch == "negative":
        u = discretisation.to_negative_branch(u)
    return lambda points: discretisation.evaluate_at(u, points)


def build_forward_splines(points=SENSORS, cells=80, degree=2, knot_count=24):
    """Return, for each branch, a spline that maps δ to the values at `points`."""
    deltas = np.geomspace(MIN_DELTA, MAX_DELTA, knot_count)
    discretisation = Discretisation(cells, degree)
    solutions = {branch: discretisation.follow_branch(deltas[::-1], branch)[::-1] for branch in ("saddle", "positive")}
    solutions["negative"] = discretisation.to_negative_branch(solutions["positive"])
    return {branch: CubicSpline(deltas, discretisation.evaluate_at(u, points)) for branch, u in solutions.items()}


def build_problem_arguments(measurements, noise, **overrides):
    """Return keyword arguments for probpde.Problem. `measurements` holds the values at SENSORS."""
    columns = {"x": SENSORS[:, 0], "y": SENSORS[:, 1], "u": np.asarray(measurements)}
    return {
        "title": "Steady Allen-Cahn equation",
        "fields": ["u"],
        "equations": ["-δ*laplace(u) + (u^3 - u)/δ = 0"],
        "domain": {"x": [0, 1], "y": [0, 1]},
        "conditions": {"x = 0 or x = 1": "u = 1", "y = 0 or y = 1": "u = -1"},
        "parameters": {"δ": f"Uniform({MIN_DELTA}, {MAX_DELTA})"},
        "data": [{"file": columns, "noise": noise}],
    } | overrides


class GridPosterior(NamedTuple):
    deltas: np.ndarray
    density: np.ndarray  # a row for each of BRANCHES
    mean: float
    sd: float
    interval: tuple  # central 95%
    branch_probabilities: list


def compute_grid_posterior(splines, measurements, noise):
    """Return the posterior of δ and the branch, under uniform priors."""
    deltas = np.linspace(MIN_DELTA, MAX_DELTA, 5201)
    misfit = np.array([np.sum(((splines[branch](deltas) - measurements) / noise) ** 2, axis=1) for branch in BRANCHES])
    density = np.exp((misfit.min() - misfit) / 2)
    density /= np.trapezoid(density, deltas).sum()
    marginal = density.sum(axis=0)
    mean = np.trapezoid(deltas * marginal, deltas)
    sd = np.sqrt(np.trapezoid((deltas - mean) ** 2 * marginal, deltas))
    interval = np.interp([0.025, 0.975], cumulative_trapezoid(marginal, deltas, initial=0), deltas)
    return GridPosterior(deltas, density, mean, sd, tuple(interval), np.trapezoid(density, deltas).tolist())


def simulate_data(seed, splines, noise):
    """Return δ, the branch and the measurements."""
    rng = np.random.default_rng(seed)
    delta = rng.uniform(MIN_DELTA, MAX_DELTA)
    branch = BRANCHES[rng.integers(3)]
    return delta, branch, splines[branch](delta) + noise * rng.normal(size=len(SENSORS))


@dataclass
class TrialResult:
    seed: int
    delta: float
    branch: str
    reference_covers: bool
    covers: bool = False
    verified: bool = False
    crashed: bool = False
    shift: float = np.nan  # of the mean from the reference's, in the reference's sd
    sd_ratio: float = np.nan
    probability_error: float = np.nan  # the largest among the branches
    seconds: float = 0.0
    note: str = ""

    def __str__(self):
        status = harness.format_status(self)
        coverage = "covered" if self.covers else "NOT COVERED"
        return (
            f"{self.seed:4} δ {self.delta:.4f} {self.branch:8} {status:10} {coverage:11} "
            f"shift {self.shift:5.2f}  sd ratio {self.sd_ratio:4.2f}  probability error {self.probability_error:5.3f} "
            f"{self.seconds:5.1f} s  {self.note[:80]}"
        )


def compute_probability_error(actual, expected):
    """Return the largest difference of sorted probabilities, since branches have no names. A missing one is 0."""
    size = max(len(actual), len(expected))
    actual = np.sort(np.pad(actual, (0, size - len(actual))))
    expected = np.sort(np.pad(expected, (0, size - len(expected))))
    return float(np.abs(actual - expected).max())


def run_trial(seed, splines, noise):
    import probpde  # here, so that the references do not depend on the package under test

    delta, branch, measurements = simulate_data(seed, splines, noise)
    reference = compute_grid_posterior(splines, measurements, noise)
    result = TrialResult(seed, delta, branch, reference.interval[0] <= delta <= reference.interval[1])
    start = time.perf_counter()
    try:
        posterior = probpde.infer(probpde.Problem(**build_problem_arguments(measurements, noise)), strict=False)
        draws = np.asarray(posterior.draws["δ"])
        result.covers = np.quantile(draws, 0.025) <= delta <= np.quantile(draws, 0.975)
        result.shift = abs(draws.mean() - reference.mean) / reference.sd
        result.sd_ratio = draws.std() / reference.sd
        result.probability_error = compute_probability_error(
            posterior.branch_probabilities, reference.branch_probabilities
        )
        result.note = next((warning.message for warning in posterior.warnings), "")
        result.verified = bool(posterior.verified)
    except Exception as error:
        result.crashed = not isinstance(error, probpde.UnresolvedError)
        result.note = harness.format_exception(error)
    result.seconds = time.perf_counter() - start
    return result


def drop_nan(values):
    """Return `values` without NaNs, unless there is nothing else."""
    values = np.array(values, float)
    return values if np.isnan(values).all() else values[~np.isnan(values)]


def print_report(results):
    """Print the table, the crashes and the criterion, and return whether it is met. A failed fit does not cover."""
    coverage = np.mean([result.covers for result in results])
    reference_coverage = np.mean([result.reference_covers for result in results])
    shifts = drop_nan([result.shift for result in results])
    sd_ratios = drop_nan([result.sd_ratio for result in results])
    probability_errors = drop_nan([result.probability_error for result in results])
    seconds = [result.seconds for result in results]
    shift_summary = f"median {np.median(shifts):.2f}, largest {shifts.max():.2f}"
    rows = {
        "Data sets": len(results),
        "Verified": f"{np.mean([result.verified for result in results]):.0%}",
        "95% intervals that cover δ": f"{coverage:.0%}",
        "The same for the finite-element posterior": f"{reference_coverage:.0%}",
        "Distance of the mean from the reference's, in sd": shift_summary,
        "Ratio of the sd to the reference's": f"{sd_ratios.min():.2f} to {sd_ratios.max():.2f}",
        "Largest error in a branch's probability": f"{probability_errors.max():.3f}",
        "Seconds": f"median {np.median(seconds):.1f}, largest {max(seconds):.1f}",
    }
    print("| Measure | Value |\n|---|---:|")
    for name, value in rows.items():
        print(f"| {name} | {value} |")
    print()
    for result in results:
        if result.crashed:
            print(f"Seed {result.seed} crashed: {result.note}")
    passed = coverage >= _MIN_COVERAGE
    print(f"{'pass' if passed else 'FAIL'}: at least {_MIN_COVERAGE:.0%} of the intervals cover δ ({coverage:.1%})")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="the number of seeds")
    parser.add_argument("--noise", type=float, default=0.1, help="the sd of each measurement")
    parser.add_argument("--workers", type=int, default=2, help="processes, with one thread each")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="cache the finite-element reference here")
    parser.add_argument("--verbose", action="store_true", help="print each data set's result as it finishes")
    options = parser.parse_args()
    if options.count < 1 or not options.noise > 0:
        parser.error("--count and --noise must be positive")
    if options.cache:
        splines = harness.load_or_compute(build_forward_splines, options.cache, "allen-cahn", [__file__])
    else:
        splines = build_forward_splines()
    seeds = range(options.first, options.first + options.count)
    arguments = (splines, options.noise)
    results = harness.run_seeds(run_trial, seeds, arguments, worker_count=options.workers, verbose=options.verbose)
    raise SystemExit(0 if print_report(results) else 1)


if __name__ == "__main__":
    main()
