"""Adaptive refinement of the cell tree, shared by the steady and the transient solver.

Nodes lie at the cells' centres. Cells are split where the problem has narrow features and where the error is large.
"""

import contextlib
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from probpde.errors import CheckFailure, SolveError
from probpde.gp.stencils import StencilSolver
from probpde.model.system import PdeSystem
from probpde.numerics import memory
from probpde.numerics.arrays import Floats, Indices, Values, generate_halton_points
from probpde.numerics.functionals import Mean
from probpde.solvers.collocation.base import AbstractCollocationSolver
from probpde.solvers.collocation.node_motion import NodeMotion
from probpde.solvers.collocation.nodes import GeometrySamples, Nodes, place_nodes, with_insets
from probpde.solvers.convergence_rate import Extrapolation
from probpde.solvers.discrete_equations import LinearisationPoint
from probpde.solvers.feature_detection import estimate_unresolved_fraction
from probpde.solvers.local_engine.cell_tree import CellTree
from probpde.solvers.local_engine.linear_solver import is_solved_iteratively
from probpde.solvers.local_engine.stencil_operator import create_stencil_solver
from probpde.solvers.local_engine.system import LocalSystem
from probpde.solvers.protocols import AbstractField, Difference, FinerSolve
from probpde.solvers.scaling import (
    compute_scaled_widths,
    estimate_volume_fraction,
    get_highest_order,
    round_grid_counts,
)
from probpde.solvers.symmetry import Symmetry, find_solution_symmetries

# The ratio of the point counts of successive levels.
_LEVEL_GROWTH = 1.8
# The same for the intermediate levels on the way to a very large point count, which are not themselves verified.
_UNVERIFIED_LEVEL_GROWTH = 2.6
# A level is complete once it has this fraction of its target point count.
_MIN_TARGET_FRACTION = 0.85
# Dörfler marking: each pass splits the cells that together hold this fraction of the error.
_MARKED_ERROR_FRACTION = 0.6
# The weight of the cells' size in the marking, beside error fractions that sum to 1.
_SIZE_INDICATOR_WEIGHT = 0.15
# A cell with this many times the error of the last marked cell would have children that deserve marking too.
_DOUBLE_SPLIT_ERROR_RATIO = 100
# How far inside a surface node the PDE is collocated, in cell widths. Smaller makes Neumann conditions less accurate,
# and larger comes too close to the interior nodes.
_NEAR_BOUNDARY_OFFSET = 0.33
_PROBE_COUNT = 700
# A feature has moved off the cells that were refined for it if a cell leaves more than this fraction unresolved.
_MAX_UNRESOLVED_FRACTION = 0.05
# Cells that were split this often are following a singularity or a thin layer.
_MIN_SINGULAR_DEPTH = 10
# The depth between the solves that give a convergence rate. With 1, the change of stencil shapes disturbs the rate.
_DEPTH_STEP = 2


