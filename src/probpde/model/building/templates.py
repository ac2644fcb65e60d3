"""Problems with specimens: groups of rows whose own parameters or constants stand in the equations."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from probpde.errors import InputError, create_unsupported_error, format_names, truncate_text
from probpde.model.building.build_problem import build_problem
from probpde.model.building.input_readers import (
    InputReader,
    Recording,
    RecordingReader,
    get_column_symbol,
    get_data_key,
)
from probpde.model.building.solver_inputs import find_solver_inputs
from probpde.model.observations.row_selection import Selection
from probpde.model.problem import InverseProblem
from probpde.model.schema import MAX_PARAMETER_COUNT, CovariateSpec, ExperimentSpec, ParameterSpec, ProblemSpec
from probpde.model.specimens import Specimens
from probpde.numerics.arrays import Floats, Indices

# A name that is neither part of a number nor called.
_VARIABLE = re.compile(r"(?<![\w.])[^\W\d]\w*\b(?!\s*\()")
# Until the covariates have been read. It is valid wherever a positive constant is.
_PLACEHOLDER_PRIOR = "Uniform(1, 2)"
# Relative to a covariate that has a single value: the width of its prior.
_MIN_COVARIATE_SPAN = 1e-3


def build_grouped_problem(spec: ProblemSpec, files: InputReader) -> tuple[InverseProblem, Recording]:
    """Return the problem, which is a template if it has specimens, and the inputs that were read."""
    recording = Recording()
    reader = RecordingReader(files, recording, [spec.by] if spec.by else [])
    column = _find_specimen_column(spec)
    try:
        if column is None:
            return build_problem(spec, reader), recording
        return build_template(spec, reader, column, []), recording
    except InputError:
        # Looking for columns opens the tables again, so only a problem that is invalid without them pays for it.
        covariate_names = _find_covariate_names(spec, reader)
        if not covariate_names and column is not None:
            raise
        column = column or _find_column_beyond_limit(spec, recording.selections.values())
        if not covariate_names and column is None:
            raise
    return build_template(spec, reader, column, covariate_names), recording


def build_template(
    spec: ProblemSpec, reader: RecordingReader, column: str | None, covariate_names: Sequence[str]
) -> InverseProblem:
    """Return the template whose specimens are the labels in `column`, or else the distinct values of the covariates."""
    label_columns = [*reader.label_columns, *([column] if column else [])]
    reader = replace(reader, label_columns=label_columns, number_columns=covariate_names)
    local_names = [name for name, parameter in spec.parameters.items() if column and parameter.per == column]
    for name in local_names:
        if "GaussianField" in spec.parameters[name].prior:
            raise InputError(
                f"parameters.{name}: an unknown function cannot be `per` a column; give each experiment its own"
            )
    _validate_parents(spec, local_names, covariate_names, column)
    placeholder_priors = dict.fromkeys(covariate_names, _PLACEHOLDER_PRIOR)
    problem = build_problem(_derive_template_spec(spec, local_names, placeholder_priors), reader)
    selections = [reader.recording.selections[get_data_key(index)] for index in range(len(spec.data))]
    labels, row_specimens = index_labels(
        [selection.labels[column] if column else _label_rows(selection, covariate_names) for selection in selections]
    )
    covariates = {name: _read_covariate(name, column, selections, labels, row_specimens) for name in covariate_names}
    if covariates and labels:
        spanning_priors = {name: _format_spanning_prior(values) for name, values in covariates.items()}
        problem = build_problem(_derive_template_spec(spec, local_names, spanning_priors), reader.recording)
    varying_names = {*local_names, *covariate_names}
    has_local_solution = not varying_names.isdisjoint(problem.solution_parameters)
    local_predictions = [
        name
        for name, prediction in problem.predictions.items()
        if prediction.names & varying_names or (has_local_solution and prediction.quantity.depends_on_solution)
    ]
    specimens = Specimens(
        column=column or "experiment",
        labels=labels,
        local_names=tuple(local_names),
        covariates=covariates,
        row_specimens=row_specimens,
        local_predictions=tuple(local_predictions),
        solver_inputs=find_solver_inputs(problem, covariate_names),
    )
    return replace(problem, spec=spec, specimens=specimens)


def index_labels(block_labels: Sequence[Sequence[str]]) -> tuple[tuple[str, ...], tuple[Indices, ...]]:
    """Return the distinct labels in order of appearance, and for each block the index of each row's label."""
    indices: dict[str, int] = {}
    row_indices = [np.array([indices.setdefault(label, len(indices)) for label in labels]) for labels in block_labels]
    return tuple(indices), tuple(row_indices)


def list_variables(formulas: Iterable[object]) -> set[str]:
    return {name for formula in formulas for name in _VARIABLE.findall(str(formula))}


def _list_sections(spec: ProblemSpec) -> list[ExperimentSpec]:
    return [spec, *spec.experiments.values()]


def list_equation_variables(spec: ProblemSpec) -> set[str]:
    """Return the names in the equations and conditions, and in the definitions that those use."""
    sections = _list_sections(spec)
    conditions = [formula for section in sections for item in section.conditions.values() for formula in item]
    names = list_variables([*spec.equations, *conditions])
    while True:
        definitions = [formula for section in sections for name, formula in section.define.items() if name in names]
        if not (new_names := list_variables(definitions) - names):
            return names
        names |= new_names


