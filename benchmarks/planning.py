"""`calibrate` and `design` on the bundled examples, with the default settings.

    python benchmarks/planning.py calibrate [NAME ...] [--runs N] [--workers 1]
    python benchmarks/planning.py design [NAME ...] [--workers 1]

Each prints a table for docs/method/planning.md. The exit status is 1 if an example's 95% coverage, as a mean over its
quantities, lies outside 90% to 99%, or if a design does not beat the median of random layouts.
"""

import argparse
import tempfile
import time
from pathlib import Path

import probpde
from probpde.io.inputs import examples

# The accepted range of the mean coverage of the 95% intervals.
_MIN_COVERAGE = 0.9
_MAX_COVERAGE = 0.99
RUN_COUNTS = {"poisson": 100, "fin": 100, "soil": 100, "aquifer": 60, "pumping": 60}
# The sensor count and the options. Without measurements, the noise is that of the example's synthetic data.
DESIGNS = {
    "fin": (4, {"noise": 0.3}),
    "wall": (4, {}),
    "aquifer": (6, {}),
    "pumping": (6, {"noise": 0.005, "where": "r > 5"}),
    "flash": (6, {"noise": 0.02, "where": "x = L"}),
}


def run_calibration(name: str, path: Path, options: argparse.Namespace) -> bool:
    """Print the example's table row, and return whether its coverage is acceptable."""
    run_count = options.runs or RUN_COUNTS.get(name, 100)
    start = time.process_time()
    result = probpde.calibrate(probpde.load(path), run_count, workers=options.workers, strict=False)
    table = result.summary()
    marginal = table.xs("marginal", level="likelihood")
    plug_in = table.xs("plug-in", level="likelihood")
    coverages = ", ".join(f"{quantity} {100 * coverage:.1f}" for quantity, coverage in marginal["95"].items())
    columns = (marginal["50"], marginal["80"], marginal["95"], plug_in["95"])
    means = " | ".join(f"{100 * column.mean():.1f}" for column in columns)
    seconds = (time.process_time() - start) / run_count
    print(f"| {name} | {result.counts['judged']} of {run_count} | {coverages} | {means} | {seconds:.1f} |", flush=True)
    for warning in result.warnings:
        print(f"    {warning.code}: {warning.message}")
    return result.verified and bool(_MIN_COVERAGE <= marginal["95"].mean() <= _MAX_COVERAGE)


def run_design(name: str, path: Path, options: argparse.Namespace) -> bool:
    """Print the example's table row, and return whether it beats random layouts with and without measurements."""
    sensor_count, settings = DESIGNS[name]
    cells = []
    factors = []
    for has_measurements in (True, False):
        if not has_measurements:
            path.with_name("readings.csv").unlink()
        start = time.process_time()
        result = probpde.design(path, sensor_count, workers=options.workers, **settings)
        factors.append(result.factor)
        cells.append(f"{result.factor:.2f} | {time.process_time() - start:.0f}")
    print(f"| {name} | {sensor_count} | {settings.get('where', '')} | {' | '.join(cells)} |", flush=True)
    return min(factors) > 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["calibrate", "design"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--runs", type=int)
    parser.add_argument("--workers", type=int, default=1, help="CPU seconds are counted only with one")
    options = parser.parse_args()
    run_study, default_names = (
        (run_calibration, RUN_COUNTS) if options.command == "calibrate" else (run_design, DESIGNS)
    )
    with tempfile.TemporaryDirectory() as directory:
        names = options.names or default_names
        passed = [run_study(name, examples.copy_example(name, Path(directory, name)), options) for name in names]
    return int(not all(passed))


if __name__ == "__main__":
    raise SystemExit(main())
