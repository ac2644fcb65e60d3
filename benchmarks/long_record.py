"""How time and memory scale with the length of a record: a temperature log, and one ten times as long.

    python benchmarks/long_record.py [--days 14] [--million]

The measurements are synthetic: daily and weekly waves travel down a streambed and are logged at five depths every 15
minutes. The top and bottom sensors are boundary conditions, and the other three determine diffusivity and seepage.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import harness
import numpy as np

DIFFUSIVITY = 8e-7
SEEPAGE = 1e-6
NOISE = 0.03
DEPTHS = np.linspace(0, 0.4, 5)
AMPLITUDES_BY_PERIOD = {86_400: 2.0, 43_200: 0.4, 500_000: 1.5}

PROBLEM = """fields = ["T"]
equations = ["T_t = kappa*T_zz - v*T_z"]
domain = {{ z = [0, 0.4], t = [0, {stop}] }}
parameters = {{ kappa = "LogUniform(1e-7, 1e-5)", v = "Normal(0, 1e-5)" }}
conditions = {{ "t = 0" = "T = first(z)", "z = 0" = "T = top(t)", "z = 0.4" = "T = bottom(t)" }}
data = [{blocks}]

[tables]
first = {{ file = "first.csv", argument = "z", value = "T" }}
top = {{ file = "log.csv", argument = "t", value = "T0" }}
bottom = {{ file = "log.csv", argument = "t", value = "T4" }}
"""


def compute_temperature(z, t):
    total = 14.0
    for period, amplitude in AMPLITUDES_BY_PERIOD.items():
        frequency = 2 * np.pi / period
        decay = (SEEPAGE - np.sqrt(SEEPAGE**2 + 4j * frequency * DIFFUSIVITY)) / (2 * DIFFUSIVITY)
        total = total + amplitude * np.exp(decay * z + 1j * frequency * t).real
    return total


def write_problem(directory, days):
    """Write the problem file and its tables, and return the number of measurements."""
    t = np.arange(0, days * 86_400 + 1, 900)
    z = np.linspace(0, 0.4, 41)
    record = compute_temperature(DEPTHS, t[:, None])
    record[:, 1:4] += np.random.default_rng(0).normal(0, NOISE, (len(t), 3))
    harness.write_csv(directory / "log.csv", np.c_[t, record], "t,T0,T1,T2,T3,T4")
    harness.write_csv(directory / "first.csv", np.c_[z, compute_temperature(z, 0)], "z,T")
    blocks = (f'{{ file = "log.csv", value = "T{k}", at = {{ z = {DEPTHS[k]:g} }} }}' for k in (1, 2, 3))
    (directory / "problem.toml").write_text(PROBLEM.format(stop=t[-1], blocks=", ".join(blocks)))
    return 3 * len(t)


def measure_fit(days):
    """Print the table row of one fit, and return its elapsed seconds and peak memory in MiB."""
    with tempfile.TemporaryDirectory() as directory:
        measurement_count = write_problem(Path(directory), days)
        # One worker, so that one process holds all the memory.
        arguments = ["infer", "problem.toml", "--out", "out", "--workers", "1"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        process = harness.measure_probpde(arguments, directory=directory, environment=environment)
        if process.exit_status:
            raise SystemExit(f"probpde failed on {days} days")
        kappa = json.loads(Path(directory, "out", "summary.json").read_text())["parameters"]["kappa"]
    mebibytes = process.peak_kibibytes / 1024
    print(
        f"| {days} | {measurement_count:,} | {process.elapsed_seconds:.1f} | {mebibytes:.0f} "
        f"| {kappa['mean']:.4e} ± {kappa['sd']:.1e} |"
    )
    return np.array([process.elapsed_seconds, mebibytes])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--days", type=int, default=14, help="the length of the shorter record")
    parser.add_argument("--million", action="store_true", help="add a record of a million measurements")
    options = parser.parse_args()
    print(f"| Days | Measurements | Seconds | Peak MiB | Diffusivity (true {DIFFUSIVITY:g}) |")
    print("|---:" * 5 + "|")
    short_cost = measure_fit(options.days)
    long_cost = measure_fit(10 * options.days)
    if options.million:
        measure_fit(3473)
    time_ratio, memory_ratio = long_cost / short_cost
    print(f"\nTen times the record takes {time_ratio:.1f} times the time and {memory_ratio:.1f} times the memory.")


if __name__ == "__main__":
    main()
