"""The cost of a hierarchical fit against the number of specimens, and the coverage of its credible intervals.

python benchmarks/specimens.py scaling
python benchmarks/specimens.py coverage --count 100
"""

import argparse
import os
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from harness import SINGLE_THREAD_ENVIRONMENT, compute_rms, measure_probpde, print_criteria, write_csv

import probpde

X = np.linspace(0.2, 1, 5)
SPECIMEN_COUNTS = (200, 2000)
MAX_TIME_RATIO = 12
PROBLEM = """
fields = ["T"]
equations = ["T_xx = h*T"]
domain = { x = [0, 1] }
conditions = { "x = 0" = "T = 1", "x = 1" = "T_x = 0" }
data = [{ file = "data.csv" }]

[parameters]
mu = "Normal(1, 0.5)"
tau = "HalfNormal(0.3)"
h = { prior = "LogNormal(mu, tau)", per = "sample" }
"""
# By name, the number of specimens and the noise sd. With the larger noise, tau is weakly determined: a funnel.
STUDIES = {"8 specimens, noise 0.01": (8, 0.01), "40 specimens, noise 0.1": (40, 0.1)}


def simulate_fins(rng, specimen_count, noise, mu, tau):
    """Return the true h of each specimen, and a table of sample, x and T from the closed-form solution."""
    h = rng.lognormal(mu, tau, specimen_count)
    sample = np.repeat(np.arange(specimen_count), len(X))
    x = np.tile(X, specimen_count)
    exact = np.cosh(np.sqrt(h[sample]) * (1 - x)) / np.cosh(np.sqrt(h[sample]))
    return h, np.column_stack([sample, x, exact + rng.normal(0, noise, len(x))])


def write_problem(directory, table):
    write_csv(directory / "data.csv", table, "sample,x,T")
    (directory / "fins.toml").write_text(PROBLEM)
    return directory / "fins.toml"


def measure_scaling():
    measurements = []
    for specimen_count in SPECIMEN_COUNTS:
        with tempfile.TemporaryDirectory() as name:
            _, table = simulate_fins(np.random.default_rng(0), specimen_count, 0.01, 1, 0.3)
            arguments = ["infer", str(write_problem(Path(name), table)), "--workers", "1", "--out", "out"]
            measurement = measure_probpde(arguments, directory=name, environment=os.environ | SINGLE_THREAD_ENVIRONMENT)
            solve_count = probpde.load_result(Path(name, "out")).contents["solver"]["solves"]
        measurements.append(measurement)
        print(
            f"{specimen_count:5,} specimens: {measurement.cpu_seconds:5.1f} CPU s, "
            f"{measurement.peak_kibibytes / 1024:4.0f} MiB at the peak, {solve_count} solves"
        )
    ratio = measurements[1].cpu_seconds / measurements[0].cpu_seconds
    return {
        "both fits are verified": not any(measurement.exit_status for measurement in measurements),
        f"the ratio of CPU times, {ratio:.1f}, is at most {MAX_TIME_RATIO}": ratio <= MAX_TIME_RATIO,
    }


def run_trial(study, seed):
    """Return for mu, tau and h whether each 95% interval covers the truth and its z-score; None if not verified."""
    specimen_count, noise = STUDIES[study]
    rng = np.random.default_rng([seed, specimen_count])
    mu = rng.normal(1, 0.5)
    tau = abs(rng.normal(0, 0.3))
    h, table = simulate_fins(rng, specimen_count, noise, mu, tau)
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        posterior = probpde.infer(probpde.load(write_problem(Path(name), table)), workers=1, strict=False)
    if not posterior.verified:
        return None
    scores = {}
    for name, truth in {"mu": mu, "tau": tau, "h[0]": h[0]}.items():
        draws = posterior.draws[name]
        lower, upper = np.quantile(draws, [0.025, 0.975])
        scores[name] = (lower <= truth <= upper, (draws.mean() - truth) / draws.std())
    return scores


def measure_coverage(count):
    criteria = {}
    for study in STUDIES:
        trials = list(filter(None, (run_trial(study, seed) for seed in range(count))))
        print(f"{study}: {len(trials)} of {count} fits are verified")
        # Three binomial standard errors below 95%.
        min_coverage = 0.95 - 3 * np.sqrt(0.95 * 0.05 / count)
        for name in trials[0]:
            is_covered, z_scores = np.transpose([trial[name] for trial in trials])
            print(f"  {name:5} covered {is_covered.sum():.0f} times, RMS of error over sd {compute_rms(z_scores):.2f}")
            criteria[f"{study}: the coverage of {name} is at least {min_coverage:.0%}"] = (
                is_covered.mean() >= min_coverage
            )
    return criteria


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["scaling", "coverage"])
    parser.add_argument("--count", type=int, default=100, help="The number of data sets in each study of coverage.")
    arguments = parser.parse_args()
    criteria = measure_scaling() if arguments.study == "scaling" else measure_coverage(arguments.count)
    return 0 if print_criteria(criteria) else 1


if __name__ == "__main__":
    sys.exit(main())
