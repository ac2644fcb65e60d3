"""Decides how each task's result is obtained: from a checkpoint, from a worker if that is faster, or in this process.

Timings affect where a task runs, but never its result.
"""

import hashlib
import itertools
import math
import os
import pickle
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from probpde.parallel.jobs import Job
from probpde.parallel.pools import AbstractPool, ChunkFuture, LostChunksError
from probpde.parallel.serialisation import decode_record, encode_record
from probpde.parallel.task_chunks import TaskChunk, TaskResult, compute_source_hash, run_task

# Workers start once they would save this long: about twice the time to start them and import the numerical stack.
_MIN_SAVED_SECONDS = 3.0
# Longer chunks would leave workers idle at the end of a batch, and lose more work if a worker dies.
_MAX_CHUNK_SECONDS = 1.0
# Several chunks per worker balance the load, provided that each lasts many times the pool's latency.
_CHUNKS_PER_WORKER = 4
_MIN_CHUNK_TO_LATENCY_RATIO = 20
# A record is checkpointed only below this size, which grows with the task's time. A large result that is cheap to
# compute, as with a million measurements, is recomputed so that it does not fill the disk.
_MAX_RECORD_BASE_BYTES = 100_000
_MAX_RECORD_BYTES_PER_SECOND = 2_000_000


class CheckpointStore(Protocol):
    def get(self, key: bytes) -> bytes | None:
        """Return the record that an earlier run added under `key`, or None."""

    def add(self, key: bytes, record: bytes) -> None: ...

    def save_if_due(self) -> None: ...


