"""A pool on a `dask.distributed` cluster. Dask itself resubmits the chunks of a worker that dies."""

import math
import pickle
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

import dask
import distributed

from probpde.errors import InputError, UnresolvedError, truncate_text
from probpde.parallel.pools import AbstractPool, ChunkFuture, LostChunksError
from probpde.parallel.task_chunks import VERSION_HINT, TaskChunk, TaskResult

_SIZE_REFRESH_SECONDS = 2.0
# A worker that pauses for memory resumes within a few of Dask's heartbeats if spilling or garbage collection helps.
_STALL_TIMEOUT_SECONDS = 5.0


class ClusterPool(AbstractPool):
    latency = 0.03
    is_user_configured = True

    def __init__(self, client: object, progress: Callable[[str], None]) -> None:
        """`client` is a running `Client`, which the pool leaves open, or the address of a Dask scheduler."""
        self._progress = progress
        self._owns_client = isinstance(client, str)
        if isinstance(client, str) and client.strip():
            self._client: Any = _connect_to_scheduler(client)
        else:
            self._client = _validate_client(client)
        self._executor = self._client.get_executor(pure=False)
        self._size = 0
        self._counted_at = -math.inf
        self._stalled_since = math.inf

    @property
    def size(self) -> int:
        """At least 2, so that work is sent to a cluster that is small, still in a batch queue, or adaptive.

        It is 0 while every worker is paused, which leaves the tasks to the main process.
        """
        if time.monotonic() - self._counted_at > _SIZE_REFRESH_SECONDS:
            workers = self._fetch_workers()
            active_count = sum(not _is_paused(worker) for worker in workers.values())
            self._size = max(active_count, 2)
            self._counted_at = time.monotonic()
            if not workers:
                self._progress("Waiting for a worker to join the scheduler")
            elif not active_count:
                self._progress("Every worker is paused for lack of memory; solving in the main process")
                self._size = 0
        return self._size

    def grow_to(self, size: int) -> None:
        """Do nothing: the cluster's owner controls its size."""

    def submit_chunk(self, chunk: TaskChunk) -> ChunkFuture:
        # A local function is pickled by value. The scheduler thus does not need probpde, and a worker that lacks it
        # can report the ImportError. The function's name is the prefix of the task keys, which `_is_stalled` reads.
        def probpde(pickled_chunk: bytes) -> Any:
            return pickle.loads(pickled_chunk)()

        # Dask warns that large arguments should be scattered, but scattered data is lost if its worker dies.
        with self._translate_errors(), dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
            return self._executor.submit(probpde, pickle.dumps(chunk))

    def get_results(self, future: ChunkFuture) -> list[TaskResult] | None:
        with self._translate_errors():
            return future.result()

    def check_for_stall(self, outstanding: Collection[ChunkFuture]) -> None:
        """A worker that is paused for memory retains its assigned tasks, and may never start them."""
        if not self._is_stalled():
            self._stalled_since = math.inf
            return
        self._stalled_since = min(self._stalled_since, time.monotonic())
        if time.monotonic() - self._stalled_since >= _STALL_TIMEOUT_SECONDS:
            for future in outstanding:
                future.cancel()
            self._stalled_since = math.inf
            self._counted_at = -math.inf
            raise LostChunksError

    def close(self) -> None:
        with suppress(UnresolvedError), self._translate_errors():
            self._executor.shutdown(wait=False)
        if self._owns_client:
            self._client.close()

    def _fetch_workers(self) -> dict[str, Any]:
        with self._translate_errors():
            return self._client.scheduler_info(n_workers=-1)["workers"]

    def _is_stalled(self) -> bool:
        """Return whether chunks wait for paused workers while no chunk is making progress."""
        workers = self._fetch_workers()
        if not any(map(_is_paused, workers.values())):
            return False
        with self._translate_errors():
            assignments = self._client.processing()
        # Dask names a task after its function.
        assigned_workers = [
            worker
            for address, worker in workers.items()
            if any(str(key).startswith("probpde-") for key in assignments.get(address, ()))
        ]
        if not assigned_workers:
            return all(map(_is_paused, workers.values()))
        return all(_is_paused(worker) and not _is_executing(worker) for worker in assigned_workers)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert Dask's exceptions to errors whose messages give the cause and the fix."""
        try:
            yield
        except ImportError as error:
            raise InputError(f"a worker cannot run probpde ({truncate_text(str(error))}); {VERSION_HINT}") from None
        except distributed.KilledWorker:
            raise UnresolvedError(
                "Several workers died on one task, most likely for lack of memory. Give each worker more memory, "
                "and resume the run."
            ) from None
        except Exception as error:
            if not isinstance(error, OSError | CancelledError) and self._client.status == "running":
                raise
            raise UnresolvedError("The scheduler was lost. Start it again, and resume the run.") from None


def _is_paused(worker: dict[str, Any]) -> bool:
    return worker["status"] == "paused"


def _is_executing(worker: dict[str, Any]) -> bool:
    """A paused worker finishes the task that it has started."""
    return bool(worker["metrics"]["task_counts"].get("executing"))


def _connect_to_scheduler(address: str) -> Any:
    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        cause = "no response" if isinstance(error, OSError) else truncate_text(str(error))
        raise InputError(
            f"cannot reach the scheduler at {truncate_text(address)}: {cause}; give the address that `dask scheduler` "
            "prints, as in tcp://node1:8786"
        ) from None


def _validate_client(client: object) -> Any:
    if not isinstance(client, distributed.Client):
        raise InputError(f"client: a distributed.Client or an address is needed, not {truncate_text(repr(client))}")
    if client.asynchronous or client.status != "running":
        raise InputError("client: it is closed or asynchronous; give a synchronous Client that is running")
    return client
