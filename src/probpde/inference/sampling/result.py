"""What every sampler returns, and the failures that they share."""

from dataclasses import dataclass

from probpde.errors import CheckFailure, FailureCode
from probpde.inference.forward.forward_model import ForwardMap, SolveStatistics
from probpde.numerics.arrays import Floats

type SamplerDescription = dict[str, str | float | bool]
"""The method and its diagnostics, as they appear under `sampler` in summary.json."""

# The fraction of proposals near the posterior that may fail to solve.
_MAX_FAILED_FRACTION = 0.02
NOT_GAUSSIAN = CheckFailure(
    FailureCode.NOT_GAUSSIAN,
    "the posterior is too far from Gaussian for Laplace's method; leave `method` out of [sampler]",
)


@dataclass(frozen=True)
class SamplingResult:
    states: Floats
    """Shape (draws, state size)."""
    effective_counts: Floats
    """The effective sample size of each parameter, and then of each unknown function."""
    log_evidence: float
    log_evidence_error: float
    description: SamplerDescription
    failure: CheckFailure | None = None
    forward_map: ForwardMap | None = None
    """The surrogate or the solver that was sampled, if the outputs were not kept."""
    outputs: Floats | None = None
    """Shape (draws, outputs), if each draw needed a solve of its own."""


def check_failed_solves(fraction: float, statistics: SolveStatistics) -> CheckFailure | None:
    """Return a failure if too large a `fraction` of the proposals near the posterior could not be solved."""
    if fraction <= _MAX_FAILED_FRACTION:
        return None
    cause = statistics.last_failure or "the noise is not positive"
    return CheckFailure(
        FailureCode.SOLVE_FAILED,
        f"the model fails for values that the posterior may hold ({cause}); narrow the prior to exclude them",
    )
