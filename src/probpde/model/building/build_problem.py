"""Construction of an `InverseProblem` from its specification, by parsing every formula and table."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache

from sympy import Expr

from probpde.errors import InputError, prefix_errors
from probpde.model.building.build_system import build_system
from probpde.model.building.experiments import (
    ParsedExperiment,
    apply_experiment_overrides,
    build_indicators,
    build_mixed_indicators,
    group_by_operator,
    merge_experiments,
    qualify_parameter_names,
)
from probpde.model.building.input_readers import InputReader, get_data_key
from probpde.model.building.parameters import DeclaredParameters, find_function_coordinates, validate_parameter_count
from probpde.model.building.table_ranges import validate_table_gaps
from probpde.model.formulas.expressions import TIME, DerivativeSymbols
from probpde.model.formulas.lookup_tables import LookupTable
from probpde.model.formulas.namespace import Namespace
from probpde.model.formulas.regions import NamedRegion
from probpde.model.formulas.table_noise import TableNoise
from probpde.model.geometry.domain import Domain, build_domain
from probpde.model.geometry.region_names import name_regions
from probpde.model.observations.data_blocks import DataBlock, read_data_block
from probpde.model.observations.gaps import TableRows
from probpde.model.observations.noise import add_noise_parameters, add_specified_correlations
from probpde.model.observations.observations import Observation, read_prediction
from probpde.model.observations.table_loading import read_lookup_table
from probpde.model.pde.initial_conditions import STEADY
from probpde.model.priors.distributions import AbstractPrior
from probpde.model.priors.gaussian_fields import GaussianField
from probpde.model.problem import Experiment, InverseProblem, find_experiment_index
from probpde.model.schema import LAYOUTS, CovariateSpec, PredictionSpec, ProblemSpec
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats


def build_problem(spec: ProblemSpec, files: InputReader) -> InverseProblem:
    """Build and validate the problem that `spec` describes, or raise `InputError` with the key at fault."""
    validate_parameter_count(len(spec.parameters))
    parsed_experiments, table_rows, parameters = _parse_experiments(spec, files)
    _validate_sampler_method(spec, parameters)
    data_blocks = _read_data_blocks(spec, parsed_experiments, parameters, files)
    data_blocks, priors = _add_noise_parameters(spec, data_blocks, parameters.expand_priors(data_blocks))
    predictions = _parse_predictions(spec, parsed_experiments, parameters, priors)
    observations = [*(block.observation for block in data_blocks), *predictions.values()]
    for index, experiment in enumerate(parsed_experiments):
        with _prefix_experiment_errors(experiment.name):
            validate_table_gaps(experiment, table_rows[index], _select_observations(observations, [index]))
    for experiment in parsed_experiments:
        with _prefix_experiment_errors(experiment.name):
            layout_points = _read_layout_points(spec, experiment.domain, files)
    systems, experiments = build_systems(parsed_experiments, observations, priors, parameters.functions)
    return InverseProblem(
        title=spec.title,
        equation_systems=systems,
        experiments=experiments,
        priors=priors,
        functions=parameters.functions,
        data_blocks=tuple(data_blocks),
        predictions=predictions,
        solver_settings=spec.solver,
        layout_points=layout_points,
        sampler_settings=spec.sampler,
        spec=spec,
    )


def build_systems(
    experiments: Sequence[ParsedExperiment],
    observations: Sequence[Observation],
    priors: Mapping[str, AbstractPrior],
    functions: Mapping[str, GaussianField],
) -> tuple[tuple[PdeSystem, ...], tuple[Experiment, ...]]:
    """Return a system for each group of `experiments` that share an operator, and the experiments that use them."""
    groups = group_by_operator(experiments)
    systems = []
    for indices in groups:
        group = [experiments[index] for index in indices]
        merged_experiment = merge_experiments(group)
        with _prefix_experiment_errors(merged_experiment.name):
            system = build_system(merged_experiment, priors=priors, functions=functions)
            _register_breakpoints(_select_observations(observations, indices), system, list(priors))
        systems.append(replace(system, mixed_indicators=build_mixed_indicators(group)))
    return tuple(systems), _build_experiments(experiments, groups)


def parse_experiment(name: str, spec: ProblemSpec, namespace: Namespace, domain: Domain) -> ParsedExperiment:
    equations = _parse_equations(spec, namespace)
    return ParsedExperiment(name, spec, namespace, domain, equations, _parse_conditions(spec, namespace))


def _prefix_experiment_errors(experiment_name: str) -> AbstractContextManager[None]:
    return prefix_errors(f"experiment {experiment_name}") if experiment_name else nullcontext()


def _parse_experiments(
    spec: ProblemSpec, files: InputReader
) -> tuple[list[ParsedExperiment], list[dict[str, TableRows]], DeclaredParameters]:
    """Return the experiments, the rows of each one's lookup tables, and the parameters of all of them."""
    experiments: list[ParsedExperiment] = []
    table_rows = []
    parameters = DeclaredParameters()
    read_shape = cache(files.read_shape)
    regions = name_regions(spec, read_shape)
    for name, experiment_spec in apply_experiment_overrides(spec).items():
        with _prefix_experiment_errors(name):
            shared_symbols = experiments[0].namespace.derivative_symbols if experiments else None
            reported_names = qualify_parameter_names(spec, name)
            namespace, rows = _build_namespace(name, experiment_spec, files, reported_names, shared_symbols, regions)
            domain = build_domain(experiment_spec, namespace, read_shape)
            experiment = parse_experiment(name, experiment_spec, namespace, domain)
            parameters.add_experiment(experiment)
        experiments.append(experiment)
        table_rows.append(rows)
    return experiments, table_rows, parameters


