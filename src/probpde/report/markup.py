"""The HTML templates. They escape every value, so the user's text cannot inject markup."""

from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from probpde.model.pde.initial_conditions import STEADY
from probpde.model.problem import InverseProblem
from probpde.report.mathml import typeset_formula


@cache
def load_templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("probpde.report", ".")
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)


def load_macros() -> Any:
    return load_templates().get_template("parts.html").module


def typeset_equations(problem: InverseProblem) -> list[tuple[str, str]]:
    """Return the MathML of each equation, boundary condition and initial condition, with where it applies."""
    rows = [(_typeset_equation(equation), "") for equation in problem.spec.equations]
    for selector, conditions in problem.spec.conditions.items():
        rows += [(_typeset_equation(condition), f"on {selector}") for condition in conditions]
    return rows


def _typeset_equation(equation: str) -> str:
    return STEADY if equation.strip() == STEADY else Markup(typeset_formula(equation))
