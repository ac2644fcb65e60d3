"""The unit of work that is sent to a worker, and the code that runs it there."""

import hashlib
import pickle
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from probpde.errors import InputError
from probpde.numerics.caching import BoundedCache
from probpde.parallel.jobs import use_runner
from probpde.parallel.serialisation import encode_record

VERSION_HINT = "install the same version of probpde for every worker"

type _LoadedFunction = tuple[Callable[[Any], object], ThreadpoolController]

_function_cache: BoundedCache[str, _LoadedFunction] = BoundedCache(max_size=2)
# The threads of one worker would otherwise share a solver's caches and the BLAS thread limit.
_worker_lock = threading.Lock()


@cache
def compute_source_hash() -> str:
    """Hash the package's source files, since two builds with the same version number may give different results."""
    package_directory = Path(__file__).parents[1]
    paths = sorted(package_directory.rglob("*.py"), key=Path.as_posix)
    source = "".join(path.read_text(encoding="utf-8") for path in paths)
    return hashlib.sha256(source.encode()).hexdigest()


class TaskResult(NamedTuple):
    record: bytes
    seconds: float


def run_task(function: Callable[[Any], object], task: object) -> TaskResult:
    """Run and time one task.

    The main process encodes its results too, so that not even their memory layout depends on where a task ran.
    """
    start_time = time.perf_counter()
    with use_runner(None):
        record = encode_record(function(task))
    return TaskResult(record, time.perf_counter() - start_time)


@dataclass(frozen=True)
class TaskChunk:
    """Tasks of one job that are sent together. The pickles contain the whole problem, and only pass between processes.

    Attributes:
        source_hash: The sender's `compute_source_hash()`.
        job: The ID under which workers cache the function.
        function: The pickled function, or None once the workers are likely to have cached it.
        tasks: The pickled list of tasks.
    """

    source_hash: str
    job: str
    function: bytes | None
    tasks: bytes

    def __call__(self) -> list[TaskResult] | None:
        """Run the tasks. Return None if the function was omitted and this worker has not cached it."""
        if self.source_hash != compute_source_hash():
            raise InputError(f"a worker has another version of probpde; {VERSION_HINT}")
        with _worker_lock:
            if self.function is None and self.job not in _function_cache:
                return None
            function, thread_controller = _function_cache.get_or_compute(self.job, self._load_function)
            with thread_controller.limit(limits=1):
                return [run_task(function, task) for task in pickle.loads(self.tasks)]

    def _load_function(self) -> _LoadedFunction:
        assert self.function is not None
        function = pickle.loads(self.function)
        # The controller detects only the libraries that are already loaded, so it is created after unpickling.
        return function, ThreadpoolController()
