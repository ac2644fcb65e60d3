"""Entry points of the subprocesses that tests kill, interrupt or run with a file size limit."""

import itertools
import os
import resource
import signal
import sys
import threading
from pathlib import Path

from probpde.cli import app
from probpde.io.outputs import checkpoint as checkpoints
from probpde.io.outputs.directory import replace_result
from probpde.parallel.pools import LocalPool

NEW_RESULT = {"run": "new"}, {"posterior.nc": "new", "report.html": "new"}


def kill_current_process():
    os.kill(os.getpid(), signal.SIGKILL)


def run_command(command, save_interval=0.0, max_file_size=None):
    """Run the CLI, with stdout and stderr redirected to the file `output`."""
    checkpoints._SAVE_INTERVAL_SECONDS = save_interval
    sys.stdout = sys.stderr = Path("output").open("w", buffering=1)  # noqa: SIM115
    if max_file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    app(command.split())


def kill_during_command(command, task_index, delay):
    """Run the CLI, and kill the process `delay` seconds after the task `task_index` has finished."""
    task_counter = itertools.count()
    add_record = checkpoints.Checkpoint.add

    def add_record_and_schedule_kill(*args):
        if next(task_counter) == task_index:
            threading.Timer(delay, kill_current_process).start()
        add_record(*args)

    checkpoints.Checkpoint.add = add_record_and_schedule_kill
    run_command(command)


def kill_during_save(step_index):
    """Save `NEW_RESULT`, and kill the process before the file system operation `step_index`."""
    step_counter = itertools.count()

    def add_kill_point(operation):
        def run_operation(*args, **kwargs):
            if next(step_counter) == step_index:
                kill_current_process()
            return operation(*args, **kwargs)

        return run_operation

    for name in ("replace", "unlink", "rmdir", "fsync"):
        setattr(os, name, add_kill_point(getattr(os, name)))
    replace_result(Path("out"), *NEW_RESULT)


def start_workers_and_block():
    """Print the process ID of one worker, and block on stdin."""
    pool = LocalPool(2)
    pool.grow_to(2)
    print(pool._executor.submit(os.getpid).result(), flush=True)
    input()
