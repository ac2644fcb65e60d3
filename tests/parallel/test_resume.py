"""Checkpoints and saving, in runs that are killed, interrupted, out of disk space or concurrent."""

import errno
import fcntl
import itertools
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import subprocess_targets
from helpers import CopyingPool, build_fin_problem, build_problem, make_origin, simulate_fin_measurements, wait_until
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from typer.testing import CliRunner

import probpde
from probpde.api import execution
from probpde.cli import app
from probpde.io.outputs import checkpoint as checkpoints
from probpde.io.outputs import directory
from probpde.io.outputs.directory import lock_directory, replace_result
from probpde.io.outputs.ownership import write_result
from probpde.io.outputs.provenance import Origin
from probpde.parallel import scheduler
from probpde.parallel.jobs import Job, use_runner
from probpde.parallel.pools import LocalPool
from probpde.parallel.serialisation import decode_record, encode_record
from probpde.parallel.task_chunks import TaskResult
from probpde.planning.calibration.coverage import RankStatistic, Trial
from probpde.planning.design import scenarios

CALIBRATE = "calibrate poisson/problem.toml --runs 3 --workers 1 --out out"
INFER = "infer poisson/problem.toml --workers 1 --out out"

# The fork server imports the library once, for all the processes that the tests kill.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(
    [
        "probpde.api.planning",
        "probpde.cli",
        "probpde.report.page",
        "probpde.report.calibration",
        "h5netcdf",
        "filelock",
        "pytest",
    ]
)


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli("example poisson")


@pytest.fixture
def task_counter(monkeypatch):
    """Counts the finished tasks, and raises SIGINT before the task of index `interrupt_index`."""
    counter = SimpleNamespace(finished_count=0, interrupt_index=None)
    run_original_task = scheduler.run_task

    def run_counted_task(function, task):
        if counter.finished_count == counter.interrupt_index:
            signal.raise_signal(signal.SIGINT)
        counter.finished_count += 1
        return run_original_task(function, task)

    monkeypatch.setattr(scheduler, "run_task", run_counted_task)
    return counter


def run_cli(command, expected_exit_code=0):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result.output


def read_files(output_directory="out"):
    return {path.name: path.read_bytes() for path in Path(output_directory).iterdir() if path.is_file()}


def count_saved_tasks():
    with closing(sqlite3.connect("out/checkpoint.sqlite")) as database:
        return database.execute("SELECT count(*) FROM tasks").fetchone()[0]


def write_earlier_result():
    replace_result(Path("out"), {"run": "earlier"}, {"report.html": "earlier"})
    return read_files()


def write_earlier_calibration():
    origin = Origin("calibrate", probpde.load("poisson/problem.toml")._source)
    write_result(Path("out"), origin, {"format": 1, "probpde": "0"}, {"report.html": "earlier"})
    return read_files()


def start_process(function, *arguments):
    process = FORK_SERVER.Process(target=function, args=arguments)
    process.start()
    return process


def wait_for_exit_code(process):
    process.join(120)
    return process.exitcode


def test_resume_after_random_kills_gives_same_result(task_counter, monkeypatch):
    keys = set()
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Checkpoint, "add", lambda _, key, record: keys.add(key))
        run_cli(CALIBRATE.replace("out out", "out uninterrupted"))
    earlier_files = write_earlier_calibration()
    generator = np.random.default_rng(0)
    # Kill it three times during the solves of the first fit, and then once during the calibration runs.
    for task in [*generator.integers(5, 30, size=3), None]:
        task = len(keys) - count_saved_tasks() - 2 if task is None else task
        process = start_process(
            subprocess_targets.kill_during_command, f"{CALIBRATE} --resume", task, generator.uniform(0, 0.004)
        )
        assert wait_for_exit_code(process) == -signal.SIGKILL
        assert earlier_files.items() <= read_files().items()
    task_counter.finished_count = 0
    run_cli(f"{CALIBRATE} --resume")
    assert task_counter.finished_count < 3
    assert read_files() == read_files("uninterrupted")


def is_complete_or_without_summary(results):
    files = {name: content for name, content in read_files().items() if name != ".probpde-lock"}
    return "summary.json" not in files or files in results


