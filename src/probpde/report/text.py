"""The tables and sentences that describe a result, for the terminal and for `report.html` alike."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from probpde.io.outputs.manifest import Summary
from probpde.io.outputs.specimen_summary import get_shared_estimates
from probpde.io.outputs.summary import get_quantities
from probpde.numerics.formatting import format_to_precision, format_with_sd
from probpde.report import error_text
from probpde.report.specimen_text import describe_specimens
from probpde.solvers.protocols import format_resolution

_LINE_WIDTH = 100
_ESTIMATES_HEADING = "Estimates"
_MOMENT_HEADERS = ("mean", "sd", "2.5%", "97.5%")
_ACCURACY_HEADERS = ("effective draws", "solver share")


class ReportTable(NamedTuple):
    heading: str
    rows: list[list[str]]
    """The header row comes first."""
    note: str
    """Shown in HTML only."""


def format_posterior(summary: Summary) -> str:
    paragraphs = []
    for table in build_posterior_tables(summary):
        heading = "" if table.heading == _ESTIMATES_HEADING else f"{table.heading}\n"
        paragraphs.append(heading + format_columns(table.rows))
    paragraphs += [wrap_text(error_text.format_error_line(summary)), format_branches(summary)]
    if evidence := format_evidence(summary):
        paragraphs.append(f"Log evidence: {evidence}")
    return format_result(summary, paragraphs, format_status(summary))


def format_solution(summary: Summary) -> str:
    values = ", ".join(f"{name} = {value:g}" for name, value in summary["values"].items())
    tables = [format_columns(table.rows) for table in build_solution_tables(summary)]
    return format_result(summary, [values, *tables, format_branches(summary)], format_status(summary))


def format_result(summary: Summary, paragraphs: Iterable[str], status: str) -> str:
    """Join the title, the non-empty `paragraphs`, the warnings and the `status` line."""
    warnings = [wrap_text(f"warning ({warning['code']}): {warning['message']}") for warning in summary["warnings"]]
    return "\n\n".join(filter(None, [summary["title"], *paragraphs, *warnings, status]))


def wrap_text(paragraph: str) -> str:
    return textwrap.fill(paragraph, _LINE_WIDTH)


def format_columns(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for label, *cells in rows:
        aligned_cells = map(str.rjust, cells, widths[1:], strict=True)
        lines.append("  ".join([label.ljust(widths[0]), *aligned_cells]))
    return "\n".join(lines)


def format_status(summary: Summary) -> str:
    """Return the sentence that says whether a posterior or a solution is verified."""
    solver = summary["solver"]
    details = f"{solver['engine']} engine, {format_resolution(solver)}"
    if "sampler" in summary:
        details += f", {solver['solves']:,} solves"
    else:
        details += f", relative sd {solver['relative_sd']:.1e}"
    return prefix_verification(summary, details)


def prefix_verification(summary: Summary, details: str) -> str:
    if summary["verified"]:
        return f"Verified: {details}."
    return f"NOT VERIFIED, do not rely on this result: {details}."


def format_evidence(fit: Summary) -> str:
    """Return the log evidence with its Monte Carlo sd, or "" if there is none."""
    if fit.get("log_evidence") is None:
        return ""
    evidence = f"{fit['log_evidence']:.2f}"
    error = fit["log_evidence_error"]
    return evidence if error is None else f"{evidence} ± {max(error, 0.01):.2f}"


def format_branches(summary: Summary) -> str:
    """Return a table with the range of each field on each branch, or "" if there is only one branch."""
    branches = summary["branches"]
    if len(branches) == 1:
        return ""
    rows = [["branch", "probability", *(f"{name}: min, mean, max" for name in branches[0]["ranges"])]]
    for index, branch in enumerate(branches):
        ranges = map(_format_range, branch["ranges"].values())
        rows.append([str(index), f"{branch['probability']:.3f}", *ranges])
    if "sampler" not in summary:
        # Without measurements, all branches are equally probable.
        for row in rows:
            del row[1]
    return format_columns(rows)


def _format_range(numbers: Sequence[float]) -> str:
    """Round to four significant digits of the range, so that rounding error does not show as 1e-17."""
    scale = max(numbers) - min(numbers)
    if not scale > 1e-13 * abs(numbers[0]):
        scale = abs(numbers[0]) or 1
    decimals = 3 - math.floor(math.log10(scale))
    # Adding zero turns -0.0 into 0.0.
    return ", ".join(f"{round(number, decimals) + 0:.10g}" for number in numbers)


def build_solution_tables(summary: Summary) -> list[ReportTable]:
    """Return the table of scalars, if any. With several branches, they are in the table of branches instead."""
    scalars = summary.get("scalars")
    if len(summary["branches"]) > 1 or not scalars:
        return []
    rows = [["", "mean", "sd"]]
    for name, scalar in scalars.items():
        label = f"{name} at t = {scalar['t']:g}" if "t" in scalar else name
        rows.append([label, format_to_precision(scalar["mean"], scalar["sd"], 2), f"{scalar['sd']:.2g}"])
    return [ReportTable("Scalars", rows, "The sd is the solver's error.")]


def build_posterior_tables(summary: Summary) -> list[ReportTable]:
    """Return the tables that apply to this posterior. Each helper yields one table or none."""
    return [
        *_tabulate_estimates(summary),
        *_tabulate_specimens(summary),
        *_tabulate_functions(summary),
        *_tabulate_combinations(summary),
        *_tabulate_noise_models(summary),
        *_tabulate_group_estimates(summary),
        *_tabulate_data_blocks(summary),
    ]


def build_error_tables(summary: Summary) -> list[ReportTable]:
    """Return the report's section on the error model, for which the terminal has one line."""
    tables = [
        ReportTable(
            "Error model",
            error_text.build_component_rows(summary),
            "These add to independent Gaussian noise. A size is its posterior median, and the estimates are averaged "
            "over its uncertainty. A parameter that differs is estimated as the mean over all possible locations.",
        ),
        ReportTable(
            "Down-weighted measurements",
            error_text.build_outlier_rows(summary),
            "Each has its noise sd multiplied by the size of its residual.",
        ),
        ReportTable(
            "Variance by source",
            error_text.build_budget_rows(summary),
            "Fractions of each posterior variance, in the model linearised at the best fit. “Sensors” stands for "
            "drift, offsets and parameters that differ, which more measurements with the same sensors hardly reduce.",
        ),
    ]
    return [table for table in tables if table.rows]


