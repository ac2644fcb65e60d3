"""Exact time integration of linear problems with constant coefficients, by the matrix exponential.

With the constraints eliminated, a' = A a + B g(t), where g is a polynomial on each interval. The polynomial's
derivatives are appended to the state, and exponentials of the augmented matrix come from scaling and squaring. No
eigenvectors are used: those of an advection operator are too ill-conditioned beyond a few dozen points.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from probpde.errors import SolveError
from probpde.numerics.arrays import Floats
from probpde.solvers.transient.failures import MAX_STATE, create_growth_error
from probpde.solvers.transient.forcing import Forcing
from probpde.solvers.transient.trajectory import AbstractTrajectory, find_intervals

# The Taylor series is summed up to this norm of its argument, with enough terms to reach rounding error.
_MAX_TAYLOR_NORM = 0.25
_TAYLOR_TERM_COUNT = 10
# Durations are counted in 64-bit integers of the shortest step, so a stiffer problem is refused.
_MAX_SQUARING_COUNT = 60
# Smaller entries are set to zero before squaring, since arithmetic on subnormal numbers is very slow.
_MIN_ENTRY = 1e-140
# Times are evaluated in chunks whose states have about this many entries, so that they stay in the CPU's cache.
_CHUNK_ENTRIES = 50_000
_MIN_CHUNK_SIZE = 400


@dataclass(frozen=True)
class StateSpaceModel:
    """a' = A a + B g and y = C a + D g, where g holds the amplitudes of the forcing's modes."""

    state_matrix: Floats
    """A."""
    input_matrix: Floats
    """B."""
    output_matrix: Floats
    """C."""
    feedthrough_matrix: Floats
    """D."""
    initial_state: Floats
    state_jumps: dict[float, Floats]
    """The jump of a at the time of each impulse."""


class _MatrixExponential:
    """exp(matrix·τ) for any τ up to `max_duration`, as a product over the binary digits of τ."""

    def __init__(self, matrix: Floats, norm: float, max_duration: float) -> None:
        squaring_count = math.ceil(math.log2(max(norm * max_duration / _MAX_TAYLOR_NORM, 1)))
        if squaring_count > _MAX_SQUARING_COUNT:
            raise SolveError(
                f"the problem is too stiff to integrate: its fastest rate is {norm:.3g}, "
                f"over a time interval of {max_duration:.3g}"
            )
        self._matrix = matrix
        self._max_duration = max_duration
        self._base_step = max_duration / 2**squaring_count
        # Each is an exponential minus the identity. Squaring the exponential itself would lose the slow modes' digits.
        self._increments = [self._sum_taylor_series(np.eye(len(matrix)), self._base_step)]
        for _ in range(squaring_count):
            increment = self._increments[-1]
            increment[np.abs(increment) < _MIN_ENTRY] = 0
            self._increments.append(increment @ increment + 2 * increment)

    def __call__(self, columns: Floats, durations: Floats) -> Floats:
        """Return each of `columns` advanced by its own duration, or all of them by a single one."""
        durations = np.clip(durations, 0, self._max_duration)
        step_counts = np.floor(durations / self._base_step + 1e-9).astype(np.int64)
        remainders = durations - step_counts * self._base_step
        if np.abs(remainders).max(initial=0) > 1e-9 * self._base_step:
            columns = columns + self._sum_taylor_series(columns, remainders)
        else:
            columns = columns.copy()
        used_bits = int(np.bitwise_or.reduce(step_counts, initial=0))
        positions = [position for position in range(len(self._increments)) if (used_bits >> position) & 1]
        bits = (step_counts >> np.array(positions, dtype=int)[:, None]) & 1
        for position, is_set in zip(positions, bits.astype(float), strict=True):
            change = self._increments[position] @ columns
            change *= is_set
            columns += change
        return columns

    def _sum_taylor_series(self, columns: Floats, durations: Floats | float) -> Floats:
        """Return (exp(matrix·durations) − I) times `columns`, by Horner's rule."""
        total = np.zeros(columns.shape)
        for term in range(_TAYLOR_TERM_COUNT, 0, -1):
            total += columns
            total = self._matrix @ total
            total *= durations / term
        return total