def test_kill_during_save_or_rollback_leaves_one_complete_result():
    replace_result(Path("new"), *subprocess_targets.NEW_RESULT)
    result_indices = []
    for step in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        complete_results = [write_earlier_result(), read_files("new")]
        if wait_for_exit_code(start_process(subprocess_targets.kill_during_save, step)) == 0:
            break
        assert is_complete_or_without_summary(complete_results)
        if Path("out/.probpde-saving/earlier").exists():  # Kill the next run too, during its rollback.
            assert wait_for_exit_code(start_process(subprocess_targets.kill_during_save, step % 3)) == -signal.SIGKILL
            assert is_complete_or_without_summary(complete_results)
        with lock_directory(Path("out")):
            pass
        assert sorted(path.name for path in Path("out").iterdir()) == sorted(read_files())
        result_indices.append(complete_results.index(read_files()))
    assert result_indices == sorted(result_indices)
    assert set(result_indices) == {0, 1}


def test_load_result_rolls_back_killed_save():
    run_cli("solve poisson/problem.toml --set theta=3 --out out")
    assert wait_for_exit_code(start_process(subprocess_targets.kill_during_save, 5)) == -signal.SIGKILL
    assert not Path("out/summary.json").exists()
    assert probpde.load_result("out").contents["values"] == {"theta": 3}


def test_concurrent_run_is_rejected_and_sigint_saves_checkpoint():
    earlier_files = write_earlier_calibration()
    process = start_process(subprocess_targets.run_command, CALIBRATE.replace("--runs 3", "--runs 1000"))
    try:
        wait_until(Path("out/checkpoint.sqlite").exists)
        for command in (INFER, f"{CALIBRATE} --resume", "solve poisson/problem.toml --set theta=1 --out out"):
            assert "another run is writing to out" in run_cli(command, 2)
        with pytest.raises(probpde.InputError, match="another run"):
            write_earlier_result()
        os.kill(process.pid, signal.SIGINT)
        assert wait_for_exit_code(process) == 130
    finally:
        process.kill()
    assert Path("output").read_text().strip() == "Interrupted. To go on, add --resume."
    assert read_files().keys() - earlier_files.keys() == {"checkpoint.sqlite"}
    assert earlier_files.items() <= read_files().items()
    assert count_saved_tasks()


def test_full_disk_stops_run_without_data_loss(task_counter):
    run_cli(INFER)
    earlier_files = read_files()
    total_count = task_counter.finished_count
    for max_file_size, save_interval, message in [
        (28_000, 0, "make room and add --resume"),
        (28_000, 1e9, "nothing there"),
    ]:
        assert (
            wait_for_exit_code(start_process(subprocess_targets.run_command, INFER, save_interval, max_file_size)) == 2
        )
        last_line = Path("output").read_text().splitlines()[-1]
        assert message in last_line
        assert last_line.startswith("error")
        assert earlier_files.items() <= read_files().items()
    task_counter.finished_count = 0
    before = count_saved_tasks()
    run_cli(f"{INFER} --resume")
    assert task_counter.finished_count <= total_count - before < total_count
    assert read_files() == earlier_files


X = np.linspace(0.1, 0.9, 9)


def infer_function_by_mcmc(**options):
    data = [{"file": {"x": X, "u": X * (1 - X) * (0.5 + X / 10)}, "noise": 0.003}]
    prior = {"f": "GaussianField(x, mean=0, sd=0.5, length=0.5)"}
    content = build_problem(
        "-diff(exp(f)*u_x, x) = 1", parameters=prior, data=data, sampler={"draws": 200, "method": "mcmc"}
    )
    return probpde.infer(content, **options)


def infer_on_mesh(**options):
    problem = build_problem(
        "u_t = k*laplace(u)",
        {"t = 0": "u = 0", "x = 0": "u = 1", "boundary": "dn(u) = 0"},
        {"x": [0, 1], "y": [0, 1], "t": [0, 1]},
        parameters={"k": "LogNormal(-1, 0.5)"},
        data={"file": {"x": [0.5, 1], "y": [0.5, 0.2], "t": [0.5, 1], "u": [0.38, 0.39]}, "noise": 0.01},
        solver={"engine": "galerkin"},
        sampler={"method": "laplace"},
    )
    return probpde.infer(problem, **options)


RUNS = {
    "mesh": infer_on_mesh,
    "true model": lambda **options: probpde.infer(build_fin_problem(sampler={"method": "laplace"}), **options),
    "function": infer_function_by_mcmc,
    "design": lambda **options: probpde.design(build_fin_problem(data=[]), 2, noise=0.01, **options),
}


