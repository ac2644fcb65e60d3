"""Coverage of the default credible intervals when the measurements have defects, with no key on the noise.

python benchmarks/error_model.py --count 100
python benchmarks/error_model.py --count 20 --defects clean offsets --problems front --sensors 3

The measurements come from closed-form solutions, and each data set is fitted as `probpde infer` would fit it. The
coarse solver and the scan of the prior are shared between data sets, as in `probpde calibrate`.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

import probpde
from probpde.errors import is_verified
from probpde.inference import driver
from probpde.parallel.progress import ignore_progress
from probpde.planning.calibration.prior_scan import PriorScan

READINGS_PER_SENSOR = 40
SENSOR_COUNTS = (3, 5, 12)


@dataclass(frozen=True)
class Study:
    arguments: dict
    true_values: dict[str, float]
    solve_exactly: Callable
    """From x, t and the parameters to the solution."""
    sensor_range: tuple[float, float]
    duration: float
    noise: float

    def build_grid(self, sensor_count):
        """Return x and t, of shape (sensors, readings)."""
        times = self.duration * np.arange(1, READINGS_PER_SENSOR + 1) / READINGS_PER_SENSOR
        return np.meshgrid(np.linspace(*self.sensor_range, sensor_count), times, indexing="ij")

    def build_problem(self, x, t, measurements):
        data = {"file": {"x": x.ravel(), "t": t.ravel(), "u": measurements.ravel()}}
        return probpde.Problem(fields=["u"], data=data, sampler={"draws": 1000}, **self.arguments)._inverse_problem


def solve_front(x, t, D):
    """Diffusion from a face that is held at 1 into a slab whose other face is insulated, by images."""
    width = 2 * np.sqrt(D * t)
    return sum(
        (-1) ** n * (special.erfc((2 * n + x) / width) + special.erfc((2 * n + 2 - x) / width)) for n in range(4)
    )


def solve_cooling(x, t, k, h):
    """Two modes of a rod that conducts along its length and loses heat through its side."""
    decay = np.exp(-k * np.pi**2 * t)
    return np.exp(-h * t) * (np.sin(np.pi * x) * decay + np.sin(2 * np.pi * x) * decay**4)


def solve_aquifer(x, t, K, R):
    """The rise of the water table between two drains, after the recharge R begins."""
    wavenumbers = np.pi * np.arange(1, 60, 2)[:, None, None]
    transient = 4 / wavenumbers**3 * np.sin(wavenumbers * x) * np.exp(-K * wavenumbers**2 * t)
    return R / K * (x * (1 - x) / 2 - transient.sum(axis=0))


STUDIES = {
    "front": Study(
        {
            "equations": ["u_t = D*u_xx"],
            "domain": {"x": [0, 1], "t": [0, 1]},
            "conditions": {"t = 0": "u = 0", "x = 0": "u = 1", "x = 1": "u_x = 0"},
            "parameters": {"D": "LogNormal(-1.5, 0.7)"},
        },
        {"D": 0.25},
        solve_front,
        (0.25, 0.8),
        1.0,
        0.005,
    ),
    "cooling": Study(
        {
            "equations": ["u_t = k*u_xx - h*u"],
            "domain": {"x": [0, 1], "t": [0, 2]},
            "conditions": {"t = 0": "u = sin(pi*x) + sin(2*pi*x)", "boundary": "u = 0"},
            "parameters": {"k": "LogNormal(-3, 0.7)", "h": "LogNormal(-0.5, 0.7)"},
        },
        {"k": 0.06, "h": 0.5},
        solve_cooling,
        (0.15, 0.8),
        2.0,
        0.01,
    ),
    "aquifer": Study(
        {
            "equations": ["u_t = K*u_xx + R"],
            "domain": {"x": [0, 1], "t": [0, 1]},
            "conditions": {"t = 0": "u = 0", "boundary": "u = 0"},
            "parameters": {"K": "LogNormal(-1, 0.7)", "R": "LogNormal(1, 0.7)"},
        },
        {"K": 0.3, "R": 2.5},
        solve_aquifer,
        (0.15, 0.7),
        1.0,
        0.015,
    ),
}
DEFECTS = (
    "clean",
    "spikes",
    "uneven-noise",
    "growing-noise",
    "drift",
    "offsets",
    "positions",
    "parameters",
    "weak-offsets",
)


def simulate_measurements(study, defect, x, t, seed):
    """Return a data set. All defects share the white noise of `seed`, so their errors can be compared."""
    generator = np.random.default_rng([seed, len(x), list(STUDIES.values()).index(study)])
    white_noise = generator.standard_normal(x.shape)
    generator = generator.spawn(len(DEFECTS))[DEFECTS.index(defect)]

    def draw_for_each_sensor():
        return generator.standard_normal((len(x), 1))

    values = study.true_values
    if defect == "parameters":
        values = {name: value * np.exp(0.08 * draw_for_each_sensor()) for name, value in values.items()}
    if defect == "positions":
        x = x * (1 + generator.uniform(0.01, 0.05) * draw_for_each_sensor())
    signal = study.solve_exactly(x, t, **values)
    match defect:
        case "spikes":
            sizes = generator.uniform(5, 50, x.shape) * generator.choice([-1, 1, 1], x.shape)
            errors = white_noise + sizes * (generator.random(x.shape) < 0.03)
        case "uneven-noise":
            errors = white_noise * np.exp(0.8 * draw_for_each_sensor())
        case "growing-noise":
            errors = white_noise * np.hypot(0.3, 3 * signal / np.abs(signal).max())
        case "drift":
            errors = white_noise + np.cumsum(0.4 * generator.standard_normal(x.shape), axis=1)
        case "offsets":
            errors = white_noise + 2 * draw_for_each_sensor()
        case "weak-offsets":
            errors = white_noise + 0.3 * draw_for_each_sensor()
        case _:
            errors = white_noise
    return signal + study.noise * errors


def run_trial(study, problem, scan, measurements):
    """Return the scores of one data set, each with an entry for each parameter."""
    problem = replace(problem, data_blocks=(replace(problem.data_blocks[0], values=measurements.ravel()),))
    start = time.process_time()
    fit = driver.infer(problem, ignore_progress, coarse_forward=scan.create_forward_model(problem, updates_cache=True))
    seconds = time.process_time() - start
    independent_fit = fit.independent_noise_result or fit
    scores = []
    for name, true_value in study.true_values.items():
        draws = fit.parameters[name]
        lower, upper = np.quantile(draws, [0.025, 0.975])
        independent_lower, independent_upper = np.quantile(independent_fit.parameters[name], [0.025, 0.975])
        scores.append(
            {
                "covers": lower < true_value < upper,
                "independent_covers": independent_lower < true_value < independent_upper,
                "z": (draws.mean() - true_value) / draws.std(),
                "relative_error": draws.mean() / true_value - 1,
                "width_ratio": (upper - lower) / (independent_upper - independent_lower),
                "is_selected": fit.error_model is not None,
                "is_unverified": not is_verified(fit.warnings),
                "seconds": seconds,
                "weight": 1 / len(study.true_values),
            }
        )
    return scores


def print_row(labels, scores):
    columns = {key: np.array([score[key] for score in scores], dtype=float) for key in scores[0]}
    weights = columns["weight"]

    def compute_mean(values):
        return np.average(values, weights=weights)

    cells = [
        f"{weights.sum():.0f}",
        f"{compute_mean(columns['covers']):.1%}",
        f"{compute_mean(columns['independent_covers']):.1%}",
        f"{np.sqrt(compute_mean(columns['z'] ** 2)):.2f}",
        f"{np.sqrt(compute_mean(columns['relative_error'] ** 2)):.2%}",
        f"{np.median(columns['width_ratio']):.2f}",
        f"{compute_mean(columns['is_selected']):.0%}",
        f"{columns['is_unverified'] @ weights:.0f}",
        f"{compute_mean(columns['seconds']):.2f}",
    ]
    print(f"| {' | '.join([*map(str, labels), *cells])} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=100, help="data sets for each row")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--defects", nargs="+", choices=DEFECTS, default=DEFECTS)
    parser.add_argument("--problems", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--sensors", nargs="+", type=int, default=SENSOR_COUNTS)
    args = parser.parse_args()
    header = (
        "| Defect | Problem | Sensors | Data sets | Coverage | With independent noise | RMS error/sd | RMS error "
        "| Width ratio | Error model | Unverified | CPU s per fit |"
    )
    print(header, "|---" * header.count("| ") + "|", sep="\n")
    setups = {}
    for name, sensor_count in itertools.product(args.problems, args.sensors):
        study = STUDIES[name]
        x, t = study.build_grid(sensor_count)
        problem = study.build_problem(x, t, simulate_measurements(study, "clean", x, t, 0))
        setups[name, sensor_count] = (study, x, t, problem, PriorScan.from_problem(problem))
    for defect in args.defects:
        defect_scores = []
        for labels, (study, x, t, problem, scan) in setups.items():
            scores = []
            for seed in range(args.first_seed, args.first_seed + args.count):
                scores += run_trial(study, problem, scan, simulate_measurements(study, defect, x, t, seed))
            print_row([defect, *labels], scores)
            defect_scores += scores
        print_row([f"**{defect}**", "all", "all"], defect_scores)


if __name__ == "__main__":
    main()
