"""Sources on a periodic axis, against its Green's function."""

import numpy as np
import pytest
from helpers import build_problem

import probpde

RING = {"range": [0, 1], "periodic": True}
X = np.linspace(0, 1, 11)


@pytest.mark.parametrize("engine", ["global", "local", "galerkin", "finite-volume"])
@pytest.mark.parametrize(("source", "location"), [("delta(x - 0.3)", 0.3), ("delta(x)", 0), ("2*delta(2 - 2*x)", 1)])
def test_source_on_a_ring_acts_once(engine, source, location):
    equation = f"0.1*u_xx - u + {source}"
    solver = {"engine": engine}
    if engine == "finite-volume":
        problem = build_problem(f"u_t = {equation}", {"t = 0": "steady"}, {"x": RING, "t": [0, 1]}, solver=solver)
        points = np.column_stack([X, X])
    else:
        problem = build_problem(f"0 = {equation}", {}, {"x": RING}, solver=solver)
        points = X[:, None]
    rate = np.sqrt(10)
    expected = np.cosh(rate * ((X - location) % 1 - 0.5)) / (0.2 * rate * np.sinh(rate / 2))
    assert probpde.solve(problem).mean(points) == pytest.approx(expected, abs=5e-4)


def test_point_source_at_the_ends_of_a_periodic_range_matches_its_series():
    problem = build_problem("laplace(u) + delta(x, y - 0.5) = 0", "u = 0", {"x": RING, "y": [0, 1]})
    x = X[1:-1]
    rates = np.pi * np.arange(1, 100)[:, None]
    modes = np.sin(rates / 2) * np.sin(0.4 * rates) * np.cosh(rates * (x - 0.5)) / (rates * np.sinh(rates / 2))
    solution = probpde.solve(problem)
    assert solution.mean(np.column_stack([x, 0 * x + 0.4])) == pytest.approx(modes.sum(axis=0), abs=2e-4)
