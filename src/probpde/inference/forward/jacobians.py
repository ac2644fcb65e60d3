"""The Jacobian for a state with unknown functions: by adjoints where they are valid, and else by finite differences."""

import copy
from typing import Any

import numpy as np

from probpde.inference.forward.differences import Linearisation, choose_difference_step, compute_directional_derivatives
from probpde.inference.forward.forward_model import ForwardEvaluation, ForwardModel
from probpde.inference.forward.parameter_space import Truncation
from probpde.model.observations.observations import Observation
from probpde.model.priors.gaussian_fields import GaussianField, Realisation
from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.solvers.protocols import SupportsAdjoint

# Relative to a finite difference along a random direction. With a larger error, adjoints are not used.
_MAX_ADJOINT_ERROR = 0.02
_ADJOINT_TEST_STEP = 1e-4
# Precise measurements of a function make the posterior narrow, and no second pass shortens the step.
_MIN_DIFFERENCE_STEP = 1e-5


class Differentiator:
    """Computes derivatives of the outputs of a forward model with respect to the state."""

    def __init__(self, forward: ForwardModel) -> None:
        self.forward = forward
        self.problem = forward.problem
        self.has_adjoints: bool | None = None
        """Determined by the first Jacobian."""
        self._step = choose_difference_step(forward, _MIN_DIFFERENCE_STEP)

    def clone_for_worker(self) -> Differentiator:
        """Return a copy with its own solver caches and statistics."""
        clone = copy.copy(self)
        clone.forward = self.forward.clone_for_worker()
        return clone

    def linearise(self, evaluation: ForwardEvaluation, truncation: Truncation) -> Linearisation:
        """Differentiate with respect to the parameters and the coefficients within `truncation`."""
        forward = self.forward
        jacobian: Floats = np.zeros((len(evaluation.state), forward.output_count))
        fields = evaluation.fields.values()
        if self.has_adjoints is None and not all(isinstance(field, SupportsAdjoint) for field in fields):
            self.has_adjoints = False
        if self.has_adjoints is not False:
            direct_jacobian = self._compute_direct_jacobian(evaluation, truncation)
            jacobian = direct_jacobian + self._compute_adjoint_products(
                evaluation, truncation, np.eye(forward.output_count)
            )
            self.has_adjoints = self.has_adjoints or self._matches_differences(evaluation, truncation, jacobian)
        if not self.has_adjoints:
            for name, term_count in truncation.term_counts.items():
                steps = self._compute_coefficient_steps(self.problem.functions[name])[:term_count]
                indices = truncation.get_indices(name)[:term_count]
                jacobian[indices] = self._differentiate_entries(evaluation, indices, steps)
        jacobian[forward.output_parameter_indices] = self._differentiate_entries(
            evaluation, forward.output_parameter_indices, self._step
        )
        parameter_steps = np.full(len(self.problem.priors), self._step)
        return Linearisation(evaluation.state, evaluation.outputs, jacobian, parameter_steps)

    @property
    def is_direct_output(self) -> Mask:
        """For each output, whether it depends only on the unknowns, and not on the solution."""
        observations = self.forward.observations
        flags = [not observation.quantity.depends_on_solution for observation in observations]
        return np.repeat(flags, [observation.row_count for observation in observations])

    def differentiate_direct_outputs(self, evaluation: ForwardEvaluation) -> Floats:
        """Return the Jacobian of the outputs that do not depend on the solution, in all the coefficients."""
        term_counts = {name: prior.mode_count for name, prior in self.problem.functions.items()}
        return self._compute_direct_jacobian(evaluation, Truncation(self.problem, term_counts), skip_solved=True)

    def project_jacobian(
        self, evaluation: ForwardEvaluation, truncation: Truncation, directions: Floats, weights: Floats
    ) -> Floats:
        """Return directionsᵀ·jacobian·weights, without forming the Jacobian.

        Args:
            evaluation: The solve at which to differentiate.
            truncation: The coefficients that may vary.
            directions: Shape (state size, a few).
            weights: Shape (outputs, a few).
        """
        forward = self.forward
        has_function_integral = any(
            observation.quantity.has_integrals and observation.names & self.problem.functions.keys()
            for observation in forward.observations
        )
        if not self.has_adjoints or has_function_integral:
            return self._differentiate_along(evaluation, self._step * directions.T) @ weights
        direct_products = self._compute_direct_jacobian(evaluation, truncation) @ weights
        products = direct_products + self._compute_adjoint_products(evaluation, truncation, weights)
        products[forward.output_parameter_indices] = (
            self._differentiate_entries(evaluation, forward.output_parameter_indices, self._step) @ weights
        )
        return directions.T @ products

    def _compute_coefficient_steps(self, prior: GaussianField) -> Floats:
        """Return steps that each change the function by the same small fraction of its sd."""
        return np.minimum(self._step * prior.sd / np.sqrt(prior.variances), 1)

    def _differentiate_entries(self, evaluation: ForwardEvaluation, indices: Indices, steps: float | Floats) -> Floats:
        displacements = np.zeros((len(indices), len(evaluation.state)))
        displacements[np.arange(len(indices)), indices] = steps
        return self._differentiate_along(evaluation, displacements)

    def _differentiate_along(self, evaluation: ForwardEvaluation, displacements: Floats) -> Floats:
        return compute_directional_derivatives(self.forward, evaluation.state, evaluation.outputs, displacements)

    def _matches_differences(self, evaluation: ForwardEvaluation, truncation: Truncation, jacobian: Floats) -> bool:
        """Adjoints assume that each row evaluates the function at its own point, unlike an integral or an average."""
        indices = truncation.retained_indices
        measurement_count = sum(len(block.values) for block in self.problem.data_blocks)
        direction = np.random.default_rng(0).standard_normal(len(indices))
        direction /= np.linalg.norm(direction)
        displacement = np.zeros((1, len(evaluation.state)))
        displacement[0, indices] = _ADJOINT_TEST_STEP * direction
        expected = self._differentiate_along(evaluation, displacement)[0, :measurement_count]
        submatrix = jacobian[indices, :measurement_count]
        scales = np.sqrt((submatrix**2).mean(axis=0)) + np.abs(expected)
        scales += 1e-6 * scales.max() + 1e-9 * np.abs(evaluation.outputs[:measurement_count]) + 1e-300
        errors = np.abs(expected - direction @ submatrix)
        return bool(np.all(errors < _MAX_ADJOINT_ERROR * scales))

    def _compute_adjoint_products(
        self, evaluation: ForwardEvaluation, truncation: Truncation, weights: Floats
    ) -> Floats:
        """Return the part of jacobian·weights that acts through the solution, with shape (state size, columns)."""
        forward = self.forward
        column_count = weights.shape[1]
        totals: dict[str, Floats] = {}
        for experiment_index, (_, values) in forward.build_solver_inputs(evaluation.values).items():
            field = evaluation.fields[experiment_index]
            assert isinstance(field, SupportsAdjoint)
            cotangents = weights[forward.experiment_indices == experiment_index]
            nonzero_columns = np.flatnonzero(cotangents.any(axis=0))
            if not len(nonzero_columns):
                continue
            functionals = forward.stack_functionals(evaluation.functionals, experiment_index)
            for name, gradients in field.compute_vjp(values, functionals, cotangents[:, nonzero_columns]).items():
                total = totals.setdefault(name, np.zeros((len(gradients), column_count)))
                total[:, nonzero_columns] += gradients
        products = np.zeros((len(evaluation.state), column_count))
        for name, gradients in totals.items():
            term_count = truncation.term_counts[name]
            products[truncation.get_indices(name)[:term_count]] = (
                self.problem.functions[name].modes[:term_count] @ gradients
            )
        return products

    def _compute_direct_jacobian(
        self, evaluation: ForwardEvaluation, truncation: Truncation, *, skip_solved: bool = False
    ) -> Floats:
        """Return the partial derivatives in the coefficients with the solution held fixed, which needs no solve."""
        jacobian = np.zeros((len(evaluation.state), self.forward.output_count))
        start = 0
        for observation in self.forward.observations:
            rows = slice(start, start + observation.row_count)
            start = rows.stop
            if skip_solved and observation.quantity.depends_on_solution:
                continue
            for name in self.problem.functions.keys() & observation.names:
                term_count = truncation.term_counts[name]
                indices = truncation.get_indices(name)[:term_count]
                jacobian[indices, rows] = self._differentiate_observation(
                    evaluation, observation, rows, name, term_count
                )
        return jacobian

    def _differentiate_observation(
        self, evaluation: ForwardEvaluation, observation: Observation, rows: slice, name: str, term_count: int
    ) -> Floats:
        """Return the partial derivatives in the coefficients of function `name`, with shape (term_count, rows)."""
        function: Realisation = evaluation.values[name]
        prior = function.prior
        mean = evaluation.fields[observation.experiment].evaluate_mean
        terms = prior.modes[:term_count]

        def compute_change(perturbed_function: Any) -> Floats:
            values = {**evaluation.values, name: perturbed_function}
            return observation.evaluate(values, mean, self.forward.quadrature_level)[0] - evaluation.outputs[rows]

        derivatives = np.zeros((term_count, observation.row_count))
        if observation.quantity.has_integrals:
            steps = self._compute_coefficient_steps(prior)
            for index, term in enumerate(terms):
                perturbed = Realisation(prior, function.coefficients + steps[index] * term)
                derivatives[index] = compute_change(perturbed) / steps[index]
            return derivatives
        experiment = self.problem.experiments[observation.experiment]
        domain = self.problem.systems[experiment.system_index].domain
        points = prior.select_coordinates(domain.wrap_points(observation.compute_points(evaluation.values)), domain)
        for orders, step, offset_function in function.iterate_perturbations():
            term_values = (prior.build_evaluation_matrix(points, orders) @ terms.T).T
            derivatives += term_values * compute_change(offset_function) / step
        return derivatives
