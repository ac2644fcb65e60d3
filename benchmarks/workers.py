"""The speed-up from a second worker, for whole processes on an idle machine. Each study takes under two minutes.

    python benchmarks/workers.py calibrate [--example fin] [--runs 80]
    python benchmarks/workers.py infer [--example aquifer]

Each prints a table for docs/method/scaling.md. The exit status is 1 if the results differ in any way, or if two workers
calibrate less than 1.7 times as fast as one. `calibrate` needs the extra `cluster`.
"""

import argparse
import heapq
import json
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from probpde.io.inputs import examples

MIN_SPEEDUP = 1.7
# The CLI, patched to write the duration of each task to tasks.json.
TIMED_CLI_SCRIPT = """
import atexit, json, pathlib
from probpde.__main__ import main
from probpde.parallel.scheduler import _Batch
seconds = []
store_result = _Batch._store_result
def store_result_and_duration(batch, index, result):
    seconds.append(result.seconds)
    store_result(batch, index, result)
_Batch._store_result = store_result_and_duration
atexit.register(lambda: pathlib.Path("tasks.json").write_text(json.dumps(seconds)))
main()
"""


def run_cli(directory: Path, text: str, timeout: float | None = None) -> tuple[float, bytes]:
    """Return the elapsed seconds and the contents of summary.json. The process is killed after `timeout` seconds."""
    start_time = time.perf_counter()
    arguments = [sys.executable, "-c", TIMED_CLI_SCRIPT, *text.split(), "--out", "out"]
    subprocess.run(arguments, cwd=directory, check=True, capture_output=True, timeout=timeout)
    return time.perf_counter() - start_time, (directory / "out/summary.json").read_bytes()


def measure_submission_seconds(count: int = 300) -> float:
    """Return the seconds per trivial task, for the round trip through a Dask scheduler with two workers."""
    from distributed import Client, LocalCluster

    from probpde.parallel.dask_pool import ClusterPool
    from probpde.parallel.jobs import Job, use_runner
    from probpde.parallel.scheduler import Scheduler

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
        closing(ClusterPool(client, print)) as pool,
        use_runner(Scheduler(pool, None)),
    ):
        start_time = time.perf_counter()
        list(Job(abs, "nothing", expected_seconds=1).map(range(count)))
        return (time.perf_counter() - start_time) / count


def simulate_makespan(task_seconds: np.ndarray, worker_count: int, submission_seconds: float) -> float:
    """Return the total seconds if tasks are submitted sequentially, each to the worker that is free first."""
    free_times = [0.0] * worker_count
    for number, seconds in enumerate(task_seconds, start=1):
        heapq.heapreplace(free_times, max(free_times[0], number * submission_seconds) + seconds)
    return max(free_times)


def benchmark_calibrate(directory: Path, runs: int) -> bool:
    serial_seconds, summary = run_cli(directory, f"calibrate problem.toml --runs {runs} --workers 1")
    task_seconds = np.array(json.loads((directory / "tasks.json").read_text())[-runs:])
    parallel_seconds, other_summary = run_cli(directory, f"calibrate problem.toml --runs {runs} --workers 2")
    overhead_seconds = serial_seconds - task_seconds.sum()
    submission_seconds = measure_submission_seconds()
    speedup = serial_seconds / parallel_seconds
    print(f"| One worker | {serial_seconds:.1f} s |")
    print(f"| Two workers | {parallel_seconds:.1f} s, {speedup:.2f} times as fast |")
    print(f"| A run | {task_seconds.mean():.2f} s on average, {task_seconds.max():.2f} s at most |")
    print(f"| Starting, the first fit and the report | {overhead_seconds:.1f} s |")
    print(f"| Sending a task through a scheduler | {1000 * submission_seconds:.1f} ms |\n")
    for count in (100, 1000, 10_000):
        sampled_seconds = np.random.default_rng(0).choice(task_seconds, count)
        total_seconds = overhead_seconds + sampled_seconds.sum()
        cluster_seconds = overhead_seconds + simulate_makespan(sampled_seconds, 100, submission_seconds)
        print(
            f"| {count:,} | {total_seconds:,.0f} s | {cluster_seconds:.0f} s | {total_seconds / cluster_seconds:.0f} |"
        )
    print(f"\nThe summaries are {'the same' if other_summary == summary else 'DIFFERENT'}.")
    return other_summary == summary and speedup >= MIN_SPEEDUP


def benchmark_infer(directory: Path) -> bool:
    are_summaries_equal = []
    for sampler in ("", '[sampler]\nmethod = "mcmc"\n'):
        with (directory / "problem.toml").open("a", encoding="utf-8") as file:
            file.write(sampler)
        serial_seconds, summary = run_cli(directory, "infer problem.toml --workers 1")
        parallel_seconds, other_summary = run_cli(directory, "infer problem.toml")
        solves = json.loads(summary)["solver"]["solves"]
        method = "mcmc" if sampler else "auto"
        print(f"| `{method}` | {solves:,} | {serial_seconds:.1f} s | {parallel_seconds:.1f} s |")
        are_summaries_equal.append(other_summary == summary)
    timeout = 0.8 * serial_seconds
    with suppress(subprocess.TimeoutExpired):
        run_cli(directory, "infer problem.toml --workers 1", timeout=timeout)
    size = (directory / "out/checkpoint.sqlite").stat().st_size
    resume_seconds, other_summary = run_cli(directory, "infer problem.toml --workers 1 --resume")
    print(f"Killed after {timeout:.1f} s with {size / 1e6:.1f} MB saved, and resumed in {resume_seconds:.1f} s.")
    print(f"The summaries are {'the same' if all(are_summaries_equal) and other_summary == summary else 'DIFFERENT'}.")
    return all(are_summaries_equal) and other_summary == summary


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["calibrate", "infer"], nargs="?", default="calibrate")
    parser.add_argument("--example")
    parser.add_argument("--runs", type=int, default=80)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        name = options.example or ("fin" if options.command == "calibrate" else "aquifer")
        directory = examples.copy_example(name, Path(temporary_directory, name)).parent
        has_passed = (
            benchmark_calibrate(directory, options.runs)
            if options.command == "calibrate"
            else benchmark_infer(directory)
        )
        return 0 if has_passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
