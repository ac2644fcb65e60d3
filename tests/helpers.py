"""Problems with known answers, and the assertions and test doubles that the tests share."""

import pickle
import time
from concurrent.futures import Future

import numpy as np

import probpde
from probpde.io.outputs.provenance import Origin
from probpde.parallel.pools import AbstractPool
from probpde.parallel.task_chunks import run_task

LINE = {"x": [0, 1]}
SQUARE = {"x": [0, 1], "y": [0, 1]}


def build_problem(equation, conditions="u = 0", domain=LINE, **overrides):
    conditions = conditions if isinstance(conditions, dict) else {"boundary": conditions}
    overrides.setdefault("fields", ["u"])
    return probpde.Problem(equations=equation, domain=domain, conditions=conditions, **overrides)


def draw_random_points(domain, count=200, seed=0):
    ranges = [axis["range"] if isinstance(axis, dict) else axis for axis in domain.values()]
    lower, upper = np.transpose(ranges)
    return np.random.default_rng(seed).uniform(lower, upper, (count, len(lower)))


def select_inside_points(public_problem, points):
    """Return those of `points` that lie in the domain of `public_problem`."""
    return points[public_problem._inverse_problem.domain.contains_exactly(points)]


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def assert_error_within_sd(solution, points, exact, tolerance=1e-3, field=None, reference_error=1e-10):
    """Assert that the error and the sd meet `tolerance`, and that the sd covers the error."""
    error = solution.mean(points, field) - exact
    sd = solution.sd(points, field)
    field_sd = np.std(exact)
    assert solution.verified
    assert compute_rms(error) <= 2 * tolerance * field_sd
    assert compute_rms(sd) <= 2 * tolerance * field_sd
    assert np.mean(np.abs(error) <= 3 * sd + reference_error * field_sd) >= 0.95


def compute_moments(grid, log_density):
    """Return the mean and the sd of an unnormalised density on a uniform grid."""
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, weights=weights)
    return mean, np.sqrt(np.average((grid - mean) ** 2, weights=weights))


def assert_moments_match(draws, mean, sd, shift=0.15, ratio=1.1):
    """Assert that the mean of `draws` is within `shift` sd of `mean`, and their sd within a factor `ratio` of `sd`."""
    assert abs(draws.mean() - mean) <= shift * sd
    assert 1 / ratio <= draws.std() / sd <= ratio


class CopyingPool(AbstractPool):
    """An in-process pool that runs each chunk on a freshly unpickled function, as a new worker would.

    The tasks of a chunk run in reverse order.
    """

    latency = 1e-9
    is_user_configured = True
    size = 3

    def __init__(self):
        self.chunk_count = 0
        self.task_count = 0
        self._pickled_functions = {}

    def grow_to(self, size):
        pass

    def submit_chunk(self, chunk):
        tasks = pickle.loads(chunk.tasks)
        self.chunk_count += 1
        self.task_count += len(tasks)
        function = pickle.loads(self._pickled_functions.setdefault(chunk.job, chunk.function))
        results = [run_task(function, task) for task in reversed(tasks)]
        future = Future()
        future.set_result(results[::-1])
        return future

    def get_results(self, future):
        return future.result()

    def close(self):
        pass


def wait_until(predicate, timeout=120):
    deadline = time.monotonic() + timeout
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the predicate was still false after {timeout} s")
        time.sleep(0.005)


def get_warning_codes(result):
    return {warning.code for warning in result.warnings}


FIN_X = np.linspace(0.1, 0.9, 9)


def compute_fin_solution(x, rate, base):
    """Return the solution of u_xx = rate·u with u(0) = base and u_x(1) = 0."""
    return base * np.cosh(np.sqrt(rate) * (1 - x)) / np.cosh(np.sqrt(rate))


def simulate_fin_measurements(seed=0, noise=0.02):
    return {
        "x": FIN_X,
        "u": compute_fin_solution(FIN_X, 6.0, 2.0) + np.random.default_rng(seed).normal(0, noise, len(FIN_X)),
    }


def build_fin_problem(block=None, **overrides):
    overrides.setdefault("parameters", {"rate": "LogNormal(1, 1)", "base": "Normal(0, 5)"})
    overrides.setdefault("data", [{"file": simulate_fin_measurements(), "noise": 0.02} if block is None else block])
    return build_problem("u_xx = rate*u", {"x = 0": "u = base", "x = 1": "u_x = 0"}, **overrides)


def make_origin():
    return Origin("infer", build_fin_problem()._source)


def build_fin_grid():
    """Return a grid of the fin's rate and base, with its log prior density and its predictions at FIN_X."""
    rate, base = np.meshgrid(np.linspace(3, 10, 301), np.linspace(1.6, 2.4, 301))
    log_prior = -np.log(rate) - (np.log(rate) - 1) ** 2 / 2 - (base / 5) ** 2 / 2
    return rate, base, log_prior, compute_fin_solution(FIN_X, rate[..., None], base[..., None])
