"""Coverage of 95% intervals when a lookup table is measured with noise. All data are synthetic and seeded.

python benchmarks/table_noise.py [--count 100] [PROBLEM ...]
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import probpde

type Case = tuple[dict[str, Any], dict[str, float]]
"""The keys of a problem, and the true value of each quantity."""


def simulate_initial_profile(generator: np.random.Generator) -> Case:
    """Diffusion from a profile that is measured at 21 points."""

    def compute_solution(x: Any, t: float) -> Any:
        amplitudes = {0: 1, 1: 0.4, 2: -0.5}
        return sum(a * np.cos(k * np.pi * x) * np.exp(-0.3 * (k * np.pi) ** 2 * t) for k, a in amplitudes.items())

    knots = np.linspace(0, 1, 21)
    x = np.linspace(0.02, 0.98, 40)
    table = {"x": knots, "u": generator.normal(compute_solution(knots, 0), 0.04)}
    keys = {
        "equations": ["u_t = D*u_xx"],
        "domain": {"x": [0, 1], "t": [0, 0.3]},
        "parameters": {"D": "LogUniform(0.01, 3)"},
        "tables": {"first": {"file": table, "argument": "x", "value": "u", "noise": 0.04}},
        "conditions": {"t = 0": "u = first(x)", "boundary": "u_x = 0"},
        "data": {
            "file": {"x": x, "u": generator.normal(compute_solution(x, 0.1), 0.02)},
            "at": {"t": 0.1},
            "noise": 0.02,
        },
        "predict": {"later": {"observe": "u", "at": {"x": 0.2, "t": 0.3}}},
    }
    return keys, {"D": 0.3, "later": compute_solution(0.2, 0.3)}


def simulate_boundary_series(generator: np.random.Generator) -> Case:
    """Ten days of a damped wave below a surface that is logged 961 times. Neither noise is stated."""
    depth = np.sqrt(0.05 / np.pi)
    times = np.linspace(0, 10, 961)
    sensor_times = times[1::3]
    phase = 0.08 / depth
    table = {"t": times, "u": generator.normal(np.sin(2 * np.pi * times), 0.15)}
    measurements = generator.normal(np.exp(-phase) * np.sin(2 * np.pi * sensor_times - phase), 0.02)
    keys = {
        "equations": ["u_t = D*u_zz"],
        "domain": {"z": [0, 1], "t": [0, 10]},
        "parameters": {"D": "LogUniform(0.005, 0.5)"},
        "define": {"d": "sqrt(D/pi)"},
        "tables": {"top": {"file": table, "argument": "t", "value": "u"}},
        "conditions": {"t = 0": "u = -exp(-z/d)*sin(z/d)", "z = 0": "u = top(t)", "z = 1": "u = 0"},
        "data": {"file": {"t": sensor_times, "u": measurements}, "at": {"z": 0.08}},
    }
    return keys, {"D": 0.05}


def simulate_conductivity_curve(generator: np.random.Generator) -> Case:
    """A heated wall whose conductivity 1 + u is measured at 9 temperatures, so that the table enters nonlinearly."""
    knots = np.linspace(-0.5, 1.5, 9)
    x = np.linspace(0.05, 0.95, 19)
    table = {"u": knots, "k": generator.normal(1 + knots, 0.03)}
    keys = {
        "equations": ["-diff(k(u)*u_x, x) = q"],
        "domain": {"x": [0, 1]},
        "parameters": {"q": "Uniform(1, 12)"},
        "tables": {
            "k": {"file": table, "argument": "u", "value": "measured", "columns": {"measured": 2}, "noise": 0.03}
        },
        "conditions": {"boundary": "u = 0"},
        "solver": {"branches": "first"},
        "data": {"file": {"x": x, "u": generator.normal(np.sqrt(1 + 8 * x * (1 - x)) - 1, 0.01)}, "noise": 0.01},
    }
    return keys, {"q": 8.0}


SIMULATORS = {
    "initial-profile": simulate_initial_profile,
    "boundary-series": simulate_boundary_series,
    "conductivity-curve": simulate_conductivity_curve,
}


def measure_coverage(name: str, simulate: Callable[[np.random.Generator], Case], count: int) -> None:
    scores: dict[tuple[str, str], list[tuple[bool, float]]] = {}
    unverified_count = 0
    start = time.process_time()
    for seed in range(count):
        keys, true_values = simulate(np.random.default_rng(seed))
        keys["data"]["correlation"] = "none"
        posterior = probpde.infer(probpde.Problem(fields=["u"], sampler={"draws": 1000}, **keys))
        unverified_count += not posterior.verified
        inference = posterior._inference
        for label, fit in (
            ("noisy table", inference),
            ("exact table", inference.independent_noise_result or inference),
        ):
            for quantity, true_value in true_values.items():
                draws = (fit.parameters | fit.predictions)[quantity]
                lower, upper = np.quantile(draws, [0.025, 0.975])
                score = (lower < true_value < upper, (draws.mean() - true_value) / draws.std())
                scores.setdefault((quantity, label), []).append(score)
    print(f"{name}: {(time.process_time() - start) / count:.2f} CPU s a fit, {unverified_count} unverified")
    for (quantity, label), rows in sorted(scores.items()):
        is_covered, errors = np.transpose(rows)
        print(
            f"  {quantity}, {label}: {is_covered.sum():.0f} of {count} covered; error over sd has mean "
            f"{errors.mean():+.2f} and RMS {np.sqrt(np.mean(errors**2)):.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", choices=list(SIMULATORS))
    parser.add_argument("--count", type=int, default=100)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in arguments.problems or SIMULATORS:
        measure_coverage(name, SIMULATORS[name], arguments.count)


if __name__ == "__main__":
    main()
