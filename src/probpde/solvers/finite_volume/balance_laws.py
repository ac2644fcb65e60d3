"""A system as balance laws on an interval: its storages, fluxes, sources and ends, before any discretisation."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import TIME, Step
from probpde.model.pde.integration_regions import BoundaryRegion, SliceRegion
from probpde.model.pde.scalars import IntegralTerm
from probpde.model.pde.time_events import BreakpointFinder
from probpde.model.system import PdeSystem
from probpde.solvers.finite_volume.boundary_form import BoundaryForm
from probpde.solvers.finite_volume.domain_guards import DomainGuards
from probpde.solvers.finite_volume.storage import StorageTerms
from probpde.solvers.galerkin.field_equations import FieldEquations, UnsupportedFormError
from probpde.solvers.galerkin.integrals import Slot, get_side_name

# The values at which the sign of a derivative with respect to a rate is probed.
_PROBE_RATES = (-30.0, -0.7, 0.7, 30.0)


class BalanceLaws:
    """The structure of a spatial system in one dimension.

    Attributes:
        boundaries: The lower and the upper end; empty if the interval is periodic.
        remainders: Those of `equations`, with a symbol for the rate of each storage.
        points: The position of each interior point at which a scalar's equation evaluates a field.
        integrals: The terms of the scalars' equations that integrate over an interval.
        side_names: The input that is 1 where each level set of the materials is non-negative.
    """

    def __init__(self, pde_system: PdeSystem) -> None:
        """Raise `UnsupportedFormError` if the spatial `pde_system` has no finite-volume discretisation."""
        time = pde_system.time
        assert time is not None
        _validate_structure(pde_system)
        self.pde_system = pde_system
        self.time = time
        self.equations = equations = FieldEquations(pde_system)
        fields = range(len(pde_system.fields))
        self._coordinate = equations.coordinates[0]
        self._values = [equations.get_symbol(Slot(field)) for field in fields]
        self._gradients = [equations.get_gradient(field)[0] for field in fields]
        self._rates = [equations.get_symbol(Slot(index), is_rate=True) for index in range(len(pde_system.variables))]
        self._validate_monotone_rates()
        self.side_names = [get_side_name(index) for index in range(len(pde_system.materials.level_sets))]

        prepare = equations.prepare_expression
        self.storage_terms = storage_terms = StorageTerms(
            {prepare(rate): prepare(storage) for rate, storage in time.storage_terms.items()},
            dict(zip(self._values, self._rates, strict=False)),
            pde_system.priors,
        )
        self.remainders = [
            storage_terms.replace_capacity_terms(storage_terms.replace_written_terms(remainder))
            for remainder in equations.remainders
        ]
        normals = () if pde_system.domain.periodic[0] else (-1, 1)
        self._end_terms = [self._list_end_terms(normal) for normal in normals]
        self.boundaries = [
            BoundaryForm(equations, normal, [prepare(term.form.expression) for term in terms])
            for normal, terms in zip(normals, self._end_terms, strict=True)
        ]
        self._boundary_names = [symbol.name for boundary in self.boundaries for symbol in boundary.unknowns]
        self._derivative_names = [name for name, (slot, is_rate) in equations.unknowns.items() if slot.kind or is_rate]
        self._derivative_names += [*self._boundary_names, *(rate.name for rate in storage_terms.storages)]
        self._guards = DomainGuards(pde_system.variables, self._derivative_names)
        self.integrals = [term for term in pde_system.integral_terms if term.is_interior]
        self._point_terms = [
            term
            for term in pde_system.integral_terms
            if isinstance(term.region, SliceRegion)
            and not term.is_interior
            and not any(term in terms for terms in self._end_terms)
        ]
        self.points = list(dict.fromkeys(position for term in self._point_terms for position in list_limits(term)))
        for term in self._point_terms:
            if any(any(item.orders) and item.field not in equations.diffusive_fields for item in term.form.terms):
                raise UnsupportedFormError("a scalar's equation contains the derivative of a field without diffusion")

    @cached_property
    def breakpoint_finder(self) -> BreakpointFinder:
        """Its `jumps` are the interfaces, the `points` and the limits of the `integrals`, in space."""
        pde_system = self.pde_system
        domain = pde_system.domain
        limits = [limit for term in self.integrals for limit in list_limits(term)]
        level_sets = [level_set.expressions[0] for level_set in pde_system.materials.level_sets]
        level_sets += [self._coordinate - position for position in (*self.points, *limits)]
        steps = [Step(level_set.xreplace({self._coordinate: Symbol(TIME)})) for level_set in level_sets]
        return BreakpointFinder(steps, [], pde_system.priors, {TIME: (domain.lower[0], domain.upper[0])})

    @cached_property
    def mesh_parameters(self) -> list[str]:
        """The parameters that move an interface, a point or a narrow feature."""
        pde_system = self.pde_system
        names = {*pde_system.materials.parameters, *pde_system.quadrature_parameters, *pde_system.feature_parameters}
        return sorted(names)

    @cached_property
    def flux_formulas(self) -> list[Formula]:
        """For each field, its flux without the radial weight, and the derivative of that in its gradient."""
        fluxes = [self._guards.clip_arguments(flux / self.equations.weight) for (flux,) in self.equations.fluxes]
        return [Formula(flux, flux.diff(gradient)) for flux, gradient in zip(fluxes, self._gradients, strict=True)]

    @cached_property
    def singular_ends(self) -> list[bool]:
        """For each end, whether the equations cannot be evaluated at it, as on the axis of a sphere."""
        domain = self.pde_system.domain
        expressions = [remainder / self.equations.weight for remainder in self.equations.remainders]
        expressions.append(1 / self.equations.weight)
        probes = (
            self.equations.probe_expressions(expressions, **{self._coordinate.name: float(position)})
            for position in (domain.lower[0], domain.upper[0])
        )
        is_defined = np.isfinite(self.equations.probe_expressions(expressions)).any(axis=0)
        return [bool((is_defined & ~np.isfinite(samples).any(axis=0)).any()) for samples in probes]

    @property
    def has_clipped_arguments(self) -> bool:
        return self._guards.has_clipped

    @cached_property
    def reacting_variables(self) -> list[int]:
        """The variables whose equations have both their rate and a term in their value without a derivative."""
        pde_system = self.pde_system
        integrands = [
            (len(self._values) + term.row, self.equations.prepare_expression(term.form.expression))
            for term in pde_system.integral_terms
        ]
        no_derivatives = dict.fromkeys([*self._rates, *self._gradients], sympy.S.Zero)
        indices = set()
        for index, expression in (*enumerate(self.equations.remainders), *integrands):
            if expression.xreplace(no_derivatives).has(Symbol(pde_system.variables[index])):
                indices.add(index)
        expressions = sympy.Tuple(*self.equations.remainders, *(expression for _, expression in integrands))
        return sorted(index for index in indices if expressions.has(self._rates[index]))

    @cached_property
    def can_move_nodes(self) -> bool:
        """Whether the interval has ends, which no node need cross, and every field with a rate diffuses.

        On a moving mesh any other field would obey a transport equation.
        """
        remainders = sympy.Tuple(*self.equations.remainders)
        evolving_fields = {field for field in range(len(self._values)) if remainders.has(self._rates[field])}
        return bool(self.boundaries) and evolving_fields <= set(self.equations.diffusive_fields)

    @cached_property
    def is_parabolic(self) -> bool:
        """Whether each field that diffuses has its rate in its own equation, or has none at all, as a potential."""
        remainders = self.equations.remainders
        return all(
            remainders[field].has(self._rates[field]) or not any(item.has(self._rates[field]) for item in remainders)
            for field in self.equations.diffusive_fields
        )

    def _validate_monotone_rates(self) -> None:
        """An equation such as u_t² = u_xx leaves the sign of the rate undetermined."""
        if self.time.is_linear_in_rates:
            return
        integrands = [
            self.equations.prepare_expression(term.form.expression) for term in self.pde_system.integral_terms
        ]
        for rate in self._rates:
            derivatives = [expression.diff(rate) for expression in (*self.equations.remainders, *integrands)]
            samples = np.array([self.equations.probe_expressions(derivatives, **{rate.name: x}) for x in _PROBE_RATES])
            is_own = [derivative.has(rate) for derivative in derivatives]
            is_ambiguous = ((samples > 0).any(axis=0) & (samples < 0).any(axis=0)).any(axis=0) & is_own
            has_other_rate = [
                any(expression.has(other) and not expression.diff(other).has(other) for other in self._rates)
                for expression in (*self.equations.remainders, *integrands)
            ]
            if (is_ambiguous & ~np.array(has_other_rate)).any():
                raise UnsupportedFormError("it is not monotone in that derivative, so it has several solutions")

    def _list_end_terms(self, normal: int) -> list[IntegralTerm]:
        """Return the terms of the scalars' equations that are evaluated at one end."""
        domain = self.pde_system.domain
        position = (domain.lower if normal < 0 else domain.upper)[0]
        samples = self.pde_system.conditions.boundary_samples
        terms = []
        for term in self.pde_system.integral_terms:
            if isinstance(term.region, BoundaryRegion):
                is_selected = term.region.selector.find_condition_indices(samples[samples.normals[:, 0] == normal]) == 0
                terms += [term] * bool(is_selected.all())
            elif len(limits := list_limits(term)) == 1 and limits[0].is_Number:
                terms += [term] * bool(abs(float(limits[0]) - position) <= domain.tolerance[0])
        return terms


