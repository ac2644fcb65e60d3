"""A problem as it was interpreted, for `probpde check` and for `report.html`."""

import math
import textwrap
from collections.abc import Mapping

import numpy as np
import sympy

from probpde.errors import format_names, truncate_text
from probpde.model.formulas.expressions import Maximum, Step
from probpde.model.formulas.forms import Form
from probpde.model.formulas.lookup_tables import Lookup
from probpde.model.formulas.regions import OnFace, SolidLevelSet
from probpde.model.formulas.table_noise import TableNoise
from probpde.model.geometry.meshed_shapes import Face, MeshedShape, Solid
from probpde.model.observations.data_blocks import DataBlock
from probpde.model.observations.row_selection import TableReport
from probpde.model.problem import InverseProblem
from probpde.model.schema import ExperimentSpec

_MAX_EXPRESSION_LENGTH = 400


def format_problem(problem: InverseProblem, reports: Mapping[str, TableReport]) -> str:
    """Return the output of `probpde check`. `reports` are by the key path of each table."""
    sections = build_problem_sections(problem, expanded=True)
    if lines := _describe_regions(problem):
        sections["Regions"] = lines
    if reports:
        sections["Rows"] = _describe_tables(reports)
    parts = [heading + "\n" + textwrap.indent("\n".join(lines), "  ") for heading, lines in sections.items()]
    return "\n".join(filter(None, [problem.title, *parts]))


def build_problem_sections(problem: InverseProblem, *, expanded: bool) -> dict[str, list[str]]:
    """Return the lines of each non-empty section, by heading.

    `expanded` adds each equation with its definitions substituted and its derivatives evaluated.
    """
    spec = problem.spec
    # Each experiment would have its own expansion.
    expanded = expanded and not spec.experiments
    conditions_heading = "Boundary and initial conditions" if problem.time else "Boundary conditions"
    sections = {
        "Domain": [str(problem.domain)],
        "Equations": _describe_equations(problem, expanded=expanded),
        conditions_heading: _describe_conditions(problem, expanded=expanded and not problem.time),
        "Definitions": [f"{name} = {value}" for name, value in spec.define.items()],
        "Lookup tables": [
            f"{name}: {table.value} against {table.argument}, {table.between} between rows"
            for name, table in spec.tables.items()
        ],
        "Noise in lookup tables": [_describe_table_noise(noise) for noise in problem.noisy_tables],
        "Experiments": [f"{name}: {_describe_overrides(experiment)}" for name, experiment in spec.experiments.items()],
        "Initial guess": [f"{name} = {value}" for name, value in spec.guess.items()],
        "Priors": _describe_priors(problem),
        "Groups": _describe_groups(problem),
        "Measurements": [_describe_data_block(problem, block) for block in problem.data_blocks],
        "Predictions": _describe_predictions(problem),
    }
    return {heading: lines for heading, lines in sections.items() if lines}


def _describe_priors(problem: InverseProblem) -> list[str]:
    specimens = problem.specimens
    lines = []
    for name, prior in {**problem.functions, **problem.priors}.items():
        if specimens is None or name not in specimens.covariates:
            suffix = f", for each {specimens.column}" if specimens and specimens.is_local(name) else ""
            lines.append(f"{name} ~ {prior}{suffix}")
    return lines


def _describe_groups(problem: InverseProblem) -> list[str]:
    lines = [f"each {problem.spec.by} is fitted independently"] if problem.spec.by else []
    if specimens := problem.specimens:
        lines.append(f"{specimens.column}: {len(specimens):,} ({format_names(specimens.labels, 6)})")
        lines += [
            f"{name}: a data column, from {values.min():g} to {values.max():g}"
            for name, values in specimens.covariates.items()
        ]
    return lines


def _describe_equations(problem: InverseProblem, *, expanded: bool) -> list[str]:
    equations = problem.spec.equations
    # The fields' equations come first. Those of the scalars are never expanded.
    field_equations = [
        _append_expansion(equation, form) if expanded else equation
        for equation, form in zip(equations, problem.systems[0].equations, strict=False)
    ]
    return [*field_equations, *equations[len(problem.spec.fields) :]]


def _describe_conditions(problem: InverseProblem, *, expanded: bool) -> list[str]:
    parsed = problem.systems[0].conditions
    forms_by_selector = {condition.selector: condition.forms for condition in (*parsed.on_boundary, *parsed.at_points)}
    lines = []
    for selector, equations in problem.spec.conditions.items():
        for index, equation in enumerate(equations):
            description = _append_expansion(equation, forms_by_selector[selector][index]) if expanded else equation
            lines.append(f"on {selector}: {description}")
    return lines


def _append_expansion(equation: str, form: Form) -> str:
    qualifier = "away from the sources, " if "delta(" in equation else ""
    return f"{equation}\n    that is, {qualifier}{_format_expression(form.expression)} = 0"


def _describe_table_noise(noise: TableNoise) -> str:
    sd = f"{noise.sd.min():.3g} to {noise.sd.max():.3g}" if np.ptp(noise.sd) else f"{noise.sd[0]:.3g}"
    return f"{noise.name}: sd {sd}" + (", estimated from its rows" if noise.is_estimated else "")


