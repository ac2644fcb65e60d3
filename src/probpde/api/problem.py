"""The public `Problem`, built from keyword arguments or from a file."""

import copy
import os
from pathlib import Path
from typing import Any

from probpde.api.printing import Printable
from probpde.api.tracing import trace_functions
from probpde.errors import prefix_errors
from probpde.io.inputs.problem_file import (
    load_problem,
    parse_problem,
    read_points,
    regroup_problem,
)
from probpde.io.outputs.provenance import ProblemSource
from probpde.numerics.arrays import Floats
from probpde.report.problem_text import format_problem
from probpde.solvers.selection import validate_solver_settings

PathLike = str | os.PathLike[str]


class Problem(Printable):
    """A problem, given by the keys of a problem file. Invalid input raises `InputError` here, before any solve.

    A data block's `file` may be a DataFrame, and `data` may be a DataFrame by itself. Any formula but an equation
    may be a function of the problem's names, such as `lambda x, k: k*np.exp(-x)`.

    >>> from probpde import solve
    >>> problem = Problem(fields=["u"], equations=["u_xx = 2"], domain={"x": [0, 1]}, conditions={"boundary": "u = 0"})
    >>> solve(problem).mean([0.5]).round(6)
    array([-0.25])
    """

    def __init__(self, **content: Any) -> None:
        self._inverse_problem, self._inputs = parse_problem(trace_functions(content), Path())
        self._source = ProblemSource.from_problem(self._inverse_problem, None)
        validate_solver_settings(self._inverse_problem.systems[0])

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the declared parameters, then those of any noise parameters that are estimated."""
        return tuple(self._inverse_problem.reported_priors)

    def read_points(self, points: Any, experiment: str | None = None) -> Floats:
        """Return a file, DataFrame or array of points as an (n, d) array, checked to lie in the domain."""
        return read_points(points, self._inverse_problem.select_experiment(experiment).domain)

    def _with_groups(self, by: str) -> Problem:
        """Return a copy with the key `by`. Its tables are read again, unless that column has been read already."""
        problem = copy.copy(self)
        problem._inverse_problem, problem._inputs = regroup_problem(self._inputs, by)
        return problem

    def __repr__(self) -> str:
        return format_problem(self._inverse_problem, self._inputs.reports)

    def _repr_html_(self) -> str:
        from probpde.report import notebook

        return notebook.render_problem(self._inverse_problem)


def load(path: PathLike, *, by: str | None = None) -> Problem:
    """Read a problem file and the tables that it names, or the `inputs.zip` of a result. `by` sets that key."""
    problem = Problem.__new__(Problem)
    problem._inverse_problem, problem._inputs = load_problem(Path(path), by)
    problem._source = ProblemSource.from_problem(problem._inverse_problem, Path(path))
    with prefix_errors(os.fspath(path)):
        validate_solver_settings(problem._inverse_problem.systems[0])
    return problem
