"""The worker pool and the checkpoint of a run."""

import hashlib
import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from probpde.api.problem import PathLike
from probpde.api.results import configure_solvers
from probpde.errors import InputError, truncate_text
from probpde.io.inputs.archive import Inputs
from probpde.io.outputs.checkpoint import open_checkpoint
from probpde.io.outputs.directory import lock_directory
from probpde.io.outputs.ownership import validate_output_directory
from probpde.io.outputs.provenance import Origin
from probpde.numerics.solver_progress import forward_solver_progress
from probpde.parallel.jobs import use_runner
from probpde.parallel.pools import AbstractPool, LocalPool
from probpde.parallel.progress import ProgressCallback
from probpde.parallel.scheduler import Scheduler
from probpde.parallel.serialisation import encode_record

_MAX_WORKERS = 1024


@dataclass(frozen=True)
class RunOptions:
    """The arguments that `infer`, `calibrate` and `design` share. None of them changes the result."""

    workers: int | None = None
    client: Any = None
    checkpoint: PathLike | None = None
    resume: bool = False


@contextmanager
def start_run(
    origin: Origin, inputs: Inputs, options: RunOptions, progress: ProgressCallback, *, arguments: object = None
) -> Iterator[None]:
    """Send the jobs that are started inside this context to the pool and the checkpoint of `options`.

    The result is expected to be saved in the directory `options.checkpoint`, so that directory is locked and validated
    before the computation.

    Args:
        origin: The command and the problem file.
        inputs: The problem's keys and data, whose digests identify the checkpoint.
        options: The pool and the checkpoint to use.
        progress: Receives status messages.
        arguments: Serialisable data with everything else that the results of the tasks depend on.
    """

    def compute_identity() -> dict[str, str]:
        command_digest = hashlib.sha256(encode_record([origin.command, arguments])).hexdigest()
        return {"the command or its options": command_digest, **inputs.compute_digests()}

    if options.resume and options.checkpoint is None:
        raise InputError("resume: there is no checkpoint to resume from; give its directory as `checkpoint`")
    workers = options.workers
    if workers is None and options.client is None and inputs.spec.solver.device != "cpu":
        workers = 1  # Every worker would allocate memory on the same GPU.
    with ExitStack() as stack:
        checkpoint = None
        if options.checkpoint is not None:
            output_directory = stack.enter_context(lock_directory(Path(options.checkpoint)))
            validate_output_directory(output_directory, origin)
            checkpoint = stack.enter_context(
                open_checkpoint(output_directory, origin, compute_identity, resume=options.resume)
            )
        pool = stack.enter_context(closing(_create_pool(workers, options.client, progress)))
        with configure_solvers(), forward_solver_progress(progress), use_runner(Scheduler(pool, checkpoint)):
            yield


def validate_count(name: str, value: object, max_count: int) -> int:
    """Return the argument `name` as an int, or raise `InputError` unless it is an integer from 1 to `max_count`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 1 <= value <= max_count:
        raise InputError(f"{name}: a whole number from 1 to {max_count:,} is needed, not {truncate_text(repr(value))}")
    return int(value)


def _create_pool(workers: int | None, client: Any, progress: ProgressCallback) -> AbstractPool:
    if client is None:
        if type(workers).__name__ == "Client":
            raise InputError("workers: this is a number of cores; give a dask Client as `client`")
        return LocalPool(None if workers is None else validate_count("workers", workers, _MAX_WORKERS))
    if workers is not None:
        raise InputError("workers: this counts local cores, and a scheduler has its own; give only one of the two")
    if not importlib.util.find_spec("distributed"):
        raise InputError('a scheduler needs dask.distributed; install it with `pip install ".[cluster]"`')
    from probpde.parallel.dask_pool import ClusterPool

    progress("Connecting to the scheduler")
    return ClusterPool(client, progress)