def _describe_overrides(experiment: ExperimentSpec) -> str:
    overrides = [f"{name} = {value}" for name, value in experiment.define.items()]
    for selector, equations in experiment.conditions.items():
        overrides += [f"on {selector}: {equation}" for equation in equations]
    overrides += [f"its own {name}" for name in (*experiment.tables, *experiment.parameters)]
    return "; ".join(overrides) or "as above"


def _describe_data_block(problem: InverseProblem, block: DataBlock) -> str:
    spec = problem.spec.data[block.index]
    line = f"{len(block.values):,} of {block.observation.text} from {block.source}"
    if spec.experiment:
        line += f" (experiment {spec.experiment})"
    line += f", from {block.values.min():g} to {block.values.max():g}"
    if block.covariance is not None:
        line += "; noise from a full covariance"
    elif spec.noise is None:
        line += "; noise estimated"
    else:
        line += f"; noise {spec.noise}"
    if block.degrees_of_freedom:
        line += f", as the scale of {spec.distribution}"
    if block.correlation:
        line += f", correlated along {problem.domain.coordinates[block.correlation.axis]}"
    if block.censoring is not None:
        line += f"; {np.count_nonzero(block.censoring):,} censored"
    if block.left_out_count:
        line += f"; {block.left_out_count} left out as missing or duplicate"
    return line


def _describe_predictions(problem: InverseProblem) -> list[str]:
    lines = []
    for name, prediction in problem.spec.predict.items():
        location = "".join(f", at {coordinate} = {value}" for coordinate, value in prediction.at.items())
        lines.append(f"{name} = {prediction.observe}{location}")
    return lines


def _describe_regions(problem: InverseProblem) -> list[str]:
    domain = problem.domain.space
    lines = [
        f"lengths in the STEP file of {'the hole ' * shape.is_hole}{shape.name} are in {shape.shape.cad_model.unit}"
        for shape in domain.shapes
        if isinstance(shape.shape, MeshedShape) and shape.shape.cad_model
    ]
    for name, region in problem.experiments[0].namespace.regions.items():
        geometry: Solid | Face = region.geometry
        description = geometry.kind if name == geometry.label else f'{geometry.kind} "{truncate_text(geometry.label)}"'
        simplices = geometry.simplices
        if not len(simplices):
            lines.append(f"{name}: {description}, inside the shape, so it cannot be used")
            continue
        size = float(f"{simplices.compute_measures().sum():.4g}")
        measure = f"{('length', 'area', 'volume')[simplices.dimension - 1]} {size:.10g}"
        bounds = np.array(simplices.compute_bounds())
        # The bounds of a curved region are sampled, so only four digits of its extent are shown.
        decimal_count = 3 - math.floor(math.log10(np.ptp(bounds, axis=0).max()))
        ranges = [
            f"{coordinate} = {lower:.10g}" if lower == upper else f"{coordinate} from {lower:.10g} to {upper:.10g}"
            for coordinate, (lower, upper) in zip(domain.coordinates, bounds.T.round(decimal_count) + 0.0, strict=False)
        ]
        lines.append(f"{name}: {', '.join([description, measure, *ranges])}")
    return lines


def _describe_tables(reports: Mapping[str, TableReport]) -> list[str]:
    # Experiments that share a table usually read the same rows, so equal descriptions are listed once.
    keys_by_description: dict[str, list[str]] = {}
    for key, report in reports.items():
        description = _describe_rows(report, "t" if key.startswith("data[") else "argument")
        keys_by_description.setdefault(description, []).append(key)
    return [f"{format_names(keys, 4)}: {description}" for description, keys in keys_by_description.items()]


def _describe_rows(report: TableReport, time_name: str) -> str:
    excluded_counts = {**report.skipped_counts, **report.left_out_counts}
    used_count = report.row_count - sum(excluded_counts.values())
    lines = [f"{report.location}: {report.row_count:,} rows read, {used_count:,} used"]
    if excluded_counts:
        lines.append("left out: " + ", ".join(f"{count:,} {reason}" for reason, count in excluded_counts.items()))
    if report.times:
        labels = "first", "last", "median spacing"
        times = (f"{label} {time:.10g}" for label, time in zip(labels, report.times, strict=False))
        lines.append(f"{time_name}: {', '.join(times)}")
    return "\n    ".join(lines)


class _FormulaPrinter(sympy.StrPrinter):  # type: ignore[misc]
    """Prints numbers and functions as a problem file writes them."""

    def _print_Float(self, number: sympy.Float) -> str:
        return f"{float(number):.6g}"

    def _print_Function(self, call: sympy.Function) -> str:
        if isinstance(call, OnFace):
            return call.args[0].name
        if isinstance(call, Step) and isinstance(call.args[0], SolidLevelSet):
            return call.args[0].args[0].name
        if isinstance(call, Lookup):
            return f"{call.args[0].name}({self.doprint(call.args[1])})"
        name = "max" if isinstance(call, Maximum) else call.func.__name__.lower()
        return f"{name}({self.stringify(call.args, ', ')})"


def _format_expression(expression: sympy.Expr) -> str:
    formula = _FormulaPrinter().doprint(expression).replace("**", "^")
    return textwrap.shorten(formula, _MAX_EXPRESSION_LENGTH, placeholder=" ...")
