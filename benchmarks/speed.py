"""probpde beside the alternatives, as ratios taken in one run, on one core and on all. It takes 15 minutes.

    pip install -e ".[bench]"
    python benchmarks/speed.py [--only NAME ...] [--problems DIR] [--repeats 3] [--cuqipy-python PATH]

It needs Linux, to set CPU affinity. `--problems` takes `DIR/NAME/problem.toml`, where that exists, instead of the
same problem with synthetic measurements. CUQIpy pins a NumPy that has no wheel for Python 3.14, so `darcy` is
timed only if `--cuqipy-python` names the interpreter of another environment, with cuqipy, emcee and scikit-fem.
The exit status is 1 if a fit fails, or if one of the textbook fits misses its target.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import speed_problems
import speed_textbook_problems
import speed_warm

import probpde
from probpde.model.formulas.lookup_tables import LookupTable

BENCHMARK_DIRECTORY = Path(__file__).parent
CORES = sorted(os.sched_getaffinity(0))
CORE_SETS = {"one core": CORES[:1], f"{len(CORES)} cores": CORES}
MIN_TEXTBOOK_RATIO = 3


def time_process(cores, *arguments, python=sys.executable, single_threaded=False):
    """Return the elapsed seconds and the last line of output of one Python process on `cores`.

    The alternatives are `single_threaded`; probpde chooses its thread count.
    """
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    if single_threaded:
        environment["OMP_NUM_THREADS"] = "1"
    start = time.perf_counter()
    process = subprocess.run(
        [python, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    if process.returncode:
        raise SystemExit(f"{arguments} failed:\n{process.stderr[-2000:]}")
    return time.perf_counter() - start, process.stdout.splitlines()[-1]


def export_arrays(problem_path, data_path):
    """Save the measurements and the lookup tables as arrays, so that the alternatives spend no time on parsing."""
    problem = probpde.load(problem_path)._inverse_problem
    formulas = [form.expression for form in problem.systems[0].forms]
    if problem.time:
        formulas += problem.time.initial_values.expressions.values()
    tables = {
        table.name: [table.knots, table.start_values] for formula in formulas for table in formula.atoms(LookupTable)
    }
    points = np.vstack([block.observation.compute_points({}) for block in problem.data_blocks])
    measurements = np.concatenate([block.values for block in problem.data_blocks])
    np.savez(data_path, points=points, measurements=measurements, **tables)


def get_min_ess(estimates):
    return min(estimate["ess"] for estimate in estimates.values())


def time_probpde(cores, problem_path, output_directory):
    """Return the median seconds of three fits, and the estimates."""
    arguments = ["-m", "probpde", "infer", problem_path, "--out", output_directory]
    seconds = statistics.median(time_process(cores, *arguments)[0] for _ in range(3))
    summary = json.loads((output_directory / "summary.json").read_text())
    return seconds, summary["parameters"] | summary["predictions"]


def time_emcee(cores, name, data_path):
    script = BENCHMARK_DIRECTORY / "speed_emcee.py"
    seconds, output = time_process(cores, script, name, data_path, str(len(cores)), single_threaded=True)
    return seconds, json.loads(output)


def time_pcn(data_path, cuqipy_python):
    """Return the seconds of sampling on one core, and the estimates."""
    script = BENCHMARK_DIRECTORY / "speed_pcn.py"
    _, output = time_process(CORES[:1], script, data_path, python=cuqipy_python, single_threaded=True)
    estimates = json.loads(output)
    seconds = estimates.pop("seconds")
    return seconds, estimates


def compare_fit(name, problem_path, work_directory, cuqipy_python):
    """Print the table row of one problem."""
    data_path = work_directory / "data.npz"
    export_arrays(problem_path, data_path)
    if name == "darcy":
        # Independent chains would scale perfectly, so one run serves for any number of cores.
        pcn_seconds, alternative_estimates = time_pcn(data_path, cuqipy_python)
    cells = []
    for cores in CORE_SETS.values():
        seconds, estimates = time_probpde(cores, problem_path, work_directory / f"{name}-out")
        if name == "darcy":
            alternative_seconds = pcn_seconds / len(cores) * get_min_ess(estimates) / get_min_ess(alternative_estimates)
        else:
            alternative_seconds, alternative_estimates = time_emcee(cores, name, data_path)
        cells.append(f"{seconds:.1f} | {alternative_seconds:.1f} | {alternative_seconds / seconds:.1f}")
    difference = max(
        abs(alternative["mean"] - estimates[key]["mean"]) / estimates[key]["sd"]
        for key, alternative in alternative_estimates.items()
    )
    print(f"| {name} | {' | '.join(cells)} | {get_min_ess(estimates):.0f} | {difference:.2f} |", flush=True)


def compare_textbook_fit(name, problem_path, work_directory, repeat_count):
    """Print the table row of one problem, and return the ratio of CPU times at equal effective sample size."""
    data_path = work_directory / "data.npz"
    export_arrays(problem_path, data_path)
    options = {"directory": work_directory, "environment": os.environ | harness.SINGLE_THREAD_ENVIRONMENT}
    cpu_seconds = []
    for repeat in range(repeat_count):
        # A new directory, so that no fit resumes from the checkpoint of another.
        output_directory = work_directory / f"{name}-out-{repeat}"
        arguments = ["infer", problem_path.resolve(), "--workers", "1", "--out", output_directory]
        process = harness.measure_probpde(arguments, capture_stderr=True, **options)
        if process.exit_status:
            print(f"| {name} | exit status {process.exit_status}: {' '.join(process.stderr[-200:].split())} |")
            return 0
        cpu_seconds.append(process.cpu_seconds)
    seconds = statistics.median(cpu_seconds)
    estimates = json.loads((output_directory / "summary.json").read_text())["parameters"]
    ess = get_min_ess(estimates)
    script = BENCHMARK_DIRECTORY / "speed_textbook_emcee.py"
    emcee = json.loads(time_process(CORES, script, name, data_path, single_threaded=True)[1])
    short_seconds, equal_seconds = (
        emcee["startup_seconds"] + count * emcee["seconds_per_effective_draw"] for count in (1000, ess)
    )
    difference = max(abs(mean - estimates[key]["mean"]) / estimates[key]["sd"] for key, mean in emcee["means"].items())
    print(
        f"| {name} | {seconds:.1f} | {ess:.0f} | {1000 * emcee['solve_seconds']:.1f} | {equal_seconds:.0f} "
        f"| {equal_seconds / seconds:.1f} | {short_seconds / seconds:.1f} | {difference:.2f} |",
        flush=True,
    )
    return equal_seconds / seconds


def compare_textbook_fits(names, options, work_directory):
    """Print the table of the textbook fits, and return whether each meets the target."""
    print(
        "\n| Textbook fit | probpde, CPU s | Effective draws | One LSODA solve, ms | emcee to as many, CPU s "
        "(extrapolated) | Ratio | Ratio if emcee stops at 1000 | Difference of the means, sd |"
        f"\n|---|{'---:|' * 7}"
    )
    criteria = {}
    for name in names:
        problem_path = prepare_problem(name, options.problems, work_directory)
        ratio = compare_textbook_fit(name, problem_path, work_directory, options.repeats)
        criteria[f"{name} at least {MIN_TEXTBOOK_RATIO} times as fast ({ratio:.1f})"] = ratio >= MIN_TEXTBOOK_RATIO
    print()
    return harness.print_criteria(criteria)


def compare_workloads(names, problem_path):
    """Print the table of the workloads in a warm process."""
    columns = " | ".join(f"Units, {label}" for label in CORE_SETS)
    print(f"\n| Warm process | {columns} | Alternative, as quoted | Accuracy |\n|---|---:|---:|---:|---|")
    for name in names:
        timings = []
        for cores in CORE_SETS.values():
            _, output = time_process(cores, BENCHMARK_DIRECTORY / "speed_warm.py", name, problem_path)
            timings.append(json.loads(output))
        cells = " | ".join(format(timing["units"], ".1f" if timing["units"] < 10 else ".0f") for timing in timings)
        print(f"| {name} | {cells} | {speed_warm.QUOTED_ALTERNATIVES[name]} | {timings[0]['accuracy']} |", flush=True)
    print(f"\nA unit was {1000 * timings[0]['unit']:.1f} ms.")


def prepare_problem(name, problems_directory, work_directory):
    """Return the path of the user's problem file, or else of one with synthetic measurements."""
    if problems_directory:
        path = problems_directory / name / "problem.toml"
        if path.exists():
            return path
    if not (work_directory / name).exists():
        module = speed_problems if name in speed_problems.PROBLEMS else speed_textbook_problems
        module.write_problem(name, work_directory / name)
    return work_directory / name / "problem.toml"