@pytest.mark.parametrize("name", RUNS)
def test_resumed_run_skips_finished_tasks_and_matches_run_on_workers(name, task_counter, monkeypatch):
    monkeypatch.setattr(scenarios, "_WIDE_DRAW_COUNTS", (2, 2))
    options = {"workers": 1, "strict": False}
    with monkeypatch.context() as patch:
        pool = CopyingPool()
        patch.setattr(execution, "_create_pool", lambda *_: pool)
        uninterrupted = RUNS[name](**options)
    assert pool.task_count > task_counter.finished_count
    total_count = pool.task_count + task_counter.finished_count
    task_counter.finished_count = 0
    task_counter.interrupt_index = 3 * total_count // 4
    with pytest.raises(KeyboardInterrupt):
        RUNS[name](checkpoint="out", **options)
    task_counter.interrupt_index = None
    assert RUNS[name](checkpoint="out", resume=True, **options)._summary == uninterrupted._summary
    assert task_counter.finished_count <= total_count


def run_until_interrupted(command, task_counter, interrupt_index=20):
    task_counter.finished_count = 0
    task_counter.interrupt_index = interrupt_index
    run_cli(command, 130)
    task_counter.finished_count = 0
    task_counter.interrupt_index = None


@pytest.mark.parametrize(
    ("name", "old", "new", "command", "message"),
    [
        ("readings.csv", "0.", "1.", INFER, "a change in readings.csv;"),
        ("problem.toml", "[0, 1]", "[0, 2]", INFER, "a change in the problem;"),
        ("problem.toml", "", "", CALIBRATE, "is the checkpoint of `infer` on poisson/problem.toml"),
    ],
)
def test_resume_rejects_changed_inputs(name, old, new, command, message, task_counter):
    run_until_interrupted(INFER, task_counter)
    before = read_files()
    path = Path("poisson", name)
    head, _, tail = path.read_text().rpartition(old or "\n")
    path.write_text(head + (new or "\n") + tail)
    assert message in run_cli(f"{command} --resume", 2)
    assert read_files() == before


def test_resume_rejects_changed_design_options(task_counter):
    task_counter.interrupt_index = 1
    with pytest.raises(KeyboardInterrupt):
        probpde.design(build_fin_problem(data=[]), 2, noise=0.01, workers=1, checkpoint="out")
    with pytest.raises(probpde.InputError, match="a change in the command or its options;"):
        probpde.design(build_fin_problem(data=[]), 3, noise=0.01, checkpoint="out", resume=True)


def test_checkpoint_of_another_run_is_preserved(task_counter):
    run_until_interrupted(INFER, task_counter)
    before = read_files()
    shutil.copytree("poisson", "other")
    for command in (INFER.replace("poisson", "other"), "solve poisson/problem.toml --set theta=1 --out out"):
        assert "is the checkpoint of `infer` on poisson/problem.toml" in run_cli(command, 2)
    assert (task_counter.finished_count, read_files()) == (0, before)


@pytest.mark.skipif(os.name == "nt", reason="it would contact the server")
@pytest.mark.parametrize("name", [r"\\server\share\checkpoint.sqlite", r"C:\100% κ #1?\checkpoint.sqlite"])
def test_sqlite_receives_windows_path_unchanged(name):
    """On POSIX, such a path is the name of one file."""
    with closing(checkpoints._open_database(PureWindowsPath(name))) as database:
        database.execute("CREATE TABLE tasks (key)")
    assert Path(name).stat().st_size


def disable_flock(monkeypatch, error_number):
    def fail_to_lock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    monkeypatch.setattr(directory, "_LEASE_SECONDS", 0.5)


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_save_works_without_flock(error_number, monkeypatch):
    disable_flock(monkeypatch, error_number)
    with lock_directory(Path("out")):
        write_earlier_result()
    assert set(read_files()) == {"summary.json", "report.html"}


def test_lease_excludes_live_run_and_expires_after_kill_on_another_node(monkeypatch):
    disable_flock(monkeypatch, errno.ENOLCK)
    with lock_directory(Path("out")), ThreadPoolExecutor() as executor:
        with pytest.raises(probpde.InputError, match="another run is writing"):
            executor.submit(write_earlier_result).result()
        marker = Path("out/.probpde-lease").read_text()
    assert socket.gethostname() in marker
    Path("out").mkdir()
    Path("out/.probpde-lease").write_text(marker.replace(socket.gethostname(), "another-node"))
    assert set(write_earlier_result()) == {"summary.json", "report.html"}


