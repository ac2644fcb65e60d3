"""Parameters that occur only in an observed formula, such as a sensor's offset or gain, need no solve.

A solve gives the *solver outputs*: the field values that such a formula contains, or the outputs themselves for any
other observation. The formula is applied afterwards, to whole batches.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from probpde.errors import SolveError
from probpde.model.observations.observations import Observation
from probpde.model.priors.hierarchy import add_ancestors
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals, Mean
from probpde.solvers.protocols import AbstractField


class Readout:
    """Splits the evaluation of the observations into a part that needs a solve and a part that does not.

    Attributes:
        parameter_names: The parameters that need no solve.
        size: The number of solver outputs.
        measurement_size: How many of them, from the first, serve the measurements and not the predictions.
    """

    def __init__(self, problem: InverseProblem, observations: Sequence[Observation]) -> None:
        self._problem = problem
        self._observations = observations
        solver_names = set(problem.solution_parameters)
        observed_names: set[str] = set()
        for observation in observations:
            observed_names |= observation.names
            if _is_pointwise(problem, observation):
                solver_names |= observation.expand_sensor_names(observation.point_formula.names)
            else:
                solver_names |= observation.names
        solver_names = add_ancestors(problem.priors, solver_names)
        self.parameter_names = problem.priors.keys() & (add_ancestors(problem.priors, observed_names) - solver_names)
        # None for an observation that is evaluated whole with the solve.
        self._input_names = [
            _list_formula_inputs(observation) if observation.names & self.parameter_names else None
            for observation in observations
        ]
        self._sizes = [
            observation.row_count * (1 if names is None else len(names))
            for observation, names in zip(observations, self._input_names, strict=True)
        ]
        self.size = sum(self._sizes)
        self.measurement_size = sum(self._sizes[: len(problem.data_blocks)])

    def compute_solver_outputs(
        self, fields: Mapping[int, AbstractField], values: Values, quadrature_level: int
    ) -> Floats:
        """Return the solver outputs of one solve, with shape (size,). Raises `SolveError` if any is not finite."""
        parts: list[Floats] = []
        for observation, names in zip(self._observations, self._input_names, strict=True):
            mean = fields[observation.experiment].evaluate_mean
            if names is None:
                arrays = [observation.evaluate(values, mean, quadrature_level)[0]]
            else:
                arrays = self._evaluate_formula_inputs(observation, names, mean, values)
            if not np.isfinite(np.array(arrays)).all():
                raise SolveError(f"{observation.text} has no finite value")
            parts += arrays
        return np.concatenate(parts)

    def _evaluate_formula_inputs(
        self, observation: Observation, names: Sequence[str], mean: Mean, values: Values
    ) -> list[Floats]:
        experiment = self._problem.experiments[observation.experiment]
        domain = self._problem.systems[experiment.system_index].domain
        form = observation.quantity.form
        points = observation.quantity.resolve_points(observation.compute_points(values), values)
        outside_points = points[~domain.contains(points)]
        if len(outside_points):
            raise SolveError(domain.describe_outside_point(outside_points[0]))
        term_values = [mean(Functionals.from_term(term, points)) for term in form.terms]
        coordinates = [points[:, form.coordinates.index(name)] for name in names[len(term_values) :]]
        return term_values + coordinates

    def compute_outputs(self, values: Mapping[str, Floats], solver_outputs: Floats) -> Floats:
        """Apply the observed formulas to a batch.

        Args:
            values: An array of shape (batch,) for each parameter.
            solver_outputs: Shape (batch, size).

        Returns:
            Shape (batch, outputs). A row is +inf where there is no solution, and else NaN if any entry is not finite.
        """
        if not self.parameter_names:
            return solver_outputs
        columns = {name: column[:, None] for name, column in values.items()}
        blocks = np.split(solver_outputs, np.cumsum(self._sizes)[:-1], axis=1)
        parts = []
        for observation, names, block in zip(self._observations, self._input_names, blocks, strict=True):
            if names is None:
                parts.append(block)
                continue
            solver_inputs = dict(zip(names, np.hsplit(block, len(names)), strict=True))
            quantity = observation.quantity.form.formula({**observation.bind_inputs(columns), **solver_inputs})
            parts.append(np.broadcast_to(quantity, (len(block), observation.row_count)))
        outputs = np.hstack(parts)
        outputs[~np.isfinite(outputs).all(axis=1)] = np.nan
        outputs[np.isposinf(solver_outputs[:, 0])] = np.inf
        return outputs


def _is_pointwise(problem: InverseProblem, observation: Observation) -> bool:
    """Return whether it evaluates the fields at its own points, with no integral, normal or unknown function."""
    form = observation.quantity.form
    allowed_names = {
        *form.term_names,
        *form.coordinates,
        *observation.columns,
        *observation.sensor_indicators,
        *problem.priors,
    }
    return bool(form.terms) and form.formula.names <= allowed_names


def _list_formula_inputs(observation: Observation) -> list[str]:
    """Return the names of the field terms, then of the coordinates, that the observed formula contains."""
    form = observation.quantity.form
    return [*form.term_names, *(name for name in form.coordinates if name in form.formula.names)]
