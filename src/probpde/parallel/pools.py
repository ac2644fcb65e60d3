"""The worker pool interface, and its default implementation with processes on this machine."""

import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import ExitStack, contextmanager
from typing import Any

from probpde.numerics import memory
from probpde.parallel.task_chunks import TaskChunk, TaskResult

type ChunkFuture = Future[list[TaskResult] | None]

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_PARENT_POLL_SECONDS = 0.5


class LostChunksError(Exception):
    """Every outstanding chunk must be run again."""


class AbstractPool(ABC):
    latency: float
    """The approximate round-trip time of a chunk, in seconds."""
    is_user_configured: bool
    """Whether the user specified the workers."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of chunks that can run concurrently, or 0 if no worker has started."""

    @property
    def max_size(self) -> int:
        return self.size

    @abstractmethod
    def grow_to(self, size: int) -> None:
        """Add workers, up to `size` or the pool's limit. No chunk may be running."""

    @abstractmethod
    def submit_chunk(self, chunk: TaskChunk) -> ChunkFuture: ...

    @abstractmethod
    def get_results(self, future: ChunkFuture) -> list[TaskResult] | None:
        """Return the chunk's results, or None if the worker lacks the job's function."""

    def check_for_stall(self, outstanding: Collection[ChunkFuture]) -> None:  # noqa: B027
        """Cancel the `outstanding` chunks and raise `LostChunksError` if no worker is going to run them."""

    @abstractmethod
    def close(self) -> None:
        """Abandon the running chunks and release the workers."""


class LocalPool(AbstractPool):
    latency = 0.002

    def __init__(self, worker_count: int | None) -> None:
        """By default the pool may use every core, unless this process is itself a worker that shares them."""
        self.is_user_configured = worker_count is not None
        if worker_count:
            self._max_size = worker_count
        elif multiprocessing.parent_process():
            self._max_size = 1
        else:
            self._max_size = os.process_cpu_count() or 1
        self._size = 0
        self._executor: Any = None

    @property
    def size(self) -> int:
        return self._size

    @property
    def max_size(self) -> int:
        return self._max_size

    def grow_to(self, size: int) -> None:
        loky = _import_loky()
        if not self.is_user_configured:
            memory_limit = max(self._size + _count_workers_that_fit(), 1)
            # Unlike `os.process_cpu_count`, loky's count respects the CPU quota of a container or a batch job.
            self._max_size = min(self._max_size, loky.cpu_count(), memory_limit)
        size = min(size, self._max_size)
        if size <= max(self._size, 1):
            return
        self.close()
        try:
            self._executor = loky.ProcessPoolExecutor(
                size, initializer=_initialise_worker, initargs=[os.getpid()], env=_SINGLE_THREAD_ENVIRONMENT
            )
            self._size = size
            with _block_sigint():
                self._executor.submit(int)  # The first submission starts the processes.
        except OSError:
            # The system has no capacity for more processes or their shared memory. The run continues without them.
            self._max_size = 1
            self.close()

    def submit_chunk(self, chunk: TaskChunk) -> ChunkFuture:
        with self._handle_killed_worker():
            return self._executor.submit(chunk)

    def get_results(self, future: ChunkFuture) -> list[TaskResult] | None:
        with self._handle_killed_worker():
            return future.result()

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(kill_workers=True)
        self._executor = None
        self._size = 0

    @contextmanager
    def _handle_killed_worker(self) -> Iterator[None]:
        """Halve the pool. The likely cause is lack of memory, and a run that fits in one process should not fail."""
        try:
            yield
        except BrokenExecutor:
            self._max_size = max(self._size // 2, 1)
            self.close()
            raise LostChunksError from None


def _import_loky() -> Any:
    """Loky's workers never import the caller's script, so it needs no `__main__` guard, and notebooks work."""
    from joblib.externals import loky  # type: ignore[import-untyped]

    return loky


def _count_workers_that_fit() -> int:
    """Count the copies of this process that fit in free memory. A worker holds the same solver and little else."""
    import psutil

    return int(memory.get_available_bytes() // psutil.Process().memory_info().rss)


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Workers that start in the block inherit the signal mask, so Ctrl-C during their imports prints no traceback."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            from multiprocessing import resource_tracker

            resource_tracker.ensure_running()  # Starting it later would unblock the signal.
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        yield


def _initialise_worker(parent_pid: int) -> None:
    """Leave Ctrl-C to the parent, and exit if the parent is killed, since the worker would otherwise wait forever."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    # Loky would mistake the memory of a finer solver for a leak, restart the worker, and warn.
    _import_loky().process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    gc.set_threshold(50_000)  # The same as in the command's main process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