def test_resume_rejects_changed_in_memory_table_or_source_hash(task_counter, monkeypatch):
    task_counter.interrupt_index = 5
    with pytest.raises(KeyboardInterrupt):
        probpde.infer(build_fin_problem(), workers=1, checkpoint="out")
    with pytest.raises(probpde.InputError, match=r"a change in table\.csv;"):
        probpde.infer(
            build_fin_problem({"file": simulate_fin_measurements(1), "noise": 0.02}), checkpoint="out", resume=True
        )
    monkeypatch.setattr(checkpoints, "compute_source_hash", lambda: "another")
    with pytest.raises(probpde.InputError, match="a change in the version of probpde;"):
        probpde.infer(build_fin_problem(), checkpoint="out", resume=True)


def test_checkpoint_survives_new_comment_and_omitted_resume_flag(task_counter):
    run_until_interrupted(INFER, task_counter)
    run_until_interrupted(INFER, task_counter, interrupt_index=5)
    assert count_saved_tasks() == 20
    with Path("poisson/problem.toml").open("a") as file:
        file.write("# A comment.\n")
    run_until_interrupted(f"{INFER} --resume", task_counter, interrupt_index=5)
    assert count_saved_tasks() == 25
    path = Path("poisson/problem.toml")
    path.write_text(path.read_text().replace("[0, 1]", "[0, 2]"))
    run_until_interrupted(INFER, task_counter, interrupt_index=3)
    assert count_saved_tasks() == 3


def test_large_cheap_result_is_not_checkpointed(monkeypatch):
    monkeypatch.setattr(checkpoints, "_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(scheduler, "run_task", lambda function, task: TaskResult(encode_record(function(task)), 0.1))
    with (
        checkpoints.open_checkpoint(Path("out"), make_origin(), dict, resume=False) as checkpoint_store,
        use_runner(scheduler.Scheduler(LocalPool(1), checkpoint_store)),
    ):
        assert [len(array) for array in Job(np.ones, "").map([10, 10**4, 10**6])] == [10, 10**4, 10**6]
    assert count_saved_tasks() == 2


def test_corrupt_checkpoint_is_neither_used_nor_unpickled(task_counter, monkeypatch):
    class UnpicklingDetector:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    monkeypatch.setattr(checkpoints, "_SAVE_INTERVAL_SECONDS", 0.05)
    content = probpde.load("poisson/problem.toml")
    uninterrupted = probpde.infer(content, workers=1, checkpoint="out")
    total_count = task_counter.finished_count
    with closing(sqlite3.connect("out/checkpoint.sqlite")) as database, database:
        database.execute("UPDATE tasks SET record = ? WHERE rowid % 2", [encode_record(np.ones(4))])
        database.execute("UPDATE tasks SET record = ? WHERE rowid % 3 = 0", [pickle.dumps(UnpicklingDetector())])
    assert probpde.infer(content, workers=1, checkpoint="out", resume=True)._summary == uninterrupted._summary
    assert total_count < task_counter.finished_count < 2 * total_count
    for corrupt_bytes in (Path("out/checkpoint.sqlite").read_bytes()[:5000], pickle.dumps(UnpicklingDetector())):
        Path("out/checkpoint.sqlite").write_bytes(corrupt_bytes)
        for command in (INFER, f"{INFER} --resume"):
            assert "delete it to start afresh" in run_cli(command, 2)
    Path("out/checkpoint.sqlite").unlink()
    run_until_interrupted(INFER, task_counter)
    assert count_saved_tasks() == 20
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("record", [b'{"eval": ["1"]}\n', b'{"array": ["|O", [1]]}\n12345678', b'{"Trial": [1, 2]}\n'])
def test_decode_record_rejects_object_arrays_and_unlisted_types(record):
    with pytest.raises((KeyError, ValueError)):
        decode_record(record, [RankStatistic])


@given(st.lists(st_numpy.arrays(float, st_numpy.array_shapes(min_side=0)), max_size=3), st.floats(), st.text())
def test_record_round_trip_is_bit_exact(arrays, number, text):
    trial = Trial("judged", {"array": number}, text, {text: {"k": RankStatistic(number, 0.0, 1.0, np.True_)}})
    decoded_trial, decoded_arrays = decode_record(
        encode_record([trial, [array.T for array in arrays]]), [Trial, RankStatistic]
    )
    assert repr(decoded_trial) == repr(trial).replace("np.True_", "True")
    expected = [(array.T.shape, array.T.tobytes()) for array in arrays]
    assert [(array.shape, array.tobytes()) for array in decoded_arrays] == expected
