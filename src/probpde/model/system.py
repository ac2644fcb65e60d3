"""The equations that a group of experiments shares, with everything that a solver may read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import sympy

from probpde.model.formulas.analytic_fields import AnalyticFields
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import Step, Where, get_symbol_names
from probpde.model.formulas.forms import Form, NonlinearFeatures
from probpde.model.geometry.domain import Domain
from probpde.model.observations.observations import Observation
from probpde.model.pde.boundary_conditions import Conditions
from probpde.model.pde.divergence import DivergenceForm, UnexpandedEquation, derive_divergence_form
from probpde.model.pde.equations import MonotoneSplit
from probpde.model.pde.integration_regions import BoundaryRegion
from probpde.model.pde.interfaces import Materials
from probpde.model.pde.point_sources import PointSource
from probpde.model.pde.scalars import IntegralTerm
from probpde.model.pde.time_dependence import TimeDependence
from probpde.model.priors.distributions import AbstractPrior
from probpde.model.priors.gaussian_fields import GaussianField
from probpde.model.schema import SolverSpec
from probpde.numerics.arrays import Floats, Values


@dataclass(frozen=True)
class PdeSystem:
    """The input of a solver. It has no measured values, noise model or sampler settings."""

    fields: tuple[str, ...]
    declared_field_count: int
    """The remaining fields are the time derivatives that make a wave equation first order."""
    domain: Domain
    equations: tuple[Form, ...]
    """The expanded residual of each field equation, without its `delta()` terms."""
    unexpanded_equations: Mapping[Form, UnexpandedEquation]
    """Keyed by form, so that a copy with other `equations` cannot inherit their divergence forms."""
    materials: Materials
    interface_forms: tuple[Form, ...]
    """The expressions that are continuous across interfaces and periodic boundaries."""
    point_sources: tuple[PointSource, ...]
    conditions: Conditions
    initial_guess: AnalyticFields | None
    monotone_split: MonotoneSplit | None
    """Set only for the pseudo-marginal sampler."""
    priors: Mapping[str, AbstractPrior]
    """Of the parameters that the solution depends on. They set the scale of continuation steps."""
    functions: Mapping[str, GaussianField]
    """The unknown functions that the solution depends on."""
    scalars: tuple[str, ...] = ()
    """The declared ones, then the hidden ones. In functionals, their indices follow those of the fields."""
    integral_terms: tuple[IntegralTerm, ...] = ()
    """The terms of the scalars' equations."""
    time: TimeDependence | None = None
    spatial_system: PdeSystem | None = None
    """For a time-dependent system: its spatial system, to which the boundary conditions and sources belong."""
    mixed_indicators: Values = field(default_factory=dict)
    """Experiment indicators that mix all the right-hand sides, so that the nodes suit each experiment."""
    solver_settings: SolverSpec = field(default_factory=SolverSpec)
    layout_points: Floats | None = None
    observations: tuple[Observation, ...] = ()
    """The quantities that will be evaluated. They set the order of the stencils, and guide adaptive refinement."""

    def with_options(
        self, solver_settings: SolverSpec, layout_points: Floats | None, observations: tuple[Observation, ...]
    ) -> PdeSystem:
        """Return a copy with these options, which its spatial system gets too."""
        spatial_system = self.spatial_system and self.spatial_system.with_options(
            solver_settings, layout_points, observations
        )
        return replace(
            self,
            spatial_system=spatial_system,
            solver_settings=solver_settings,
            layout_points=layout_points,
            observations=observations,
        )

    @property
    def solution_parameters(self) -> tuple[str, ...]:
        return tuple(self.priors)

    @property
    def solution_functions(self) -> tuple[str, ...]:
        return tuple(self.functions)

    @property
    def forms(self) -> list[Form]:
        """The field equations, the conditions and the integrands of the scalars' equations."""
        return [*self.equations, *self.conditions.forms, *(integral.form for integral in self.integral_terms)]

    @property
    def variables(self) -> tuple[str, ...]:
        return *self.fields, *self.scalars

    @cached_property
    def divergence_forms(self) -> tuple[DivergenceForm | None, ...]:
        """For each of `equations`, its divergence form, or None if it has none with first-order fluxes.

        A time-dependent system has them only in its `spatial_system`.
        """
        unexpanded = [self.unexpanded_equations.get(form) for form in self.equations]
        return tuple(derive_divergence_form(equation, self.domain) if equation else None for equation in unexpanded)

    @cached_property
    def boundary_features(self) -> list[tuple[Conditions, int, Form]]:
        """Each form on the boundary that has narrow features, after a set of conditions and the index of its part.

        A smooth coefficient that is also in the equations is left out, since it is already resolved for them.
        """
        if self.domain.dimension == 1:
            return []
        candidates = []
        for index, condition in enumerate(self.conditions.on_boundary):
            candidates += [(self.conditions, index, form) for form in condition.forms]
        for integral in self.integral_terms:
            if isinstance(integral.region, BoundaryRegion):
                candidates.append((integral.region.selector, 0, integral.form))
        resolved_parts = {part for form in self.equations for part in form.feature_parts if not part.has(Step)}
        return [
            (conditions, index, form) for conditions, index, form in candidates if form.feature_parts - resolved_parts
        ]

    @cached_property
    def integration_boundaries(self) -> list[Conditions]:
        """The parts of the boundary that the scalars' equations integrate over."""
        regions = [integral.region for integral in self.integral_terms]
        return list(dict.fromkeys(region.selector for region in regions if isinstance(region, BoundaryRegion)))

    @cached_property
    def boundary_fluxes(self) -> dict[IntegralTerm, tuple[int, Conditions]]:
        """The integral terms that are a field's total flux, each with the field index and the boundary selector."""
        fluxes = {}
        for integral in self.integral_terms:
            if flux := integral.identify_boundary_flux(self.conditions, self.equations):
                fluxes[integral] = flux
        return fluxes

    @cached_property
    def quadrature_parameters(self) -> set[str]:
        """The parameters that move the quadrature points of the scalars' equations."""
        names = set[str]().union(*(integral.quadrature_names for integral in self.integral_terms))
        if any(integral.is_interior for integral in self.integral_terms):
            names |= self._source_location_names
        return names & set(self.priors)

    @cached_property
    def is_linear(self) -> bool:
        return all(form.is_linear for form in [*self.forms, *self.interface_forms])

    @property
    def has_branches(self) -> bool:
        return self.time is None and not self.is_linear

    @property
    def has_waves(self) -> bool:
        """Whether this spatial system has companion fields for second time derivatives."""
        return len(self.fields) > self.declared_field_count

    @cached_property
    def has_index_two_field(self) -> bool:
        """Whether a field has no time derivative and is in no constraint, as the pressure of an incompressible flow."""
        if self.time is None:
            return False
        forms = [self.time.dae_forms[form] for form in (self.spatial_system or self).equations]
        determined = {term.field for form in forms for term in form.rates or form.terms}
        return not determined.issuperset(range(len(self.fields)))

    @property
    def interior_forms(self) -> list[Form]:
        """The forms that are evaluated throughout the domain: equations, integrands and initial conditions."""
        return [
            *self.equations,
            *(integral.form for integral in self.integral_terms if integral.is_interior),
            *(self.time.initial_forms if self.time else ()),
        ]

    def iterate_snapshots(self, values: Values) -> Iterable[Values]:
        """Return all the inputs of the forms: at a few times if the system is time-dependent, and otherwise once."""
        return self.time.iterate_snapshots(values) if self.time else [values]

    @cached_property
    def nonlinear_features(self) -> list[NonlinearFeatures]:
        """The functions of the fields that may have narrow features, for each nonlinear form that has any."""
        integrands = [integral.form for integral in self.integral_terms if not integral.form.uses_normal]
        candidates = [NonlinearFeatures(form) for form in (*self.equations, *integrands) if not form.is_linear]
        return [features for features in candidates if features.names]

    @cached_property
    def sign_definite_formula(self) -> Formula:
        """The solution-dependent denominators and diffusion coefficients, which must not pass through zero."""
        return Formula(*(expression for form in self.equations for expression in form.sign_definite_parts))

    @cached_property
    def operator_parameters(self) -> list[str]:
        """The parameters of the left-hand sides. The others can change without a new factorisation."""
        coefficient_names = [form.jacobian_names for form in [*self.forms, *self.interface_forms]]
        names = self.quadrature_parameters.union(self.materials.parameters, *coefficient_names)
        return [name for name in (*self.priors, *self.functions) if name in names]

    @cached_property
    def geometry_parameters(self) -> list[str]:
        """The parameters that move an interface, or a stationary jump in the data of a boundary condition."""
        coordinates = set(self.domain.coordinates)
        names = set(self.materials.parameters)
        for condition in self.conditions.on_boundary if self.domain.dimension > 1 else ():
            for step in (step for form in condition.forms for step in form.expression.atoms(Step)):
                step_names = get_symbol_names(step)
                if step_names & coordinates and step_names - coordinates <= set(self.priors):
                    names |= step_names - coordinates
        return sorted(names)

    @cached_property
    def feature_parameters(self) -> set[str]:
        """The parameters that can move or sharpen a feature, other than an interface."""
        smooth_calls = [call for call in _collect_calls(self.interior_forms) if not isinstance(call, Step | Where)]
        source_parameters = self._source_location_names & set(self.priors)
        return self._find_spatial_parameters(smooth_calls) | self.boundary_feature_parameters | source_parameters

    @cached_property
    def boundary_feature_parameters(self) -> set[str]:
        """The parameters that can move or sharpen a feature of a boundary condition.

        A jump counts as a feature here, unless it belongs to an interface.
        """
        if self.domain.dimension == 1:
            return set()
        boundary_forms = [form for condition in self.conditions.on_boundary for form in condition.forms]
        calls = _collect_calls(boundary_forms) - _collect_calls([*self.interior_forms, *self.interface_forms])
        return self._find_spatial_parameters([call for call in calls if not isinstance(call, Where)])

    @property
    def has_fixed_points(self) -> bool:
        return self.solver_settings.points is not None or self.layout_points is not None

    @property
    def _source_location_names(self) -> set[str]:
        return {name for source in self.point_sources for name in source.location_names}

    def _find_spatial_parameters(self, expressions: Sequence[sympy.Expr]) -> set[str]:
        """Return the parameters that appear together with a coordinate in one of `expressions`."""
        name_sets = [
            names for names in map(get_symbol_names, expressions) if not names.isdisjoint(self.domain.coordinates)
        ]
        return set(self.priors) & set().union(*name_sets)


def _collect_calls(forms: Iterable[Form]) -> set[sympy.Expr]:
    """Return the function calls and the powers in `forms`."""
    return {call for form in forms for call in form.expression.atoms(sympy.Function, sympy.Pow)}
