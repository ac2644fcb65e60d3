"""Construction of a `PdeSystem` from a parsed experiment, with checks that the problem is well posed."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from sympy import Expr

from probpde.errors import InputError
from probpde.model.building.experiments import ParsedExperiment
from probpde.model.building.table_ranges import validate_table_ranges, validate_tables_before_start
from probpde.model.formulas.analytic_fields import parse_initial_guess
from probpde.model.formulas.forms import Form, build_equation_form
from probpde.model.geometry.domain import SpaceTimeDomain
from probpde.model.pde.boundary_conditions import build_conditions
from probpde.model.pde.equations import Equations, split_monotone_part
from probpde.model.pde.initial_conditions import STEADY
from probpde.model.pde.outflow import find_incompressible_flow
from probpde.model.pde.scalars import IntegralTerm, LocalisedEquations
from probpde.model.pde.spatial_rewriting import SpatialEquations
from probpde.model.pde.time_dependence import TimeDependence
from probpde.model.priors.distributions import AbstractPrior
from probpde.model.priors.gaussian_fields import GaussianField
from probpde.model.schema import ProblemSpec
from probpde.model.system import PdeSystem
from probpde.numerics.functionals import Term


def build_system(
    experiment: ParsedExperiment, *, priors: Mapping[str, AbstractPrior], functions: Mapping[str, GaussianField]
) -> PdeSystem:
    """Build and validate the system of `experiment`, which may be several merged ones.

    Args:
        experiment: The parsed equations and conditions.
        priors: Those of the whole problem. The system keeps the ones that its solution depends on.
        functions: The unknown functions of the whole problem, of which it keeps the same subset.
    """
    domain = experiment.domain
    _validate_equation_count(experiment.spec)
    localised = LocalisedEquations(
        experiment.namespace.derivative_symbols, domain, experiment.equations, experiment.conditions
    )
    expressions = _list_expressions(experiment, localised)
    field_count = len(experiment.spec.fields)
    validate_table_ranges(expressions[:field_count], domain, is_interior=True)
    validate_table_ranges(expressions[field_count:], domain, is_interior=False)
    if isinstance(domain, SpaceTimeDomain):
        return _build_transient_system(experiment, domain, localised, priors, functions)
    system, _ = _build_spatial_system(experiment, localised, priors, functions)
    return system


def _list_expressions(experiment: ParsedExperiment, localised: LocalisedEquations) -> list[Expr]:
    """Return the equations, the conditions and the integrands, with the field equations first."""
    return [*experiment.expressions, *(integral.expression for integral in localised.integrals)]


def _build_spatial_system(
    experiment: ParsedExperiment,
    residuals: LocalisedEquations | SpatialEquations,
    priors: Mapping[str, AbstractPrior],
    functions: Mapping[str, GaussianField],
) -> tuple[PdeSystem, set[int]]:
    """Return the system of `residuals` on the spatial domain, and the variables that its surface sources depend on."""
    spec = experiment.spec
    domain = experiment.domain.space
    derivative_symbols = residuals.derivative_symbols
    integral_terms = tuple(
        IntegralTerm(row, Form(derivative_symbols.expand_derivatives(integrand), derivative_symbols), region)
        for row, integrand, region in residuals.integrals
    )
    interior_expressions = [integral.form.expression for integral in integral_terms if integral.is_interior]
    used_names = set[str]()
    if isinstance(residuals, SpatialEquations):
        interior_expressions = [*residuals.initial_expressions, *interior_expressions]
        used_names |= residuals.names
    equations = Equations(residuals.equations, domain, derivative_symbols, interior_expressions)
    conditions = build_conditions(
        residuals.conditions,
        equations.forms,
        domain,
        experiment.namespace,
        derivative_symbols,
        equations.add_boundary_sources,
    )
    guess = parse_initial_guess(spec.guess, experiment.namespace) if spec.guess else None
    monotone_split = None
    if spec.sampler.method == "pseudo-marginal":
        monotone_split = split_monotone_part(equations, conditions.forms, derivative_symbols)

    used_names.update(equations.names, guess.names if guess else ())
    used_names.update(*(form.formula.names for form in conditions.forms))
    used_names.update(*(integral.form.formula.names | integral.region.names for integral in integral_terms))
    system = PdeSystem(
        fields=derivative_symbols.fields,
        declared_field_count=len(spec.fields),
        domain=domain,
        equations=equations.forms,
        unexpanded_equations=equations.unexpanded,
        materials=equations.materials,
        interface_forms=equations.interface_forms,
        point_sources=tuple(equations.point_sources),
        conditions=conditions,
        priors={name: prior for name, prior in priors.items() if name in used_names},
        functions={name: prior for name, prior in functions.items() if name in used_names},
        initial_guess=guess,
        monotone_split=monotone_split,
        scalars=derivative_symbols.scalars,
        integral_terms=integral_terms,
    )
    source_variables = equations.source_variables
    _validate_uniqueness(system, source_variables)
    return system, source_variables


def _build_transient_system(
    experiment: ParsedExperiment,
    domain: SpaceTimeDomain,
    localised: LocalisedEquations,
    priors: Mapping[str, AbstractPrior],
    functions: Mapping[str, GaussianField],
) -> PdeSystem:
    """Return the space-time system, which contains its spatial system."""
    spatial_equations = SpatialEquations(experiment.namespace, domain, localised)
    validate_table_ranges(spatial_equations.initial_expressions, domain, is_interior=True)
    system, source_variables = _build_spatial_system(experiment, spatial_equations, priors, functions)
    source_strengths = [source.strength for source in system.point_sources]
    time = spatial_equations.build_time_dependence(
        [*system.forms, *system.interface_forms], source_strengths, [*priors, *functions]
    )
    _validate_point_conditions(system, time)
    if time.initial_values is None:
        validate_tables_before_start(_list_expressions(experiment, localised), time.steady_state_time)
        _validate_steady_start_uniqueness(system, time, source_variables)
    symbols = localised.derivative_symbols
    equations = tuple(build_equation_form(residual, symbols, on_boundary=False) for residual in localised.equations)
    guess = system.initial_guess and spatial_equations.rewrite_guess(system.initial_guess)
    spatial_system = replace(system, time=time, initial_guess=guess)
    _validate_open_boundaries(spatial_system, time)
    return replace(
        spatial_system,
        fields=symbols.fields,
        scalars=symbols.scalars,
        domain=domain,
        equations=equations,
        spatial_system=spatial_system,
    )


def _validate_equation_count(spec: ProblemSpec) -> None:
    required_count = len(spec.fields) + len(spec.scalars)
    if required_count != len(spec.equations):
        unknowns = "each field and then each scalar" if spec.scalars else "each field"
        raise InputError(f"equations: one is needed for {unknowns}, so {required_count}, not {len(spec.equations)}")


def _validate_uniqueness(system: PdeSystem, source_variables: Collection[int]) -> None:
    terms = [term for form in system.forms for term in form.terms]
    name = _find_unconstrained_variable(system.variables, terms, source_variables)
    if name is None:
        return
    if name in system.scalars:
        raise InputError(f"scalars: {name} appears in no equation or condition; use it or remove it")
    raise InputError(
        f"conditions: the solution is not unique, since any constant can be added to {name}; "
        f"fix the value of {name} on part of the boundary (a Dirichlet condition) or at a single point"
    )


def _validate_point_conditions(system: PdeSystem, time: TimeDependence) -> None:
    """The initial condition leaves no constant free in a field that has a time derivative."""
    evolving_fields = {term.field for form in system.equations for term in time.dae_forms[form].rates}
    for condition in system.conditions.at_points:
        for form in condition.forms:
            if form.terms[0].field in evolving_fields or time.dae_forms[form].rates:
                raise InputError(
                    f'conditions."{condition.selector}": a condition at a single point only fixes a free constant, '
                    "such as that of a pressure, and a field with a time derivative has none; use a small hole"
                )


def _validate_open_boundaries(system: PdeSystem, time: TimeDependence) -> None:
    """At each instant the pressure solves a Poisson equation, which needs a condition on the whole boundary."""
    flow = find_incompressible_flow(system.equations, time.derivative_symbols)
    if flow is None or not system.has_index_two_field:
        return
    samples = system.conditions.boundary_samples
    indices = system.conditions.find_condition_indices(samples)
    for index, condition in enumerate(system.conditions.on_boundary):
        if flow.is_flow_rate_free(condition.forms, samples[indices == index]):
            name = system.fields[flow.pressure]
            raise InputError(
                f'conditions."{condition.selector}": this fixes neither the normal velocity nor the pressure; '
                f'for an outflow, add "{name} = 0" to it, and do not fix {name} at a single point'
            )


def _validate_steady_start_uniqueness(
    system: PdeSystem, time: TimeDependence, source_variables: Collection[int]
) -> None:
    terms = [term for form in system.forms for term in time.dae_forms[form].terms]
    name = _find_unconstrained_variable(system.variables, terms, {*source_variables, *time.integrated_scalars})
    if name is not None:
        raise InputError(
            f'conditions: a "{STEADY}" start is not unique, since any constant can be added to {name}; '
            "give the initial values"
        )


def _find_unconstrained_variable(
    variables: Sequence[str], terms: Iterable[Term], exempt_indices: Collection[int]
) -> str | None:
    """Return the first of `variables` that is not exempt and is among `terms` only as a derivative, if at all."""
    constrained_indices = {term.field for term in terms if not any(term.orders)}.union(exempt_indices)
    return next((name for index, name in enumerate(variables) if index not in constrained_indices), None)