def run_comparisons(options, work_directory):
    """Print the tables, and return whether the targets are met."""
    fit_names = [name for name in speed_problems.PROBLEMS if name in options.only]
    if "darcy" in fit_names and not options.cuqipy_python:
        fit_names.remove("darcy")
    if fit_names:
        columns = " | ".join(f"probpde, {label}, s | Alternative, s | Ratio" for label in CORE_SETS)
        print(f"| Whole process | {columns} | Our effective draws | Difference of the means, sd |\n|---|{'---:|' * 8}")
    for name in fit_names:
        problem_path = prepare_problem(name, options.problems, work_directory)
        compare_fit(name, problem_path, work_directory, options.cuqipy_python)
    workload_names = [name for name in speed_warm.WORKLOADS if name in options.only]
    if workload_names:
        compare_workloads(workload_names, prepare_problem("reaction", options.problems, work_directory))
    textbook_names = [name for name in speed_textbook_problems.PROBLEMS if name in options.only]
    return not textbook_names or compare_textbook_fits(textbook_names, options, work_directory)


def main():
    all_names = [*speed_problems.PROBLEMS, *speed_warm.WORKLOADS, *speed_textbook_problems.PROBLEMS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=all_names, default=all_names, metavar="NAME")
    parser.add_argument("--problems", type=Path, metavar="DIR")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="runs of probpde for each textbook fit")
    parser.add_argument("--cuqipy-python", type=Path, metavar="PATH")
    with tempfile.TemporaryDirectory() as directory:
        raise SystemExit(0 if run_comparisons(parser.parse_args(), Path(directory)) else 1)


if __name__ == "__main__":
    main()
