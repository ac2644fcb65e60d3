"""Time one global-engine likelihood on a GPU, against a bare Cholesky and all CPU cores. It needs CuPy.

python benchmarks/gpu.py [--points 16384] [--largest 40000]
"""

import argparse
import os
import platform
import statistics
import time

import cupy
import numpy as np

import probpde
from probpde.numerics.arrays import compute_rms
from probpde.numerics.functionals import Functionals
from probpde.solvers.global_engine.solver import GlobalSolver

SENSOR_POINTS = np.random.default_rng(0).random((25, 2))


def make_problem(**solver):
    return probpde.Problem(
        fields=["u"],
        equations=["div(exp(a*x*y)*grad(u)) = div(exp(x*y)*grad(sin(pi*x)*sin(pi*y)))"],
        domain={"x": [0, 1], "y": [0, 1]},
        conditions={"boundary": "u = 0"},
        parameters={"a": "Normal(1, 1)"},
        solver=solver,
    )


def time_function(function):
    """Return the median seconds after a warm-up call, and that call's result. Each call must copy it to the host."""
    first_result = function(1.0)
    seconds = []
    for value in (1.1, 1.2, 1.3, 1.4, 1.5):
        start = time.perf_counter()
        function(value)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), first_result


def time_likelihood(device, points):
    """Time the assembly, the factorisation and the predicted measurements, bypassing the CPU's limit on points."""
    pde_system = make_problem(points=points, device=device)._inverse_problem.get_system(0)
    solver = GlobalSolver.create_initial_solver(pde_system, {"a": 1.0})
    return time_function(lambda a: solver.solve({"a": a}).evaluate_mean(Functionals.from_points(SENSOR_POINTS)))


def time_bare_cholesky(points):
    matrix = cupy.eye(points) + cupy.exp(-cupy.abs(cupy.arange(points)[:, None] - cupy.arange(points)) / points)
    return time_function(lambda _: cupy.linalg.cholesky(matrix)[0, 0].get())[0]


def compare_likelihoods(points):
    cholesky_seconds = time_bare_cholesky(points)
    gpu_seconds, gpu_outputs = time_likelihood("gpu", points)
    print(f"Bare Cholesky of order {points:,}: {cholesky_seconds:.3f} s")
    print(f"Likelihood on the GPU: {gpu_seconds:.3f} s, {gpu_seconds / cholesky_seconds:.2f} times the bare Cholesky")
    cpu_seconds, cpu_outputs = time_likelihood("cpu", points)
    print(f"Likelihood on {os.process_cpu_count()} CPU cores: {cpu_seconds:.1f} s")
    print(f"Largest difference between the predictions: {np.abs(cpu_outputs - gpu_outputs).max():.0e}")


def time_verified_solve(points):
    memory_pool = cupy.get_default_memory_pool()
    memory_pool.free_all_blocks()
    start = time.perf_counter()
    solution = probpde.solve(make_problem(points=points, engine="global", device="gpu"), {"a": 1})
    errors = solution.mean(SENSOR_POINTS) - np.sin(np.pi * SENSOR_POINTS).prod(axis=1)
    z_scores = errors / solution.sd(SENSOR_POINTS)
    seconds = time.perf_counter() - start
    print(f"Solve on {points:,} points: {seconds:.1f} s, {memory_pool.total_bytes() / 1e9:.0f} GB of GPU memory")
    print(f"Verified: {solution.verified}, RMS error {compute_rms(errors):.0e}, RMS z {compute_rms(z_scores):.2f}")


def main(points, largest):
    gpu_name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    print(f"{gpu_name}, CuPy {cupy.__version__}, Python {platform.python_version()}")
    compare_likelihoods(points)
    time_verified_solve(largest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", type=int, default=16_384)
    parser.add_argument("--largest", type=int, default=40_000)
    main(**vars(parser.parse_args()))
