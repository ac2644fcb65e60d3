"""A weak form on one mesh with one polynomial order: its unknowns, residual and Jacobians.

A *state* holds the coefficients of each field's basis functions, and then the scalars and multipliers. Row i of a
residual or a matrix is tested with the basis function of unknown i.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from probpde.errors import NON_FINITE_HINT, UndefinedError
from probpde.linalg.finite_element_solver import LinearSolver, UnknownLayout, factorise_matrix
from probpde.model.formulas.evaluation import Formula, Inputs
from probpde.model.formulas.expressions import get_normal_name
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.caching import BoundedCache
from probpde.numerics.functionals import Functionals, Mean
from probpde.numerics.solver_progress import StepProgress
from probpde.solvers.function_gradients import create_spline_cache
from probpde.solvers.galerkin import assembly
from probpde.solvers.galerkin.integrals import (
    NODE_SPACING,
    PENALTY,
    CellRegion,
    FacetRegion,
    Integral,
    Operator,
    Region,
    Slot,
    get_reference_name,
    get_side_name,
)
from probpde.solvers.galerkin.mesh import Mesh
from probpde.solvers.galerkin.point_location import PointLocator
from probpde.solvers.galerkin.quadrature import (
    Quadrature,
    build_point_quadrature,
    iterate_cell_quadratures,
    iterate_facet_quadratures,
)
from probpde.solvers.galerkin.space import Space
from probpde.solvers.galerkin.weak_form import WeakForm

# Times the constant of the trace inequality. Coercivity needs more than the number of a cell's Dirichlet facets.
_PENALTY_FACTOR = 6.0
# A shape function with a smaller value at a node is zero there, but for rounding.
_MIN_NODAL_VALUE = 1e-12


class Discretisation:
    """Continuous elements of `order` for each field, and of one order less for a constraint such as a pressure.

    Attributes:
        reference_values: The parameter values at which upwinding and stabilisation are evaluated.
        spaces: The space of each field.
        starts: The index in a state of each variable's first unknown, and then the size of a state.
    """

    def __init__(
        self, weak_form: WeakForm, mesh: Mesh, order: int, reference_values: Values, locator: PointLocator
    ) -> None:
        """`locator` is that of the base mesh."""
        self.weak_form = weak_form
        self.pde_system = weak_form.pde_system
        self.mesh = mesh
        self.order = order
        self.reference_values = reference_values
        self.locator = locator
        constraint_fields = weak_form.equations.constraint_fields
        orders = [order - (field in constraint_fields) for field in range(len(self.pde_system.fields))]
        spaces = {field_order: Space.from_cells(mesh.cells, field_order) for field_order in set(orders)}
        self.spaces = [spaces[field_order] for field_order in orders]
        sizes = [space.size for space in self.spaces] + [1] * (weak_form.variable_count - len(orders))
        self.starts: Indices = np.r_[0, np.cumsum(sizes)]
        self.size = int(self.starts[-1])
        self._create_caches()

    def _create_caches(self) -> None:
        self._quadratures = BoundedCache[object, list[Quadrature]](1000)
        self._moving_quadratures = BoundedCache[object, list[Quadrature]](20)
        self._moved = BoundedCache[object, Discretisation](1)
        self.linearisations = BoundedCache[object, Any](2)
        self.spline_matrices = create_spline_cache()
        self.evaluation_matrices = BoundedCache[object, scipy.sparse.csr_array](12)

    @cached_property
    def state_variables(self) -> Indices:
        """The variable of each unknown."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    @cached_property
    def layout(self) -> UnknownLayout:
        degrees = np.zeros(self.size, dtype=int)
        points = np.zeros((self.size, self.mesh.dimension))
        for field, space in enumerate(self.spaces):
            cells, functions = space.owners
            degrees[self.get_slice(field)] = space.element.degrees[functions]
            points[self.get_slice(field)] = self.mesh.geometry.map_points(cells, space.element.nodes[functions, None])[
                :, 0
            ]
        return UnknownLayout(degrees, self.state_variables, points)

    @cached_property
    def nodes(self) -> Floats:
        """One point for each basis function of a diffusive field, evenly spaced within each cell."""
        return self.layout.points[self.get_slice(self.weak_form.equations.diffusive_fields[0])]

    @cached_property
    def nodal_matrix(self) -> scipy.sparse.csr_array:
        """Maps a state to the value of each field and scalar at the `nodes`. Its rows are ordered by variable."""
        nodal_space = self.spaces[self.weak_form.equations.diffusive_fields[0]]
        cells, functions = nodal_space.owners
        blocks = []
        for variable in range(len(self.pde_system.variables)):
            entries = np.ones((len(cells), 1))
            unknowns = np.full(entries.shape, self.starts[variable])
            if variable < len(self.spaces):
                space = self.spaces[variable]
                entries = space.element.tabulate(nodal_space.element.nodes)[functions, 0]
                unknowns = unknowns + space.cell_dofs[cells]
            rows, columns = np.nonzero(np.abs(entries) > _MIN_NODAL_VALUE)
            triplets = entries[rows, columns], (rows, unknowns[rows, columns])
            blocks.append(scipy.sparse.csr_array(triplets, shape=(len(cells), self.size)))
        return scipy.sparse.vstack(blocks, format="csr")

    def get_slice(self, variable: int) -> slice:
        return slice(self.starts[variable], self.starts[variable + 1])

    def build_constant_state(self, constants: Floats) -> Floats:
        """Return the state in which each variable has the uniform value in `constants`."""
        return np.where(self.layout.degrees <= 1, constants[self.state_variables], 0)

    def find_unknowns(self, coarser: Discretisation) -> Indices:
        """Return the index here of each unknown of a `coarser` discretisation, of lower order on the same mesh."""
        pairs = zip(self.starts, self.spaces, coarser.spaces, strict=False)
        field_indices = [start + space.find_dofs(subspace) for start, space, subspace in pairs]
        return np.concatenate([*field_indices, self.starts[len(self.spaces) : -1]])

    def move_to(self, values: Values) -> Discretisation:
        """Return the same unknowns on the geometry for `values`, or raise `SolveError` if the mesh cannot follow."""
        move_mesh = self.weak_form.domain.move_mesh
        key = tuple(values[name] for name in self.pde_system.geometry_parameters)
        if move_mesh is None:
            return self

        def move_discretisation() -> Discretisation:
            moved = copy.copy(self)
            moved.mesh = self.mesh.with_base(move_mesh(values))
            moved.locator = PointLocator(moved.mesh.base, self.locator.cell_materials)
            moved._create_caches()
            return moved

        return self._moved.get_or_compute(key, move_discretisation)

    def locate_points(self, points: Floats, values: Values | None = None) -> tuple[Indices, Floats]:
        """Return each point's cell and barycentric coordinates. With `values`, a cell of its own material."""
        materials = self.pde_system.materials
        labels = materials.label_points(points, values) if values is not None and materials.level_sets else None
        return self.mesh.find_descendants(
            *self.locator.locate_points(self.pde_system.domain.wrap_points(points), labels)
        )

    def compute_residual(self, inputs: Inputs, state: Floats, rate: Floats | None = None) -> Floats:
        """`inputs` are the parameter values, and in time those of `TimeDependence.build_steady_inputs`."""
        return self.assemble_vector(self.weak_form.residual, inputs, state, rate)

    def assemble_jacobians(
        self, inputs: Inputs, state: Floats, rate: Floats | None = None
    ) -> tuple[scipy.sparse.csr_array, scipy.sparse.csr_array]:
        """Return the stiffness and the mass matrix."""
        stiffness = self.assemble_matrix(self.weak_form.stiffness, inputs, state, rate)
        return stiffness, self.assemble_matrix(self.weak_form.mass, inputs, state, rate)

    def assemble_vector(
        self, operator: Operator, inputs: Inputs, state: Floats | None = None, rate: Floats | None = None
    ) -> Floats:
        """Raise `UndefinedError` if a coefficient is not finite. A missing `state` or `rate` is zero."""
        vector = np.zeros(self.size)
        for quadrature, coefficients in self._iterate_coefficients(operator, inputs, state, rate):
            by_variable: dict[int, dict[int, Any]] = defaultdict(dict)
            for (test, _), coefficient in coefficients.items():
                by_variable[test.variable][test.kind] = coefficient
            for variable, by_kind in by_variable.items():
                unknowns, table = self.get_basis(variable, quadrature)
                cell_vectors = assembly.compute_cell_vectors(quadrature, table, by_kind)
                vector += np.bincount(unknowns.ravel(), cell_vectors.ravel(), self.size)
        return vector

    def assemble_matrix(
        self, operator: Operator, inputs: Inputs, state: Floats | None = None, rate: Floats | None = None
    ) -> scipy.sparse.csr_array:
        def iterate_blocks() -> Iterator[tuple[Indices, Indices, Floats]]:
            progress = StepProgress("Assembling", self.size)
            for quadrature, coefficients in self._iterate_coefficients(operator, inputs, state, rate):
                progress.report_fraction(quadrature.cells.max(initial=0) / len(self.mesh))
                by_pair: dict[tuple[int, int], dict[tuple[int, int], Any]] = defaultdict(dict)
                for (test, trial), coefficient in coefficients.items():
                    by_pair[test.variable, trial.variable][test.kind, trial.kind] = coefficient
                for (test_variable, trial_variable), by_kinds in by_pair.items():
                    rows, test_table = self.get_basis(test_variable, quadrature)
                    columns, trial_table = self.get_basis(trial_variable, quadrature)
                    cells, matrices = assembly.compute_cell_matrices(quadrature, test_table, trial_table, by_kinds)
                    yield rows[cells], columns[cells], matrices

        return assembly.sum_cell_matrices(iterate_blocks(), self.size)

    def factorise_matrix(self, matrix: scipy.sparse.csr_array, solve_count: int = 1) -> LinearSolver:
        return factorise_matrix(matrix, self.layout, solve_count=solve_count)

    def project_function(self, function: Mean) -> Floats:
        """Return the state that interpolates the spatial `function` at evenly spaced nodes. Its multipliers are 0."""
        state = np.zeros(self.size)
        for field, space in enumerate(self.spaces):
            points = self.layout.points[self.get_slice(field)]
            if self.weak_form.domain.move_mesh:
                cells, functions = space.owners
                points = self.mesh.geometry.map_points(cells, space.element.nodes[functions, None])[:, 0]
            nodal_values = function(Functionals.from_points(points, field))
            interpolation = np.linalg.inv(space.element.tabulate(space.element.nodes)[:, 0])
            state[self.starts[field] + space.cell_dofs] = nodal_values[space.cell_dofs] @ interpolation.T
        for variable in range(len(self.spaces), len(self.pde_system.variables)):
            state[self.starts[variable]] = function(Functionals.from_points(self.nodes[:1], variable))[0]
        return state

    def get_basis(self, variable: int, quadrature: Quadrature) -> tuple[Indices, Floats]:
        """Return a variable's unknowns in each cell, with shape (cells, functions), and its table of functions."""
        if variable < len(self.spaces):
            space = self.spaces[variable]
            return int(self.starts[variable]) + space.cell_dofs[quadrature.cells], quadrature.get_table(space.element)
        table = np.zeros((1, len(quadrature.rule_weights), 1 + self.mesh.dimension, 1))
        table[:, :, 0] = 1
        return np.full((len(quadrature.cells), 1), self.starts[variable], dtype=np.int32), table

    def get_quadratures(self, region: Region, inputs: Inputs) -> list[Quadrature]:
        sides = self.weak_form.domain.sides
        # In 3-D a higher degree needs several times the points. The finer solve shows any error of the rule.
        degree = 2 * self.order + 2
        if isinstance(region, CellRegion):
            degree = max(4, degree - 2 * (self.mesh.dimension == 3))
            cell_quadratures = iterate_cell_quadratures(self.mesh, sides, degree, is_fluctuation=region.is_fluctuation)
            return self._quadratures.get_or_compute(region, lambda: list(cell_quadratures))
        if isinstance(region, FacetRegion):
            facet_quadratures = iterate_facet_quadratures(self.mesh, region, degree)
            return self._quadratures.get_or_compute(region, lambda: list(facet_quadratures))

        def build_quadratures() -> list[Quadrature]:
            rule = region.build_rule(inputs, len(self.nodes))
            return [build_point_quadrature(self.mesh, sides, *self.locate_points(rule.points, inputs), rule.weights)]

        key = region, *(inputs[name] for name in sorted(region.names) if name in inputs)
        return (self._moving_quadratures if region.names else self._quadratures).get_or_compute(key, build_quadratures)

    def bind_geometry(self, names: frozenset[str], quadrature: Quadrature) -> dict[str, Any]:
        """Return those of the inputs `names` that describe the geometry or hold reference values."""
        inputs = {get_reference_name(name): value for name, value in self.reference_values.items()}
        for axis, name in enumerate(self.pde_system.domain.coordinates):
            if name in names:
                coordinates = quadrature.points[..., axis]
                for end in self.weak_form.domain.singular_ends:
                    coordinates = end.freeze_coordinates(coordinates)
                inputs[name] = coordinates
            if get_normal_name(name) in names:
                inputs[get_normal_name(name)] = self._get_normals(quadrature)[..., axis]
        for index, side in enumerate(quadrature.sides.T):
            if get_side_name(index) in names:
                inputs[get_side_name(index)] = side[:, None]
        if PENALTY in names:
            trace_constant = self.order * (self.order + self.mesh.dimension - 1)
            inputs[PENALTY] = _PENALTY_FACTOR * trace_constant * quadrature.inverse_heights
        if NODE_SPACING in names:
            extents = np.ptp(self.mesh.geometry.corners[quadrature.cells], axis=1)
            inputs[NODE_SPACING] = extents.max(axis=1, keepdims=True) / self.order
        return inputs

    def evaluate_formula(
        self, formula: Formula, quadrature: Quadrature, inputs: Inputs, state: Floats | None, rate: Floats | None
    ) -> Sequence[Any]:
        """Return each expression of `formula` as an array that broadcasts to (cells, points)."""
        all_inputs = {**inputs, **self.bind_geometry(formula.names, quadrature)}
        slots: dict[tuple[int, bool], dict[str, Slot]] = defaultdict(dict)
        for name in formula.names & self.weak_form.unknowns.keys():
            slot, is_rate = self.weak_form.unknowns[name]
            slots[slot.variable, is_rate][name] = slot
        for (variable, is_rate), named_slots in slots.items():
            vector = rate if is_rate else state
            if vector is None or variable >= len(self.spaces):
                index = int(self.starts[variable])
                value = 0.0 if vector is None else vector[index]
                all_inputs |= dict.fromkeys(named_slots, value)
                continue
            unknowns, table = self.get_basis(variable, quadrature)
            kind_count = table.shape[2] if any(slot.kind for slot in named_slots.values()) else 1
            kinds = assembly.interpolate_coefficients(quadrature, table, vector[unknowns], kind_count)
            all_inputs |= {name: kinds[..., slot.kind] for name, slot in named_slots.items()}
        return formula.evaluate_outputs(all_inputs)

    def _get_normals(self, quadrature: Quadrature) -> Floats:
        if quadrature.facets is not None:
            return quadrature.normals
        return self.pde_system.domain.compute_normals(quadrature.points[:, 0])[:, None]

    def _iterate_coefficients(
        self, operator: Operator, inputs: Inputs, state: Floats | None, rate: Floats | None
    ) -> Iterator[tuple[Quadrature, Mapping[Any, Any]]]:
        """Yield each batch of each integral with the coefficients that are not zero there."""
        for integral in operator:
            for quadrature in self.get_quadratures(integral.region, inputs):
                outputs = self.evaluate_formula(integral.formula, quadrature, inputs, state, rate)
                yield quadrature, self._select_coefficients(integral, quadrature, outputs)

    def _select_coefficients(
        self, integral: Integral, quadrature: Quadrature, outputs: Sequence[Any]
    ) -> dict[Any, Any]:
        coefficients = {}
        for key, output in zip(integral.coefficients, outputs, strict=True):
            magnitude = np.abs(output).max()
            if not np.isfinite(magnitude):
                is_finite = np.broadcast_to(np.isfinite(output), quadrature.points.shape[:2])
                location = self.pde_system.domain.format_point(quadrature.points[~is_finite][0])
                raise UndefinedError(f"an equation or condition has no finite value at {location}; {NON_FINITE_HINT}")
            if magnitude:
                coefficients[key] = output
        return coefficients