class ExponentialTrajectory(AbstractTrajectory):
    def __init__(self, model: StateSpaceModel, forcing: Forcing, span: float, tolerance: float) -> None:
        """Compute the state at the start of each interval of `forcing`.

        Args:
            model: The linear system.
            forcing: Its input.
            span: The length of the whole time span.
            tolerance: The error that the construction of `model` and `forcing` allowed.
        """
        self.tolerance = tolerance
        self._interval_starts = forcing.edges[:-1]
        size, mode_count = model.input_matrix.shape
        augmented_size = size + forcing.derivatives.shape[1]
        # Each derivative of the forcing is driven by the next.
        is_forcing_row = np.arange(augmented_size) >= size
        self._matrix = np.eye(augmented_size, k=mode_count) / span * is_forcing_row[:, None]
        self._matrix[:size, :size] = model.state_matrix
        self._matrix[:size, size : size + mode_count] = model.input_matrix
        self._output_matrix = np.hstack([model.output_matrix, model.feedthrough_matrix])
        durations = np.diff(forcing.edges)
        norm = _estimate_balanced_norm(model.state_matrix) + 1 / span
        self._exponential = _MatrixExponential(self._matrix, norm, float(durations.max()))
        self._augmented_states = np.hstack([np.empty((len(durations), size)), forcing.derivatives])
        final_state = self._fill_interval_states(model, durations, span)
        if not np.abs(final_state).max(initial=0) < MAX_STATE:
            # The time tells an unstable discretisation, whose rate changes with the level, from an unstable solution.
            rate = np.linalg.eigvals(np.nan_to_num(model.state_matrix)).real.max()
            duration = math.log(MAX_STATE) / rate if rate * span > math.log(MAX_STATE) else span
            raise create_growth_error(float(forcing.edges[0]), float(forcing.edges[0] + duration))

    def compute_states(self, times: Floats, order: int = 0, matrix: scipy.sparse.csr_array | None = None) -> Floats:
        output_matrix = self._output_matrix if matrix is None else matrix @ self._output_matrix
        chunks = np.array_split(times, self._count_chunks(times))
        return np.vstack([self._compute_reduced_states(chunk, order).T @ output_matrix.T for chunk in chunks])

    def evaluate_rows(self, matrix: scipy.sparse.csr_array, times: Floats, order: int) -> Floats:
        result = np.empty(len(times))
        chunk_count = self._count_chunks(times)
        row_order = np.argsort(times) if chunk_count > 1 else np.arange(len(times))
        for rows in np.array_split(row_order, chunk_count):
            unique_times, time_indices = np.unique(times[rows], return_inverse=True)
            chunk_matrix = matrix[rows] if len(rows) < len(times) else matrix
            states = self._compute_reduced_states(unique_times, order).T[time_indices]
            result[rows] = np.einsum("ij,ij->i", chunk_matrix @ self._output_matrix, states)
        return result

    def _fill_interval_states(self, model: StateSpaceModel, durations: Floats, span: float) -> Floats:
        """Write the state at the start of each interval into `_augmented_states`, and return the final state."""
        size = len(model.state_matrix)
        _, first_intervals, duration_indices, repeat_counts = np.unique(
            (durations / span).round(13), return_index=True, return_inverse=True, return_counts=True
        )
        # A duration that repeats often enough gets its own propagator matrix.
        propagators = {
            index: self._exponential(np.eye(len(self._matrix)), durations[first_intervals[[index]]])[:size]
            for index in np.flatnonzero(repeat_counts > 2 + size / 30).tolist()
        }
        # A run is a sequence of intervals of equal duration, with no impulse between them.
        has_impulse = np.isin(self._interval_starts, list(model.state_jumps))
        is_new_duration = np.diff(duration_indices, prepend=-1) != 0
        run_starts = np.flatnonzero(has_impulse | is_new_duration).tolist()
        state = model.initial_state
        for start, stop in itertools.pairwise([*run_starts, len(durations)]):
            run = self._augmented_states[start:stop]
            state = state + model.state_jumps.get(float(self._interval_starts[start]), 0)
            if duration_indices[start] in propagators:
                state = _advance_equal_intervals(propagators[duration_indices[start]], state, run)
                continue
            for augmented_state in run:
                augmented_state[:size] = state
                state = self._exponential(augmented_state[:, None], durations[[start]])[:size, 0]
        return state

    def _count_chunks(self, times: Floats) -> int:
        return 1 + len(times) // max(_CHUNK_ENTRIES // len(self._matrix), _MIN_CHUNK_SIZE)

    def _compute_reduced_states(self, times: Floats, order: int) -> Floats:
        """Return the time derivative of this `order` of a and g, with one column for each of `times`."""
        intervals = find_intervals(self._interval_starts, times)
        elapsed = times - self._interval_starts[intervals]
        states = self._exponential(self._augmented_states[intervals].T.copy(), elapsed)
        for _ in range(order):
            states = self._matrix @ states
        return states[: self._output_matrix.shape[1]]


def _advance_equal_intervals(propagator: Floats, state: Floats, augmented_states: Floats) -> Floats:
    """Write the state at the start of each interval into `augmented_states`, and return the state after the last.

    A long run is divided into √n segments that advance together, so that a table of n rows takes about 3√n products.

    Args:
        propagator: Shape (size, augmented size): maps an augmented state to the state one interval later.
        state: Shape (size,): the state at the start of the first interval.
        augmented_states: Shape (intervals, augmented size), with the forcing's part filled in.
    """
    size = len(propagator)
    segment_length = math.isqrt(len(augmented_states))
    segmented_count = segment_length**2 if segment_length > max(5, size // 6) else 0
    if segmented_count:
        # Shape (position in the segment, segment, augmented size).
        segments = augmented_states[:segmented_count].reshape(segment_length, segment_length, -1).swapaxes(0, 1)

        def advance_segments(states: Floats) -> Floats:
            for interval_states in segments:
                interval_states[:, :size] = states
                states = interval_states @ propagator.T
            return states

        segment_propagator = np.linalg.matrix_power(propagator[:, :size], segment_length)
        forced_responses = advance_segments(np.zeros((segment_length, size)))
        start_states = np.empty((segment_length, size))
        for index, forced_response in enumerate(forced_responses):
            start_states[index] = state
            state = segment_propagator @ state + forced_response
        advance_segments(start_states)
    for augmented_state in augmented_states[segmented_count:]:
        augmented_state[:size] = state
        state = propagator @ augmented_state
    return state


def _estimate_balanced_norm(matrix: Floats) -> float:
    """Return the ∞-norm after diagonal scaling. The fields' units can make the unscaled norm far exceed the rates.

    Scaling by an approximate Perron vector gives a smaller norm than `scipy.linalg.matrix_balance`, and is faster.
    """
    magnitudes = np.abs(matrix)
    scale = np.ones(len(matrix))
    for _ in range(6):
        scale = np.sqrt(scale * (magnitudes @ scale)) + 1e-150
        scale /= scale.max(initial=1e-150)
    balanced_norm = ((magnitudes @ scale) / scale).max(initial=0)
    return float(min(balanced_norm, magnitudes.sum(axis=1).max(initial=0)))
