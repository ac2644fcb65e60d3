"""The Galerkin engine's levels. Each is a mesh and an order, and its finer solve is the next order on that mesh."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Self

import numpy as np

from probpde.errors import CheckFailure, FailureCode, SolveError, has_code
from probpde.model.system import PdeSystem
from probpde.numerics import memory
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.caching import BoundedCache
from probpde.numerics.cell_mesh import CellMesh
from probpde.numerics.functionals import Functionals
from probpde.solvers.discrete_equations import AbstractDiscreteEquations, AbstractLinearisableSolver, LinearisationPoint
from probpde.solvers.galerkin import barriers, checks, grading, node_budget
from probpde.solvers.galerkin.adjoint import AdjointField
from probpde.solvers.galerkin.boundary_layers import estimate_layer_widths
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.error_indicator import estimate_cell_errors, estimate_edge_errors
from probpde.solvers.galerkin.export import export_cell_mesh
from probpde.solvers.galerkin.front_paths import add_path_errors
from probpde.solvers.galerkin.layer_refinement import LayeredMesh, select_layers
from probpde.solvers.galerkin.marking import is_error_widespread
from probpde.solvers.galerkin.mesh import Mesh
from probpde.solvers.galerkin.nonsmooth_equations import (
    check_undershoot,
    estimate_smoothing_error,
    select_equations_type,
)
from probpde.solvers.galerkin.posterior import GalerkinField, GalerkinMean
from probpde.solvers.galerkin.probes import Probes
from probpde.solvers.galerkin.scheme_selection import TOLERANCE_REDUCTION, create_scheme, get_tolerance_reduction
from probpde.solvers.galerkin.schemes import AbstractScheme
from probpde.solvers.galerkin.singular_ends import estimate_innermost_error
from probpde.solvers.galerkin.source_grading import grade_towards_sources
from probpde.solvers.galerkin.stepping import needs_time_stepping
from probpde.solvers.galerkin.weak_problem import WeakProblem, compute_axis_scales, get_weak_problem
from probpde.solvers.protocols import UNRESOLVED_FEATURE, AbstractSolver, Difference, FinerSolve
from probpde.solvers.transient.failures import RETRY_GROWTH, refine_until_integrable
from probpde.solvers.transient.output_times import OutputTimes

# By dimension: the order of the first level, the order that every later level has at least, and the highest order.
_INITIAL_ORDERS = {1: 3, 2: 3, 3: 2}
_PREFERRED_ORDERS = {1: 4, 2: 4, 3: 3}
_MAX_ORDERS = {1: 6, 2: 6, 3: 5}
# By order: a relative error below which the next order is cheaper than smaller cells, wherever the error is.
_HIGH_ORDER_ERRORS = {3: 5e-4, 4: 3e-5, 5: 2e-6, 6: 0.0}
# Layers come before a higher order only if they remove this fraction of the error. Those on both faces of a plate
# that is one cell thick would remove none.
_MIN_LAYER_GAIN = 0.1
# By dimension: where refinement stops by default, for one field.
_MAX_NODE_COUNTS = {1: 20_000, 2: 100_000, 3: 200_000}
# Time stepping takes hundreds of solves and stores every step, so it stops at this fraction.
_STEPPING_NODE_FRACTION = 0.35
# On the way to `solver.points`, each mesh is refined by this factor for the errors of a solve on the one before.
_UNVERIFIED_LEVEL_GROWTH = 6.0
# The factors of smaller levels stay cached, since they take little memory.
_MAX_RETAINED_NODE_COUNT = 5000

# The relative error that the algebra may add on the first level.
_INITIAL_TOLERANCE = 1e-3
# The tolerance is also at most this fraction of the previous level's relative error.
_MAX_TOLERANCE_TO_ERROR = 0.06

# A feature has moved off the cells that were refined for it if they are this many times too large.
_MOVED_FEATURE_ALLOWANCE = 2.5
# The effectivity of the finer solve is measured on about this many rows of an observation.
_SAMPLED_OUTPUT_COUNT = 700
_INDICATOR_TIME_COUNT = 8


class GalerkinSolver(AbstractLinearisableSolver):
    """One level. Its `pde_system` is steady, or the spatial system of a time-dependent problem."""

    reuses_jacobians = True

    def __init__(
        self,
        problem: WeakProblem,
        mesh: Mesh,
        order: int,
        values: Values,
        tolerance: float,
        *,
        for_inference: bool,
        linearisation_point: LinearisationPoint | None,
    ) -> None:
        """`values` are those for which the mesh was refined, and at which the operator is factorised."""
        self.pde_system = problem.weak_form.pde_system
        self.problem = problem
        self.mesh = mesh
        self.order = order
        self.values = dict(values)
        self.tolerance = tolerance
        self.for_inference = for_inference
        self.linearisation_point = linearisation_point
        self._schemes: dict[int, AbstractScheme] = {}
        """By order. Levels on the same mesh share this."""
        self._discretisations: dict[int, Discretisation] = {}
        """The same. Copies with another linearisation point share it too."""
        self._layers = LayeredMesh(mesh, mesh)
        self._parent: GalerkinSolver | None = None
        self._next_level: GalerkinSolver | None = None
        self._remeshed = BoundedCache[object, GalerkinSolver](1)
        self._integrable = BoundedCache[object, GalerkinSolver](1)

    @classmethod
    def create_initial_solver(
        cls,
        pde_system: PdeSystem,
        values: Values,
        *,
        for_inference: bool,
        linearisation_point: LinearisationPoint | None = None,
        order: int | None = None,
        for_search: bool = False,
        coarse_solver: AbstractSolver | None = None,
    ) -> GalerkinSolver:
        """Return the first level: the base mesh, refined at features and sources.

        Except `for_search` of solutions, it is also refined to any `solver.points`, or else to the mesh and the order
        of the `linearisation_point` or the `coarse_solver`.
        """
        axis_scales = compute_axis_scales(pde_system, values)
        shortest_time = np.inf
        if pde_system.time:
            shortest_time = OutputTimes(pde_system, values, for_inference=for_inference).find_first_delay()
        layer_widths = estimate_layer_widths(pde_system, values, shortest_time, pde_system.solver_settings.tolerance)
        if for_search and pde_system.has_branches:
            # From a guess, the diffusivity in the small cells at a degenerate end is too near zero for Newton's method.
            layer_widths[:] = np.inf
        problem = get_weak_problem(pde_system, values, axis_scales, layer_widths)
        dimension = pde_system.domain.dimension
        # The level before the first needs an order of at least 1 for a pressure too.
        order = order or max(_INITIAL_ORDERS[dimension], 3 * bool(problem.weak_form.equations.constraint_fields))
        mesh = Mesh.from_base(problem.weak_form.domain.mesh, axis_scales)
        requested_count = None if for_search else pde_system.solver_settings.points
        start = linearisation_point(values) if linearisation_point and not (requested_count or for_search) else None
        if isinstance(start, GalerkinMean) and start.discretisation.mesh.base is mesh.base:
            # A coarser level than the one on which a solution was found may lack it, or pin its fronts elsewhere.
            mesh = start.discretisation.mesh
            order = max(order, start.discretisation.order)
        elif isinstance(coarse_solver, GalerkinSolver) and coarse_solver.mesh.base is mesh.base and not requested_count:
            mesh = coarse_solver.mesh
            order = coarse_solver.order
        tolerance = (
            _INITIAL_TOLERANCE if for_inference else min(_INITIAL_TOLERANCE, pde_system.solver_settings.tolerance / 30)
        )
        solver = cls(
            problem,
            mesh,
            order,
            values,
            tolerance,
            for_inference=for_inference,
            linearisation_point=linearisation_point,
        )
        if not (for_inference or for_search):
            mesh = grade_towards_sources(mesh, problem.locator, pde_system, values)
        if isinstance(coarse_solver, GalerkinSolver) and coarse_solver.mesh is mesh:
            solver._layers = coarse_solver._layers
        solver = solver._create_level(solver._grade_mesh(mesh, values), order, values, tolerance)
        return solver._refine_to_node_count(requested_count) if requested_count else solver

    @property
    def scheme(self) -> AbstractScheme:
        return self._get_scheme(self.order)

    @property
    def finer_scheme(self) -> AbstractScheme:
        return self._get_scheme(self.order + 1)

    @property
    def points(self) -> Floats:
        """One node for each basis function of a field."""
        return self.scheme.discretisation.nodes

    @property
    def description(self) -> dict[str, str]:
        return {
            "engine": "galerkin",
            "order": str(self.order),
            "cells": str(len(self.mesh)),
            "unknowns": str(self.scheme.discretisation.size),
            **self.scheme.description,
        }

    @property
    def relative_noise(self) -> float:
        return self.scheme.tolerance if self.pde_system.is_linear or self.pde_system.time else 0.0

    def export_mesh(self, values: Values) -> CellMesh:
        discretisation = self._get_solver_for(values).scheme.discretisation.move_to(values)
        mesh = discretisation.mesh
        return export_cell_mesh(mesh.geometry, discretisation.locator.cell_materials[mesh.roots], self.order)

    def solve(self, values: Values) -> GalerkinField:
        solver = self._get_solver_for(values)
        mean = solver.scheme.solve(values)
        solve_finer = partial(solver._solve_finer, dict(values))
        if self.pde_system.functions and not self.pde_system.time:
            return AdjointField(mean, solve_finer, solver.scheme.get_resolvents)
        return GalerkinField(mean, solve_finer)

    def run_finer_solve(self, values: Values) -> FinerSolve:
        field = self.solve(values)
        failure = self._get_solver_for(values)._find_failure(field, values)
        geometry_error = self._get_solver_for(values)._estimate_shared_error(field, values)
        return FinerSolve(
            Difference(field.finer_mean, field.mean),
            failure,
            sd_floor_fraction=None,
            geometry_error=geometry_error,
            outputs=self._sample_outputs(values, field),
        )

    def create_reduced_solver(self, training_values: Sequence[Values]) -> GalerkinSolver:
        scheme = self.scheme.create_reduced_scheme(training_values)
        if scheme is self.scheme:
            return self
        solver = copy.copy(self)
        solver._schemes = {self.order: scheme, self.order + 1: self.finer_scheme}
        solver._next_level = None
        return solver

    def sample_probe_points(self) -> tuple[Floats, Floats]:
        return self._probes.points, self._probes.weights

    def create_coarser_solver(self) -> GalerkinSolver:
        # Its finer solve is this level's own, so it must give that one this level's tolerance.
        order = max(self.order - 1, 1)
        tolerance = self.tolerance * get_tolerance_reduction(self.problem.weak_form) ** (self.order - order)
        return self._parent or self._create_level(self.mesh, order, self.values, tolerance)

    def create_finer_solver(self, values: Values) -> GalerkinSolver | None:
        solver = self._get_solver_for(values)
        # A multiplier that has converged to a nonzero value on a refined level will keep it on any other.
        if solver._parent and checks.check_point_conditions(solver.solve(values), solver.finer_scheme, values):
            return None
        if self.mesh.dimension == 1 and has_code(
            solver._check_singular_boundary(solver.solve(values), values), FailureCode.DIVERGING_OUTPUT
        ):
            return None
        # Every level has the same curved cells, so refinement gains nothing once their error dominates.
        if solver._parent and solver._probes.is_geometry_limited(solver.solve(values)):
            return None
        if solver._next_level is None or solver._next_level._has_feature_moved(values):
            solver._next_level = solver._refine(values)
        settings = self.pde_system.solver_settings
        default_limit = _MAX_NODE_COUNTS[self.mesh.dimension] / self.pde_system.declared_field_count
        if needs_time_stepping(self.problem.weak_form):
            default_limit *= _STEPPING_NODE_FRACTION
        max_points = (
            max(default_limit, 3 * settings.points) if settings.points else settings.max_points or default_limit
        )
        level = solver._next_level
        node_count = node_budget.count_nodes(level.mesh, level.order)
        if node_count > max_points or level.mesh.is_at_rounding_limit:
            return None
        # The next level is compared only with this one, and all earlier factors together would triple the memory.
        is_large = node_count > _MAX_RETAINED_NODE_COUNT and not self.for_inference
        if is_large and solver._parent and solver._parent.mesh is not solver.mesh:
            solver._parent._schemes.clear()
        memory.require_bytes(level._estimate_bytes(node_count, level.order), f"a level of {node_count:,} points")
        return level

    def with_linearisation_point(self, linearisation_point: LinearisationPoint) -> Self:
        solver = copy.copy(self)
        solver.linearisation_point = linearisation_point
        solver._schemes = {}
        solver._parent = self._parent and self._parent.with_linearisation_point(linearisation_point)
        solver._next_level = None
        solver._remeshed = BoundedCache(1)
        return solver

    def build_discrete_equations(self, values: Values) -> AbstractDiscreteEquations:
        solver = self._get_solver_for(values)
        get_finer = partial(solver._get_discretisation, solver.order + 1)
        equations_type = select_equations_type(self.problem.weak_form)
        return equations_type(solver._get_discretisation(solver.order), dict(values), get_finer)

    def estimate_spacings(self) -> Floats:
        return np.median(np.ptp(self.mesh.geometry.corners, axis=1), axis=0) / self.order

    def create_uniform_level(self, min_node_count: float, order: int) -> GalerkinSolver:
        """Return the level of this `order` on which every cell is bisected until there are `min_node_count` nodes."""
        level = self._create_level(self.mesh, order, self.values, self.tolerance)
        while len(level.points) < min_node_count:
            mesh = level.mesh.refine(np.ones(len(level.mesh), dtype=int))
            level = self._create_level(mesh, order, self.values, self.tolerance)
        return level

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_parent": None, "_next_level": None}

    def _create_level(self, mesh: Mesh, order: int, values: Values, tolerance: float) -> GalerkinSolver:
        level = GalerkinSolver(
            self.problem,
            mesh,
            order,
            values,
            tolerance,
            for_inference=self.for_inference,
            linearisation_point=self.linearisation_point,
        )
        if mesh is self.mesh:
            level._layers = self._layers
        if mesh is self.mesh and level.values == self.values:
            level._schemes = self._schemes
            level._discretisations = self._discretisations
        return level

    def _get_scheme(self, order: int) -> AbstractScheme:
        if order not in self._schemes:
            self._schemes[order] = create_scheme(
                self._get_discretisation(order),
                self.tolerance / get_tolerance_reduction(self.problem.weak_form) ** (order - self.order),
                self._output_times,
                self.linearisation_point,
                for_inference=self.for_inference,
            )
        return self._schemes[order]

    def _get_discretisation(self, order: int) -> Discretisation:
        if order not in self._discretisations:
            problem = self.problem
            self._discretisations[order] = Discretisation(
                problem.weak_form, self.mesh, order, self.values, problem.locator
            )
        return self._discretisations[order]

    def _solve_finer(self, values: Values) -> GalerkinMean:
        return self.finer_scheme.solve_afresh(values)

    def _get_solver_for(self, values: Values) -> GalerkinSolver:
        """Return this solver, or another if its mesh does not suit `values`."""
        solver = self._get_meshed_solver(values)
        if not self.pde_system.time:
            return solver
        return self._integrable.get_or_compute(tuple(values.items()), partial(solver._refine_until_integrable, values))

    def _refine_until_integrable(self, values: Values) -> GalerkinSolver:
        def integrate(solver: GalerkinSolver) -> None:
            solver.scheme.solve(values)
            if values == self.values and not self.pde_system.is_linear:
                # This level is about to be verified.
                solver.finer_scheme.solve(values)

        return refine_until_integrable(
            self, integrate, lambda solver: solver.create_uniform_level(RETRY_GROWTH * len(solver.points), solver.order)
        )

    def _get_meshed_solver(self, values: Values) -> GalerkinSolver:
        """Return this solver, or one on a new mesh if an interface or a narrow feature has moved too far."""
        if self._can_follow_interfaces(values) and not self._has_feature_moved(values, with_sources=False):
            return self
        create_solver = partial(
            self.create_initial_solver,
            self.pde_system,
            values,
            for_inference=False,
            linearisation_point=self.linearisation_point,
            order=self.order,
        )
        return self._remeshed.get_or_compute(tuple(values.items()), create_solver)

    def _can_follow_interfaces(self, values: Values) -> bool:
        if all(values[name] == value for name, value in self.problem.values.items()):
            return True
        try:
            return self._get_discretisation(self.order).move_to(values) is not self._get_discretisation(self.order)
        except SolveError:
            return False

    @cached_property
    def _output_times(self) -> OutputTimes | None:
        if self.pde_system.time is None:
            return None
        return OutputTimes(self.pde_system, self.values, for_inference=self.for_inference)

    @cached_property
    def _probes(self) -> Probes:
        return Probes.from_mesh(self.mesh, self.pde_system.domain, self._output_times)

    def _list_outputs(self, values: Values, field: GalerkinField | None = None) -> Sequence[Functionals]:
        """Return the linearised observations. Without `field`, only their points have meaning."""
        observations = self.pde_system.observations if self.for_inference else ()
        evaluate = field.mean if field else lambda functionals: np.ones(len(functionals))
        blocks = [item.evaluate(values, evaluate)[1] for item in observations if item.quantity.depends_on_solution]
        return [Functionals.from_blocks(blocks)] if len(blocks) > 8 else blocks

    def _find_size_targets(self, values: Values, *, with_sources: bool = True) -> grading.SizeTargets:
        targets = self.problem.find_feature_targets(values)
        if not (with_sources and self.pde_system.point_sources):
            return targets
        time = self.pde_system.time
        axes = time.domain.space_axes if time else slice(None)
        # The many points of an integral are no sensors.
        sensors = [block.points[:, axes] for block in self._list_outputs(values) if len(block.points) <= 4 * len(block)]
        sensor_points = np.vstack([np.empty((0, self.mesh.dimension)), *sensors])
        return grading.add_source_targets(targets, self.pde_system, values, sensor_points)

    def _grade_mesh(self, mesh: Mesh, values: Values) -> Mesh:
        max_cell_count = _MAX_NODE_COUNTS[mesh.dimension] / 15
        mesh = grading.grade_mesh(mesh, self.problem.locator, self._find_size_targets(values), max_cell_count)
        return barriers.resolve_resistances(mesh, self.order, self.problem.weak_form, values, self.tolerance)

    @cached_property
    def _has_unresolved_feature(self) -> bool:
        return self._misses_targets(self._find_size_targets(self.values))

    def _has_feature_moved(self, values: Values, *, with_sources: bool = True) -> bool:
        """A point source is integrated exactly wherever it is. Only the accuracy near it depends on the mesh."""
        names = self.pde_system.feature_parameters if with_sources else self.problem.feature_parameters
        if all(values[name] == self.values[name] for name in names):
            return False
        return self._misses_targets(self._find_size_targets(values, with_sources=with_sources))

    def _misses_targets(self, targets: grading.SizeTargets) -> bool:
        return bool(len(grading.find_coarse_cells(self.mesh, self.problem.locator, targets, _MOVED_FEATURE_ALLOWANCE)))

    def _find_failure(self, field: GalerkinField, values: Values) -> CheckFailure | None:
        if self._has_unresolved_feature or self._has_feature_moved(values):
            return UNRESOLVED_FEATURE
        if failure := self._check_singular_boundary(field, values):
            return failure
        failure = self.scheme.find_failure(self.finer_scheme, values) or check_undershoot(field.mean)
        if self.pde_system.time:
            failure = failure or checks.check_diffusivities(field, self._indicator_times)
        else:
            failure = failure or checks.check_uniqueness(self.scheme, self.finer_scheme, values)
        return failure or checks.check_point_conditions(field, self.finer_scheme, values)

    def _check_singular_boundary(self, field: GalerkinField, values: Values) -> CheckFailure | None:
        outputs = self._list_outputs(values) if self.mesh.dimension == 1 else ()
        return checks.check_singular_boundary(self.scheme.discretisation, values, field.mean, outputs)

    def _estimate_shared_error(self, field: GalerkinField, values: Values) -> float:
        """Return the relative error that the finer solve shares, since it has the same cells."""
        error = self._probes.estimate_geometry_error(field) + estimate_smoothing_error(field, self._probes)
        for end in self.problem.weak_form.domain.singular_ends:
            error += estimate_innermost_error(end, self.pde_system, values, field.finer_mean, self._probes.points)
        return error + barriers.estimate_resistance_error(self.mesh, self.order + 2, self.problem.weak_form, values)

    def _refine(self, values: Values) -> GalerkinSolver:
        """Return the next level: of a higher order where the error is widespread, and else on a finer mesh."""
        dimension = self.mesh.dimension
        relative_error = self._probes.estimate_relative_error(self.solve(values))
        tolerance = min(
            self.tolerance / get_tolerance_reduction(self.problem.weak_form), _MAX_TOLERANCE_TO_ERROR * relative_error
        )
        mesh = self._grade_mesh(self.mesh, values) if self._has_feature_moved(values) else self.mesh
        if barriers.estimate_resistance_error(mesh, self.order + 2, self.problem.weak_form, values) > relative_error:
            mesh = barriers.resolve_resistances(mesh, self.order, self.problem.weak_form, values, tolerance)
        if mesh is not self.mesh:
            level = self._create_level(mesh, self.order, values, tolerance)
        elif self.order < _PREFERRED_ORDERS[dimension]:
            level = self._raise_order(values, tolerance)
        else:
            level = self._refine_for_errors(values, tolerance, relative_error)
        level._parent = self
        return level

    def _sample_outputs(self, values: Values, field: GalerkinField) -> list[Functionals]:
        return [block[:: 1 + len(block) // _SAMPLED_OUTPUT_COUNT] for block in self._list_outputs(values, field)]

    def _refine_for_errors(self, values: Values, tolerance: float, relative_error: float) -> GalerkinSolver:
        features = self.problem.surface_features
        cell_errors = self._estimate_cell_errors(values)
        edge_errors = estimate_edge_errors(self.solve(values).finer_mean, self._indicator_times)
        remaining_errors = select_layers(self.mesh, features, cell_errors, edge_errors)[1]
        needs_layers = remaining_errors.sum() < (1 - _MIN_LAYER_GAIN) * cell_errors.sum()
        is_smooth = is_error_widespread(cell_errors) or relative_error < _HIGH_ORDER_ERRORS[self.order]
        # In 3-D, once the cells are smaller where the error was concentrated, a higher order costs less than more.
        is_smooth |= self.mesh.dimension == 3 and self._parent is not None and self._parent.order == self.order
        if is_smooth and not needs_layers and self.order < _MAX_ORDERS[self.mesh.dimension]:
            return self._raise_order(values, tolerance)
        layers = self._layers.refine(features, cell_errors, edge_errors, self.order)
        level = self._create_level(layers.mesh, self.order, values, tolerance)
        level._layers = layers
        return level

    def _refine_to_node_count(self, node_count: int) -> GalerkinSolver:
        """Return the level with about `node_count` nodes, or this one if it has more."""
        order = self.order
        preferred_order = _PREFERRED_ORDERS[self.mesh.dimension]
        while order < preferred_order and node_budget.count_nodes(self.mesh, order + 1) <= node_count:
            order += 1
        memory.require_bytes_for_points(self._estimate_bytes(node_count, order), node_count)
        level = self._create_level(self.mesh, order, self.values, self.tolerance)
        growth = node_count / node_budget.count_nodes(self.mesh, order)
        if growth * node_budget.MIN_NODE_FRACTION <= 1:
            return level
        for remaining_passes in reversed(range(max(1, round(math.log(growth, _UNVERIFIED_LEVEL_GROWTH))))):
            errors = level._estimate_cell_errors(self.values)
            target_count = node_count / _UNVERIFIED_LEVEL_GROWTH**remaining_passes
            mesh = node_budget.refine_to_node_count(level.mesh, errors, order, target_count)
            level = self._create_level(mesh, order, self.values, level.tolerance / TOLERANCE_REDUCTION**2)
        return level

    def _estimate_bytes(self, node_count: int, order: int) -> float:
        field_count = len(self.pde_system.fields)
        return memory.estimate_galerkin_bytes(
            node_count, field_count, self.mesh.dimension, order, is_transient=self.pde_system.time is not None
        )

    def _raise_order(self, values: Values, tolerance: float) -> GalerkinSolver:
        """With the same reference values, the finer solve's factorisations become the next level's own."""
        reference_values = self.values if self.scheme.is_preconditioned(values) else values
        return self._create_level(self.mesh, self.order + 1, reference_values, tolerance)

    def _estimate_cell_errors(self, values: Values) -> Floats:
        field = self.solve(values)
        resolvents = self.finer_scheme.get_resolvents(values)
        times = self._indicator_times
        cell_errors = estimate_cell_errors(field, resolvents, times, self._list_outputs(values, field))
        return add_path_errors(cell_errors, field, float(times[-1]))

    @property
    def _indicator_times(self) -> Floats:
        if (time := self.pde_system.time) is None:
            return np.zeros(1)
        probe_times = self._probes.points[:, time.domain.time_axis]
        return np.unique(np.quantile(probe_times, np.linspace(0, 1, _INDICATOR_TIME_COUNT) ** 2))
