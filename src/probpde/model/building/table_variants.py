"""Copies of a problem whose noisy lookup tables have other values, or have perturbations with unknown amplitudes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from sympy import Symbol

from probpde.model.building.build_problem import build_systems, parse_experiment
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.namespace import Namespace
from probpde.model.observations.column_names import ColumnResolver
from probpde.model.observations.observations import Observation
from probpde.model.observations.quantities import Quantity
from probpde.model.priors.distributions import AbstractPrior, Normal
from probpde.model.problem import InverseProblem
from probpde.model.schema import DataSpec, PredictionSpec
from probpde.numerics.arrays import Floats

type TableOffsets = Mapping[bytes, Floats]
"""A change of each row's value, for some tables by their `TableNoise.key`."""


def get_amplitude_name(index: int) -> str:
    return f"(table amplitude {index})"


def add_table_perturbations(problem: InverseProblem, perturbations: Sequence[TableOffsets]) -> InverseProblem:
    """Return `problem` with each perturbation added to its tables, times a parameter from `get_amplitude_name`."""
    names = [get_amplitude_name(index) for index in range(len(perturbations))]

    def perturb_namespace(namespace: Namespace) -> Namespace:
        terms = {
            name: [
                (Symbol(amplitude), noise.interpolate_rows(offsets[noise.key]))
                for amplitude, offsets in zip(names, perturbations, strict=True)
                if noise.key in offsets
            ]
            for name, noise in namespace.table_noise.items()
        }
        return namespace.with_tables({}, terms, names)

    return _rebuild_problem(problem, perturb_namespace, dict.fromkeys(names, Normal(0, 1)))


def add_table_noise(problem: InverseProblem, generator: np.random.Generator) -> InverseProblem:
    """Return `problem` with a draw of each table's noise added to its values."""
    tables = {
        noise.key: noise.interpolate_rows(generator.normal(noise.values, noise.sd)) for noise in problem.noisy_tables
    }

    def replace_tables(namespace: Namespace) -> Namespace:
        return namespace.with_tables({name: tables[noise.key] for name, noise in namespace.table_noise.items()}, {}, [])

    return _rebuild_problem(problem, replace_tables, {})


def _rebuild_problem(
    problem: InverseProblem, change_namespace: Callable[[Namespace], Namespace], new_priors: Mapping[str, AbstractPrior]
) -> InverseProblem:
    """Parse the equations, conditions and observations again. The outputs keep their order."""
    priors = {**problem.priors, **new_priors}
    experiments = [
        parse_experiment(item.name, item.spec, change_namespace(item.namespace), problem.get_system(index).domain)
        for index, item in enumerate(problem.experiments)
    ]

    def rebuild_observation(observation: Observation, spec: DataSpec | PredictionSpec) -> Observation:
        index = observation.experiment
        return _parse_observation(observation, spec, problem, experiments[index].namespace)

    # The candidate sensors of a design have no rows in a file, and no keys to parse.
    blocks = tuple(
        replace(block, observation=rebuild_observation(block.observation, problem.spec.data[block.index]))
        if block.row_locations
        else block
        for block in problem.data_blocks
    )
    predictions = {
        name: rebuild_observation(prediction, problem.spec.predict[name])
        if prediction.quantity.needs_solver
        else prediction
        for name, prediction in problem.predictions.items()
    }
    observations = [*(block.observation for block in blocks), *predictions.values()]
    systems, built_experiments = build_systems(experiments, observations, priors, problem.functions)
    return replace(
        problem,
        equation_systems=systems,
        experiments=built_experiments,
        priors=priors,
        data_blocks=blocks,
        predictions=predictions,
        table_error=None,
    )


def _parse_observation(
    observation: Observation, spec: DataSpec | PredictionSpec, problem: InverseProblem, namespace: Namespace
) -> Observation:
    """Parse the formulas of `observation` in `namespace`. The change of a block's `value` is moved to `observe`."""
    resolver = ColumnResolver(namespace)
    expression = namespace.parse_observed(observation.text, resolver.resolve_observed_name)
    if isinstance(spec, DataSpec) and spec.value is not None:
        original = problem.experiments[observation.experiment].namespace
        original_value = original.parse_scalar(spec.value, ColumnResolver(original).resolve_row_name)
        expression -= namespace.parse_scalar(spec.value, resolver.resolve_row_name) - original_value
    domain = problem.get_system(observation.experiment).domain
    coordinates = [
        namespace.parse_scalar(spec.at[name], resolver.resolve_row_name) if name in spec.at else coordinate
        for name, coordinate in zip(domain.coordinates, observation.point_formula.expressions, strict=True)
    ]
    quantity = Quantity(expression, namespace.derivative_symbols, domain)
    return replace(observation, quantity=quantity, point_formula=Formula(*coordinates))
