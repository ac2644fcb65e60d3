"""A Galerkin solution, and the Gaussian distribution of its error.

The error lies in what the elements cannot represent. The finer solve gives its coefficients in the basis of the next
order. Each is taken as an independent error of that size, so that the variance is local and positive in every
direction. Verification then adds the finer solve's correction itself, and scales both.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse

from probpde.model.formulas.evaluation import Formula, Inputs
from probpde.model.formulas.expressions import TIME
from probpde.model.pde.time_dependence import STEADY_STATE_INDICATOR
from probpde.numerics.arrays import Floats, Indices, Values, split_into_slices
from probpde.numerics.functionals import Functionals, Mean
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.evaluation import build_evaluation_matrix, build_slot_functionals
from probpde.solvers.galerkin.quadrature import build_point_quadrature
from probpde.solvers.protocols import AbstractField
from probpde.solvers.transient.trajectory import AbstractTrajectory

# A table of every sensor at every time is computed only if it is at most this many times the values requested.
_MAX_TABLE_OVERHEAD = 10
# A point is on a facet if its barycentric coordinate is below this, which allows for the error of a curved one.
_MAX_FACET_COORDINATE = 1e-3
# Relative to the magnitudes of the terms that make up a value.
_ROUNDING_ERROR = 2e-13
_CHUNK_POINT_COUNT = 4000


@dataclass(frozen=True, eq=False)
class FluxCorrection:
    """On the boundary, first derivatives are those of the numerical gradient, whose flux is conserved.

    Attributes:
        rows: The indices of the functionals on one boundary condition.
        points: Their points.
        formula: What the numerical gradient adds to the normal derivative of each diffusive field.
        inputs: Those of `formula`.
        field_weights: The weight of those normal derivatives in each functional, with shape (rows, diffusive fields).
    """

    rows: Indices
    points: Floats
    formula: Formula
    inputs: Inputs
    field_weights: Floats

    def evaluate(self, formula: Formula, changed_inputs: Inputs) -> Floats:
        """Return what `formula`, which is the attribute or a derivative of it, adds to each functional."""
        changes = formula.evaluate_columns({**self.inputs, **changed_inputs}, (len(self.rows), 1))[:, 0]
        return np.vecdot(np.nan_to_num(changes, posinf=0, neginf=0), self.field_weights)


@dataclass(frozen=True, eq=False)
class GalerkinMean:
    """The function whose coefficients are `state`, plus the `trajectory` if it depends on time.

    Attributes:
        settling_time: How long after the start the algebraic variables of `trajectory` are valid.
        step_tolerance: The relative tolerance of the time steps, if `trajectory` has any.
    """

    discretisation: Discretisation
    values: Values
    state: Floats
    trajectory: AbstractTrajectory | None = None
    settling_time: float = 0.0
    step_tolerance: float = 0.0

    def __call__(self, functionals: Functionals) -> Floats:
        """`functionals` are in space and time if there is a `trajectory`, and otherwise in space."""
        times, parts = self.split_functionals(functionals)
        total = np.zeros(len(times))
        for order, part in parts.items():
            total += self._evaluate_polynomials(part, times, order)
        if 0 in parts:
            total += self._evaluate_flux_corrections(parts[0], times)
            self._restore_initial_values(total, parts, times)
        return functionals.apply_sums(total)

    def split_functionals(self, functionals: Functionals) -> tuple[Floats, dict[int, Functionals]]:
        """Return each point's time, and for each order of time derivative the pointwise functionals in space."""
        time = self.discretisation.pde_system.time
        if self.trajectory is None or time is None:
            return np.zeros(len(functionals.points)), {0: functionals.pointwise}
        return time.split_by_time_derivative(functionals)

    def compute_states(self, times: Floats) -> Floats:
        """Return the state at each of `times`, with shape (times, unknowns)."""
        if self.trajectory is None:
            return np.tile(self.state, (len(times), 1))
        return self.state + self.trajectory.compute_states(times)

    def get_coefficients(self, unknowns: Indices, times: Floats, order: int) -> Floats:
        """Return the time derivative of this `order` of each of `unknowns` at its own time."""
        coefficients = self.state[unknowns] * (order == 0)
        if self.trajectory is not None and len(unknowns):
            shape = len(unknowns), len(self.state)
            selection = scipy.sparse.csr_array((np.ones(shape[0]), unknowns, np.arange(shape[0] + 1)), shape=shape)
            coefficients += self.trajectory.evaluate_rows(selection, self._delay_times(times), order)
        return coefficients

    def _delay_times(self, times: Floats) -> Floats:
        time = self.discretisation.pde_system.time
        return np.maximum(times, time.start + self.settling_time) if time else times

    def _evaluate_polynomials(self, functionals: Functionals, times: Floats, order: int) -> Floats:
        if self.trajectory is None:
            return build_evaluation_matrix(self.discretisation, functionals, self.values) @ self.state * (order == 0)
        sensors, sensor_indices = functionals.find_unique_rows()
        matrix = build_evaluation_matrix(self.discretisation, sensors, self.values)
        offsets = (matrix @ self.state)[sensor_indices] * (order == 0)
        times = self._delay_times(times)
        unique_times, time_indices = np.unique(times, return_inverse=True)
        if len(sensors) * len(unique_times) <= _MAX_TABLE_OVERHEAD * len(times):
            return offsets + self.trajectory.compute_states(unique_times, order, matrix)[time_indices, sensor_indices]
        return offsets + self.trajectory.evaluate_rows(matrix[sensor_indices], times, order)

    def _evaluate_flux_corrections(self, functionals: Functionals, times: Floats) -> Floats:
        """A correction is a large multiple of a condition's residual, so it is evaluated where the condition holds."""
        weights = np.ones((len(times), 1))
        if self.trajectory and any(sum(term.orders) == 1 for term in functionals.terms):
            times, weights = self.trajectory.find_collocation_times(times)
            functionals = functionals[np.repeat(np.arange(len(weights)), weights.shape[1])]
        corrections = np.zeros(weights.size)
        for correction in self.iterate_flux_corrections(functionals, times.ravel()):
            corrections[correction.rows] += correction.evaluate(correction.formula, {})
        return np.vecdot(corrections.reshape(weights.shape), weights)

    def _restore_initial_values(self, total: Floats, parts: dict[int, Functionals], times: Floats) -> None:
        """At the start, use the initial conditions as written, or the steady state before any jump of the forcing."""
        time = self.discretisation.pde_system.time
        if self.trajectory is None or time is None or times.min(initial=np.inf) > time.start:
            return
        is_initial = times <= time.start
        for order, part in parts.items():
            is_given = [not time.initial_values or term.field in time.initial_values.expressions for term in part.terms]
            is_initial &= ~part.weights[:, ~np.array(is_given) | (order > 0)].any(axis=1)
        functionals = parts[0][np.flatnonzero(is_initial)]
        if time.initial_values:
            total[is_initial] = time.initial_values.apply_functionals(functionals, self.values)
        else:
            total[is_initial] = build_evaluation_matrix(self.discretisation, functionals, self.values) @ self.state

    def iterate_flux_corrections(self, functionals: Functionals, times: Floats) -> Iterator[FluxCorrection]:
        """Yield the correction of the pointwise `functionals` for each boundary condition that they lie on."""
        is_gradient = np.array([sum(term.orders) == 1 for term in functionals.terms], dtype=bool)
        if not is_gradient.any():
            return
        discretisation = self.discretisation
        mesh = discretisation.mesh
        weak_form = discretisation.weak_form
        rows = np.flatnonzero(functionals.weights[:, is_gradient].any(axis=1))
        cells, barycentric = discretisation.locate_points(functionals.points[rows], self.values)
        root_facets = mesh.root_facets[cells]
        conditions = np.where(root_facets >= 0, weak_form.facet_conditions[mesh.roots[cells, None], root_facets], -1)
        distances = np.where(conditions >= 0, barycentric, np.inf)
        facets = distances.argmin(axis=1)
        point_conditions = conditions[np.arange(len(rows)), facets]
        point_conditions[distances.min(axis=1) > _MAX_FACET_COORDINATE] = -1
        for index in np.unique(point_conditions[point_conditions >= 0]):
            selected = np.flatnonzero(point_conditions == index)
            quadrature = build_point_quadrature(
                mesh,
                weak_form.domain.sides,
                cells[selected],
                barycentric[selected],
                np.ones(len(selected)),
                facets[selected],
            )
            formula = weak_form.boundary_terms[index].gradient_formula
            part = functionals[rows[selected]]
            inputs = self._bind_unknowns(formula.names, part.points, times[rows[selected]])
            inputs |= discretisation.bind_geometry(formula.names, quadrature)
            fields = weak_form.equations.diffusive_fields
            field_weights = np.zeros((len(selected), len(fields)))
            for term, weights in zip(part.terms, part.weights.T, strict=True):
                if sum(term.orders) == 1 and term.field in fields:
                    field_weights[:, fields.index(term.field)] += (
                        weights * quadrature.normals[:, 0, term.orders.index(1)]
                    )
            yield FluxCorrection(rows[selected], quadrature.points[:, 0], formula, inputs, field_weights)

    def _bind_unknowns(self, names: frozenset[str], points: Floats, times: Floats) -> dict[str, object]:
        """Return the inputs of a boundary condition at `points`, apart from the geometry, as columns."""
        inputs = dict(self.values)
        time = self.discretisation.pde_system.time
        if time and self.trajectory:
            # The solution at a jump of the forcing is its left limit, so the condition's must be too.
            earlier_times = np.maximum(times - time.resolution, time.start)[:, None]
            inputs = {**time.build_steady_inputs(self.values, 0), STEADY_STATE_INDICATOR: 0.0, TIME: earlier_times}
        unknowns = self.discretisation.weak_form.unknowns
        for name in names & unknowns.keys():
            slot, is_rate = unknowns[name]
            functionals = build_slot_functionals(slot, points)
            inputs[name] = self._evaluate_polynomials(functionals, times, int(is_rate))[:, None]
        return inputs


