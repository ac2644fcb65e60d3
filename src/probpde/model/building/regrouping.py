"""Other forms of a problem with groups of rows: one experiment for each group, a template, or one group alone."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from probpde.errors import InputError, create_unsupported_error
from probpde.model.building.build_problem import build_problem
from probpde.model.building.experiments import MAX_EXPERIMENT_COUNT
from probpde.model.building.input_readers import (
    Recording,
    RecordingReader,
    get_column_symbol,
    get_data_key,
    narrow_selection,
)
from probpde.model.building.templates import build_grouped_problem, build_template, index_labels
from probpde.model.observations.row_selection import Selection
from probpde.model.problem import InverseProblem
from probpde.model.schema import (
    MAX_PARAMETER_COUNT,
    DataSpec,
    ExperimentSpec,
    ParameterSpec,
    PredictionSpec,
    ProblemSpec,
)
from probpde.numerics.arrays import Indices

_EXPERIMENT_COLUMN = "experiment"


def split_rows(row_groups: Indices, group_count: int) -> list[Indices]:
    """Return the indices of the rows of each group, given the group of each row."""
    order = np.argsort(row_groups, kind="stable")
    return np.split(order, np.cumsum(np.bincount(row_groups, minlength=group_count))[:-1])


def describe_expansion_limit(template: InverseProblem) -> str | None:
    """Return why `expand_specimens` cannot be applied, or None if it can."""
    specimens = template.specimens
    assert specimens is not None
    parameter_count = len(template.reported_priors)
    if parameter_count > MAX_PARAMETER_COUNT:
        return f"more than {MAX_PARAMETER_COUNT} parameters; there are {parameter_count:,}"
    if len(specimens) > MAX_EXPERIMENT_COUNT:
        return f"more than {MAX_EXPERIMENT_COUNT} experiments; there are {len(specimens):,}"
    if template.spec.experiments and specimens.local_names:
        return f"both [experiments] and a parameter in the equations for each {specimens.column}"
    return None


def expand_specimens(problem: InverseProblem, recording: Recording, purpose: str) -> InverseProblem:
    """Return `problem` with an ordinary experiment for each specimen, or unchanged if it has no specimens.

    `purpose` names what needs this form, for the message if the problem is too large.
    """
    specimens = problem.specimens
    if specimens is None or not problem.data_blocks:
        return replace(problem, specimens=None)
    if limit := describe_expansion_limit(problem):
        raise create_unsupported_error(f"{purpose} with {limit}")
    spec = problem.spec
    local_parameters = {name: ParameterSpec(prior=spec.parameters[name].prior) for name in specimens.local_names}
    experiments: dict[str, ExperimentSpec] = {}
    selections: dict[str, Selection] = {}
    blocks: list[DataSpec] = []
    original_blocks = []
    predictions: dict[str, PredictionSpec] = {}
    prediction_names: dict[str, str] = {}
    for block, row_specimens in zip(problem.data_blocks, specimens.row_specimens, strict=True):
        block_spec = spec.data[block.index]
        parent_name = problem.experiments[block.observation.experiment].name
        parent = spec.experiments.get(parent_name, ExperimentSpec())
        for index, rows in enumerate(split_rows(row_specimens, len(specimens))):
            if not len(rows):
                continue
            name = ", ".join(filter(None, [parent_name, specimens.labels[index]]))
            constants = {covariate: float(values[index]) for covariate, values in specimens.covariates.items()}
            update = {"define": parent.define | constants, "parameters": parent.parameters | local_parameters}
            if name not in experiments:
                experiments[name] = parent.model_copy(update=update)
                selections |= _rename_tables(recording, parent_name, name)
                for key, prediction in problem.predictions.items():
                    is_local = key in specimens.local_predictions
                    if prediction.experiment == block.observation.experiment and (is_local or key not in predictions):
                        internal_key = f"{key}__{index}" if is_local else key
                        predictions[internal_key] = spec.predict[key].model_copy(update={"experiment": name})
                        prediction_names[internal_key] = f"{key}[{specimens.labels[index]}]" if is_local else key
            selections[get_data_key(len(blocks))] = narrow_selection(
                recording.selections[get_data_key(block.index)], rows
            )
            blocks.append(block_spec.model_copy(update={"experiment": name}))
            original_blocks.append(block)
    if any(experiment.parameters for experiment in spec.experiments.values()):
        raise create_unsupported_error(
            f"{purpose} with both a data column in the equations and experiments' parameters"
        )
    if missing_names := problem.predictions.keys() - {name.partition("[")[0] for name in prediction_names.values()}:
        raise InputError(
            f"predict.{min(missing_names)}: its experiment has no data to give the columns of the equations"
        )
    shared_parameters = {name: item for name, item in spec.parameters.items() if name not in local_parameters}
    update = {"parameters": shared_parameters, "experiments": experiments, "data": blocks, "predict": predictions}
    expanded = build_problem(spec.model_copy(update=update), recording.with_selections(selections))

    # The rest refers to the blocks and the predictions as the user wrote them.
    data_blocks = []
    for position, (block, original) in enumerate(zip(expanded.data_blocks, original_blocks, strict=True)):
        is_first = position == 0 or original_blocks[position - 1] is not original
        data_blocks.append(replace(block, index=original.index, left_out_count=original.left_out_count * is_first))
    written = {"data": spec.data, "predict": spec.predict}
    return replace(
        expanded,
        data_blocks=tuple(data_blocks),
        predictions={prediction_names[key]: item for key, item in expanded.predictions.items()},
        experiments=tuple(replace(item, spec=item.spec.model_copy(update=written)) for item in expanded.experiments),
        spec=expanded.spec.model_copy(update=written),
    )


def pool_experiments(problem: InverseProblem, recording: Recording) -> InverseProblem | None:
    """Return a template whose specimens are the experiments, or None unless they differ only as specimens do.

    That is, each declares the same parameters with the same priors, and the same constants with its own numbers.
    """
    spec = problem.spec
    if len(spec.experiments) < 2:
        return None
    first_name, first = next(iter(spec.experiments.items()))
    are_alike = all(
        (item.parameters, item.conditions, item.define.keys())
        == (first.parameters, first.conditions, first.define.keys())
        and not item.tables
        and all(isinstance(value, float) for value in item.define.values())
        for item in spec.experiments.values()
    )
    has_sensors = any(parameter.per for parameter in first.parameters.values())
    is_fully_observed = {block.experiment for block in spec.data} == spec.experiments.keys()
    if not (are_alike and first.parameters and is_fully_observed) or has_sensors:
        return None
    selections = _rename_tables(recording, first_name, "")
    for index, block in enumerate(spec.data):
        selection = recording.selections[get_data_key(index)]
        row_count = len(selection.rows)
        constants = spec.experiments[str(block.experiment)].define
        numbers = {get_column_symbol(name): np.full(row_count, value) for name, value in constants.items()}
        labels = {**selection.labels, _EXPERIMENT_COLUMN: [str(block.experiment)] * row_count}
        selections[get_data_key(index)] = replace(selection, numbers={**selection.numbers, **numbers}, labels=labels)
    shared = problem.experiments[0].spec
    local_parameters = {
        name: ParameterSpec(prior=parameter.prior, per=_EXPERIMENT_COLUMN)
        for name, parameter in first.parameters.items()
    }
    update = {
        "experiments": {},
        "define": {name: value for name, value in shared.define.items() if name not in first.define},
        "parameters": shared.parameters | local_parameters,
        "data": [block.model_copy(update={"experiment": None}) for block in spec.data],
        "predict": {name: item.model_copy(update={"experiment": None}) for name, item in spec.predict.items()},
    }
    pooled_spec = shared.model_copy(update=update)
    template = _try_template(pooled_spec, recording.with_selections(selections), _EXPERIMENT_COLUMN, list(first.define))
    if template is None or template.specimens is None:
        return None
    names = template.specimens.labels
    indices = {name: names.index(item.experiment or first_name) for name, item in spec.predict.items()}
    specimens = replace(template.specimens, prediction_specimens=indices, are_experiments=True)
    return replace(template, spec=spec, specimens=specimens)


def pool_sensors(problem: InverseProblem, recording: Recording, column: str) -> InverseProblem | None:
    """Return a template whose specimens are the labels in `column`, or None unless every data block has those."""
    if all(column in recording.selections[get_data_key(block.index)].labels for block in problem.data_blocks):
        return _try_template(problem.spec, recording, column, [])
    return None


def reject_groups(problem: InverseProblem, purpose: str) -> None:
    if problem.spec.by:
        raise InputError(f"by: this key is for `infer`; for {purpose}, remove it and select one group with `where`")


def list_group_rows(spec: ProblemSpec, recording: Recording) -> dict[str, list[Indices]]:
    """Return for each label in the column `spec.by` its rows in each data block."""
    selections = [recording.selections[get_data_key(index)] for index in range(len(spec.data))]
    labels, row_groups = index_labels([selection.labels[str(spec.by)] for selection in selections])
    block_rows = [split_rows(groups, len(labels)) for groups in row_groups]
    return {label: [rows[index] for rows in block_rows] for index, label in enumerate(labels)}


def build_group_problem(
    spec: ProblemSpec, recording: Recording, block_rows: Sequence[Indices]
) -> tuple[InverseProblem, Recording]:
    """Return the problem that has only `block_rows` of each data block, and its inputs."""
    indices = [index for index, rows in enumerate(block_rows) if len(rows)]
    selections = {
        get_data_key(position): narrow_selection(recording.selections[get_data_key(index)], block_rows[index])
        for position, index in enumerate(indices)
    }
    parameters = {
        name: ParameterSpec(prior=parameter.prior) if parameter.per == spec.by else parameter
        for name, parameter in spec.parameters.items()
    }
    update = {"by": None, "parameters": parameters, "data": [spec.data[index] for index in indices]}
    return build_grouped_problem(spec.model_copy(update=update), recording.with_selections(selections))


def _try_template(
    spec: ProblemSpec, recording: Recording, column: str, covariate_names: Sequence[str]
) -> InverseProblem | None:
    # A constant may stand where a parameter cannot, as in the domain.
    with contextlib.suppress(InputError):
        return build_template(spec, RecordingReader(recording, Recording()), column, covariate_names)
    return None


def _rename_tables(recording: Recording, old_experiment: str, new_experiment: str) -> dict[str, Selection]:
    """Return the lookup tables of one experiment under the key paths of another. An empty name stands for none."""
    old_prefix, new_prefix = (
        f"experiments.{name}.tables." if name else "tables." for name in (old_experiment, new_experiment)
    )
    return {
        new_prefix + key.removeprefix(old_prefix): selection
        for key, selection in recording.selections.items()
        if key.startswith(old_prefix)
    }
