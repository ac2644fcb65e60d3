"""Fits of 3-D parts beside a hand-written NGSolve script, and beside the same elements under emcee.

    pip install -e ".[bench]"
    python benchmarks/speed_parts.py PEER_SCRIPT CASES_DIRECTORY [--only NAME ...] [--repeats 3] [--timeout 120]

`CASES_DIRECTORY/NAME` has `problem.toml` and `readings.csv`, and `python PEER_SCRIPT CASES_DIRECTORY/NAME` fits it.
Times are the median CPU seconds of whole processes with one thread, run in turn. That of emcee is extrapolated: see
`speed_parts_emcee.py`. The exit status is 1 if a target is missed or a fit fails.
"""

import argparse
import json
import os
import resource
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import harness

CASES = ("heated-block", "buried-sphere", "drilled-bracket")
MAX_PEER_RATIO = 4
MIN_EMCEE_RATIO = 20
_EMCEE_SCRIPT = Path(__file__).with_name("speed_parts_emcee.py").resolve()


class Comparison(NamedTuple):
    name: str
    seconds: float
    peer_seconds: float
    emcee: dict  # the output of speed_parts_emcee.py
    peak_mebibytes: float
    mean_difference: float  # the largest between probpde and emcee, in probpde's sd
    failure: str = ""  # empty if every fit by probpde ended with exit status 0

    @property
    def peer_ratio(self):
        return self.seconds / self.peer_seconds

    @property
    def emcee_ratio(self):
        return self.emcee["seconds"] / self.seconds


def compare_case(peer_script, case_directory, repeat_count, work_directory):
    environment = os.environ | harness.SINGLE_THREAD_ENVIRONMENT
    options = {"directory": work_directory, "environment": environment, "capture_stderr": True}

    def measure_alternative(*arguments):
        process = harness.measure_python(arguments, **options)
        if process.exit_status:
            raise SystemExit(f"{arguments[0]} ended with exit status {process.exit_status}:\n{process.stderr[-2000:]}")
        return process.cpu_seconds

    fits, peer_seconds, emcee_estimates = [], [], []
    emcee_path = work_directory / "emcee.json"
    for repeat in range(repeat_count):
        # A new directory, so that no fit resumes from the checkpoint of another.
        output_directory = work_directory / f"{case_directory.name}-{repeat}"
        arguments = ["infer", case_directory / "problem.toml", "--workers", "1", "--out", output_directory]
        fits.append(harness.measure_probpde(arguments, **options))
        peer_seconds.append(measure_alternative(peer_script, case_directory))
        measure_alternative(_EMCEE_SCRIPT, peer_script, case_directory, emcee_path)
        emcee_estimates.append(json.loads(emcee_path.read_text()))
        if fits[-1].exit_status:
            break
    emcee = sorted(emcee_estimates, key=lambda estimate: estimate["seconds"])[(len(emcee_estimates) - 1) // 2]
    failure, mean_difference = "", float("nan")
    if fits[-1].exit_status:
        failure = " ".join(f"exit status {fits[-1].exit_status} {fits[-1].stderr[-200:]}".split())
    else:
        estimates = json.loads((output_directory / "summary.json").read_text())["parameters"].values()
        pairs = zip(estimates, emcee["means"], strict=True)
        mean_difference = max(abs(estimate["mean"] - mean) / estimate["sd"] for estimate, mean in pairs)
    return Comparison(
        case_directory.name,
        statistics.median(fit.cpu_seconds for fit in fits),
        statistics.median(peer_seconds),
        emcee,
        max(fit.peak_kibibytes for fit in fits) / 1024,
        mean_difference,
        failure,
    )


def print_report(comparisons):
    """Print the table and the targets, and return whether all the targets are met."""
    print(
        "| Case | probpde, s | Peak MiB | Script, s | probpde / script | emcee, s (extrapolated) | emcee / probpde "
        f"| Difference of the means, sd |\n|---|{'---:|' * 7}"
    )
    for row in comparisons:
        print(
            f"| {row.name} | {row.seconds:.1f} | {row.peak_mebibytes:.0f} | {row.peer_seconds:.1f} "
            f"| {row.peer_ratio:.1f} | {row.emcee['seconds']:.0f} | {row.emcee_ratio:.1f} | {row.mean_difference:.2f} |"
        )
    print("\nemcee's time is its set-up and overhead, plus the evaluations that it needed on a reduced basis times the")
    print("measured cost of a full solve.")
    for row in comparisons:
        print(
            "{}: {evaluation_count} evaluations for {ess:.0f} effective draws; {solve_seconds:.4f} s each, the mean of "
            "{timed_solve_count} solves with {unknown_count} unknowns; the models differ by {surrogate_shift:.2f} sd"
            .format(row.name, **row.emcee)
        )  # fmt: skip
    print()
    targets = {}
    for row in comparisons:
        if row.failure:
            targets[f"{row.name}: probpde ended with {row.failure}"] = False
            continue
        peer_target = f"{row.name}: at most {MAX_PEER_RATIO} times the script ({row.peer_ratio:.1f})"
        emcee_target = f"{row.name}: at least {MIN_EMCEE_RATIO} times as fast as emcee ({row.emcee_ratio:.1f})"
        targets |= {peer_target: row.peer_ratio <= MAX_PEER_RATIO, emcee_target: row.emcee_ratio >= MIN_EMCEE_RATIO}
    return harness.print_criteria(targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer_script", type=Path)
    parser.add_argument("cases_directory", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, metavar="NAME")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each process")
    parser.add_argument("--timeout", type=int, default=120, metavar="SECONDS", help="the CPU limit of each process")
    options = parser.parse_args()
    if min(options.repeats, options.timeout) < 1:
        parser.error("--repeats and --timeout must be at least 1")
    case_directories = [options.cases_directory.resolve() / name for name in options.only]
    for path in (options.peer_script, *(directory / "problem.toml" for directory in case_directories)):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    # Each child process inherits this limit. At the hard limit it is killed, with no core dump.
    resource.setrlimit(resource.RLIMIT_CPU, (options.timeout, options.timeout))
    with tempfile.TemporaryDirectory() as work_directory:
        comparisons = [
            compare_case(options.peer_script.resolve(), directory, options.repeats, Path(work_directory))
            for directory in case_directories
        ]
    raise SystemExit(0 if print_report(comparisons) else 1)


if __name__ == "__main__":
    main()
