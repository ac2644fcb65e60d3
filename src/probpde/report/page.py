"""`report.html`: one file that needs no network and contains no script."""

import base64
import io
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from matplotlib.figure import Figure

from probpde.io.outputs.manifest import Summary
from probpde.model.problem import InverseProblem
from probpde.report import maps, markup, plots, solution_plots, text
from probpde.report.figures import apply_style, create_report_figure
from probpde.report.problem_text import build_problem_sections
from probpde.solvers.driver import BranchSolution

if TYPE_CHECKING:
    from probpde.inference.result import InferenceResult

_MAX_PLOTTED_EXPERIMENTS = 4


class ReportFigure(NamedTuple):
    heading: str
    axes: Any
    """The array of axes that a plotting function returned."""
    caption: str


def render_posterior_page(inference: InferenceResult, summary: Summary) -> str:
    figures = [*_plot_estimates(inference), _plot_measurements(inference), *_plot_experiments(inference)]
    tables = [*text.build_posterior_tables(summary), *text.build_error_tables(summary)]
    return render_page(inference.problem, summary, text.format_status(summary), tables, figures)


def _plot_estimates(inference: InferenceResult) -> Iterator[ReportFigure]:
    problem = inference.problem
    draws = inference.parameters | inference.predictions
    if draws:
        axes = plots.plot_posterior(create_report_figure, problem, draws)
        yield ReportFigure("Posterior", axes, "The posterior is blue and the prior orange.")
    if problem.functions:
        indicators = problem.experiments[inference.experiment_index].indicators
        mesh = inference.solver.export_mesh({**inference.medians, **indicators})
        axes = maps.plot_functions(create_report_figure, problem, inference.functions, inference.medians, mesh)
        yield ReportFigure("Unknown functions", axes, maps.CAPTION)


def _plot_measurements(inference: InferenceResult) -> ReportFigure:
    problem = inference.problem
    caption = (
        "The band on the left is the 95% credible interval of the model. "
        "If the model is correct, 95% of the residuals lie in the grey band"
    )
    if inference.error_model and inference.error_model.is_correlated:
        caption += (
            " once the drift, offsets and differences of the error model are subtracted, which they are not here."
        )
    elif any(block.correlation or block.covariance is not None for block in problem.data_blocks):
        caption += ". The noise is correlated, so they may be autocorrelated."
    else:
        caption += ", with no pattern."
    return ReportFigure("Fit", plots.plot_fit(create_report_figure, problem, inference), caption)


def _plot_experiments(inference: InferenceResult) -> Iterator[ReportFigure]:
    problem = inference.problem
    plotted_indices = sorted(inference.fields)[:_MAX_PLOTTED_EXPERIMENTS]
    omitted_count = len(inference.fields) - len(plotted_indices)
    for index in plotted_indices:
        experiment = problem.experiments[index]
        axes, markers = solution_plots.plot_solution(
            create_report_figure,
            problem.select_experiment(experiment.name),
            inference.fields[index],
            inference.solvers[experiment.system_index],
            inference.medians,
            inference.iterate_solutions(index),
        )
        caption = f"The sd includes the uncertainty of the parameters and the solver's error. {markers}"
        if index == plotted_indices[-1] and omitted_count == 1:
            caption += " One more experiment is not drawn."
        elif index == plotted_indices[-1] and omitted_count > 1:
            caption += f" The other {omitted_count} experiments are not drawn."
        heading = f"Solution of experiment {experiment.name}" if experiment.name else "Solution"
        yield ReportFigure(heading, axes, caption)


def render_solution_page(problem: InverseProblem, branch_solutions: Sequence[BranchSolution], summary: Summary) -> str:
    figures = []
    for index, solution in enumerate(branch_solutions):
        heading = f"Solution {index}" if len(branch_solutions) > 1 else "Solution"
        axes, markers = solution_plots.plot_solution(
            create_report_figure, problem, solution.field, solution.solver, summary["values"]
        )
        figures.append(ReportFigure(heading, axes, f"The sd is the solver's error. {markers}"))
    return render_page(problem, summary, text.format_status(summary), text.build_solution_tables(summary), figures)


def render_page(
    problem: InverseProblem,
    summary: Summary,
    status: str,
    tables: Sequence[text.ReportTable],
    figures: Sequence[ReportFigure],
) -> str:
    """Return the HTML of any report. `status` is the sentence that says whether the result is verified."""
    template = markup.load_templates().get_template("page.html")
    return template.render(
        summary=summary,
        status=status,
        branches=text.format_branches(summary) if "branches" in summary else "",
        evidence=text.format_evidence(summary),
        tables=tables,
        figures=[(heading, _encode_png(axes.flat[0].figure), caption) for heading, axes, caption in figures],
        equations=markup.typeset_equations(problem),
        sections=build_problem_sections(problem, expanded=False),
    )


@apply_style
def _encode_png(figure: Figure) -> str:
    """Return the figure as a PNG file in Base64."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", pil_kwargs={"compress_level": 3})
    return base64.b64encode(buffer.getvalue()).decode()
