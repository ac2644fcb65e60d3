"""A validated inverse problem: PDE systems, priors and measurements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from probpde.errors import InputError, format_names, suggest_name
from probpde.model.formulas.namespace import Namespace
from probpde.model.formulas.table_noise import TableNoise
from probpde.model.geometry.domain import Domain
from probpde.model.observations.data_blocks import DataBlock
from probpde.model.observations.error_structure import ErrorStructure
from probpde.model.observations.observations import Observation
from probpde.model.observations.table_error import TableError
from probpde.model.pde.time_dependence import TimeDependence
from probpde.model.priors.distributions import AbstractPrior
from probpde.model.priors.gaussian_fields import GaussianField
from probpde.model.schema import ProblemSpec, SamplerSpec, SolverSpec
from probpde.model.specimens import Specimens
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Values


@dataclass(frozen=True)
class Experiment:
    """One run of the model, with its own definitions, conditions, tables or parameters."""

    name: str
    """Empty if the problem declares no experiments."""
    system_index: int
    """The index of its system."""
    indicators: Values
    """The indicator inputs that select its right-hand sides, if other experiments share the system."""
    spec: ProblemSpec
    """The whole problem, with this experiment's overrides applied."""
    namespace: Namespace


@dataclass(frozen=True)
class InverseProblem:
    """What inference reads. Each value is stored once, so `dataclasses.replace` gives a consistent copy."""

    title: str
    equation_systems: tuple[PdeSystem, ...]
    """One for each group of experiments that share their left-hand sides. Solvers take `systems` instead."""
    experiments: tuple[Experiment, ...]
    priors: Mapping[str, AbstractPrior]
    """The declared parameters, then any noise parameters that are to be estimated."""
    functions: Mapping[str, GaussianField]
    """The unknown functions. Among the values, each is a `Realisation`, or a number if it is constant."""
    data_blocks: tuple[DataBlock, ...]
    predictions: Mapping[str, Observation]
    solver_settings: SolverSpec
    layout_points: Floats | None
    sampler_settings: SamplerSpec
    spec: ProblemSpec
    """As the user wrote it, for display."""
    table_error: TableError | None = None
    """The effect of `noisy_tables` on this problem's outputs, once inference has computed it."""
    specimens: Specimens | None = None
    """If given, this problem is their template, which only `inference/specimens/` can fit as it is."""
    error_structure: ErrorStructure | None = None
    """The errors that were selected from the residuals. Its indices count the measurements of `data_blocks`."""

    @cached_property
    def systems(self) -> tuple[PdeSystem, ...]:
        """The `equation_systems`, each with the solver settings and the observations of its own experiments."""
        systems = []
        for index, system in enumerate(self.equation_systems):
            observations = tuple(
                observation
                for observation in self.observations
                if self.experiments[observation.experiment].system_index == index
            )
            systems.append(system.with_options(self.solver_settings, self.layout_points, observations))
        return tuple(systems)

    def get_system(self, experiment_index: int) -> PdeSystem:
        return self.systems[self.experiments[experiment_index].system_index]

    def select_experiment(self, name: str | None) -> InverseProblem:
        """Return the problem with only the experiment `name`, its measurements and its predictions."""
        index = find_experiment_index(name, [experiment.name for experiment in self.experiments])
        experiment = self.experiments[index]
        data_blocks = tuple(
            replace(block, observation=replace(block.observation, experiment=0))
            for block in self.data_blocks
            if block.observation.experiment == index
        )
        predictions = {
            prediction_name: replace(prediction, experiment=0)
            for prediction_name, prediction in self.predictions.items()
            if prediction.experiment == index
        }
        return replace(
            self,
            title=": ".join(filter(None, [self.title, experiment.name])),
            equation_systems=(self.equation_systems[experiment.system_index],),
            experiments=(replace(experiment, system_index=0),),
            data_blocks=data_blocks,
            predictions=predictions,
            spec=experiment.spec,
            table_error=None,
            error_structure=None,
        )

    @property
    def domain(self) -> Domain:
        """The domain of the first experiment."""
        return self.equation_systems[0].domain

    @property
    def time(self) -> TimeDependence | None:
        """The time dependence of the first experiment."""
        return self.equation_systems[0].time

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(self.spec.fields)

    @property
    def declared_variables(self) -> tuple[str, ...]:
        """The fields and the scalars that the user declared."""
        return *self.spec.fields, *self.spec.scalars

    @property
    def observations(self) -> list[Observation]:
        return [*(block.observation for block in self.data_blocks), *self.predictions.values()]

    @property
    def noisy_tables(self) -> list[TableNoise]:
        """Each distinct table with noise."""
        tables = (noise for experiment in self.experiments for noise in experiment.namespace.table_noise.values())
        return list({noise.key: noise for noise in tables}.values())

    @property
    def censoring(self) -> Indices:
        """For each measurement: -1 if it is known only to be below its value, 1 if above, and else 0."""
        return np.concatenate(
            [
                np.zeros(len(block.values), dtype=int) if block.censoring is None else block.censoring
                for block in self.data_blocks
            ]
        )

    @property
    def reported_priors(self) -> dict[str, AbstractPrior]:
        """The `priors` by the names in a result, which a template has for each specimen and for no covariate."""
        if self.specimens is None:
            return dict(self.priors)
        return {key: prior for name, prior in self.priors.items() for key in self.specimens.expand_name(name)}

    @property
    def solution_parameters(self) -> tuple[str, ...]:
        """The parameters that the solution of any system depends on."""
        return tuple(name for name in self.priors if any(name in system.priors for system in self.equation_systems))

    @property
    def has_branches(self) -> bool:
        return any(system.has_branches for system in self.equation_systems)

    @property
    def has_fixed_points(self) -> bool:
        return self.systems[0].has_fixed_points

    def validate_values(self, values: Values, *, required_names: Sequence[str]) -> dict[str, float]:
        """Return `values` as floats. Raise `InputError` if one is undeclared, not finite, or required and missing."""
        declared_names = dict.fromkeys([*self.priors, *self.reported_priors, *self.functions])
        for name, value in values.items():
            if name not in declared_names:
                raise InputError(f"'{name}' is not a parameter; {suggest_name(name, declared_names)}")
            if isinstance(value, str | bool) or np.ndim(value) or not np.isfinite(value):
                raise InputError(f"the parameter {name} needs a finite number, not {value!r}")
        if missing := [name for name in required_names if name not in values]:
            raise InputError(
                f"a value is needed for {format_names(missing)} (on the command line, --set {missing[0]}=1)"
            )
        return {name: float(value) for name, value in values.items()}


def find_experiment_index(name: str | None, declared_names: Sequence[str]) -> int:
    """Return the index of the experiment `name`, which may be None if there is only one."""
    if list(declared_names) == [""] and name:
        raise InputError(f"there is no experiment '{name}'; declare it, as [experiments.{name}]")
    if name is None and len(declared_names) > 1:
        raise InputError(f"say which experiment is meant: one of {format_names(declared_names)}")
    if name is not None and name not in declared_names:
        raise InputError(f"there is no experiment '{name}'; {suggest_name(name, declared_names)}")
    return 0 if name is None else declared_names.index(name)