def _build_namespace(
    experiment_name: str,
    spec: ProblemSpec,
    files: InputReader,
    reported_names: Mapping[str, str],
    derivative_symbols: DerivativeSymbols | None,
    regions: Mapping[str, NamedRegion],
) -> tuple[Namespace, dict[str, TableRows]]:
    """Read the lookup tables of one experiment, and return its namespace and the rows of the tables.

    Tables may use constants, and definitions may call tables. So the tables are read in a namespace that has only
    the definitions that do not depend on one.
    """
    function_coordinates = find_function_coordinates(spec.parameters, list(spec.domain))
    tables: dict[str, LookupTable] = {}
    table_noise: dict[str, TableNoise] = {}

    def create_namespace(definitions: Mapping[str, str | float]) -> Namespace:
        return Namespace(
            spec.fields,
            list(spec.domain),
            list(spec.parameters),
            definitions,
            tables,
            table_noise=table_noise,
            functions=function_coordinates,
            renamed=reported_names,
            derivative_symbols=derivative_symbols,
            scalars=spec.scalars,
            regions=regions,
            covariates=[name for name, item in spec.parameters.items() if isinstance(item, CovariateSpec)],
        )

    table_dependents = _find_table_dependents(spec)
    namespace = create_namespace(
        {name: formula for name, formula in spec.define.items() if name not in table_dependents}
    )
    key_prefix = f"experiments.{experiment_name}." if experiment_name else ""
    table_rows = {}
    for name, table_spec in spec.tables.items():
        with prefix_errors(f"tables.{name}"):
            tables[name], noise, rows = read_lookup_table(
                f"{key_prefix}tables.{name}", name, table_spec, namespace, files.select_rows
            )
        if noise:
            table_noise[name] = noise
        if rows:
            table_rows[name] = rows
    if tables:
        namespace = create_namespace(spec.define)
    return namespace, table_rows


def _find_table_dependents(spec: ProblemSpec) -> set[str]:
    """Return the names of the tables, and of the definitions that use one directly or indirectly."""
    references = {name: set(re.findall(r"\w+", str(formula))) for name, formula in spec.define.items()}
    dependents = set(spec.tables)
    while True:
        new_dependents = {name for name, used_names in references.items() if used_names & dependents} - dependents
        if not new_dependents:
            return dependents
        dependents |= new_dependents


def _parse_equations(spec: ProblemSpec, namespace: Namespace) -> list[Expr]:
    residuals = []
    for number, formula in enumerate(spec.equations, start=1):
        with prefix_errors(f"equations[{number}]"):
            residuals.append(namespace.parse_equation(formula))
    return residuals


def _parse_conditions(spec: ProblemSpec, namespace: Namespace) -> dict[str, list[Expr | None]]:
    """Return the residuals by selector, with None for "steady"."""
    is_transient = TIME in spec.domain
    conditions = {}
    for selector, formulas in spec.conditions.items():
        with prefix_errors(f'conditions."{selector}"'):
            conditions[selector] = [
                None if is_transient and formula.strip() == STEADY else namespace.parse_equation(formula)
                for formula in formulas
            ]
    return conditions


def _validate_sampler_method(spec: ProblemSpec, parameters: DeclaredParameters) -> None:
    if spec.sampler.method == "pseudo-marginal" and (TIME in spec.domain or spec.experiments or parameters.functions):
        raise InputError(
            'sampler.method: "pseudo-marginal" is for steady problems, without experiments or unknown functions; '
            "leave `method` out"
        )


