"""A finite-volume solution as a function of space and time, and the Gaussian distribution of its error."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse

from probpde.model.formulas.expressions import TIME
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.functionals import Functionals, Mean, Term
from probpde.solvers.finite_volume.assembly import Layout
from probpde.solvers.finite_volume.geometry import bind_sides
from probpde.solvers.finite_volume.mesh import IntervalMesh
from probpde.solvers.finite_volume.stencil_algebra import Unknown
from probpde.solvers.finite_volume.trajectory import BdfTrajectory, compute_lagrange_weights
from probpde.solvers.protocols import AbstractField
from probpde.solvers.transient.trajectory import find_intervals

_INTERPOLATION_NODE_COUNT = 4
# Of the span: the step of the difference that gives a second time derivative on a moving mesh.
_TIME_DIFFERENCE_FRACTION = 1e-6
# Relative to the magnitude of a value.
_ROUNDING_ERROR = 1e-12
# The neighbours at which the error is sampled, in cells and in time steps.
_NEIGHBOUR_OFFSETS = ((0.0, 0.0), (0.75, 0.0), (-0.75, 0.0), (0.0, 1.0), (0.0, -1.0))
# The part of each sample that is independent between rows, so that the covariance is positive in every direction.
_INDEPENDENT_VARIANCE_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class FiniteVolumeMean:
    """Piecewise cubic in space, but limited to the values at the ends of each cell, so that no front overshoots."""

    layout: Layout
    mesh: IntervalMesh
    values: Values
    trajectory: BdfTrajectory

    def __call__(self, functionals: Functionals) -> Floats:
        time = self.layout.form.time
        times, parts = time.split_by_time_derivative(functionals)
        total = np.zeros(len(times))
        for time_order, part in parts.items():
            positions = self.mesh.domain.wrap_points(part.points)[:, 0]
            for term, weights in zip(part.terms, part.weights.T, strict=True):
                rows = np.flatnonzero(weights)
                if len(rows):
                    total[rows] += weights[rows] * self._evaluate_term(term, positions[rows], times[rows], time_order)
        return functionals.apply_sums(total)

    def get_profiles(self, name: str, states: Floats) -> Floats:
        """Return a field or a storage at each node, or a scalar once, with a row for each of `states`."""
        return states[:, self.layout.selectors[name]].reshape(len(states), -1)

    def _evaluate_term(self, term: Term, positions: Floats, times: Floats, time_order: int) -> Floats:
        form = self.layout.form
        name = form.pde_system.variables[term.field]
        (order,) = term.orders
        if name in form.pde_system.scalars:
            result = self._evaluate_unknown(Unknown(name), times, time_order) * (order == 0)
        else:
            result = self._interpolate_field(name, order, positions, times, time_order)
            if order == 1 and term.field in form.equations.diffusive_fields:
                self._correct_end_derivatives(result, term.field, positions, times, time_order)
        rows = np.flatnonzero(times <= form.time.start)
        if len(rows) and not time_order:
            initial_values = form.time.initial_values
            if initial_values is None:
                start = BdfTrajectory(self.trajectory.times[:2], self.trajectory.states[[0, 0]], np.zeros(2, dtype=int))
                later_times = np.full(len(rows), start.times[1])
                result[rows] = replace(self, trajectory=start)._evaluate_term(term, positions[rows], later_times, 0)
            elif term.field in initial_values.expressions:
                functionals = Functionals.from_term(term, positions[rows, None])
                result[rows] = initial_values.apply_functionals(functionals, self.values)
        return result

    def _evaluate_unknown(self, unknown: Unknown, times: Floats, time_order: int = 0) -> Floats:
        entries = np.full((len(times), 1), self.layout.get_indices(unknown))
        return self.trajectory.evaluate_entries(entries, times, time_order)[:, 0]

    def _interpolate_field(self, name: str, order: int, positions: Floats, times: Floats, time_order: int) -> Floats:
        mesh = self.mesh
        is_moving = self.layout.form.is_moving
        if is_moving and time_order > 1:
            step = _TIME_DIFFERENCE_FRACTION * np.ptp(self.trajectory.times)
            earlier, later = (
                self._interpolate_field(name, order, positions, times - delay, time_order - 1) for delay in (step, 0)
            )
            return (later - earlier) / step
        cells = mesh.find_cells_at(positions, times)
        first, last = mesh.find_segments(cells)
        count = max(_INTERPOLATION_NODE_COUNT, order + 2)
        starts = np.maximum(np.minimum(cells + 1 - count // 2, last + 1 - count), first)
        nodes: Indices = starts[:, None] + np.arange(count)
        is_used = nodes <= last[:, None]
        nodes = np.minimum(nodes, last[:, None])
        samples = self.trajectory.evaluate_entries(self.layout.get_indices(Unknown(name))[nodes], times, time_order)
        rows = np.arange(len(cells))
        left, right = samples[rows, cells - starts], samples[rows, cells - starts + 1]
        knots = mesh.compute_positions(nodes, times)
        weights = compute_lagrange_weights(knots, is_used, positions, order)
        if is_moving and time_order:
            # The trajectory has the rates along the paths of the nodes.
            slopes = np.column_stack([self._interpolate_field(name, 1, column, times, 0) for column in knots.T])
            return np.vecdot(weights, samples - mesh.compute_positions(nodes, times, 1) * slopes)
        change = np.vecdot(weights, samples - left[:, None])
        if order:
            return change
        return left + np.clip(change, np.minimum(right - left, 0), np.maximum(right - left, 0))

    def _correct_end_derivatives(
        self, derivatives: Floats, field: int, positions: Floats, times: Floats, time_order: int
    ) -> None:
        """At the ends, replace `derivatives` by those of the fluxes that the scheme conserves."""
        form = self.layout.form
        pde_system = form.pde_system
        for boundary, end in zip(form.boundaries, (0, -1), strict=False):
            rows = np.flatnonzero(np.abs(positions - self.mesh.knots[end]) <= self.mesh.domain.tolerance[0])
            if not len(rows) or (time_order and field in boundary.flux_fields):
                continue
            unknowns = self._evaluate_unknown(Unknown(boundary.unknowns[field].name), times[rows], time_order)
            if field not in boundary.flux_fields:
                derivatives[rows] = unknowns
                continue
            formula = form.flux_formulas[field]
            # The solution at a jump of the forcing is its left limit, so the flux's coefficients must be too.
            inputs = {
                **self.values,
                **{name: sides[end] for name, sides in bind_sides(form, self.mesh, self.values).items()},
                pde_system.domain.coordinates[0]: self.mesh.knots[end],
                TIME: np.maximum(times[rows] - form.time.resolution, form.time.start),
            }
            for name in formula.names & form.equations.unknowns.keys():
                (variable, kind), _ = form.equations.unknowns[name]
                if (variable, kind) == (field, 1):
                    inputs[name] = derivatives[rows]
                elif kind and variable in boundary.flux_fields:
                    inputs[name] = self._interpolate_field(
                        pde_system.fields[variable], 1, positions[rows], times[rows], 0
                    )
                else:
                    inputs[name] = self._evaluate_term(Term(variable, (kind,)), positions[rows], times[rows], 0)
            fluxes, conductances = formula.evaluate_columns(inputs, rows.shape).T
            with np.errstate(all="ignore"):
                derivatives[rows] += np.nan_to_num((unknowns - fluxes) / conductances, posinf=0, neginf=0)


class FiniteVolumeField(AbstractField):
    """The error has the shape of the finer solve's correction, sampled at each point and at its neighbours.

    So the variance does not vanish where that correction changes sign, and it covers a front that is a cell away.
    """

    def __init__(self, mean: FiniteVolumeMean, compute_finer_mean: Callable[[], FiniteVolumeMean]) -> None:
        """`compute_finer_mean` solves on the bisected mesh. Only variances need it."""
        self.mean = mean
        self._compute_finer_mean = compute_finer_mean

    def evaluate_mean(self, functionals: Functionals) -> Floats:
        return self.mean(functionals)

    @property
    def detached_mean(self) -> Mean:
        return self.mean

    @cached_property
    def finer_mean(self) -> FiniteVolumeMean:
        return self._compute_finer_mean()

    def evaluate_variance(self, functionals: Functionals) -> Floats:
        shared, independent = self._compute_error_factors(functionals)
        return np.square(shared).sum(axis=1) + independent.power(2).sum(axis=1)

    def evaluate_covariance(self, left: Functionals, right: Functionals) -> Floats:
        shared, independent = self._compute_error_factors(
            left if right is left else Functionals.from_blocks([left, right])
        )
        rows, columns = slice(len(left)), slice(shared.shape[0] - len(right), None)
        return shared[rows] @ shared[columns].T + (independent[rows] @ independent[columns].T).toarray()

    def estimate_rounding_error(self, functionals: Functionals) -> Floats:
        time = self.mean.layout.form.time
        variables = self.mean.layout.form.pde_system.variables
        last_state = self.mean.trajectory.states[-1:]
        magnitudes = [
            np.abs(self.mean.get_profiles(variables[index], last_state)).min() for index in time.variable_indices
        ]
        sizes = [magnitudes[term.field] * (not any(term.orders)) for term in functionals.terms]
        return _ROUNDING_ERROR * np.abs(functionals.apply_sums(np.abs(functionals.weights) @ sizes))

    def __getstate__(self) -> dict[str, object]:
        return {"mean": self.mean, "finer_mean": self.finer_mean}

    def _compute_error_factors(self, functionals: Functionals) -> tuple[Floats, scipy.sparse.csr_array]:
        """Return a dense and a sparse factor of the covariance, each with a row for each functional."""
        pointwise = functionals.pointwise
        neighbours = Functionals.from_blocks(
            [replace(pointwise, points=points) for points in self._iterate_neighbours(pointwise.points)]
        )
        samples = (self.finer_mean(neighbours) - self.mean(neighbours)).reshape(len(_NEIGHBOUR_OFFSETS), -1).T
        samples = np.nan_to_num(samples, posinf=0, neginf=0) / np.sqrt(len(_NEIGHBOUR_OFFSETS))
        sds = np.sqrt(_INDEPENDENT_VARIANCE_FRACTION * np.square(samples).sum(axis=1))
        _, columns = pointwise.find_unique_rows()
        shape = len(sds), len(sds)
        independent = scipy.sparse.csr_array((sds, columns, np.arange(len(sds) + 1)), shape=shape)
        return functionals.apply_sums(samples), functionals.apply_sums(independent)

    def _iterate_neighbours(self, points: Floats) -> Iterator[Floats]:
        """A neighbour stays on its side of any interface or jump in time, and on any end that its point is on."""
        mesh = self.mean.mesh
        domain = self.mean.layout.form.time.domain
        positions = mesh.domain.wrap_points(points[:, domain.space_axes])[:, 0]
        times = points[:, domain.time_axis]
        cells = mesh.find_cells_at(positions, times)
        lower, upper = (mesh.nodes[nodes] for nodes in mesh.find_segments(cells))
        widths = np.diff(mesh.compute_positions(cells[:, None] + np.arange(2), times))[:, 0]
        widths = np.minimum(widths, np.maximum(np.minimum(positions - lower, upper - positions), 0))
        speeds = mesh.compute_positions(cells[:, None], times, 1)[:, 0]
        trajectory = self.mean.trajectory
        steps = np.minimum(find_intervals(trajectory.times, times), len(trajectory.times) - 2)
        restart_times = np.r_[trajectory.times[:-1][trajectory.orders[1:] == 0], trajectory.times[-1]]
        segments = np.minimum(find_intervals(restart_times, times), len(restart_times) - 2)
        start, stop = restart_times[segments], restart_times[segments + 1]
        durations = np.minimum(np.diff(trajectory.times)[steps], np.maximum(times - start, 0) / 8)
        for cell_offset, step_offset in _NEIGHBOUR_OFFSETS:
            neighbours = np.empty(points.shape)
            delays = np.minimum(step_offset * durations, stop - times)
            shifts = np.where(widths > 0, cell_offset * widths + speeds * delays, 0)
            neighbours[:, 1 - domain.time_axis] = np.where(shifts, np.clip(positions + shifts, lower, upper), positions)
            neighbours[:, domain.time_axis] = times + delays
            yield neighbours
