"""Utilities that the benchmarks share: seeded studies in a process pool, a file cache, and measured subprocesses."""

import contextlib
import hashlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import numpy as np

# NGSolve has its own thread pool, which ignores the other variables.
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NGS_NUM_THREADS"), "1"
)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def write_csv(path, table, header):
    np.savetxt(path, table, "%.10g", ",", header=header, comments="")


def load_or_compute(compute, cache_directory, name, source_files):
    """Return `compute()`, cached in a file whose name changes with the content of `source_files`."""
    source = b"".join(Path(file).read_bytes() for file in source_files)
    source_hash = hashlib.sha256(source).hexdigest()[:8]
    path = Path(cache_directory) / f"{name}-{source_hash}.pickle"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}")
        temporary_path.write_bytes(pickle.dumps(compute()))
        temporary_path.replace(path)
    return pickle.loads(path.read_bytes())


def run_seeds(run_seed, seeds, arguments, *, worker_count, verbose):
    """Return `run_seed(seed, *arguments)` for each seed, computed in single-threaded processes."""
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(run_seed, seed, *arguments) for seed in seeds]
        for future in as_completed(futures):
            if verbose:
                print(future.result(), flush=True)
    return [future.result() for future in futures]


def run_with_cpu_timeout(compute, timeout_seconds):
    """Return `compute()`, evaluated in a forked process so that native code can be interrupted too.

    Raises:
        TimeoutError: If the process used `timeout_seconds` of CPU time.
        ChildProcessError: If it ended without a result for another reason.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def send_result():
        signal.setitimer(signal.ITIMER_PROF, timeout_seconds)
        sender.send(compute())

    process = context.Process(target=send_result)
    with receiver:
        with sender:
            process.start()
        with contextlib.suppress(EOFError):
            try:
                return receiver.recv()
            finally:
                process.join()
    if process.exitcode == -signal.SIGPROF:
        raise TimeoutError(f"no result within {timeout_seconds:g} CPU s")
    raise ChildProcessError(f"the process ended with exit code {process.exitcode}")


def print_criteria(criteria):
    """Print each description in `criteria` with its outcome, and return whether all are met."""
    for description, is_met in criteria.items():
        print(f"{'pass' if is_met else 'FAIL'}: {description}")
    return all(criteria.values())


def format_status(result):
    if result.crashed:
        return "CRASH"
    return "verified" if result.verified else "UNVERIFIED"


def format_exception(error):
    """Return the type and message of `error` on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


class ProcessMeasurement(NamedTuple):
    exit_status: int
    elapsed_seconds: float
    cpu_seconds: float
    peak_kibibytes: int
    stderr: str  # empty unless captured


def measure_probpde(arguments, *, directory, environment=None, capture_stderr=False):
    """Run the probpde command in `directory`, as a new process, and return its resource usage."""
    return measure_python(
        ["-m", "probpde", *arguments], directory=directory, environment=environment, capture_stderr=capture_stderr
    )


def measure_python(arguments, *, directory, environment=None, capture_stderr=False):
    """Run a new Python process in `directory`, and return its resource usage."""
    command = [sys.executable, *arguments]
    stderr_target = subprocess.PIPE if capture_stderr else None
    start = time.perf_counter()
    with subprocess.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, stderr=stderr_target, text=True
    ) as process:
        stderr = process.stderr.read().strip() if capture_stderr else ""
        _, wait_status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(wait_status)
    elapsed_seconds = time.perf_counter() - start
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return ProcessMeasurement(process.returncode, elapsed_seconds, cpu_seconds, usage.ru_maxrss, stderr)