def list_limits(term: IntegralTerm) -> Sequence[Expr]:
    """Return the position of a point, the limits of an integral, or nothing for other regions."""
    if not isinstance(term.region, SliceRegion) or not term.region.coordinate_limits:
        return ()
    return term.region.coordinate_limits[0][1]


def _validate_structure(pde_system: PdeSystem) -> None:
    assert pde_system.time is not None
    if pde_system.domain.dimension != 1 or pde_system.domain.shapes:
        raise UnsupportedFormError("the domain in space is not one interval")
    if pde_system.has_waves:
        raise UnsupportedFormError("a field has a second time derivative")
    if pde_system.time.integrated_scalars or pde_system.has_index_two_field or pde_system.conditions.at_points:
        raise UnsupportedFormError("an unknown is determined only through rates of change, or at a single point")
    if not set(pde_system.materials.parameters).isdisjoint(pde_system.functions):
        raise UnsupportedFormError("an unknown function defines an interface")
    for term in pde_system.integral_terms:
        is_nested = isinstance(term.region, SliceRegion) and len(term.region.coordinate_limits) > 1
        if term.form.order > 1 or is_nested:
            raise UnsupportedFormError("a scalar's equation contains a second derivative or a nested integral")
    if any(any(rate.orders) for form in pde_system.time.dae_forms.values() for rate in form.rates):
        raise UnsupportedFormError("an equation contains a mixed derivative in space and time")
