"""The terminal text, the figure and the report of a calibration."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator
from scipy import stats

from probpde.io.outputs.manifest import Summary
from probpde.io.outputs.summary import get_quantities
from probpde.planning.calibration.coverage import LIKELIHOODS, MARGINAL, PLUG_IN, CalibrationResult
from probpde.report import figures, page, text
from probpde.report.figures import BLUE, GREY, ORANGE, FigureFactory

_COLOUR_BY_LIKELIHOOD = {MARGINAL: BLUE, PLUG_IN: ORANGE}
_MAX_PLOTTED_QUANTITIES = 12
_MAX_LISTED_FAILURES = 50
_MAX_LISTED_VALUES = 6
_MAX_PLOTTED_Z_SCORE = 6.0
# The values of the key `verdict` are stored, so they are translated only for display.
_LABEL_BY_COVERAGE_STATUS = {"hold": "calibrated", "too narrow": "too narrow", "cautious": "conservative"}

_COVERAGE_NOTE = (
    "The coverage is the fraction of runs in which a central credible interval contained the true value, with its 95% "
    "confidence interval. Error / sd is the RMS over the runs, and about 1 if the sd is calibrated. “Marginal” "
    "includes the solver's error, as infer does by default, and “plug-in” ignores it."
)
_FIGURE_CAPTION = (
    "The rank is the posterior probability below the true value. Calibrated posteriors give uniform histograms and a "
    "diagonal, mostly within the grey bands; a U shape means too narrow, a central peak too wide, and a trend biased. "
    f"On the right, errors beyond {_MAX_PLOTTED_Z_SCORE:g} sds are drawn at the edge, and crosses mark runs that could "
    "not be scored."
)


def format_calibration(summary: Summary) -> str:
    table = text.format_columns(_build_coverage_rows(summary)) if summary["parameters"] else ""
    notes = map(text.wrap_text, summary["remarks"])
    return text.format_result(summary, [table, *notes], _format_status(summary))


def render_calibration_page(calibration: CalibrationResult, summary: Summary) -> str:
    tables = []
    report_figures = []
    if calibration.scored_trials:
        note = " ".join([_COVERAGE_NOTE, *summary["remarks"]])
        tables.append(text.ReportTable("Coverage", _build_coverage_rows(summary), note))
        axes = plot_calibration(figures.create_report_figure, calibration)
        report_figures.append(page.ReportFigure("Ranks", axes, _FIGURE_CAPTION))
    failure_rows = _build_failure_rows(summary)
    if failure_rows:
        rows = [["run", "true values", "reason"], *failure_rows[:_MAX_LISTED_FAILURES]]
        tables.append(text.ReportTable("Runs that could not be scored", rows, "summary.json has every run."))
    return page.render_page(calibration.problem, summary, _format_status(summary), tables, report_figures)


def _format_status(summary: Summary) -> str:
    counts = summary["runs"]
    details = f"{counts['judged']:,} of {counts['asked']:,} runs scored"
    if redrawn_count := counts["draws_without_solution"]:
        details += f"; {redrawn_count:,} draws from the prior had no solution and were drawn again"
    if not summary["verified"]:
        return f"NOT VERIFIED, the credible intervals cannot be relied on across this prior: {details}."
    return f"Verified: no evidence that the marginal credible intervals are too narrow; {details}."


def _build_coverage_rows(summary: Summary) -> list[list[str]]:
    rows = [["", "likelihood", "50% coverage", "80% coverage", "95% coverage", "error / sd", "intervals"]]
    for name, scores_by_likelihood in get_quantities(summary).items():
        for likelihood, scores in scores_by_likelihood.items():
            name_cell = name if likelihood == MARGINAL else ""
            likelihood_cell = likelihood
            if scores["runs"] < summary["runs"]["judged"]:
                likelihood_cell += f", {scores['runs']} runs"
            coverage_cells = [
                f"{scores['coverage'][level]:.0%} ({100 * lower:.0f}-{100 * upper:.0f})"
                for level, (lower, upper) in scores["coverage_interval"].items()
            ]
            error_cell = f"{scores['rms_error_over_sd']:.3g}"
            status_cell = _LABEL_BY_COVERAGE_STATUS[scores["verdict"]]
            rows.append([name_cell, likelihood_cell, *coverage_cells, error_cell, status_cell])
    return rows


def _build_failure_rows(summary: Summary) -> list[list[str]]:
    """Return the number, the true values and the reason of each run that was not scored."""
    rows = []
    for number, trial in enumerate(summary["trials"], start=1):
        if trial["status"] == "judged":
            continue
        values = [f"{name} = {value:.4g}" for name, value in trial["truth"].items()]
        if len(values) > _MAX_LISTED_VALUES:
            values[_MAX_LISTED_VALUES:] = ["..."]
        rows.append([str(number), ", ".join(values), trial["reason"]])
    return rows


@figures.apply_style
def plot_calibration(create_figure: FigureFactory, calibration: CalibrationResult) -> Any:
    """Draw a row for each quantity: the ranks under each likelihood, the coverage, and the z-scores.

    Of many quantities, those with the most significant undercoverage are drawn.
    """
    names_by_p_value = sorted(
        calibration.quantity_names, key=lambda name: calibration.compute_p_values(MARGINAL, name)[0]
    )
    names = [name for name in calibration.quantity_names if name in names_by_p_value[:_MAX_PLOTTED_QUANTITIES]]
    axes = figures.create_axes(create_figure, max(len(names), 1), 4, (1.6, 1.3))
    for name, panels in zip(names, axes, strict=False):
        for likelihood, panel in zip(LIKELIHOODS, panels, strict=False):
            _draw_rank_histogram(panel, calibration, likelihood, name)
        _draw_coverage(panels[2], calibration, name)
        _draw_z_scores(panels[3], calibration, name)
    return axes


def _draw_rank_histogram(panel: Axes, calibration: CalibrationResult, likelihood: str, name: str) -> None:
    ranks = calibration.get_ranks(likelihood, name)
    bin_count = int(np.clip(len(calibration.scored_trials) // 10, 4, 20))
    lower, upper = stats.binom.interval(0.95, len(ranks), 1 / bin_count)
    counts, edges = np.histogram(ranks, bin_count, (0, 1))
    panel.axhspan(lower, upper, color=GREY, alpha=0.2, linewidth=0)
    panel.stairs(counts, edges, fill=True, color=_COLOUR_BY_LIKELIHOOD[likelihood], alpha=0.75)
    panel.set(xlabel=f"rank of {name}", ylabel="runs", title=likelihood, xlim=(0, 1), xticks=[0, 0.5, 1])


def _draw_coverage(panel: Axes, calibration: CalibrationResult, name: str) -> None:
    levels = np.linspace(0.005, 0.995, 100)
    run_count = len(calibration.scored_trials)
    lower, upper = stats.binom.interval(0.95, run_count, levels)
    panel.fill_between(levels, lower / run_count, upper / run_count, color=GREY, alpha=0.2, linewidth=0)
    for likelihood, line_style in zip(LIKELIHOODS, ("-", "--"), strict=True):
        if calibration.get_rank_statistics(likelihood, name):
            coverages = [calibration.compute_coverage(likelihood, name, level).fraction for level in levels]
            panel.plot(levels, coverages, line_style, color=_COLOUR_BY_LIKELIHOOD[likelihood], linewidth=1.2)
    panel.set(xlabel="credible level", ylabel="coverage", xlim=(0, 1), ylim=(0, 1.02), xticks=[0, 0.5, 1])


def _draw_z_scores(panel: Axes, calibration: CalibrationResult, name: str) -> None:
    panel.axhspan(-2, 2, color=GREY, alpha=0.2, linewidth=0)
    for likelihood in reversed(LIKELIHOODS):
        true_values = [
            trial.true_values[name] for trial in calibration.scored_trials if likelihood in trial.rank_statistics
        ]
        z_scores = [statistic.z_score for statistic in calibration.get_rank_statistics(likelihood, name)]
        clipped_z_scores = np.clip(z_scores, -_MAX_PLOTTED_Z_SCORE, _MAX_PLOTTED_Z_SCORE)
        panel.plot(true_values, clipped_z_scores, ".", color=_COLOUR_BY_LIKELIHOOD[likelihood], markersize=3)
    trials = [trial for trial in calibration.trials if name in trial.true_values]
    failed_values = [trial.true_values[name] for trial in trials if trial.status != "judged"]
    panel.plot(failed_values, np.zeros(len(failed_values)), "x", color="black", markersize=4)
    all_values = np.array([trial.true_values[name] for trial in trials])
    if all_values.min() > 0 and all_values.max() > 100 * all_values.min():
        panel.set_xscale("log")
        panel.xaxis.set_major_locator(LogLocator(numticks=4))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.minorticks_off()
    else:
        panel.locator_params(axis="x", nbins=3)
    y_limit = 1.1 * _MAX_PLOTTED_Z_SCORE
    panel.set(xlabel=f"true {name}", ylabel="error / sd", ylim=(-y_limit, y_limit))