def _tabulate_estimates(summary: Summary) -> Iterator[ReportTable]:
    rows = [
        [name, *_format_moments(estimate), *_format_accuracy(estimate)]
        for name, estimate in get_shared_estimates(summary).items()
    ]
    if rows:
        note = (
            "The 2.5% and 97.5% quantiles bound the 95% credible interval. The solver share is the fraction of the "
            "posterior variance that is due to the solver's error. “Verified” refers to the numerics, and rules out "
            "only a gross misfit of the measurements."
        )
        yield ReportTable(_ESTIMATES_HEADING, [["", *_MOMENT_HEADERS, *_ACCURACY_HEADERS], *rows], note)


def _tabulate_specimens(summary: Summary) -> Iterator[ReportTable]:
    if table := describe_specimens(summary):
        yield ReportTable(*table)


def _tabulate_functions(summary: Summary) -> Iterator[ReportTable]:
    rows = [
        [
            name,
            "{:.3g} to {:.3g}".format(*function["mean"]),
            "{:.3g} to {:.3g}".format(*function["sd"]),
            f"{function['prior_sd']:.3g}",
            f"{function['directions']:.1f}",
            *_format_accuracy(function),
        ]
        for name, function in summary.get("functions", {}).items()
    ]
    if rows:
        header = ["", "mean", "sd", "prior sd", "informed directions", *_ACCURACY_HEADERS]
        note = (
            "Ranges are over the domain. “Informed directions” is the effective number of degrees of freedom of the "
            "function that the measurements determine."
        )
        yield ReportTable("Unknown functions", [header, *rows], note)


def _tabulate_combinations(summary: Summary) -> Iterator[ReportTable]:
    rows = [[formula, *_format_moments(estimate)] for formula, estimate in summary.get("combinations", {}).items()]
    if rows:
        note = "The measurements determine these combinations. The individual parameters depend on their priors."
        yield ReportTable("Identifiable combinations", [["", *_MOMENT_HEADERS], *rows], note)


def _tabulate_noise_models(summary: Summary) -> Iterator[ReportTable]:
    if "independent_fit" not in summary:
        return
    independent_fit = summary["independent_fit"]
    estimates = get_quantities(summary)
    rows = [["", "error model", "independent noise"]]
    for name, independent_estimate in get_shared_estimates(summary | independent_fit).items():
        rows.append([name, _format_estimate(estimates[name]), _format_estimate(independent_estimate)])
    evidences = [format_evidence(summary), format_evidence(independent_fit)]
    if all(evidences):
        rows.append(["log evidence", *evidences])
    note = "The estimates above are those of the first column. The second assumes independent Gaussian noise."
    yield ReportTable("With and without the error model", rows, note)


def _tabulate_group_estimates(summary: Summary) -> Iterator[ReportTable]:
    disagreement = summary.get("disagreement", {})
    sd_between_groups = disagreement.get("spread")
    if not sd_between_groups:
        return
    names = list(sd_between_groups)
    rows = [["", *names]]
    for group, estimates in disagreement["estimates"].items():
        cells = [
            format_with_sd(estimates[name]["value"], estimates[name]["sd"]) if name in estimates else "not identified"
            for name in names
        ]
        rows.append([group, *cells])
    rows.append(["sd between them", *(f"{sd:.2g}" for sd in sd_between_groups.values())])
    rows.append(["joint fit", *(_format_estimate(summary["parameters"][name]) for name in names)])
    note = "Each row is the best fit to its own measurements, with the same priors, noise and drift."
    yield ReportTable(f"The {disagreement['between']}, fitted separately", rows, note)


def _tabulate_data_blocks(summary: Summary) -> Iterator[ReportTable]:
    if not any(block["experiment"] for block in summary["data"]):
        return
    rows = [["", "experiment", "file", "observed", "measurements"]]
    for number, block in enumerate(summary["data"], start=1):
        cells = [str(block[key]) for key in ("experiment", "source", "observe", "readings")]
        rows.append([f"data[{number}]", *cells])
    yield ReportTable("Data", rows, "")


def _format_moments(estimate: Summary) -> list[str]:
    mean, lower, upper = (format_to_precision(estimate[key], estimate["sd"], 3) for key in ("mean", "q2.5", "q97.5"))
    return [mean, f"{estimate['sd']:.3g}", lower, upper]


def _format_accuracy(estimate: Summary) -> list[str]:
    return [f"{estimate['ess']}", f"{estimate['solver_share']:.1%}"]


def _format_estimate(estimate: Summary) -> str:
    return format_with_sd(estimate["mean"], estimate["sd"])
