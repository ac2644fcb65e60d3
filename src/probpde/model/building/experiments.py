"""Experiments: their overrides of the shared problem, and the merging of those that share an operator."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import sympy
from sympy import Expr, Symbol

from probpde.errors import InputError
from probpde.model.formulas.expressions import TIME, DeferredDerivative, Step, get_normal_name
from probpde.model.formulas.namespace import Namespace
from probpde.model.geometry.domain import Domain
from probpde.model.schema import ProblemSpec
from probpde.numerics.arrays import Values

MAX_EXPERIMENT_COUNT = 200
_INVERSE_GOLDEN_RATIO = 0.6180339887


@dataclass(frozen=True)
class ParsedExperiment:
    """One experiment, parsed but not validated. A problem without experiments has one, with an empty name."""

    name: str
    spec: ProblemSpec
    namespace: Namespace
    domain: Domain
    equations: Sequence[Expr]
    conditions: Mapping[str, Sequence[Expr | None]]
    """The residuals by selector. None stands for "steady"."""

    @property
    def expressions(self) -> list[Expr]:
        """The residuals of the equations, then those of the conditions."""
        conditions = [residual for residuals in self.conditions.values() for residual in residuals]
        return [*self.equations, *(residual for residual in conditions if residual is not None)]


def apply_experiment_overrides(spec: ProblemSpec) -> dict[str, ProblemSpec]:
    """Return each experiment as a whole problem, by name.

    A name that an experiment declares replaces the shared one, in whichever section that is declared.
    """
    if len(spec.experiments) > MAX_EXPERIMENT_COUNT:
        raise InputError(f"experiments: there are {len(spec.experiments)} and the limit is {MAX_EXPERIMENT_COUNT}")
    shared_selectors = {_remove_whitespace(selector): selector for selector in spec.conditions}
    experiment_specs = {}
    for name, overrides in spec.experiments.items():
        if not name.strip():
            raise InputError("experiments: each needs a name")
        overridden_names = {*overrides.define, *overrides.tables, *overrides.parameters}
        sections = {}
        for section in ("define", "tables", "parameters"):
            inherited = {key: value for key, value in getattr(spec, section).items() if key not in overridden_names}
            sections[section] = inherited | getattr(overrides, section)
        conditions = dict(spec.conditions)
        for selector, formulas in overrides.conditions.items():
            conditions[shared_selectors.get(_remove_whitespace(selector), selector)] = formulas
        experiment_specs[name] = spec.model_copy(update={**sections, "conditions": conditions})
    return experiment_specs or {"": spec}


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def qualify_parameter_names(spec: ProblemSpec, experiment_name: str) -> dict[str, str]:
    """Return the reported name `k[experiment_name]` for each parameter `k` of the experiment that is not unique."""
    if not experiment_name:
        return {}
    sections = [spec.parameters, *(experiment.parameters for experiment in spec.experiments.values())]
    return {
        name: f"{name}[{experiment_name}]"
        for name in spec.experiments[experiment_name].parameters
        if sum(name in section for section in sections) > 1
    }


def group_by_operator(experiments: Sequence[ParsedExperiment]) -> list[list[int]]:
    """Return the indices of `experiments` in groups that differ only in their right-hand sides.

    The members of a group can share their nodes and their factorisations.
    """
    if len(experiments) == 1:
        return [[0]]
    groups: dict[Hashable, list[int]] = {}
    for index, experiment in enumerate(experiments):
        key = _compute_operator_key(experiment)
        groups.setdefault(index if key is None else key, []).append(index)
    return list(groups.values())


def merge_experiments(group: Sequence[ParsedExperiment]) -> ParsedExperiment:
    """Return the first of `group`, plus each other's change of right-hand side times its indicator."""
    first = group[0]
    if len(group) == 1:
        return first

    def merge_residuals(residuals: Sequence[Expr]) -> Expr:
        """`residuals` has the version of one equation in each experiment."""
        sources = list(map(_extract_source, residuals, group, strict=True))
        changes = [
            Symbol(_format_indicator_name(experiment)) * (source - sources[0])
            for experiment, source in zip(group, sources, strict=True)
        ]
        return residuals[0] + sum(changes)

    def merge_lists(residual_lists: Sequence[Sequence[Expr]]) -> list[Expr]:
        return [merge_residuals(residuals) for residuals in zip(*residual_lists, strict=True)]

    equations = merge_lists([experiment.equations for experiment in group])
    conditions = {
        selector: merge_lists([experiment.conditions[selector] for experiment in group])
        for selector in first.conditions
    }
    return replace(first, equations=equations, conditions=conditions)


