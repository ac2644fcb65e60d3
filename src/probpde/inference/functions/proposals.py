"""The job that makes `FunctionSampler`'s solves: from a standard normal vector to a state and its weight."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probpde.errors import SolveError
from probpde.inference.density.laplace import LaplaceApproximation
from probpde.inference.forward.forward_model import SolveStatistics
from probpde.inference.forward.jacobians import Differentiator
from probpde.inference.forward.parameter_space import Truncation
from probpde.inference.functions.rto import RtoMap
from probpde.numerics.arrays import Floats, Indices
from probpde.parallel.jobs import Job


class Proposal(NamedTuple):
    noise_z: Floats
    standard_normal: Floats
    """The Laplace approximation for `noise_z` maps it to the rest of the state."""


@dataclass(frozen=True)
class WeightedState:
    state: Floats
    outputs: Floats
    log_weight: float
    """The log of the posterior density over the proposal's, given the noise parameters."""


type ProposalResult = tuple[WeightedState | None, SolveStatistics]
"""The state is None if a solve failed or the density is zero."""


def create_proposal_job(
    differentiator: Differentiator, truncation: Truncation, laplace: LaplaceApproximation, rto_directions: Indices
) -> Job[Proposal, ProposalResult]:
    label = [differentiator.forward.label, laplace.linearisation.state, laplace.singular_values, rto_directions]
    evaluator = _ProposalEvaluator(differentiator.clone_for_worker(), truncation, laplace, rto_directions)
    return Job(evaluator, label, (WeightedState, SolveStatistics))


class _ProposalEvaluator:
    def __init__(
        self,
        differentiator: Differentiator,
        truncation: Truncation,
        laplace: LaplaceApproximation,
        rto_directions: Indices,
    ) -> None:
        self._differentiator = differentiator
        self._truncation = truncation
        self._laplace = laplace
        self._rto_directions = rto_directions
        self._gaussian_at_mode = laplace.condition_on_noise(laplace.noise_z)

    def __call__(self, proposal: Proposal) -> ProposalResult:
        laplace = self._laplace
        statistics = SolveStatistics()
        self._differentiator.forward.statistics = statistics
        gaussian = (
            laplace.condition_on_noise(proposal.noise_z) if len(laplace.noise_indices) else self._gaussian_at_mode
        )
        try:
            with np.errstate(all="ignore"):
                rto_map = RtoMap(self._differentiator, self._truncation, laplace, gaussian, self._rto_directions)
                solution = rto_map.map_draw(proposal.standard_normal)
            state = solution.evaluation.state
            outputs = solution.evaluation.outputs
            log_weight = (
                laplace.compute_log_weight(gaussian, solution.standard_normal, state, outputs) + solution.log_jacobian
            )
        except SolveError as error:
            statistics.last_failure = str(error)
            return None, statistics
        weighted_state = WeightedState(state, outputs, log_weight) if log_weight > -np.inf else None
        return weighted_state, statistics