class _JobState:
    """The identifiers and timing statistics of one job, across all its batches."""

    def __init__(self, job: Job[Any, Any], job_index: int) -> None:
        self.key_prefix = hashlib.sha256(encode_record([job_index, job.label])).digest()
        self.job_id = os.urandom(16).hex()
        """The ID under which workers cache the function."""
        self.pickled_function: bytes | None = None
        self.pending_function_copies: int | None = None
        """How many of the next chunks include the function. None stands for one per worker."""
        self._expected_seconds = job.expected_seconds
        self._recent_seconds = deque[float](maxlen=9)
        self._first_seconds = 0.0
        self._total_seconds = 0.0

    def record_duration(self, seconds: float) -> None:
        self._recent_seconds.append(seconds)
        self._first_seconds = self._first_seconds or seconds
        self._total_seconds += seconds

    def estimate_task_seconds(self, remaining_count: int) -> float:
        """Return the median time of the recent tasks, or 0 if the tasks should stay in this process for now."""
        if not self._recent_seconds:
            return self._expected_seconds or 0.0
        median_seconds = sorted(self._recent_seconds)[(len(self._recent_seconds) - 1) // 2]
        if self._expected_seconds is not None:
            return median_seconds
        # The first task may include a factorisation that the others reuse, and that every worker would repeat.
        projected_seconds = self._total_seconds + remaining_count * median_seconds
        if len(self._recent_seconds) > 1 and projected_seconds > 3 * self._first_seconds:
            return median_seconds
        return 0.0


class Scheduler:
    """The `Runner` of one run."""

    def __init__(self, pool: AbstractPool, checkpoint: CheckpointStore | None) -> None:
        self.pool = pool
        self.checkpoint = checkpoint
        self._job_states = WeakKeyDictionary[Job[Any, Any], _JobState]()
        self._job_count = 0
        self._lost_seconds = 0.0
        """The time that a larger pool would have saved so far."""

    def __call__(self, job: Job[Any, Any], tasks: Sequence[Any]) -> Iterator[Any]:
        if job not in self._job_states:
            self._job_states[job] = _JobState(job, self._job_count)
            self._job_count += 1
        batch = _Batch(self, job, self._job_states[job], tasks)
        for index in range(len(tasks)):
            while index not in batch.records:
                batch.run_step()
            yield decode_record(batch.records.pop(index), job.result_types)

    def prepare_workers(self, task_count: int, task_seconds: float, *, has_long_tasks: bool) -> bool:
        """Grow the pool if this batch repays the start-up time, or if enough time has been lost on earlier ones.

        Args:
            task_count: The number of tasks that remain in the batch.
            task_seconds: The estimated time per task.
            has_long_tasks: If true, a pool that the user specified grows immediately.

        Returns:
            Whether the remaining tasks should be sent to the pool.
        """
        pool = self.pool
        if has_long_tasks and pool.is_user_configured:
            pool.grow_to(task_count)
            return pool.size > 0

        def estimate_saving(worker_count: int) -> float:
            tasks_per_worker = math.ceil(task_count / max(worker_count, 1))
            return max(task_seconds * (task_count - tasks_per_worker) - 2 * pool.latency, 0)

        extra_saving = estimate_saving(pool.max_size) - estimate_saving(pool.size)
        if extra_saving and extra_saving + self._lost_seconds > _MIN_SAVED_SECONDS:
            pool.grow_to(task_count)
            self._lost_seconds = 0.0
        saving = estimate_saving(pool.size)
        lost_seconds = estimate_saving(pool.max_size) - saving
        # While the tasks run in this process, this method is called again before each of them.
        self._lost_seconds += lost_seconds if saving else lost_seconds / task_count
        return saving > 0


class _Batch:
    """The progress of one call of `Job.map`."""

    def __init__(self, scheduler: Scheduler, job: Job[Any, Any], job_state: _JobState, tasks: Sequence[Any]) -> None:
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._checkpoint = scheduler.checkpoint
        self._job = job
        self._job_state = job_state
        self._tasks = tasks
        self._has_long_tasks = job.expected_seconds is not None
        self._checkpoint_keys: list[bytes] = []
        self.records: dict[int, bytes] = {}
        """The encoded results that have not been consumed, by task index."""
        if self._checkpoint:
            for index, task in enumerate(tasks):
                task_key = job.key(task) if job.key else task
                checkpoint_key = hashlib.sha256(job_state.key_prefix + encode_record(task_key)).digest()
                self._checkpoint_keys.append(checkpoint_key)
                if record := self._checkpoint.get(checkpoint_key):
                    self.records[index] = record
        self._pending = deque(index for index in range(len(tasks)) if index not in self.records)
        self._running: dict[ChunkFuture, list[int]] = {}
        self._chunk_size = 0
        """0 while the tasks run in this process."""

    def run_step(self) -> None:
        """Run one task in this process, or submit chunks and wait briefly for results."""
        if not self._chunk_size:
            self._chunk_size = self._choose_chunk_size()
        if self._chunk_size:
            try:
                self._submit_chunks()
                self._collect_results()
            except LostChunksError:
                self._requeue_running_tasks()
        else:
            index = self._pending.popleft()
            self._store_result(index, run_task(self._job.function, self._tasks[index]))
        if self._checkpoint:
            self._checkpoint.save_if_due()

    def _choose_chunk_size(self) -> int:
        """Return the number of tasks per chunk, or 0 to run the next task in this process. This may start workers."""
        task_count = len(self._pending)
        task_seconds = self._job_state.estimate_task_seconds(task_count)
        if not task_seconds:
            return 0
        if not self._scheduler.prepare_workers(task_count, task_seconds, has_long_tasks=self._has_long_tasks):
            return 0
        if self._has_long_tasks:
            return 1
        worker_count = max(self._pool.size, 1)
        total_seconds = task_count * task_seconds
        chunk_seconds = min(total_seconds / (_CHUNKS_PER_WORKER * worker_count), _MAX_CHUNK_SECONDS)
        chunk_seconds = max(chunk_seconds, _MIN_CHUNK_TO_LATENCY_RATIO * self._pool.latency)
        chunks_per_worker = math.ceil(total_seconds / (worker_count * chunk_seconds))
        return math.ceil(task_count / (worker_count * chunks_per_worker))

    def _submit_chunks(self) -> None:
        """Submit pending tasks until two chunks per worker are outstanding."""
        state = self._job_state
        if state.pickled_function is None:
            state.pickled_function = pickle.dumps(self._job.function)
        worker_count = self._pool.size
        if not worker_count and not self._running:
            raise LostChunksError
        function_copies = worker_count if state.pending_function_copies is None else state.pending_function_copies
        while self._pending and len(self._running) < 2 * worker_count:
            indices = list(itertools.islice(self._pending, self._chunk_size))
            pickled_tasks = pickle.dumps([self._tasks[index] for index in indices])
            pickled_function = state.pickled_function if function_copies else None
            future = self._pool.submit_chunk(
                TaskChunk(compute_source_hash(), state.job_id, pickled_function, pickled_tasks)
            )
            # The submission may raise, so the tasks leave the queue only after it.
            self._running[future] = indices
            for _ in indices:
                self._pending.popleft()
            function_copies = max(function_copies - 1, 0)
        state.pending_function_copies = function_copies

    def _collect_results(self) -> None:
        completed = wait(self._running, timeout=1, return_when=FIRST_COMPLETED).done
        if not completed:
            self._pool.check_for_stall(self._running)
        for future in completed:
            # This may raise, so the chunk counts as running until it returns.
            results = self._pool.get_results(future)
            indices = self._running.pop(future)
            if results is None:
                # The worker lacks the function, so the next chunks include it.
                self._pending.extendleft(reversed(indices))
                self._job_state.pending_function_copies = (self._job_state.pending_function_copies or 0) + 2
                continue
            for index, result in zip(indices, results, strict=True):
                self._store_result(index, result)

    def _requeue_running_tasks(self) -> None:
        self._pending = deque(sorted(itertools.chain(self._pending, *self._running.values())))
        self._running = {}
        self._chunk_size = 0
        self._job_state.pending_function_copies = None

    def _store_result(self, index: int, result: TaskResult) -> None:
        self.records[index] = result.record
        self._job_state.record_duration(result.seconds)
        max_record_bytes = _MAX_RECORD_BASE_BYTES + _MAX_RECORD_BYTES_PER_SECOND * result.seconds
        if self._checkpoint and len(result.record) < max_record_bytes:
            self._checkpoint.add(self._checkpoint_keys[index], result.record)