def build_indicators(group: Sequence[ParsedExperiment], selected: ParsedExperiment) -> Values:
    """Return the inputs for which the merged `group` is the experiment `selected`. The first has no indicator."""
    return {_format_indicator_name(experiment): float(experiment is selected) for experiment in group[1:]}


def build_mixed_indicators(group: Sequence[ParsedExperiment]) -> Values:
    """Return indicators that mix all the right-hand sides of `group`, unequally so that opposite ones do not cancel."""
    return {
        _format_indicator_name(experiment): (0.3 + number * _INVERSE_GOLDEN_RATIO % 1) / len(group)
        for number, experiment in enumerate(group[1:], start=2)
    }


def _format_indicator_name(experiment: ParsedExperiment) -> str:
    """Return the name of the input that is 1 while `experiment` is solved, and 0 for the others of its group."""
    return f"(experiment {experiment.name})"


def _compute_operator_key(experiment: ParsedExperiment) -> Hashable | None:
    """Return a key that is equal for steady linear problems with the same left-hand sides; None for other problems."""
    namespace = experiment.namespace
    domain = experiment.domain
    if TIME in domain.coordinates:
        return None
    operator_rows = []
    for expression in experiment.expressions:
        expanded = namespace.derivative_symbols.expand_derivatives(expression)
        for part in (expanded, *namespace.derivative_symbols.list_nonlocal_operands(expanded)):
            unknowns = _list_unknowns(part, experiment)
            coefficients = {unknown: part.diff(unknown) for unknown in unknowns}
            is_nonlinear = sympy.Tuple(*coefficients.values(), *part.atoms(Step)).has(*unknowns)
            if is_nonlinear:
                return None
            operator_rows.append((frozenset(coefficients.items()), frozenset(expression.atoms(DeferredDerivative))))
    boundary_parts = []
    for selector, residuals in experiment.conditions.items():
        is_named = selector == "boundary" or domain.find_surface_indices(selector)
        predicate = None if is_named else namespace.parse_predicate(selector)
        boundary_parts.append((selector, len(residuals), predicate))
    # A shape may depend on constants that an experiment overrides, so its samples are compared.
    shape_samples = domain.sample_shapes(50).points.tobytes() if domain.shapes else None
    guesses = tuple(map(namespace.parse_scalar, experiment.spec.guess.values()))
    return tuple(operator_rows), tuple(boundary_parts), tuple(domain.ranges.items()), shape_samples, guesses


def _extract_source(residual: Expr, experiment: ParsedExperiment) -> Expr:
    """Return the linear `residual` with every unknown and every deferred derivative set to zero."""
    without_fluxes = residual.replace(DeferredDerivative, lambda *_: sympy.S.Zero)
    return without_fluxes.xreplace(dict.fromkeys(_list_unknowns(without_fluxes, experiment), sympy.S.Zero))


def _list_unknowns(expression: Expr, experiment: ParsedExperiment) -> list[Symbol]:
    """Return the symbols in `expression` that depend on the solution."""
    coordinates = experiment.domain.coordinates
    input_names = {*coordinates, *map(get_normal_name, coordinates), *experiment.namespace.parameters}
    return [symbol for symbol in expression.free_symbols if symbol.name not in input_names]
