"""What the families of the `textbook` study share: the form of a problem, and the error estimate of its reference.

Problems are written in the units and the notation of their field. Every solution is bounded.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from harness import compute_rms
from parts import NUMERICAL_ERROR, TOLERANCES
from random_cases import TEST_POINT_COUNT, Case

# For a solution with a discontinuity, or a pressure head that is nearly discontinuous.
LOOSE_TOLERANCES = (1e-2,)
# The largest RMS error of a reference, as a fraction of the tolerance that the problem requests.
MAX_ERROR_FRACTION = 0.1
MAX_REFINEMENT = 32
# An exponential tail is below 2e-8 after this many widths, so a boundary there does not disturb a travelling wave.
TAIL_WIDTH_COUNT = 18


class TextbookProblem(NamedTuple):
    arguments: dict  # keyword arguments for probpde.Problem
    compute_solution: Callable
    """Maps one array for each coordinate to the fields and then the scalars, with shape (unknowns, points)."""
    order: int | None = None
    """The order of convergence in the keyword argument `refinement` of `compute_solution`. None if it has none."""
    tolerances: tuple = TOLERANCES


class Constants(SimpleNamespace):
    """The numbers that a problem and its reference share."""

    def to_definitions(self, **formulas):
        return vars(self) | formulas


def draw_choice(rng, options):
    return options[rng.integers(len(options))]


def draw_test_points(rng, domain):
    lower, upper = np.transpose([axis["range"] if isinstance(axis, dict) else axis for axis in domain.values()])
    return rng.uniform(lower, upper, (TEST_POINT_COUNT, len(domain)))


def extrapolate_solution(problem, points, max_error):
    """Return Richardson's extrapolation from the last two grids, and its error at each point.

    The error is the difference from the previous extrapolation, as a fraction of the standard deviation, for the worst
    unknown. The grid is halved until its RMS is below `max_error`.
    """
    solutions = []
    extrapolations = []
    for refinement in 2 ** np.arange(MAX_REFINEMENT.bit_length()):
        solutions.append(np.atleast_2d(problem.compute_solution(*points.T, refinement=int(refinement))))
        if len(solutions) > 1:
            extrapolations.append(solutions[-1] + (solutions[-1] - solutions[-2]) / (2**problem.order - 1))
        if len(extrapolations) > 1:
            previous, current = extrapolations[-2:]
            errors = (np.abs(current - previous) / current.std(axis=1, keepdims=True)).max(axis=0)
            if compute_rms(errors) < max_error:
                return current, errors
    raise ArithmeticError(f"the reference's RMS error is {compute_rms(errors):.1e}, above max_error={max_error:.1e}")


def draw_case(rng, draw_problem, *arguments):
    """Return the `Case` of `draw_problem(rng, *arguments)`, with a random tolerance."""
    problem = draw_problem(rng, *arguments)
    tolerance = draw_choice(rng, problem.tolerances)
    points = draw_test_points(rng, problem.arguments["domain"])
    # This covers a closed form too, which is for an unbounded domain that the problem truncates.
    reference_error = NUMERICAL_ERROR
    if problem.order:
        values, errors = extrapolate_solution(problem, points, MAX_ERROR_FRACTION * tolerance)
        # The error is largest at a front. The RMS is a floor for points where two extrapolations agree by accident.
        reference_error = np.maximum(errors, max(compute_rms(errors), NUMERICAL_ERROR))
    else:
        values = np.atleast_2d(problem.compute_solution(*points.T))
    names = problem.arguments["fields"] + problem.arguments.get("scalars", [])
    problem_arguments = problem.arguments | {"solver": {"tolerance": tolerance}}
    return Case(problem_arguments, points, dict(zip(names, values, strict=True)), reference_error)