class GalerkinField(AbstractField):
    def __init__(self, mean: GalerkinMean, compute_finer_mean: Callable[[], GalerkinMean]) -> None:
        """`compute_finer_mean` solves with the next order on the same mesh. Only variances need it."""
        self.mean = mean
        self._compute_finer_mean = compute_finer_mean

    def evaluate_mean(self, functionals: Functionals) -> Floats:
        return self.mean(functionals)

    @property
    def detached_mean(self) -> Mean:
        return self.mean

    @cached_property
    def finer_mean(self) -> GalerkinMean:
        return self._compute_finer_mean()

    def evaluate_variance(self, functionals: Functionals) -> Floats:
        return self._compute_error_factor(functionals).power(2).sum(axis=1)

    def evaluate_covariance(self, left: Functionals, right: Functionals) -> Floats:
        factor = self._compute_error_factor(left)
        return (factor @ (factor if right is left else self._compute_error_factor(right)).T).toarray()

    def estimate_rounding_error(self, functionals: Functionals) -> Floats:
        mean = self.mean
        times, parts = mean.split_functionals(functionals)
        if 0 not in parts:
            return np.zeros(len(functionals))
        sensors, sensor_indices = parts[0].find_unique_rows() if mean.trajectory else (parts[0], np.arange(len(times)))
        sizes = abs(build_evaluation_matrix(mean.discretisation, sensors, mean.values)) @ np.abs(mean.state)
        return _ROUNDING_ERROR * np.abs(functionals.apply_sums(sizes[sensor_indices]))

    def compute_error_states(self, times: Floats) -> Floats:
        """Return the finer solve minus this one in the finer basis, with shape (times, finer unknowns)."""
        errors = self.finer_mean.compute_states(times)
        errors[:, self._finer_indices] -= self.mean.compute_states(times)
        return errors

    def __getstate__(self) -> dict[str, object]:
        return {"mean": self.mean, "finer_mean": self.finer_mean}

    @cached_property
    def _finer_indices(self) -> Indices:
        return self.finer_mean.discretisation.find_unknowns(self.mean.discretisation)

    def _compute_error_factor(self, functionals: Functionals) -> scipy.sparse.csr_array:
        """Return what the error of each finer unknown adds to each functional."""
        finer = self.finer_mean
        own_indices = np.full(finer.discretisation.size, -1)
        own_indices[self._finer_indices] = np.arange(self.mean.discretisation.size)
        times, parts = finer.split_functionals(functionals)
        factor = scipy.sparse.csr_array((len(times), len(own_indices)))
        for order, part in parts.items():
            sensors, sensor_indices = part.find_unique_rows()
            matrix = build_evaluation_matrix(finer.discretisation, sensors, finer.values)[sensor_indices]
            entry_times = np.repeat(times, np.diff(matrix.indptr))
            for chunk in split_into_slices(matrix.nnz, 50 * _CHUNK_POINT_COUNT):
                unknowns = matrix.indices[chunk]
                errors = finer.get_coefficients(unknowns, entry_times[chunk], order)
                step_errors = self.mean.step_tolerance * (errors - finer.state[unknowns] * (order == 0))
                is_shared = own_indices[unknowns] >= 0
                shared_times = entry_times[chunk][is_shared]
                errors[is_shared] -= self.mean.get_coefficients(own_indices[unknowns[is_shared]], shared_times, order)
                # The errors of two sequences of time steps cross by chance, and neither is zero there.
                matrix.data[chunk] *= np.copysign(np.hypot(errors, step_errors), errors)
            factor = factor + matrix
        return functionals.apply_sums(factor)
