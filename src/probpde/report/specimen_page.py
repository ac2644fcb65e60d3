"""`report.html` for a fit of specimens, and for the independent fits of groups. Its size does not grow with them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from probpde.io.outputs.manifest import Summary
from probpde.io.outputs.specimen_summary import VERIFIED, get_local_estimates
from probpde.model.problem import InverseProblem
from probpde.report import figures, plots, solution_plots, text
from probpde.report.figures import BLUE, GREY, ORANGE, FigureFactory, create_report_figure
from probpde.report.page import ReportFigure, render_page

if TYPE_CHECKING:
    from probpde.inference.specimens.result import SpecimenResult

_MAX_PLOTTED_NAMES = 8
_MAX_LABELLED_SPECIMENS = 30
_MAX_LABEL_LENGTH = 12
_MAX_MEASUREMENT_MARKERS = 5000


def render_specimen_page(problem: InverseProblem, summary: Summary, result: SpecimenResult | None) -> str:
    """`result` is None for independent fits."""
    report_figures = list(_plot_joint_fit(result)) if result else []
    if summary["specimens"]["names"]:
        caption = "Posterior medians and 95% credible intervals, in the order of the medians."
        if not result:
            caption += " Any that are not verified are orange."
        axes = plot_specimen_estimates(create_report_figure, summary)
        report_figures.insert(0, ReportFigure(f"Each {summary['specimens']['column']}", axes, caption))
    tables = [*text.build_posterior_tables(summary), *text.build_error_tables(summary)]
    return render_page(problem, summary, text.format_status(summary), tables, report_figures)


@figures.apply_style
def plot_specimen_estimates(create_figure: FigureFactory, summary: Summary) -> Any:
    """Draw a panel for each quantity that the specimens have their own values of."""
    specimens = summary["specimens"]
    estimates = list(get_local_estimates(summary).items())[:_MAX_PLOTTED_NAMES]
    is_verified = np.array([fit["status"] == VERIFIED for fit in specimens.get("fits", ())] or True)
    column_count = min(2, len(estimates))
    axes = figures.create_axes(create_figure, math.ceil(len(estimates) / 2), column_count, figures.LINE_PANEL_SIZE)
    panels = iter(axes.flat)
    for (name, entries), panel in zip(estimates, panels, strict=False):
        quantiles = np.array(
            [[entry[key] if entry else np.nan for key in ("q2.5", "q50", "q97.5")] for entry in entries]
        )
        order = np.argsort(quantiles[:, 1])
        lower, median, upper = quantiles[order].T
        colours = np.where(np.broadcast_to(is_verified, len(order))[order], BLUE, ORANGE)
        ranks = np.arange(1, len(order) + 1)
        is_labelled = len(order) <= _MAX_LABELLED_SPECIMENS
        panel.vlines(ranks, lower, upper, colors=colours, linewidth=1.5 if is_labelled else 0.5, alpha=0.6)
        panel.scatter(ranks, median, c=colours, s=12 if is_labelled else 1)
        panel.set(xlabel=specimens["column"] if is_labelled else "rank", ylabel=name)
        if is_labelled:
            labels = [specimens["labels"][index][:_MAX_LABEL_LENGTH] for index in order]
            panel.set_xticks(ranks, labels, rotation=90, fontsize=7, parse_math=False)
    for unused_panel in panels:
        unused_panel.remove()
    return axes


def _plot_joint_fit(result: SpecimenResult) -> Iterator[ReportFigure]:
    problem = result.problem
    estimates = {**result.parameters, **result.predictions}
    if draws := {name: estimate.draws for name, estimate in estimates.items() if estimate.draws.ndim == 1}:
        shared_priors = {name: prior for name, prior in problem.priors.items() if name in draws}
        axes = plots.plot_posterior(create_report_figure, replace(problem, priors=shared_priors), draws)
        yield ReportFigure("Shared parameters", axes, "The posterior is blue and the prior orange.")
    caption = "If the model is correct, 95% of the residuals lie in the grey band, with no pattern."
    yield ReportFigure("Fit", _plot_residuals(result), caption)
    experiment_problem = problem.select_experiment(problem.experiments[result.experiment_index].name)
    axes, markers = solution_plots.plot_solution(
        create_report_figure, experiment_problem, result.field, result.solver, result.field_values
    )
    yield ReportFigure("A typical solution", axes, f"At its best fit. The sd is the solver's error. {markers}")


@figures.apply_style
def _plot_residuals(result: SpecimenResult) -> Any:
    """Draw the measurements against the fit, and the residuals against the coordinate with the most values."""
    problem = result.problem
    measurements = np.concatenate([block.values for block in problem.data_blocks])
    fitted = np.median(result.measurement_draws.fitted, axis=0)
    residuals = (measurements - fitted) / result.noise
    points = result.compute_points()
    axis = int(np.argmax([len(np.unique(column)) for column in points.T]))
    rows = np.random.default_rng(0).permutation(len(measurements))[:_MAX_MEASUREMENT_MARKERS]
    style: dict[str, Any] = {"color": BLUE, "markersize": 4 if len(rows) < 300 else 1.5, "alpha": 0.6}
    axes = figures.create_axes(create_report_figure, 1, 2, figures.LINE_PANEL_SIZE)
    fit_panel, residual_panel = axes.flat
    fit_panel.plot(fitted[rows], measurements[rows], ".", **style)
    fit_panel.axline((fitted[0], fitted[0]), slope=1, color=GREY, linewidth=1)
    fit_panel.set(xlabel="fitted", ylabel="measured")
    residual_panel.plot(points[rows, axis], residuals[rows], ".", **style)
    residual_panel.axhspan(-2, 2, color=GREY, alpha=0.15, linewidth=0)
    residual_panel.set(xlabel=problem.domain.coordinates[axis], ylabel="residual / noise sd")
    return axes