class AbstractTreeEngine(AbstractCollocationSolver):
    """One refinement level: a cell tree and its nodes."""

    initial_cell_counts: ClassVar[Mapping[int, int]]
    """By dimension."""
    max_point_counts: ClassVar[Mapping[int, int]]
    """By dimension: where refinement stops by default. The finer solve that verifies it has about twice as many."""
    _sd_floor_fraction: ClassVar[float | None]
    """See `FinerSolve`."""

    def __init__(
        self,
        pde_system: PdeSystem,
        tree: CellTree,
        values: Values,
        *,
        for_inference: bool,
        parent: Self | None = None,
        linearisation_point: LinearisationPoint | None = None,
    ) -> None:
        """Place nodes on `tree`, first refining it until it resolves every feature or reaches the point limit.

        Args:
            pde_system: The problem in space.
            tree: The cells to start from.
            values: The parameter values at which features are located.
            for_inference: Whether refinement also targets the measurements and predictions.
            parent: The next coarser level.
            linearisation_point: For a nonlinear problem, if there is no `parent` to take it from.
        """
        super().__init__(pde_system, parent.linearisation_point if parent else linearisation_point)
        self.values = dict(values)
        self.for_inference = for_inference
        self.level: int = parent.level + 1 if parent else 0
        self._parent = parent
        self._geometry_samples: GeometrySamples
        if parent and all(parent.values[name] == values[name] for name in pde_system.materials.parameters):
            self._geometry_samples = parent._geometry_samples
        else:
            self._geometry_samples = GeometrySamples(pde_system, values)
        self._stencil_solver: StencilSolver = parent._stencil_solver if parent else create_stencil_solver(pde_system)
        self.tree, nodes, self._resolves_all_features = self._resolve_features(tree)
        self.nodes = with_insets(pde_system, nodes, self.tree, values, _NEAR_BOUNDARY_OFFSET)
        # Cell averages are always linearised about one function, so that they are smooth in the parameters.
        self._averaging_state: Mean | None = parent._averaging_state if parent else self.get_linearisation_mean(values)
        self._next_level: Self | None = None
        self._last_feature_test: tuple[Values, bool] | None = None
        self._last_solve: tuple[Values, AbstractField] | None = None

    @classmethod
    def create_coarsest_solver(
        cls,
        pde_system: PdeSystem,
        values: Values,
        *,
        for_inference: bool,
        linearisation_point: LinearisationPoint | None = None,
        growth: float = 1.0,
    ) -> Self:
        """Return level 0: a uniform grid with `growth` times the default cell count, refined only at features."""
        domain = pde_system.domain
        settings = pde_system.solver_settings
        inputs = next(iter(pde_system.iterate_snapshots(values)))
        linearisation_state = linearisation_point(values) if linearisation_point else None
        if pde_system.time:
            linearisation_state = pde_system.time.build_initial_function(values)
        widths = compute_scaled_widths(pde_system, inputs, linearisation_state)

        cell_count = growth * cls.initial_cell_counts[domain.dimension]
        if get_highest_order(pde_system) > 2:
            cell_count *= 1.5
        cell_count *= min(float(np.prod(widths)), 100) ** 0.6 / estimate_volume_fraction(domain)
        if settings.points:
            cell_count = min(cell_count, settings.points / estimate_volume_fraction(domain))
        elif settings.max_points:
            cell_count = min(cell_count, settings.max_points / estimate_volume_fraction(domain) / _LEVEL_GROWTH)
        root_counts = np.maximum(round_grid_counts(np.minimum(widths, 100), cell_count), 3)
        tree = CellTree.from_domain(domain, tuple(root_counts.tolist()))
        return cls(pde_system, tree, values, for_inference=for_inference, linearisation_point=linearisation_point)

    @classmethod
    def create_initial_solver(
        cls,
        pde_system: PdeSystem,
        values: Values,
        *,
        for_inference: bool,
        linearisation_point: LinearisationPoint | None = None,
    ) -> Self:
        """Return the first level to verify: level 1, or the level with the point count that `solver.points` sets."""
        solver = cls.create_coarsest_solver(
            pde_system, values, for_inference=for_inference, linearisation_point=linearisation_point
        )
        requested_count = pde_system.solver_settings.points
        if requested_count is None:
            return solver._get_next_level(values)
        memory.require_bytes_for_points(solver._estimate_peak_bytes(requested_count), requested_count)
        if requested_count < 2 * solver._default_point_limit:
            return solver._refine_to_point_count(requested_count, values)
        # A very large count is reached in few solves, and the last level serves to verify the one before.
        point_counts = [requested_count / _LEVEL_GROWTH]
        while point_counts[0] > solver._default_point_limit:
            point_counts.insert(0, point_counts[0] / _UNVERIFIED_LEVEL_GROWTH)
        solver = solver._refine_to_point_count(point_counts[0], values)
        for point_count in [*point_counts[1:], requested_count]:
            if point_count > 1.2 * len(solver.points):
                solver._next_level = solver._refine_in_one_pass(values, point_count)
                if solver._parent:
                    solver._parent._clear_caches()
                solver = solver._next_level
        return solver

    @property
    def points(self) -> Floats:
        return self.nodes.interior

    @property
    def description(self) -> dict[str, str]:
        return {"engine": "local"}

    def with_linearisation_point(self, linearisation_point: LinearisationPoint) -> Self:
        solver = super().with_linearisation_point(linearisation_point)
        solver._last_solve = None
        if self._next_level:
            solver._next_level = self._next_level.with_linearisation_point(linearisation_point)
        return solver

    def sample_probe_points(self) -> tuple[Floats, Floats]:
        """Small cells get more points than their volume would give them, since that is where the error is."""
        domain = self.pde_system.domain
        cells = self.tree.cells
        root_volumes = np.sqrt(self.tree.relative_volumes)
        occupied = np.unique(self._system.stencil_nodes.cell)
        probabilities = root_volumes[occupied] / root_volumes[occupied].sum()
        quantiles = (np.arange(_PROBE_COUNT) + 0.5) / _PROBE_COUNT
        sampled = occupied[np.searchsorted(np.cumsum(probabilities), quantiles)]
        points = cells.lower[sampled] + cells.widths[sampled] * generate_halton_points(_PROBE_COUNT, domain.dimension)
        is_inside = domain.contains_exactly(points)
        weights = root_volumes[sampled[is_inside]]
        return points[is_inside], weights / weights.sum()

    def create_coarser_solver(self) -> Self:
        if self._parent is None:
            return self
        return (
            self._parent.with_linearisation_point(self.linearisation_point)
            if self.linearisation_point
            else self._parent
        )

    def create_finer_solver(self, values: Values) -> Self | None:
        finer_solver = self._get_next_level(values)
        if finer_solver._has_feature_moved(values):
            finer_solver = self._create_child(finer_solver.tree, values)
        settings = self.pde_system.solver_settings
        max_points = None if settings.points else settings.max_points
        is_over_limit = len(finer_solver.points) > (max_points or self._default_point_limit)
        if is_over_limit or len(finer_solver.tree) == len(self.tree):
            return None
        return finer_solver

    def run_finer_solve(self, values: Values) -> FinerSolve:
        finer_solver = self._get_next_level(values)
        field = self.solve(values)
        correction = Difference(finer_solver.solve(values).evaluate_mean, field.evaluate_mean)
        failure = self._find_failure(finer_solver, values)
        smallest_cell_error = self._estimate_smallest_cell_error(finer_solver, values)
        return FinerSolve(
            correction, failure, sd_floor_fraction=self._sd_floor_fraction, shared_error=smallest_cell_error
        )

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_parent": None, "_next_level": None, "_last_solve": None}

    @abstractmethod
    def _find_failure(self, finer_solver: Self, values: Values) -> CheckFailure | None:
        """Return any reason why the comparison with `finer_solver` does not measure this level's error."""

    @abstractmethod
    def _estimate_cell_errors(self, values: Values) -> tuple[LocalSystem, Floats]:
        """Return the system that was solved, and each of its cells' fraction of the error."""

    @abstractmethod
    def _choose_pass_count(self) -> int:
        """Return how many solves the next level may use to place its points."""

    @abstractmethod
    def _needs_new_nodes(self, changed_parameters: set[str]) -> bool:
        """Return whether a narrow feature that `changed_parameters` have moved needs new nodes."""

    def _find_boundary_jump_cells(self, values: Values) -> Indices:
        """Return the cells that every level must split twice, the largest jump first."""
        return np.zeros(0, dtype=int)

    @cached_property
    def _system(self) -> LocalSystem:
        return LocalSystem(self.pde_system, self.tree, self.nodes, self.values, self._stencil_solver)

    @cached_property
    def _node_motion(self) -> NodeMotion:
        return NodeMotion(self.pde_system, self.nodes, self.values)

    @property
    def _default_point_limit(self) -> float:
        """The size of the LU factors grows with the square of the number of fields."""
        return self.max_point_counts[self.pde_system.domain.dimension] / self.pde_system.declared_field_count**2

    def _create_child(self, tree: CellTree, values: Values) -> Self:
        return type(self)(self.pde_system, tree, values, for_inference=self.for_inference, parent=self)

    def _clear_caches(self) -> None:
        """Free the system and its solution. They are recomputed if they are needed."""
        vars(self).pop("_system", None)
        self._last_solve = None
        self._factorised = None

    def _get_system(self, values: Values) -> LocalSystem:
        """Return the system for `values`. Nodes move with an interface while they can; then new ones are placed."""
        pde_system = self.pde_system
        changed = {name for name in pde_system.solution_parameters if values[name] != self.values[name]}
        has_interface_moved = not changed.isdisjoint(pde_system.materials.parameters)
        nodes = self._node_motion(values) if has_interface_moved else self.nodes
        if nodes is None or (self._needs_new_nodes(changed) and self._has_feature_moved(values)):
            return self._create_child(self.tree, values)._system
        if has_interface_moved or changed & pde_system.quadrature_parameters:
            return LocalSystem(pde_system, self.tree, nodes, values, self._stencil_solver, self._system)
        return self._system

    def _has_feature_moved(self, values: Values) -> bool:
        """Return whether a narrow feature has moved off the small cells that were made for it."""
        if not self._resolves_all_features:
            return False
        if not any(values[name] != self.values[name] for name in self.pde_system.feature_parameters):
            return False
        if self._last_feature_test is None or self._last_feature_test[0] != values:
            unresolved_fractions = estimate_unresolved_fraction(self.pde_system, self.tree.cells, values)
            self._last_feature_test = dict(values), bool(unresolved_fractions.max() > _MAX_UNRESOLVED_FRACTION)
        return self._last_feature_test[1]

    def _is_feature_unresolved(self, finer_solver: Self) -> bool:
        return not finer_solver._resolves_all_features or len(finer_solver.tree) == len(self.tree)

    def _resolve_features(self, tree: CellTree) -> tuple[CellTree, Nodes, bool]:
        """Split the cells that are too large for a narrow coefficient, a source or a detail of the geometry.

        Returns:
            The refined tree, its nodes, and whether it resolves every feature.
        """
        pde_system = self.pde_system
        point_limit = pde_system.solver_settings.max_points or self._default_point_limit
        # The first tree is refined twice before anything is verified, so it gets a lower limit.
        initial_point_limit = pde_system.solver_settings.points or point_limit / _LEVEL_GROWTH
        max_cell_count = (3 * point_limit if self._parent else initial_point_limit) / estimate_volume_fraction(
            pde_system.domain
        )
        while True:
            unresolved_fractions = estimate_unresolved_fraction(pde_system, tree.cells, self.values)
            # The worst cells come first: until a spike is found, there is no scale to compare its tails with.
            marked: Indices = np.flatnonzero(unresolved_fractions > 1e-2 * unresolved_fractions.max())
            if not len(marked):
                nodes = place_nodes(pde_system, tree, self.values)
                marked = self._geometry_samples.find_unresolved_cells(nodes, tree)
                if not len(marked):
                    return tree, nodes, True
            finer_tree = tree.split_cells(marked)
            if len(finer_tree) == len(tree) or len(finer_tree) > max_cell_count:
                nodes = place_nodes(pde_system, tree, self.values)
                is_negligible = float(unresolved_fractions.sum()) < pde_system.solver_settings.tolerance
                return tree, nodes, is_negligible and not len(self._geometry_samples.find_unresolved_cells(nodes, tree))
            tree = finer_tree

    def _estimate_smallest_cell_error(self, finer_solver: Self, values: Values) -> Extrapolation | None:
        """Return the error left by the smallest cells, if `finer_solver` could not or did not split them.

        Both levels then make the same error at a singularity, so their difference does not show it. Solves with
        those cells merged give the rate at which it falls.
        """
        depth = int(finer_solver.tree.depth.max())
        if depth < _MIN_SINGULAR_DEPTH or depth > self.tree.depth.max():
            return None
        means = []
        for max_depth in (depth - 2 * _DEPTH_STEP, depth - _DEPTH_STEP):
            tree = self.tree.truncate_depth(max_depth)
            solver = self._create_child(tree, self.values)
            solver.level = self.level
            # A narrow coefficient may have had the cells split again, and then this is not a coarser level.
            if len(solver.tree) == len(tree) or max_depth == depth - _DEPTH_STEP:
                with contextlib.suppress(SolveError):
                    means.append(solver.solve(values).detached_mean)
        return Extrapolation([*means, self.solve(values).detached_mean]) if means else None

    def _estimate_peak_bytes(self, point_count: float) -> float:
        """Three levels are held at once: that with `point_count`, the one before and the one that verifies it."""
        return sum(self._estimate_level_bytes(point_count * _LEVEL_GROWTH**power) for power in (-1, 0, 1))

    def _estimate_level_bytes(self, point_count: float) -> float:
        pde_system = self.pde_system
        effective_count = point_count * max(1, get_highest_order(pde_system) / 2) ** 2
        field_count = len(pde_system.fields)
        dimension = pde_system.domain.dimension
        byte_count = memory.estimate_stencil_bytes(effective_count, field_count, dimension)
        if not is_solved_iteratively(pde_system, point_count):
            byte_count += memory.estimate_lu_bytes(effective_count, field_count, dimension)
        # Time integration holds a matrix for each term, several sets of factors, and the trajectory.
        return 3 * byte_count if pde_system.time else byte_count

    def _get_next_level(self, values: Values) -> Self:
        if self._next_level is None:
            target_count = _LEVEL_GROWTH * len(self.points)
            memory.require_bytes(self._estimate_level_bytes(target_count), f"a level of {target_count:,.0f} points")
            if len(self.points) > 1.5 * self._default_point_limit:
                self._next_level = self._refine_in_one_pass(values, target_count)
            else:
                self._next_level = self._refine_adaptively(values, _LEVEL_GROWTH, is_count_requested=False)
        return self._next_level

    def _refine_to_point_count(self, target_count: float, values: Values) -> Self:
        solver = self
        while len(solver.points) < _MIN_TARGET_FRACTION * target_count:
            previous_count = len(solver.points)
            growth = min(_LEVEL_GROWTH, target_count / previous_count)
            solver = solver._refine_adaptively(values, growth, is_count_requested=True)
            if len(solver.points) <= previous_count:
                break
        return solver

    def _refine_adaptively(self, values: Values, growth: float, *, is_count_requested: bool) -> Self:
        """Return the next level, from several passes of solving and marking.

        Small passes concentrate points at a singularity, where one large pass would spend them elsewhere.

        Args:
            values: The parameter values to solve at.
            growth: The target ratio of the point counts.
            is_count_requested: Whether the user set the point count, so that passes must not overshoot it.
        """
        target_count = growth * len(self.points)
        child_count = 2**self.tree.dimension
        overshoot = 1 if is_count_requested else 1.5
        pass_count = self._choose_pass_count()
        symmetries = self._find_symmetries(values)
        solver = self
        for pass_index in range(pass_count):
            system, indicators, orbits = solver._compute_indicators(values, symmetries)
            order = np.argsort(-indicators, kind="stable")
            split_budget = (target_count - len(solver.points)) / (child_count - 1)
            if pass_index == pass_count - 1:
                # The last pass spends the whole budget, so that a level is always clearly finer than the one before.
                marked_count = int(split_budget)
            else:
                cumulative = np.cumsum(indicators[order])
                marked_count = 1 + int(np.searchsorted(cumulative, _MARKED_ERROR_FRACTION * indicators.sum()))
                marked_count = min(marked_count, int(split_budget * overshoot))
            marked = order[: max(1, marked_count)]
            if pass_index == 0 and not is_count_requested:
                marked = np.r_[marked, _find_underdetermined_cells(system)]
            if pass_index < 2:
                marked = np.r_[marked, solver._find_boundary_jump_cells(values)[: int(split_budget / 6)]]
            tree = system.tree.split_cells(_extend_to_orbits(marked, orbits))
            solver = self._create_child(tree, values)
            if len(solver.points) >= _MIN_TARGET_FRACTION * target_count:
                break
        return solver

    def _refine_in_one_pass(self, values: Values, target_count: float) -> Self:
        """Return the next level from a single solve. The worst cells are split twice, to approach a singularity."""
        system, indicators, orbits = self._compute_indicators(values, self._find_symmetries(values))
        child_count = 2**self.tree.dimension
        order = np.argsort(-indicators, kind="stable")
        split_budget = int((target_count - len(self.points)) / (child_count - 1))
        last_marked_indicator = indicators[order[:split_budget][-1]]
        worst: Indices = order[: split_budget // (4 * child_count)]
        worst = worst[indicators[worst] > _DOUBLE_SPLIT_ERROR_RATIO * last_marked_indicator]
        worst = _extend_to_orbits(worst, orbits)
        marked = np.r_[
            order[: split_budget - child_count * len(worst)],
            self._find_boundary_jump_cells(values),
            _find_underdetermined_cells(system),
        ]
        tree = system.tree.split_cells(_extend_to_orbits(marked, orbits))
        tree = tree.split_cells(tree.find_children(system.tree, worst))
        return self._create_child(tree, values)

    def _find_symmetries(self, values: Values) -> list[Symmetry]:
        linearisation_state = self.get_linearisation_mean(values)
        return find_solution_symmetries(linearisation_state, self.pde_system) if linearisation_state else []

    def _compute_indicators(
        self, values: Values, symmetries: list[Symmetry]
    ) -> tuple[LocalSystem, Floats, Indices | None]:
        """Return the system, each cell's refinement indicator and, if there are `symmetries`, each cell's orbit."""
        system, errors = self._estimate_cell_errors(values)
        indicators = _add_size_indicator(errors, system)
        if not symmetries:
            return system, indicators, None
        orbits = system.tree.compute_orbits(symmetries)
        orbit_means = np.bincount(orbits, indicators) / np.maximum(np.bincount(orbits), 1)
        return system, orbit_means[orbits], orbits


def _extend_to_orbits(cells: Indices, orbits: Indices | None) -> Indices:
    return cells if orbits is None else np.flatnonzero(np.isin(orbits, orbits[cells]))


def _find_underdetermined_cells(system: LocalSystem) -> Indices:
    if not system.pde_system.materials.level_sets:
        return np.zeros(0, dtype=int)
    return system.nodes.cell_indices[system.operator.is_underdetermined(system.nodes.interior)]


def _add_size_indicator(errors: Floats, system: LocalSystem) -> Floats:
    """The largest cells are eventually split whatever `errors` say, in case those overlook something."""
    tree = system.tree
    is_occupied = np.bincount(system.stencil_nodes.cell, minlength=len(tree)) > 0
    size_indicators = is_occupied * tree.sizes ** (tree.dimension + 3)
    indicators = errors + _SIZE_INDICATOR_WEIGHT * size_indicators / size_indicators.sum()
    return indicators * (tree.depth < tree.depth_limit)