def _read_data_blocks(
    spec: ProblemSpec, experiments: Sequence[ParsedExperiment], parameters: DeclaredParameters, files: InputReader
) -> list[DataBlock]:
    experiment_names = [experiment.name for experiment in experiments]
    data_blocks = []
    for block_index, data_spec in enumerate(spec.data):
        key_path = get_data_key(block_index)
        with prefix_errors(f"{key_path}.experiment"):
            experiment_index = find_experiment_index(data_spec.experiment, experiment_names)
        experiment = experiments[experiment_index]
        with prefix_errors(key_path):
            block = read_data_block(
                key_path,
                data_spec,
                experiment.domain,
                experiment.namespace,
                files.select_rows,
                parameters.sensor_columns,
                files.read_matrix,
            )
            if (block.observation.point_formula.names | block.noise_names) & parameters.functions.keys():
                raise InputError("an unknown function can appear in `observe`, but not in `at` or `noise`")
            parameters.validate_derivative_orders(block.observation.quantity.form.expression)
        observation = replace(block.observation, experiment=experiment_index)
        data_blocks.append(replace(block, observation=observation, index=block_index))
    return data_blocks


def _add_noise_parameters(
    spec: ProblemSpec, data_blocks: list[DataBlock], priors: dict[str, AbstractPrior]
) -> tuple[list[DataBlock], dict[str, AbstractPrior]]:
    """Return `data_blocks` and `priors` with the noise levels and correlations that are to be estimated."""
    data_blocks, noise_priors = add_noise_parameters(data_blocks, priors)
    return add_specified_correlations(data_blocks, spec, priors | noise_priors)


def _parse_predictions(
    spec: ProblemSpec,
    experiments: Sequence[ParsedExperiment],
    parameters: DeclaredParameters,
    parameter_names: Collection[str],
) -> dict[str, Observation]:
    reserved_names = {*parameter_names, *parameters.functions, "chain", "draw"}
    predictions = {}
    for name, prediction_spec in spec.predict.items():
        with prefix_errors(f"predict.{name}"):
            if name in reserved_names or not name.isidentifier():
                raise InputError("a prediction needs a name of its own, made of letters, digits and _")
            prediction = _parse_prediction(prediction_spec, experiments)
            parameters.reject_per_sensor_parameters(prediction.names)
            parameters.validate_derivative_orders(prediction.quantity.form.expression)
        predictions[name] = prediction
    return predictions


def _parse_prediction(spec: PredictionSpec, experiments: Sequence[ParsedExperiment]) -> Observation:
    """A prediction need not name an experiment if it has the same value in all of them."""
    if spec.experiment is None:
        first, *others = (read_prediction(spec, experiment.domain, experiment.namespace) for experiment in experiments)
        formulas = [spec.observe, *spec.at.values()]
        expression_sets = [set(map(experiment.namespace.parse_scalar, formulas)) for experiment in experiments]
        has_same_expressions = all(expressions <= expression_sets[0] for expressions in expression_sets)
        if not others or (has_same_expressions and not first.quantity.depends_on_solution):
            return first
    with prefix_errors("experiment"):
        index = find_experiment_index(spec.experiment, [experiment.name for experiment in experiments])
    prediction = read_prediction(spec, experiments[index].domain, experiments[index].namespace)
    return replace(prediction, experiment=index)


def _select_observations(observations: Sequence[Observation], experiment_indices: Collection[int]) -> list[Observation]:
    return [observation for observation in observations if observation.experiment in experiment_indices]


def _read_layout_points(spec: ProblemSpec, domain: Domain, files: InputReader) -> Floats | None:
    """Return the collocation points that `solver.layout` gives, or None if it names a built-in layout."""
    layout = spec.solver.layout
    if isinstance(layout, str) and layout in LAYOUTS:
        return None
    with prefix_errors("solver.layout"):
        return files.read_points(layout, domain)


def _register_breakpoints(observations: Sequence[Observation], system: PdeSystem, parameter_names: list[str]) -> None:
    """Give each observed integral the breakpoints of its integrand and of the system's forcing."""
    for observation in observations:
        with prefix_errors(observation.text):
            observation.quantity.register_breakpoints(parameter_names, system.time)


def _build_experiments(
    parsed_experiments: Sequence[ParsedExperiment], groups: Sequence[Sequence[int]]
) -> tuple[Experiment, ...]:
    """Return the experiments in their declared order. `groups` lists the experiment indices of each system."""
    experiments = {}
    for system_index, indices in enumerate(groups):
        group = [parsed_experiments[index] for index in indices]
        for index, parsed in zip(indices, group, strict=True):
            indicators = build_indicators(group, parsed)
            experiments[index] = Experiment(parsed.name, system_index, indicators, parsed.spec, parsed.namespace)
    return tuple(experiments[index] for index in sorted(experiments))
