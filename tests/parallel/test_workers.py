"""Local workers and a real Dask cluster: the result of a solve does not depend on where it runs."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import dask
import distributed
import numpy as np
import psutil
import pytest
from helpers import SQUARE, CopyingPool, build_fin_problem, build_problem, make_origin, wait_until
from typer.testing import CliRunner

import probpde
from probpde.api import execution
from probpde.cli import app
from probpde.inference.branches import pseudo_marginal
from probpde.inference.branches.screening import BranchScreening
from probpde.inference.forward import forward_model as forward
from probpde.inference.refinement.coarse_solvers import create_coarse_forward
from probpde.io.outputs import checkpoint as checkpoints
from probpde.parallel import dask_pool, scheduler, task_chunks
from probpde.parallel.jobs import Job, use_runner
from probpde.parallel.pools import LocalPool
from probpde.parallel.scheduler import Scheduler
from probpde.planning.design import driver as design_driver
from probpde.planning.design import scenarios

X = np.linspace(0.1, 0.9, 5)


def make_data_blocks(values, noise=0.01, **coordinates):
    return [{"file": {"x": X, "u": values, **coordinates}, "noise": noise}]


def make_cubic_problem(**options):
    conditions = {"x = 0": "u = 1", "x = 1": "u = 1/(sqrt(k/2) + 1)"}
    solver = {"branches": "first", "points": 12}
    return build_problem(
        "u_xx = k*u^3",
        conditions,
        parameters={"k": "Uniform(2, 20)"},
        data=make_data_blocks(1 / (2 * X + 1)),
        solver=solver,
        **options,
    )


def run_on_pool(pool, function, checkpoint_store=None):
    with closing(pool), use_runner(Scheduler(pool, checkpoint_store)):
        return function()


LAYERS = "diff(where(x < a, 1, 5)*u_x, x)"
PROBLEM_FACTORIES = {
    "global": lambda: build_fin_problem(solver={"engine": "global"}),
    "moving interface": lambda: build_problem(
        f"-{LAYERS} = 1", parameters={"a": "Uniform(0.3, 0.6)"}, data=make_data_blocks(X)
    ),
    "moving interface in 2-D": lambda: build_problem(
        "-div(where(x < a, 1, 5)*grad(u)) = 1",
        domain=SQUARE,
        parameters={"a": "Uniform(0.4, 0.5)"},
        data=make_data_blocks(X, y=X),
        solver={"points": 150},
    ),
    "transient": lambda: build_problem(
        "u_t = diff(exp(a*u)*u_x, x)",
        {"boundary": "u = 0", "t = 0": "u = sin(pi*x)"},
        {"x": [0, 1], "t": [0, 0.1]},
        parameters={"a": "Uniform(0.1, 1)"},
        data=make_data_blocks(X, t=X / 10),
    ),
    "nonlinear": make_cubic_problem,
}


@pytest.mark.parametrize("name", PROBLEM_FACTORIES)
def test_solve_is_independent_of_history_and_pickling(name):
    model = PROBLEM_FACTORIES[name]()._inverse_problem
    solve = create_coarse_forward(model, str)[0].clone_for_worker()._solve_row_on_copies
    pickled_solve = pickle.dumps(solve)
    standard_normal = np.outer([-1, 0.5, 1], np.ones(len(model.priors)))
    values = forward.transform_to_parameters(model, standard_normal)
    rows = np.column_stack(list(values.values()))
    serial_result = [solve(row).solver_outputs for row in rows]
    assert np.isfinite(serial_result).all()
    reversed_result = [result.solver_outputs for result in map(pickle.loads(pickled_solve), rows[::-1])]
    np.testing.assert_array_equal(serial_result[::-1], reversed_result)
    np.testing.assert_array_equal(serial_result[1], pickle.loads(pickle.dumps(solve))(rows[1]).solver_outputs)


def test_continuation_cache_is_independent_of_worker_pool():
    def solve_batches():
        branch = create_coarse_forward(make_cubic_problem()._inverse_problem, str)[0].clone_for_worker()
        branch.warm_up_solve_count = 4
        return [branch(np.random.default_rng(seed).normal(size=(12, 1))) for seed in (0, 1)], branch.solvers[
            0
        ]._parameter_vectors

    pool = CopyingPool()
    serial_result, serial_points = solve_batches()
    parallel_result, parallel_points = run_on_pool(pool, solve_batches)
    assert pool.chunk_count > 2
    np.testing.assert_array_equal(serial_result, parallel_result)
    np.testing.assert_array_equal(serial_points, parallel_points)


def test_pseudo_marginal_estimates_are_independent_of_workers_and_resume(monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoints, "_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(pseudo_marginal, "_WARM_UP_SOLVE_COUNT", 2)
    screening = BranchScreening(make_cubic_problem(sampler={"method": "pseudo-marginal"})._inverse_problem, str)
    branch = pseudo_marginal._CoarseBranch(screening, 0, str)
    density = pseudo_marginal._EstimatedDensity(screening, [branch], np.random.default_rng(0))
    z = np.repeat(density.build_initial_proposal().draw_states(4, density.generator), 2, axis=0)

    def estimate_log_densities():
        density.generator = np.random.default_rng(1)
        return density(z)

    serial_result = estimate_log_densities()
    for resume in (False, True):
        pool = CopyingPool()
        with checkpoints.open_checkpoint(tmp_path, make_origin(), dict, resume=resume) as checkpoint_store:
            np.testing.assert_array_equal(run_on_pool(pool, estimate_log_densities, checkpoint_store), serial_result)
        assert bool(pool.chunk_count) != resume
    assert len(set(serial_result)) == len(z)


def test_design_is_independent_of_worker_pool(monkeypatch):
    monkeypatch.setattr(scenarios, "_WIDE_DRAW_COUNTS", (2, 1))
    monkeypatch.setattr(design_driver, "_SEPARATELY_SOLVED_LAYOUT_COUNT", 1)
    content = build_fin_problem(data=[], solver={"points": 5})
    serial_result = probpde.design(content, 2, noise=1e-4, workers=1)
    pool = CopyingPool()
    monkeypatch.setattr(execution, "_create_pool", lambda *_: pool)
    assert probpde.design(content, 2, noise=1e-4)._summary == serial_result._summary
    assert pool.chunk_count == 3 + 2


class FakeLocalPool(LocalPool):
    """Reports a size, but starts no process."""

    def grow_to(self, size):
        self._size = min(size, self.max_size)


@pytest.mark.parametrize(
    ("core_count", "batch_count", "task_count", "task_seconds", "is_sent"),
    [
        (8, 1, 130, 0.02, False),
        (8, 1, 4000, 0.02, True),
        (8, 1, 3, 5.0, True),
        (8, 1, 1, 60.0, False),
        (8, 3, 24, 0.01, False),
        (8, 30, 24, 0.01, True),
        (8, 3000, 4, 0.0005, False),
        (1, 1, 4000, 1.0, False),
    ],
)
def test_workers_start_only_if_they_save_time(core_count, batch_count, task_count, task_seconds, is_sent):
    runner = Scheduler(FakeLocalPool(core_count), None)
    decisions = (
        runner.prepare_workers(remaining_count, task_seconds, has_long_tasks=False)
        for _ in range(batch_count)
        for remaining_count in range(task_count, 0, -1)
    )
    assert any(decisions) == is_sent == bool(runner.pool.size)


def test_default_worker_count_is_limited_by_memory(monkeypatch):
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**6))
    with closing(LocalPool(None)) as pool:
        pool.grow_to(8)
        assert (pool.size, pool.max_size) == (0, 1)


def test_short_fit_starts_no_worker_and_writes_no_checkpoint(tmp_path):
    script = (
        "import itertools, sys, time, helpers, probpde\n"
        "time.perf_counter = time.monotonic = itertools.count(0, 0.002).__next__\n"
        "probpde.infer(helpers.build_fin_problem(), workers=8, checkpoint=sys.argv[1])\n"
        "print({'joblib', 'dask', 'distributed'} & set(sys.modules))\n"
    )
    command = [sys.executable, "-c", script, tmp_path / "out"]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True) == "set()\n"
    assert not list(tmp_path.iterdir())


def test_infer_gives_same_draws_on_local_workers(monkeypatch):
    serial_result = probpde.infer(build_fin_problem(), workers=1)
    submitted_chunks = []
    submit_original = LocalPool.submit_chunk
    monkeypatch.setattr(scheduler, "_MIN_SAVED_SECONDS", 0)
    monkeypatch.setattr(LocalPool, "latency", 1e-6)
    monkeypatch.setattr(
        LocalPool, "submit_chunk", lambda pool, chunk: submitted_chunks.append(chunk) or submit_original(pool, chunk)
    )
    parallel_result = probpde.infer(build_fin_problem(), workers=2)
    assert any(chunk.function is None for chunk in submitted_chunks)
    assert parallel_result._summary == serial_result._summary
    np.testing.assert_array_equal(parallel_result.draws["rate"], serial_result.draws["rate"])


def test_run_survives_killed_local_worker():
    def iterate_and_kill_worker():
        for index, result in enumerate(Job(abs, "", expected_seconds=1).map(range(-30, 0))):
            if index == 3:
                os.kill(next(iter(pool._executor._processes)), signal.SIGKILL)
                wait_until(lambda: pool._executor._flags.broken)
            yield result
        # Every result above may have arrived before the kill, but this job meets the broken pool.
        yield from Job(abs, "", expected_seconds=1).map(range(-40, -30))

    pool = LocalPool(2)
    assert run_on_pool(pool, lambda: list(iterate_and_kill_worker())) == [*range(30, 0, -1), *range(40, 30, -1)]
    assert pool.max_size == 1


def test_local_workers_exit_when_parent_is_killed():
    script = "import subprocess_targets; subprocess_targets.start_workers_and_block()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[1], **pipes) as parent:
        assert psutil.Process(int(parent.stdout.readline())).ppid() == parent.pid
        parent.kill()
        # The pipe reaches end of file only when every process that inherited it has exited.
        assert parent.communicate(timeout=60)[0] == b""


class Cluster:
    """A scheduler and two workers on loopback, in a directory that has none of the problem's files."""

    def __init__(self, directory, stack):
        self._directory = directory
        self._stack = stack
        self.scheduler = self._start_process("scheduler", "--port", "0")
        self.workers = [self._start_process("worker", "--no-nanny", "--nthreads", threads) for threads in ("2", "1")]
        self.client = stack.enter_context(
            distributed.Client(scheduler_file=str(directory / "scheduler.json"), set_as_default=False, timeout=60)
        )
        self.client.wait_for_workers(2, timeout=60)

    def count_executed_tasks(self):
        return sum(self.client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    def _start_process(self, role, *options):
        common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask", role, *options, *common, "--scheduler-file", "scheduler.json"]
        with (self._directory / "log").open("a") as log:
            process = self._stack.enter_context(subprocess.Popen(command, cwd=self._directory, stdout=log, stderr=log))
        self._stack.callback(process.kill)
        return process


def run_cli(text, expected_exit_code=0):
    result = CliRunner().invoke(app, text.split(), catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result.output


def test_dask_cluster_gives_same_results_and_survives_killed_worker(tmp_path, monkeypatch):
    """These cases share one test, since a cluster takes seconds to start."""
    monkeypatch.chdir(tmp_path)
    Path("cluster").mkdir()
    run_cli("example poisson")
    content = probpde.load("poisson/problem.toml")
    with ExitStack() as stack:
        cluster = Cluster(tmp_path / "cluster", stack)

        monkeypatch.setattr(dask_pool.ClusterPool, "latency", 1e-4)
        run_cli(f"infer poisson/problem.toml --scheduler {cluster.client.scheduler.address} --out remote")
        assert cluster.count_executed_tasks() > 1
        assert probpde.infer(content, workers=1)._summary.items() <= probpde.load_result("remote").contents.items()

        def kill_busy_worker(message):
            if message.startswith("1 of"):
                busy_pids = cluster.client.run(lambda dask_worker: dask_worker.state.executing_count and os.getpid())
                next(worker for worker in cluster.workers if worker.pid in busy_pids.values()).kill()

        for name in ("problem.toml", "readings.csv"):
            Path("poisson", name).unlink()
        parallel_result = probpde.calibrate(content, 4, client=cluster.client, progress=kill_busy_worker)
        assert len(cluster.client.nthreads()) == 1
        assert json.dumps(parallel_result._summary) == json.dumps(probpde.calibrate(content, 4, workers=1)._summary)

        def kill_scheduler():
            for _ in Job(abs, "", expected_seconds=1).map(range(1000)):
                cluster.scheduler.kill()

        address = cluster.client.scheduler.address
        cluster.client.close()
        with (
            dask.config.set({"distributed.comm.timeouts.connect": "2s"}),
            pytest.raises(probpde.UnresolvedError, match="The scheduler was lost"),
        ):
            run_on_pool(dask_pool.ClusterPool(address, str), kill_scheduler)


@pytest.mark.parametrize("worker_count", [1, 2])
def test_run_finishes_when_worker_is_paused_for_memory(worker_count, monkeypatch):
    """With one worker the main process takes over, and with two the other worker does."""
    monkeypatch.setattr(dask_pool, "_STALL_TIMEOUT_SECONDS", 0)
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        distributed.LocalCluster(n_workers=worker_count, threads_per_worker=1, **options) as local_cluster,
        distributed.Client(local_cluster, set_as_default=False) as client,
    ):
        worker = local_cluster.workers[0]

        def exhaust_memory(task):
            worker.memory_manager.memory_limit = 1
            wait_until(lambda: worker.status.name == "paused")
            return abs(task)

        # The workers are threads of this process, so they can be given a function that does not pickle.
        monkeypatch.setattr(sys.modules[__name__], "_shared_function", exhaust_memory)
        job = Job(call_shared_function, "", expected_seconds=1)
        results = run_on_pool(dask_pool.ClusterPool(client, str), lambda: list(job.map(range(-8, 0))))
        assert worker.status.name == "paused"
    assert results == list(range(8, 0, -1))


_shared_function = None


def call_shared_function(task):
    return _shared_function(task)


def test_worker_rejects_different_source_hash():
    with pytest.raises(probpde.InputError, match="a worker has another version"):
        task_chunks.TaskChunk("another", "job", pickle.dumps(abs), pickle.dumps([1]))()


def test_unreachable_scheduler_gives_one_line_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli("example poisson")
    with socket.socket() as bound_socket, dask.config.set({"distributed.comm.timeouts.connect": "100ms"}):
        bound_socket.bind(("127.0.0.1", 0))
        output = run_cli(f"calibrate poisson/problem.toml --scheduler 127.0.0.1:{bound_socket.getsockname()[1]}", 2)
    assert "cannot reach the scheduler" in output
    assert output.count("\n") == 1
    assert not Path("poisson-calibration").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"client": 3}, "a distributed.Client or an address"),
        ({"client": ""}, "a distributed.Client or an address"),
        ({"client": "nonsense://"}, "cannot reach the scheduler"),
        ({"client": 3, "workers": 2}, "only one of the two"),
        ({"resume": True}, "give its directory as `checkpoint`"),
    ],
)
def test_invalid_execution_options_are_rejected(options, message):
    with pytest.raises(probpde.InputError, match=message):
        probpde.infer(build_fin_problem(), **options)
