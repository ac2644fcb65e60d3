"""Coverage of the intervals for an unknown function. Conductivities are prior draws, and solved for by quadrature.

python benchmarks/functions.py [--count 40]
"""

import argparse
import time

import numpy as np
from scipy.integrate import cumulative_trapezoid

import probpde

GRID = np.linspace(0, 1, 1001)
TEST_POINTS = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
SENSORS = np.linspace(0.1, 1, 10)
PRIOR_SD = 0.8
LENGTH_SCALE = 0.3
NOISE = 0.01


def run_trial(seed):
    """Return whether the fit was verified, and the rank of the true value among the draws at each test point."""
    rng = np.random.default_rng(seed)
    distances = np.sqrt(5) * np.abs(GRID[:, None] - GRID) / LENGTH_SCALE
    covariance = PRIOR_SD**2 * (1 + distances + distances**2 / 3) * np.exp(-distances)
    log_conductivity = rng.multivariate_normal(np.zeros_like(GRID), covariance, method="eigh")
    solution = cumulative_trapezoid((2 - GRID) * np.exp(-log_conductivity), GRID, initial=0)
    measurements = np.interp(SENSORS, GRID, solution) + rng.normal(0, NOISE, len(SENSORS))
    problem = probpde.Problem(
        fields=["u"],
        equations=["-diff(exp(f)*u_x, x) = 1"],
        domain={"x": [0, 1]},
        conditions={"x = 0": "u = 0", "x = 1": "exp(f)*u_x = 1"},
        parameters={"f": f"GaussianField(x, sd={PRIOR_SD}, length={LENGTH_SCALE})"},
        data=[{"file": {"x": SENSORS, "u": measurements}, "noise": NOISE}],
    )
    posterior = probpde.infer(problem, strict=False)
    draws = posterior.functions["f"].draws(TEST_POINTS)
    return posterior.verified, (draws < np.interp(TEST_POINTS, GRID, log_conductivity)).mean(axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=40)
    count = parser.parse_args().count
    start = time.process_time()
    trials = [run_trial(seed) for seed in range(count)]
    verified = np.array([is_verified for is_verified, _ in trials])
    ranks = np.array([trial_ranks for _, trial_ranks in trials])
    print(f"{verified.sum()} of {count} verified, in {(time.process_time() - start) / count:.1f} s each")
    for level in (0.5, 0.8, 0.95):
        print(f"{level:.0%} intervals cover the true value: {np.mean(np.abs(ranks[verified] - 0.5) < level / 2):.1%}")


if __name__ == "__main__":
    main()
