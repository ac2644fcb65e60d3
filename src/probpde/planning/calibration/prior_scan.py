"""A cache of the coarse solves across the prior. Every fit starts with the same ones, whatever its measurements."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from probpde.inference.forward.forward_model import ForwardModel, SolveStatistics
from probpde.inference.refinement.coarse_solvers import create_coarse_forward
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats
from probpde.parallel.progress import ignore_progress
from probpde.solvers.protocols import AbstractSolver

# Smaller batches are optimisation steps towards the mode of one data set, and do not recur.
_MIN_CACHED_BATCH_SIZE = 32
# In floats. The cache is sent to the workers, so it is a plain dictionary that survives pickling.
_MAX_CACHE_SIZE = 1_000_000


@dataclass(frozen=True)
class PriorScan:
    solvers: Sequence[AbstractSolver]
    cache: dict[bytes, Floats] = field(default_factory=dict)
    """The solver outputs, by the bytes of the parameters that enter the solve."""

    @classmethod
    def from_problem(cls, problem: InverseProblem) -> PriorScan | None:
        """Return None if the equations have several branches, since the measurements decide which are followed."""
        if problem.has_branches:
            return None
        coarse_forward, _ = create_coarse_forward(problem, ignore_progress)
        return cls(coarse_forward.solvers)

    def create_forward_model(self, problem: InverseProblem, *, updates_cache: bool = False) -> ForwardModel:
        """Without `updates_cache`, the model works on a copy of the cache, so that trials stay independent."""
        return _CachedForwardModel(problem, self.solvers, self.cache if updates_cache else dict(self.cache))


class _CachedForwardModel(ForwardModel):
    def __init__(self, problem: InverseProblem, solvers: Sequence[AbstractSolver], cache: dict[bytes, Floats]) -> None:
        super().__init__(problem, solvers, SolveStatistics())
        self._scan_cache = cache

    def compute_solver_outputs(self, z: Floats) -> Floats:
        if len(z) < _MIN_CACHED_BATCH_SIZE:
            return super().compute_solver_outputs(z)
        cache = self._scan_cache
        keys = [row.tobytes() for row in z[:, self.solver_parameter_indices]]
        outputs = np.empty((len(z), self.readout.size))
        missing_rows = [row for row, key in enumerate(keys) if key not in cache]
        if missing_rows:
            outputs[missing_rows] = super().compute_solver_outputs(z[missing_rows])
        for key, output in zip(keys, outputs, strict=True):
            if key in cache:
                output[:] = cache[key]
            elif np.isfinite(output).all() and len(cache) * self.readout.size < _MAX_CACHE_SIZE:
                cache[key] = output.copy()
        return outputs
