"""The global engine: one Gaussian process, conditioned on the equations at all the nodes at once.

Its mean is that of symmetric collocation. It costs the cube of the number of nodes, and suits smooth solutions.
"""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from probpde.errors import CheckFailure, FailureCode, SolveError
from probpde.model.system import PdeSystem
from probpde.numerics import memory
from probpde.numerics.arrays import Floats, Values, generate_halton_points
from probpde.numerics.functionals import Functionals
from probpde.solvers.collocation.base import AbstractCollocationSolver
from probpde.solvers.collocation.equations import CollocationEquations, check_newton_contraction
from probpde.solvers.collocation.node_motion import NodeMotion
from probpde.solvers.collocation.nodes import GeometrySamples, Nodes
from probpde.solvers.collocation.residual_averaging import DenseResidual, compute_relative_residual
from probpde.solvers.collocation.rows import Collocation
from probpde.solvers.discrete_equations import LinearisationPoint
from probpde.solvers.feature_detection import has_unresolved_coefficient
from probpde.solvers.global_engine.error_estimate import ErrorEstimator
from probpde.solvers.global_engine.optimal_layout import select_min_variance_points
from probpde.solvers.global_engine.posterior import GlobalFactors, KernelSpace
from probpde.solvers.global_engine.settings import (
    KernelGridSettings,
    apply_requested_length,
    create_initial_settings,
    estimate_layer_depths,
    iterate_variants,
    place_grid_nodes,
)
from probpde.solvers.protocols import UNRESOLVED_FEATURE, AbstractField, FinerSolve
from probpde.solvers.scaling import estimate_volume_fraction, round_grid_counts
from probpde.solvers.singular_boundary import has_singular_boundary

MAX_ROWS = {"cpu": 4500, "gpu": 42_000}
"""Where refinement stops by default. The error estimate has twice the rows, and then takes 700 MB, or 62 GB."""

# The first level's point count, by dimension and beyond three dimensions.
_INITIAL_POINTS = {1: 16, 2: 81, 3: 216}
_DEFAULT_INITIAL_POINTS = 256
# Rounding limits a length scale to some tens of spacings, and with more points that is too small a part of the range.
_MAX_POINTS_PER_AXIS = 600
# A level that the limits keep from growing by this factor is not solved.
_MIN_GROWTH = 1.2
# The rows determine the basis functions of the mean, so older rows would make it depend on Newton's path.
_RELINEARISATION_TOLERANCE = 1e-4
_PROBE_COUNT = 500

# The size of the error estimator's grid over the solver's. They differ because fitting favours errors that its own
# estimator misses.
_VERIFICATION_SIZE_FACTOR = 2.1
_FITTING_SIZE_FACTOR = 1.6
# A larger residual between the nodes, relative to the equation's terms, shows convergence to another problem.
_MAX_RELATIVE_RESIDUAL = 0.1

# Up to the first number of rows every setting is fitted; up to the second, only the kernel.
_MAX_ROWS_TO_FIT_GRID = 700
_MAX_ROWS_TO_FIT_KERNEL = 1400
# Fitting weights rounding error far above its size: it stalls Newton's method, and is not smooth in the parameters.
_ROUNDING_WEIGHT = 20
_ROUNDING_WEIGHT_FOR_INFERENCE = 300
# In the logarithm of the squared error. A gain below a tenth is within the estimate's accuracy, and accepting it would
# let rounding select the settings.
_MIN_LOG_GAIN = 0.2
# Settings with which this many rows reach this relative error suit any larger number of rows too.
_PILOT_ROWS = 280
_MAX_PILOT_ERROR = 3e-3

# In an optimal layout: the weight of the whole domain relative to the measurement points. Verification covers it all.
_DOMAIN_WEIGHT = 0.3
_MAX_MEASUREMENT_POINTS = 500


