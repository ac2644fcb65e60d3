"""What the families of the `parts` study share: boxes in SI units, materials, and the form of a reference.

Formulas and references use the scaled coordinates of `random_cases`. Geometry is written in physical coordinates, as a
user writes it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from random_cases import (
    Case,
    Region,
    compile_formula,
    draw_log_uniform,
    draw_uniform,
    round_significant,
)
from transient import TimeRange

TOLERANCES = (1e-2, 1e-3)
# The ratio of a thin part's length to its thickness.
MIN_THIN_ASPECT = 20
MAX_THIN_ASPECT = 200
# Errors of the references, as fractions of a field's standard deviation.
FORMULA_ERROR = 1e-10
NUMERICAL_ERROR = 3e-7


class Part(NamedTuple):
    problem_arguments: dict  # keyword arguments for probpde.Problem
    points: np.ndarray
    compute_solution: Callable  # maps points of shape (n, dimension) to values of shape (fields, n)
    reference_error: float


def draw_case(rng, draw_part, *arguments):
    """Return the `Case` of `draw_part(rng, *arguments)`, with a random tolerance."""
    part = draw_part(rng, *arguments)
    problem_arguments = part.problem_arguments | {"solver": {"tolerance": float(rng.choice(TOLERANCES))}}
    exact = dict(zip(problem_arguments["fields"], part.compute_solution(part.points), strict=True))
    return Case(problem_arguments, part.points, exact, part.reference_error)


def draw_thin_side(rng):
    return draw_log_uniform(rng, 1 / MAX_THIN_ASPECT, 1 / MIN_THIN_ASPECT)


def draw_contrast(rng, max_contrast=1e3):
    """Return a ratio of conductivities that differs from 1 by a factor of 2 to `max_contrast`, either way."""
    return round_significant(draw_log_uniform(rng, 2, max_contrast) ** rng.choice([-1, 1]))


class PartRegion(Region):
    """A box whose longest side is `min_length` to `max_length` metres. By default its aspect ratio is up to 3."""

    def __init__(self, rng, names, sides=None, *, min_length=5e-3, max_length=2, offset=True):
        super().__init__(rng, names, 3, offset, sides=sides, length_range=(min_length, max_length))

    def to_coordinate(self, axis, scaled_value):
        return self.to_physical(scaled_value)[axis]

    def to_length(self, scaled_length):
        return round_significant(scaled_length * self.length, 10)

    def format_ball(self, scaled_centre, scaled_radius):
        """Return the predicate of a ball, or of a cylinder if `scaled_centre` has fewer coordinates than the box."""
        centre = self.to_physical(scaled_centre)
        squares = (f"({name} - ({value}))^2" for name, value in zip(self.names, centre, strict=False))
        return f"{' + '.join(squares)} < {self.to_length(scaled_radius)}^2"

    def format_interval(self, axis, scaled_low, scaled_high):
        name = self.names[axis]
        return f"{name} > {self.to_coordinate(axis, scaled_low)} and {name} < {self.to_coordinate(axis, scaled_high)}"


class PartBuilder:
    """Collects the definitions and the time range of one problem, and builds its `Part`."""

    def __init__(self, region, fields, definitions):
        self.region = region
        self.fields = fields
        self.definitions = definitions
        self.time = None

    def draw_test_points(self):
        return (self.time or self.region).draw_test_points()

    def build_formula_part(self, equations, conditions, solution_formulas):
        """Return the part in which `solution_formulas` has the solution of each field."""
        arguments = self.region.build_problem_arguments(self.fields, equations, self.definitions, conditions)
        algebraic_definitions = {name: text for name, text in arguments["define"].items() if "diff" not in str(text)}
        functions = [
            compile_formula(formula, algebraic_definitions, self.region.domain) for formula in solution_formulas
        ]

        def compute_solution(points):
            return np.array([function(points.T) for function in functions])

        return Part(arguments, self.draw_test_points(), compute_solution, FORMULA_ERROR)

    def build_function_part(self, equations, conditions, compute_fields):
        """Return the part whose solution is `compute_fields` of the scaled coordinates, then any scaled time."""

        def compute_solution(points):
            scaled_points = self.region.to_scaled(points[:, : len(self.region.names)])
            scaled_times = [points[:, -1] / self.time.time_scale] if self.time else []
            return np.atleast_2d(compute_fields(*scaled_points.T, *scaled_times))

        arguments = self.region.build_problem_arguments(self.fields, equations, self.definitions, conditions)
        return Part(arguments, self.draw_test_points(), compute_solution, NUMERICAL_ERROR)


class Conductor(PartBuilder):
    """A solid between a polymer and copper. Its temperature T is `base` plus `rise` times a profile of order 1."""

    def __init__(self, region):
        rng = region.rng
        self.k = draw_log_uniform(rng, 0.2, 400)
        self.capacity = draw_uniform(rng, 1e6, 4e6)
        self.base = float(rng.choice([0, 20, 293.15]))
        self.rise = draw_log_uniform(rng, 1, 200)
        super().__init__(region, ["T"], {"k": self.k, "base": self.base, "rise": self.rise})

    def add_time(self, scaled_duration):
        """Make the problem time-dependent. Time is scaled so that the diffusivity is 1."""
        self.time = TimeRange(self.region, self.capacity * self.region.length**2 / self.k, scaled_duration)
        self.definitions["capacity"] = self.capacity

    def format_equation(self, flux="k*grad(T)", capacity="capacity"):
        return f"{capacity}*T_t = div({flux})" if self.time else f"div({flux}) = 0"

    def format_cooling_condition(self, biot, conductivity="k", inflow="0"):
        """Return the condition for the Biot number `biot`, based on the region's length. It may be 0 or infinite."""
        if np.isinf(biot):
            return "T = base"
        loss = f" - {biot}*{conductivity}/{self.region.length}*(T - base)" if biot else ""
        return f"{conductivity}*dn(T) = {inflow}{loss}"

    def build_profile_part(self, equation, conditions, compute_profile):
        def compute_temperature(*coordinates):
            return self.base + self.rise * compute_profile(*coordinates)

        return self.build_function_part([equation], conditions, compute_temperature)
