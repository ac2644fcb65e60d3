"""A factor of the covariance that noise in the tables gives the outputs.

A table's noise is expanded in cosines of the row index, each of which costs one solve. Cosines are added, from the
lowest frequency, until their effect is negligible or a limit is reached. Random probes then stand for the rest.
"""

from collections.abc import Sequence

import numpy as np
import scipy.fft

from probpde.inference.density.likelihood import MeasurementCovariance
from probpde.inference.density.noise_covariance import NoiseWhitening
from probpde.inference.forward.forward_model import ForwardModel, uses_adaptive_integrator
from probpde.inference.random_streams import RandomStream, create_generator
from probpde.inference.tables.responses import TableResponses
from probpde.model.building.table_variants import TableOffsets
from probpde.model.formulas.table_noise import TableNoise
from probpde.numerics.arrays import Floats

# Every solve of a batch evaluates all its cosines, and every batch needs its own solvers.
_BATCH_SIZE = 32
_MAX_COSINE_COUNT = 128
# Where each solve takes adaptive time steps. The probes keep the intervals valid, and only efficiency is lost.
_MAX_STEPPING_COSINE_COUNT = 32
# A table with at most this many rows is expanded completely.
_MAX_COMPLETE_ROW_COUNT = 48
# As a chi-squared over all measurements: cosines with a smaller effect can be treated as independent noise.
_MIN_COSINE_MISFIT = 0.05
# They give the sd that the remaining cosines add to within 18%.
_REMAINDER_PROBE_COUNT = 16


class TableExpansion:
    """Computes responses at one state. Their size is judged beside the measurements' own `noise`."""

    def __init__(self, forward: ForwardModel, state: Floats, whitening: NoiseWhitening) -> None:
        self._forward = forward
        self._state = state
        self._tables = forward.problem.noisy_tables
        self._count = whitening.sd.shape[1]
        self._generator = create_generator(forward.problem, RandomStream.TABLE_NOISE)
        self.noise = MeasurementCovariance(whitening, np.zeros((self._count, 0)))

    def compute_factor(self, max_rank: int | None) -> tuple[Floats, Floats]:
        """Return two arrays of shape (rows, outputs), whose Gram matrices add up to the covariance.

        The first has up to `max_rank` principal directions. The second is minor or random, so only its variances and
        its projections on a few directions have meaning.
        """
        responses = [self._expand_table(table) for table in self._tables]
        rows = np.vstack(responses)
        whitened = self.noise.whiten(rows[:, : self._count])
        eigenvalues, eigenvectors = np.linalg.eigh(whitened @ whitened.T)
        rotated = eigenvectors[:, ::-1].T @ rows
        factor = rotated[: np.sum(eigenvalues > _MIN_COSINE_MISFIT / len(rows))][:max_rank]
        rest = rotated[len(factor) :]
        if len(rows) < sum(len(table.sd) for table in self._tables):
            solver = self.create_probe_solver(_REMAINDER_PROBE_COUNT, list(map(len, responses)))
            rest = np.vstack([rest, solver.compute_responses(self._state) / np.sqrt(_REMAINDER_PROBE_COUNT)])
        return factor, rest

    def create_probe_solver(self, probe_count: int, skipped_counts: Sequence[int] = ()) -> TableResponses:
        """Each probe is a draw of the noise, without the first `skipped_counts` cosines of each table."""

        def draw_offsets(table: TableNoise, skipped_count: int) -> Floats:
            coefficients = self._generator.choice([-1.0, 1.0], len(table.sd))
            coefficients[:skipped_count] = 0
            return table.sd * scipy.fft.idct(coefficients, norm="ortho")

        pairs = list(zip(self._tables, skipped_counts or [0] * len(self._tables), strict=True))
        probes = [
            {table.key: draw_offsets(table, skipped) for table, skipped in pairs if skipped < len(table.sd)}
            for _ in range(probe_count)
        ]
        return TableResponses(self._forward, self._state, probes, self.noise)

    def _expand_table(self, table: TableNoise) -> Floats:
        """Return the responses to the first cosines, each with a standard normal weight, as (cosines, outputs)."""
        row_count = len(table.sd)
        is_complete = row_count <= _MAX_COMPLETE_ROW_COUNT
        batch_size = row_count if is_complete else _BATCH_SIZE
        max_count = _MAX_STEPPING_COSINE_COUNT if uses_adaptive_integrator(self._forward.problem) else _MAX_COSINE_COUNT
        batches = []
        for start in range(0, min(row_count, max_count), batch_size):
            coefficients = np.eye(min(batch_size, row_count - start), row_count, start)
            # Scaled up to the size of the noise, for which the step of the differences is chosen.
            cosines = np.sqrt(row_count) * scipy.fft.idct(coefficients, norm="ortho")
            perturbations: list[TableOffsets] = [{table.key: table.sd * cosine} for cosine in cosines]
            solver = TableResponses(self._forward, self._state, perturbations, self.noise)
            batches.append(solver.compute_responses(self._state) / np.sqrt(row_count))
            if self.noise.compute_misfits(batches[-1][-_BATCH_SIZE // 4 :, : self._count]).mean() < _MIN_COSINE_MISFIT:
                break
        return np.vstack(batches)