def _find_specimen_column(spec: ProblemSpec) -> str | None:
    """Return the column of the `per` parameters in the equations and conditions, if there are any."""
    names = list_equation_variables(spec)
    columns = {parameter.per for name, parameter in spec.parameters.items() if parameter.per and name in names}
    if len(columns) > 1:
        raise create_unsupported_error(
            f"parameters in the equations that are `per` different columns ({format_names(sorted(columns))}); "
            "add a column that labels each combination, and use it for all of them"
        )
    return next(iter(columns), None)


def _find_column_beyond_limit(spec: ProblemSpec, selections: Collection[Selection]) -> str | None:
    """Return the column with the most `per` parameters, if all the parameters are too many to be sampled jointly."""
    counts: dict[str, int] = {}
    for parameter in spec.parameters.values():
        if parameter.per:
            labels = {label for selection in selections for label in selection.labels.get(parameter.per, ())}
            counts[parameter.per] = counts.get(parameter.per, 0) + len(labels)
    shared_count = sum(not parameter.per for parameter in spec.parameters.values())
    if counts and shared_count + sum(counts.values()) > MAX_PARAMETER_COUNT:
        return max(counts, key=counts.__getitem__)
    return None


def _find_covariate_names(spec: ProblemSpec, reader: InputReader) -> list[str]:
    """Return the undeclared names, outside the data blocks, that are columns of the data."""
    declared_names = {*spec.fields, *spec.scalars, *spec.domain, *spec.holes, "pi"}
    formulas: list[object] = [prediction.observe for prediction in spec.predict.values()]
    for section in _list_sections(spec):
        declared_names.update(section.parameters, section.define, section.tables)
        formulas += section.define.values()
        formulas += [parameter.prior for parameter in section.parameters.values() if "=" not in parameter.prior]
    derivative = re.compile(f"({'|'.join(map(re.escape, [*spec.fields, *spec.scalars]))})_({'|'.join(spec.domain)})+")
    names = (list_equation_variables(spec) | list_variables(formulas)) - declared_names
    return [
        name
        for name in sorted(names)
        if not derivative.fullmatch(name)
        and any(reader.has_column(get_data_key(index), block, name) for index, block in enumerate(spec.data))
    ]


def _validate_parents(
    spec: ProblemSpec, local_names: Sequence[str], covariate_names: Sequence[str], column: str | None
) -> None:
    for section in _list_sections(spec):
        for name, parameter in section.parameters.items():
            parent_names = list_variables([parameter.prior]) & {*local_names, *covariate_names}
            if parent_names and name not in local_names and "=" not in parameter.prior:
                hint = f'it needs per = "{column}" too' if column else "it needs `per`, and a place in the equations"
                raise InputError(f"parameters.{name}: its prior uses {min(parent_names)}, which varies, so {hint}")


def _derive_template_spec(
    spec: ProblemSpec, local_names: Sequence[str], covariate_priors: Mapping[str, str]
) -> ProblemSpec:
    parameters = dict(spec.parameters)
    parameters |= {name: ParameterSpec(prior=parameters[name].prior) for name in local_names}
    parameters |= {name: CovariateSpec(prior=prior) for name, prior in covariate_priors.items()}
    return spec.model_copy(update={"parameters": parameters})


def _label_rows(selection: Selection, covariate_names: Sequence[str]) -> list[str]:
    """Return for each row a label such as `load=2.5`."""
    columns = [selection.numbers[get_column_symbol(name)].tolist() for name in covariate_names]
    return [
        ", ".join(f"{name}={value:.12g}" for name, value in zip(covariate_names, row, strict=True))
        for row in zip(*columns, strict=True)
    ]


def _read_covariate(
    name: str,
    column: str | None,
    selections: Sequence[Selection],
    labels: Sequence[str],
    row_specimens: Sequence[Indices],
) -> Floats:
    """Return the value of the column `name` for each specimen."""
    values = np.full(len(labels), np.nan)
    for selection, specimens in zip(selections, row_specimens, strict=True):
        numbers = selection.numbers[get_column_symbol(name)]
        indices, first_rows = np.unique(specimens, return_index=True)
        known_values = values[indices]
        is_unset = np.isnan(known_values)
        first_values = numbers[first_rows]
        values[indices] = np.where(is_unset, first_values, known_values)
        is_different = ~np.isclose(numbers, values[specimens], rtol=1e-10, atol=0)
        if is_different.any():
            row = int(is_different.argmax())
            raise InputError(
                f"{selection.locate_row(row)}: the column {name} stands in the model, so it must be constant for each "
                f"{column}, but {column} {truncate_text(labels[specimens[row]])} has {values[specimens[row]]:g} and "
                f"{numbers[row]:g}; for a quantity that varies with a coordinate, use [tables]"
            )
    return values


def _format_spanning_prior(values: Floats) -> str:
    lower = float(values.min())
    upper = max(float(values.max()), lower + _MIN_COVARIATE_SPAN * (abs(lower) or 1))
    return f"{'LogUniform' if lower > 0 else 'Uniform'}({lower!r}, {upper!r})"
