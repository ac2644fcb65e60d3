"""The joint distribution of the shared unknowns, each specimen's own unknowns, and the measurements.

`shared_z` has shape (batch, shared unknowns), and `local_z` has shape (local unknowns, batch, specimens). Their prior
is standard normal.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from sympy import Symbol

from probpde.inference.forward.forward_model import get_solved_predictions
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.specimens.likelihood import Contamination, SpecimenLikelihood
from probpde.inference.specimens.rows import RowLayout
from probpde.inference.specimens.variables import ValueArrays, create_variables, evaluate_variables
from probpde.model.priors.distributions import AbstractPrior, Normal
from probpde.model.priors.hierarchy import transform_normals
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices

type OutputMap = Callable[[ValueArrays], Floats]
"""The solver or its surrogate. The result has shape (batch, specimens, outputs), with NaN where it is undefined."""

# Arrays of this many entries stay in the processor's cache, and still make the cost of each NumPy call negligible.
_CHUNK_ENTRY_COUNT = 200_000
_MAX_LINEARITY_ERROR = 1e-9


class SpecimenModel:
    """The model of the specimens at `indices`, by default all.

    Attributes:
        shared_priors: Those of the weights of the solver's error, and then those of the shared parameters.
        input_variables: What the outputs depend on, which may be covariates.
        variables: The unknowns that the likelihood depends on: first `solver_variable_count` of the inputs, then those
            of the noise, and last the weights of the solver's error.
        local_rows: The indices of the `variables` that depend on a local unknown.
    """

    def __init__(
        self,
        problem: InverseProblem,
        indices: Indices | None = None,
        error: ErrorCovariance | None = None,
        contamination: Contamination | None = None,
    ) -> None:
        assert problem.specimens is not None
        self.problem = problem
        self.specimens = specimens = problem.specimens
        self.indices = np.arange(len(specimens)) if indices is None else indices
        self.layout = RowLayout.from_problem(problem).select_specimens(self.indices)
        if error is None:
            # One column of zeros, so that there is always a shared unknown.
            output_count = len(self.layout.representatives) + len(get_solved_predictions(problem))
            error = ErrorCovariance(np.zeros((output_count, 1)), np.zeros(output_count))
        self.likelihood = SpecimenLikelihood(self.layout, error, contamination)
        self._covariates = {name: values[None, self.indices] for name, values in specimens.covariates.items()}
        self.local_priors = {name: problem.priors[name] for name in specimens.local_names}
        error_priors: dict[str, AbstractPrior] = dict.fromkeys(self.likelihood.error_names, Normal(0.0, 1.0))
        self.shared_priors = error_priors | {
            name: prior for name, prior in problem.priors.items() if name not in {*self.local_priors, *self._covariates}
        }

        scale_names = frozenset[str]().union(*(block.noise_names for block in problem.data_blocks))
        correlation_names = {block.correlation.parameter for block in problem.data_blocks if block.correlation}
        input_names = {symbol.name for expression in specimens.solver_inputs for symbol in expression.free_symbols}
        noise_names = (scale_names | correlation_names) - input_names - self._covariates.keys()
        self.noise_names = [name for name in problem.priors if name in noise_names]
        expressions = [*specimens.solver_inputs, *map(Symbol, [*self.noise_names, *error_priors])]
        variables = create_variables(expressions, {**problem.priors, **error_priors}, scale_names - input_names)
        self.input_variables = variables[: len(specimens.solver_inputs)]
        self.variables = [variable for variable in variables if not variable.formula.names <= self._covariates.keys()]
        self.solver_variable_count = len(self.variables) - len(self.noise_names) - len(error_priors)
        self.local_rows = np.flatnonzero(
            [bool(item.formula.names & self.local_priors.keys()) for item in self.variables]
        )

    @property
    def specimen_count(self) -> int:
        return len(self.indices)

    @property
    def chunk_size(self) -> int:
        """The largest batch that should be evaluated at once."""
        return max(1, _CHUNK_ENTRY_COUNT // self.layout.output_indices.size)

    def compute_shared_values(self, shared_z: Floats) -> dict[str, Floats]:
        """The result includes the covariates."""
        z = dict(zip(self.shared_priors, shared_z.T[..., None], strict=True))
        return transform_normals(self.shared_priors, z) | self._covariates

    def add_local_values(self, shared_values: ValueArrays, local_z: Floats) -> dict[str, Floats]:
        z = dict(zip(self.local_priors, local_z, strict=True))
        return {**shared_values, **transform_normals(self.local_priors, z, shared_values)}

    def compute_values(self, shared_z: Floats, local_z: Floats) -> dict[str, Floats]:
        return self.add_local_values(self.compute_shared_values(shared_z), local_z)

    def evaluate_variables(self, values: ValueArrays, batch_size: int) -> Floats:
        """Return an array of shape (variables, batch, specimens)."""
        return evaluate_variables(self.variables, values, (batch_size, self.specimen_count))

    def compute_log_likelihoods(self, forward: OutputMap, shared_z: Floats, local_z: Floats) -> Floats:
        """Return an array of shape (batch, specimens), with −inf where the likelihood is undefined."""
        log_likelihoods = np.empty((len(shared_z), self.specimen_count))
        for start in range(0, len(shared_z), self.chunk_size):
            rows = slice(start, start + self.chunk_size)
            values = self.compute_values(shared_z[rows], local_z[:, rows])
            log_likelihoods[rows] = self.likelihood.compute_log_likelihoods(values, forward(values))
        return np.where(np.isnan(log_likelihoods), -np.inf, log_likelihoods)

    @cached_property
    def is_linear_in_local_z(self) -> bool:
        """Whether the `variables` are, as with normal and log-normal populations."""
        generator = np.random.default_rng(0)
        shared_z = generator.standard_normal((3, len(self.shared_priors)))
        first, second = generator.standard_normal((2, len(self.local_priors), 3, self.specimen_count))
        start, middle, end = (
            self.evaluate_variables(self.compute_values(shared_z, z), 3) for z in (first, (first + second) / 2, second)
        )
        return bool(np.all(np.abs(start + end - 2 * middle) <= _MAX_LINEARITY_ERROR * (np.abs(start) + np.abs(end))))
