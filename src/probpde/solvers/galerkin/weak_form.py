"""The weak form of a PDE system on a meshed domain, as symbolic integrals.

The variables are the system's fields and scalars, followed by one multiplier for each equation at a single point.
A multiplier is a uniform source in its field's equation, which is zero if the problem is consistent.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.arithmetic import list_summands
from probpde.model.formulas.expressions import TIME, Maximum, Step, get_symbol_names
from probpde.model.pde.integration_regions import BoundaryRegion, InteriorRegion, SliceRegion
from probpde.model.pde.scalars import IntegralTerm
from probpde.model.pde.time_dependence import STEADY_STATE_INDICATOR
from probpde.numerics.arrays import Mask, Values
from probpde.numerics.simplex import find_neighbours
from probpde.solvers.galerkin import point_rules
from probpde.solvers.galerkin.base_mesh import MeshedDomain
from probpde.solvers.galerkin.boundary_terms import BoundaryTerms
from probpde.solvers.galerkin.field_equations import FieldEquations, UnsupportedFormError, dot
from probpde.solvers.galerkin.integrals import (
    NODE_SPACING,
    CellRegion,
    FacetRegion,
    Integral,
    Key,
    Operator,
    PointRegion,
    Region,
    Slot,
    get_offset_name,
    map_coefficients,
)
from probpde.solvers.galerkin.separation import AffineOperator, separate_operator

# The streamline diffusion of the gradient's highest modes, over speed times node spacing. Less leaves oscillations
# upstream of an unresolved layer, and more costs accuracy where the solution is smooth.
_STABILISATION = 0.1
# How far from a boundary facet's centre towards the opposite vertex the level sets are evaluated.
_FACET_INSET = 0.02


class WeakForm:
    """The residual M(u, t)·u_t + F(u, t) of every equation, and its derivatives.

    Attributes:
        unknowns: As in `FieldEquations`, with the multipliers.
        variable_count: The number of fields, scalars and multipliers.
        boundary_terms: For each boundary condition.
        facet_conditions: The boundary condition of each facet of the base mesh, or -1, with shape (cells, d + 1).
        residual: Between impulses.
        impulses: The coefficient of each impulse in the residual.
    """

    def __init__(
        self, equations: FieldEquations, boundary_terms: Sequence[BoundaryTerms], domain: MeshedDomain, values: Values
    ) -> None:
        """`values` are those for which `domain` was meshed."""
        self.equations = equations
        self.pde_system = pde_system = equations.pde_system
        self.domain = domain
        self._values = values
        self.unknowns = dict(equations.unknowns)
        self.variable_count = len(pde_system.variables)
        self._integrands: dict[Region, dict[Key, Expr]] = defaultdict(dict)
        self._condition_indices = pde_system.conditions.find_condition_indices(domain.boundary)
        if (self._condition_indices < 0).any():
            raise UnsupportedFormError("a part of the boundary has no condition")
        self.facet_conditions = np.full(domain.mesh.cells.shape, -1)
        self.facet_conditions[domain.boundary.cell_indices, domain.boundary_facets] = self._condition_indices
        self.boundary_terms = boundary_terms
        self._add_field_equations()
        self._add_boundary_conditions()
        self._add_sources()
        self._add_point_conditions()
        for integral in pde_system.integral_terms:
            self._add_scalar_term(integral)
        integrals = [Integral(region, integrands) for region, integrands in self._integrands.items()]
        impulse_symbols = [Symbol(name) for name in pde_system.time.impulse_names] if pde_system.time else []
        no_impulses = dict.fromkeys(impulse_symbols, sympy.S.Zero)
        self.residual = map_coefficients(integrals, lambda integrand: integrand.xreplace(no_impulses))
        self.impulses = [map_coefficients(integrals, partial(_differentiate, symbol)) for symbol in impulse_symbols]

    @cached_property
    def stiffness(self) -> Operator:
        """The derivative of the residual with respect to the variables."""
        return self.linearise_operator(self.residual, is_rate=False)

    @cached_property
    def mass(self) -> Operator:
        """The derivative of the residual with respect to their time derivatives."""
        return self.linearise_operator(self.residual, is_rate=True)

    @cached_property
    def is_linear_time_invariant(self) -> bool:
        names = set[str]().union(*(integral.names for integral in [*self.stiffness, *self.mass]))
        return self.pde_system.is_linear and TIME not in names

    @cached_property
    def offsets(self) -> list[Expr]:
        """The constant from which each variable is measured, so that tolerances are relative to its variation.

        It is the uniform part of the initial value, plus an input for a field that may have a further constant.
        """
        time = self.pde_system.time
        offsets = []
        for variable in range(self.variable_count):
            uniform_part, varying_part = self.split_initial_value(variable)
            has_input = varying_part != 0 if time else variable < len(self.pde_system.fields)
            offsets.append(uniform_part + Symbol(get_offset_name(variable)) * int(has_input))
        return offsets

    def split_initial_value(self, variable: int) -> tuple[Expr, Expr]:
        """Return the sum of the terms that are uniform in space, and that of the others."""
        time = self.pde_system.time
        expressions = time.initial_values.expressions if time and time.initial_values else {}
        summands = list_summands(expressions.get(variable, sympy.S.Zero))
        uniform = [part for part in summands if not part.has(*self.equations.coordinates)]
        return sympy.Add(*uniform), sympy.Add(*(part for part in summands if part not in uniform))

    @cached_property
    def affine_stiffness(self) -> AffineOperator:
        return self._separate_operator(self.stiffness)

    @cached_property
    def affine_mass(self) -> AffineOperator:
        return self._separate_operator(self.mass)

    @cached_property
    def affine_load(self) -> AffineOperator:
        """The residual of a linear system at the `offsets`."""
        state = {
            Symbol(name): sympy.S.Zero if is_rate or slot.kind else self.offsets[slot.variable]
            for name, (slot, is_rate) in self.unknowns.items()
        }
        return self._separate_operator(map_coefficients(self.residual, lambda integrand: integrand.xreplace(state)))

    @cached_property
    def affine_impulses(self) -> list[AffineOperator]:
        return [self._separate_operator(impulse) for impulse in self.impulses]

    @cached_property
    def affine_initial_mass(self) -> AffineOperator:
        """The mass matrix of a linear system, applied to the initial values minus the `offsets`."""
        operator = []
        for integral in self.mass:
            integrands: dict[Key, Expr] = defaultdict(lambda: sympy.S.Zero)
            for (test, trial), coefficient in integral.coefficients.items():
                assert trial is not None
                uniform_part, varying_part = self.split_initial_value(trial.variable)
                initial = varying_part - (self.offsets[trial.variable] - uniform_part)
                if trial.kind:
                    initial = initial.diff(self.equations.coordinates[trial.kind - 1])
                integrands[test, None] += coefficient * self.equations.prepare_expression(initial)
            operator.append(Integral(integral.region, integrands))
        return self._separate_operator(operator)

    def select_boundary_facets(self, is_selected: Mask) -> FacetRegion:
        """Return the facets of those samples of `domain.boundary` that are selected."""
        mask = np.zeros(self.facet_conditions.shape, dtype=bool)
        mask[self.domain.boundary.cell_indices[is_selected], self.domain.boundary_facets[is_selected]] = True
        cells, facets = np.nonzero(mask)
        # A level set may matter in a condition where it does not in the equations, and then the cell's side is moot.
        dimension = self.domain.mesh.dimension
        barycentric = np.where(np.eye(dimension + 1)[facets], _FACET_INSET, (1 - _FACET_INSET) / dimension)
        points = self.domain.mesh.map_points(cells, barycentric[:, None])[:, 0]
        materials = self.pde_system.materials
        sides = [materials.evaluate_level_set(i, points, self._values) >= 0 for i in range(len(materials.level_sets))]
        return FacetRegion(mask, np.reshape(sides, (len(sides), len(cells))).T)

    def _add_integrand(self, region: Region, test: Slot, integrand: Expr) -> None:
        integrands = self._integrands[region]
        integrands[test, None] = integrands.get((test, None), sympy.S.Zero) + integrand

    def _add_field_equations(self) -> None:
        equations = self.equations
        for field, (fluxes, remainder) in enumerate(zip(equations.stable_fluxes, equations.remainders, strict=True)):
            self._add_integrand(CellRegion(), Slot(field), remainder)
            for axis, flux in enumerate(fluxes):
                self._add_integrand(CellRegion(), Slot(field, 1 + axis), -flux)
        for field in equations.diffusive_fields:
            self._add_stabilisation(field)

    def _add_stabilisation(self, field: int) -> None:
        """Where a cell's Péclet number is large, diffuse the highest modes of the derivative along the streamlines."""
        equations = self.equations
        velocity = equations.get_velocity(field, field)
        gradient = equations.get_gradient(field)
        speed_squared = dot(velocity, velocity)
        flux_along_flow = dot(equations.fluxes[field], velocity)
        diffusivity = -dot([flux_along_flow.diff(derivative) for derivative in gradient], velocity)
        if speed_squared == 0 or equations.contains_unknown(sympy.Tuple(speed_squared, diffusivity)):
            return
        # The factor keeps 0/0 away from stagnation points.
        normalisation = 1 / (speed_squared + 1e-290)
        diffusivity *= normalisation
        sign = 2 * Step(diffusivity) - 1
        excess = Maximum(_STABILISATION * sympy.sqrt(speed_squared) * Symbol(NODE_SPACING) - sign * diffusivity, 0)
        flux = sign * excess * normalisation * dot(velocity, gradient)
        for axis, component in enumerate(velocity):
            integrand = equations.freeze_parameters(flux * component)
            self._add_integrand(CellRegion(is_fluctuation=True), Slot(field, 1 + axis), integrand)

    def _add_boundary_conditions(self) -> None:
        for index in np.unique(self._condition_indices).tolist():
            is_selected = self._condition_indices == index
            region = self.select_boundary_facets(is_selected)
            # A known normal leaves the inverse of coupled conditions a function of time and the parameters alone.
            normals = self.domain.boundary.normals[is_selected]
            known_normal = {self.equations.normal[0]: sympy.Integer(round(normals[0, 0]))} if normals.size == 1 else {}
            for test, integrand in self.boundary_terms[index].build_integrands().items():
                self._add_integrand(region, test, integrand.xreplace(known_normal))

    def _add_sources(self) -> None:
        """A surface source that lies in the boundary is already part of the boundary condition."""
        equations = self.equations
        pde_system = self.pde_system
        for source in pde_system.point_sources:
            names = frozenset(source.location_names) - set(pde_system.domain.coordinates)
            region = PointRegion(partial(point_rules.build_source_rule, source, pde_system.domain), names)
            self._add_integrand(region, Slot(source.field), equations.multipliers[source.field] * source.strength)
        level_sets = [level_set.expressions[0] for level_set in pde_system.materials.level_sets]
        for field, equation_index in enumerate(equations.equation_indices):
            form = pde_system.divergence_forms[equation_index]
            for _, strength, level_set in form.surface_sources if form else ():
                sides = self.domain.sides[:, level_sets.index(level_set if level_set in level_sets else -level_set)]
                neighbours = find_neighbours(self.domain.mesh.cells)
                is_interface = (neighbours >= 0) & sides[:, None] & ~sides[neighbours]
                facets = FacetRegion(is_interface, self.domain.sides[np.nonzero(is_interface)[0]])
                gradient = [level_set.diff(coordinate) for coordinate in equations.coordinates]
                density = equations.prepare_expression(strength) / sympy.sqrt(dot(gradient, gradient))
                self._add_integrand(facets, Slot(field), equations.multipliers[field] * density)

    def _add_point_conditions(self) -> None:
        for condition in self.pde_system.conditions.at_points:
            region = PointRegion(partial(point_rules.build_point_rule, condition.point))
            for form in condition.forms:
                slot = Slot(self.variable_count)
                multiplier = Symbol(f"(multiplier {slot.variable})")
                self.unknowns[multiplier.name] = slot, False
                self.variable_count += 1
                self._add_integrand(region, slot, self.equations.prepare_expression(form.expression))
                self._add_integrand(CellRegion(), Slot(form.terms[0].field), self.equations.weight * multiplier)

    def _add_scalar_term(self, integral: IntegralTerm) -> None:
        test = Slot(len(self.pde_system.fields) + integral.row)
        integrand = self.equations.prepare_expression(integral.form.expression)
        if integral.form.order > 1:
            raise UnsupportedFormError("a scalar's equation contains a second derivative of a field")
        if isinstance(integral.region, InteriorRegion):
            self._add_integrand(CellRegion(), test, integrand)
            return
        is_selected = self._find_boundary_samples(integral)
        if is_selected is None:
            self._add_integrand(self._get_point_region(integral), test, integrand)
            return
        for index in np.unique(self._condition_indices[is_selected]).tolist():
            region = self.select_boundary_facets(is_selected & (self._condition_indices == index))
            self._add_integrand(region, test, self.boundary_terms[index].use_numerical_gradient(integrand))

    def _find_boundary_samples(self, integral: IntegralTerm) -> Mask | None:
        """Return the samples of `domain.boundary` whose facets make up the region, or None if none do."""
        if isinstance(integral.region, BoundaryRegion):
            return integral.region.selector.find_condition_indices(self.domain.boundary) == 0
        assert isinstance(integral.region, SliceRegion)
        return point_rules.find_slice_facets(integral.region, self.pde_system.domain, self.domain)

    def _get_point_region(self, integral: IntegralTerm) -> PointRegion:
        """The terms that contain no field share one region, since assembly costs a fixed time for each."""
        assert isinstance(integral.region, SliceRegion)
        if not integral.region.limits:
            return self._uniform_region
        build_rule = partial(point_rules.build_slice_rule, integral, self.pde_system)
        return PointRegion(build_rule, integral.quadrature_names)

    @cached_property
    def _uniform_region(self) -> PointRegion:
        return PointRegion(partial(point_rules.build_point_rule, self.domain.boundary.points[0]))

    def linearise_operator(self, vector: Operator, *, is_rate: bool) -> Operator:
        """Return the derivative of `vector` with respect to the variables, or to their time derivatives."""
        operator = []
        for integral in vector:
            coefficients: dict[Key, Expr] = {}
            for (test, _), integrand in integral.coefficients.items():
                for name in sorted(get_symbol_names(integrand) & self.unknowns.keys()):
                    trial, is_trial_rate = self.unknowns[name]
                    if is_trial_rate == is_rate and (derivative := integrand.diff(Symbol(name))) != 0:
                        coefficients[test, trial] = derivative
            if coefficients:
                operator.append(Integral(integral.region, coefficients))
        return operator

    def _separate_operator(self, operator: Operator) -> AffineOperator:
        system = self.pde_system
        varying_names = {*system.priors, *system.functions, *system.mixed_indicators, TIME, STEADY_STATE_INDICATOR}
        return separate_operator(operator, varying_names | set(map(get_offset_name, range(len(system.fields)))))


def _differentiate(symbol: Symbol, expression: Expr) -> Expr:
    return expression.diff(symbol)