class GlobalSolver(AbstractCollocationSolver):
    def __init__(
        self,
        pde_system: PdeSystem,
        settings: KernelGridSettings,
        values: Values,
        *,
        has_requested_points: bool,
        linearisation_point: LinearisationPoint | None = None,
        for_inference: bool = True,
    ) -> None:
        """The nodes are placed for `values`. `has_requested_points` marks the level with the user's points or count."""
        super().__init__(pde_system, linearisation_point)
        self.settings = apply_requested_length(settings, pde_system)
        self.values = values
        self.has_requested_points = has_requested_points
        self.for_inference = for_inference

    @classmethod
    def create_initial_solver(
        cls,
        pde_system: PdeSystem,
        values: Values,
        linearisation_point: LinearisationPoint | None = None,
        *,
        for_inference: bool = True,
    ) -> GlobalSolver:
        """Return the first level, or the one with the requested points, with unfitted settings."""
        layout_points = pde_system.layout_points
        requested_count = pde_system.solver_settings.points if layout_points is None else len(layout_points)
        default_count = _INITIAL_POINTS.get(pde_system.domain.dimension, _DEFAULT_INITIAL_POINTS)
        point_count = requested_count or min(default_count, pde_system.solver_settings.max_points or default_count)
        cell_count = point_count / estimate_volume_fraction(pde_system.domain)
        linearisation_mean = linearisation_point(values) if linearisation_point else None
        solver = cls(
            pde_system,
            create_initial_settings(pde_system, values, linearisation_mean, cell_count),
            values,
            has_requested_points=requested_count is not None,
            linearisation_point=linearisation_point,
            for_inference=for_inference,
        )
        if requested_count and pde_system.solver_settings.device == "cpu":
            memory.require_bytes_for_points(
                memory.estimate_global_engine_bytes(len(solver._collocation)), requested_count
            )
        return solver

    @property
    def points(self) -> Floats:
        return self._collocation.nodes.interior

    @property
    def description(self) -> dict[str, str]:
        functionals = "weak" if self.settings.is_weak else "points"
        return {"engine": "global", "kernel": self.settings.kernel.name, "functionals": functionals}

    def build_discrete_equations(self, values: Values) -> CollocationEquations:
        pde_system = self.pde_system
        collocation = self._collocation
        has_moved = any(values[name] != self.values[name] for name in pde_system.materials.parameters)
        if has_moved:
            collocation = Collocation(pde_system, self._node_motion(values) or self._place_nodes(values))
        averaging = None
        if self.settings.is_weak:
            if has_moved:
                weak_residual = DenseResidual(pde_system, collocation, self.settings, values, weak=True)
            else:
                weak_residual = self._weak_residual
            collocation = weak_residual.dense
            averaging = weak_residual.averaging
        factorise = partial(GlobalFactors, pde_system, self.settings, values, averaging)
        return CollocationEquations(collocation, values, factorise, _RELINEARISATION_TOLERANCE)

    def run_finer_solve(self, values: Values) -> FinerSolve:
        linearisation_mean = self.get_linearisation_mean(values)
        estimator = ErrorEstimator(
            self.pde_system, self.settings, values, linearisation_mean, _VERIFICATION_SIZE_FACTOR
        )
        field = self.solve(values)
        failure = self._check_resolution(estimator, field, values)
        manufactured_error = estimator.compute_manufactured_solution_error(self.sample_probe_points()[0][:100])
        error = estimator.estimate_error(field)
        if linearisation_mean and not failure:
            dense = estimator.dense_collocation
            state = dense.evaluate_state(linearisation_mean)
            failure = check_newton_contraction(
                dense, values, state, dense.evaluate_state(error), estimator.solve_dense_rhs
            )
        return FinerSolve(
            error,
            failure,
            sd_floor_fraction=0.0,
            manufactured_solution_error=manufactured_error,
            point_constrained_fields=self.pde_system.conditions.point_constrained_fields,
        )

    def _check_resolution(self, estimator: ErrorEstimator, field: AbstractField, values: Values) -> CheckFailure | None:
        """Test for errors that the estimator's grid would share."""
        pde_system = self.pde_system
        cells = estimator.settings.cells
        unresolved_cells = GeometrySamples(pde_system, values).find_unresolved_cells(
            estimator.nodes, estimator.settings
        )
        if len(unresolved_cells) or has_unresolved_coefficient(pde_system, cells, values):
            return UNRESOLVED_FEATURE
        if has_singular_boundary(pde_system, values, field.evaluate_mean):
            return CheckFailure(
                FailureCode.SINGULAR_BOUNDARY,
                "the equation is singular on the boundary, which the global engine cannot resolve",
            )
        relative_residual = compute_relative_residual(pde_system, values, field.evaluate_mean, cells)
        if relative_residual > _MAX_RELATIVE_RESIDUAL:
            return CheckFailure(
                FailureCode.LARGE_RESIDUAL,
                f"the residual between the points is {relative_residual:.0%} of the equation's terms, "
                "as happens next to a singularity or a narrow source",
            )
        return None

    def sample_probe_points(self) -> tuple[Floats, Floats]:
        domain = self.pde_system.domain
        cells = self.settings.cells
        count = round(max(_PROBE_COUNT, min(len(cells), 2 * _PROBE_COUNT)) / estimate_volume_fraction(domain))
        permutation = np.random.default_rng(0).permutation(len(cells))
        return domain.sample_cells(
            cells[np.resize(permutation, count)], generate_halton_points(count, domain.dimension)
        )

    def fit_settings(self, values: Values) -> GlobalSolver:
        """Return a solver of about this size with the settings that leave the least error.

        Many requested points take their settings from a small pilot solver, if that is accurate enough.
        """
        row_count = len(self._collocation)
        if self.has_requested_points and row_count > _MAX_ROWS_TO_FIT_GRID and self.pde_system.layout_points is None:
            pilot = self._with_settings(self.settings.with_size_factor(_PILOT_ROWS / row_count), values)
            pilot, pilot_error = pilot._minimise_error(values)
            if pilot_error < _MAX_PILOT_ERROR and not pilot.settings.is_weak:
                settings = pilot.settings.with_counts(round_grid_counts(pilot.settings.counts, self.settings.size))
                if abs(settings.size / self.settings.size - 1) < 0.1:
                    return self._with_settings(settings, values, has_requested_points=True)
        return self if row_count > _MAX_ROWS_TO_FIT_KERNEL else self._minimise_error(values)[0]

    def _minimise_error(self, values: Values) -> tuple[GlobalSolver, float]:
        """Return the best solver that coordinate descent on the estimated error finds, and its relative error.

        The marginal likelihood of the right-hand side is a poor objective: it favours lengths that collapse, or else
        ones so long that rounding is taken for noise, and it cannot compare settings with different nodes.
        """
        pde_system = self.pde_system
        fit_grid = len(self._collocation) <= _MAX_ROWS_TO_FIT_GRID
        if not fit_grid and pde_system.solver_settings.kernel and pde_system.solver_settings.length:
            return self, np.inf
        estimator = ErrorEstimator(
            pde_system, self.settings, values, self.get_linearisation_mean(values), _FITTING_SIZE_FACTOR
        )
        points, weights = self._sample_sparse_probes()
        probes = [Functionals.from_points(points, field) for field in range(len(pde_system.fields))]
        rounding_weight = _ROUNDING_WEIGHT_FOR_INFERENCE if self.for_inference else _ROUNDING_WEIGHT

        def estimate_squared_errors(solver: GlobalSolver) -> Floats:
            """Return the mean squared error of each field."""
            try:
                field = solver.solve(values)
                error = estimator.estimate_error(field)
            except SolveError:
                return np.full(len(probes), np.inf)
            squares = [
                error(probe) ** 2 + (rounding_weight * field.estimate_rounding_error(probe[:1])) ** 2
                for probe in probes
            ]
            return np.array(squares) @ weights / weights.sum() + 1e-300

        def list_variants(solver: GlobalSolver) -> dict[str, KernelGridSettings]:
            has_features = estimator.has_narrow_features
            return dict(iterate_variants(solver.settings, pde_system, fit_grid=fit_grid, has_features=has_features))

        best = self
        best_errors = estimate_squared_errors(self)
        tried = {self.settings}
        for change in list_variants(self):
            while settings := list_variants(best).get(change):
                candidate = self._with_settings(settings, values, has_requested_points=self.has_requested_points)
                if candidate.settings in tried:
                    break
                tried.add(candidate.settings)
                errors = estimate_squared_errors(candidate)
                if not np.log(errors).mean() < np.log(best_errors).mean() - _MIN_LOG_GAIN:
                    break
                best = candidate
                best_errors = errors
        if np.isinf(best_errors).any():
            return best, np.inf
        field_sds = [best.solve(values).evaluate_mean(probe).std() + 1e-150 for probe in probes]
        return best, float(np.max(np.sqrt(best_errors) / field_sds))

    def _sample_sparse_probes(self) -> tuple[Floats, Floats]:
        """Return every third probe point, and their weights, which no longer sum to 1."""
        points, weights = self.sample_probe_points()
        return points[::3], weights[::3]

    def _with_settings(
        self, settings: KernelGridSettings, values: Values, *, has_requested_points: bool = False
    ) -> GlobalSolver:
        return GlobalSolver(
            self.pde_system,
            settings,
            values,
            has_requested_points=has_requested_points,
            linearisation_point=self.linearisation_point,
            for_inference=self.for_inference,
        )

    def create_coarser_solver(self) -> GlobalSolver:
        return self._with_settings(self.settings.with_size_factor(0.5), self.values)

    def create_finer_solver(self, values: Values) -> GlobalSolver | None:
        max_points = None if self.pde_system.solver_settings.points else self.pde_system.solver_settings.max_points
        max_rows = MAX_ROWS[self.pde_system.solver_settings.device]
        growth = min(2.0, max_rows / len(self._collocation), (max_points or np.inf) / len(self.points))
        settings = self.settings.with_size_factor(growth)
        if max(settings.counts) > _MAX_POINTS_PER_AXIS:
            return None
        # Rounding the counts may have exceeded `max_points`.
        while max_points and settings.size * len(self.points) > max_points * self.settings.size and growth > 1:
            growth /= 1.05
            settings = self.settings.with_size_factor(growth)
        if settings.size < _MIN_GROWTH * self.settings.size:
            return None
        expected_layers = estimate_layer_depths(self.pde_system, values, self.get_linearisation_mean(values))
        # Fitting may have weakened the grading, but not by this much: the parameters must have moved.
        is_outdated = settings.layers > 20 * expected_layers
        settings = settings.with_layers(np.where(is_outdated, 4 * expected_layers, settings.layers))
        return self._with_settings(settings, values).fit_settings(values)

    @cached_property
    def _collocation(self) -> Collocation:
        return Collocation(self.pde_system, self._place_nodes(self.values))

    @cached_property
    def _weak_residual(self) -> DenseResidual:
        return DenseResidual(self.pde_system, self._collocation, self.settings, self.values, weak=True)

    @cached_property
    def _node_motion(self) -> NodeMotion:
        return NodeMotion(self.pde_system, self._collocation.nodes, self.values)

    def _place_nodes(self, values: Values) -> Nodes:
        """Return the grid's nodes, with the interior ones replaced as `solver.layout` requires."""
        pde_system = self.pde_system
        nodes = place_grid_nodes(self.settings, pde_system, values)
        if pde_system.layout_points is not None:
            if not self.has_requested_points:
                return nodes
            return replace(nodes, interior=np.unique(pde_system.layout_points, axis=0), insets=None)
        count = (self.has_requested_points and pde_system.solver_settings.points) or len(nodes.interior)
        if pde_system.solver_settings.layout == "halton":
            interior = self.settings.sample_halton_points(count, pde_system.domain)
        elif pde_system.solver_settings.layout == "optimal":
            interior = self._select_optimal_points(nodes, count, values)
        else:
            return nodes
        return replace(nodes, interior=interior, cell_indices=np.full(len(interior), -1))

    def _select_optimal_points(self, nodes: Nodes, count: int, values: Values) -> Floats:
        """Return the `count` interior points that leave the least variance in the layout's targets."""
        pde_system = self.pde_system
        field_count = len(pde_system.fields)
        candidate_count = max(round(1.3 * count), min(6 * count, 900))
        candidates = self.settings.sample_halton_points(candidate_count, pde_system.domain)
        collocation = Collocation(pde_system, replace(nodes, interior=candidates))
        rows = collocation.assemble_rows(values, self.get_linearisation_mean(values))[0]
        space = KernelSpace.from_rows(rows, pde_system, self.settings, values)
        first_interior_row = len(rows) - len(candidates) * field_count
        conditioner = space.build_conditioner(rows[:first_interior_row])
        targets = space(self._build_layout_targets(values))
        selected = select_min_variance_points(
            conditioner, space(rows[first_interior_row:]), targets, count, field_count
        )
        return candidates[selected]

    def _build_layout_targets(self, values: Values) -> Functionals:
        """Return the weighted values of the fields at the measurement points, if any, and over the domain."""
        pde_system = self.pde_system
        point_sets = [
            observation.compute_points(values)
            for observation in pde_system.observations
            if observation.point_formula.names <= {*values, *observation.columns}
        ]
        measurement_points = np.vstack([np.empty((0, pde_system.domain.dimension)), *point_sets])
        measurement_points = measurement_points[:: 1 + len(measurement_points) // _MAX_MEASUREMENT_POINTS]
        measurement_weights = np.full(len(measurement_points), 1 / max(len(measurement_points), 1))
        probe_points, probe_weights = self._sample_sparse_probes()
        points = np.vstack([measurement_points, probe_points])
        weights = np.r_[measurement_weights, _DOMAIN_WEIGHT * probe_weights / probe_weights.sum()]
        fields = [Functionals.from_points(points, field) for field in range(len(pde_system.fields))]
        return Functionals.from_blocks([replace(field, weights=np.sqrt(weights)[:, None]) for field in fields])
