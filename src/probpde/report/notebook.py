"""Problems and results as HTML for a notebook: parts of `report.html`, without its figures."""

from probpde.io.outputs.manifest import Summary
from probpde.model.problem import InverseProblem
from probpde.report import markup, text
from probpde.report.problem_text import build_problem_sections


def render_problem(problem: InverseProblem) -> str:
    sections = build_problem_sections(problem, expanded=False)
    return str(markup.load_macros().render_problem(markup.typeset_equations(problem), sections, {}))


def render_result(summary: Summary) -> str:
    """Render the summary of a posterior or of a solution."""
    tables = text.build_posterior_tables(summary) if "sampler" in summary else text.build_solution_tables(summary)
    html = markup.load_macros().render_result(
        summary, text.format_status(summary), tables, text.format_evidence(summary), text.format_branches(summary)
    )
    return str(html)
