"""`solve`, and the posterior of the solution that it returns."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from probpde.api.problem import PathLike, Problem
from probpde.api.results import Result, configure_solvers, finalise_result
from probpde.errors import InputError, ResultWarning, suggest_name
from probpde.io.inputs.archive import ARCHIVE, Inputs
from probpde.io.inputs.problem_file import read_points
from probpde.io.outputs.csv_tables import format_solution_table
from probpde.io.outputs.manifest import REPORT, SOLUTION_TABLE, Summary
from probpde.io.outputs.ownership import write_result
from probpde.io.outputs.provenance import Origin, ProblemSource
from probpde.io.outputs.summary import summarise_solution
from probpde.io.outputs.vtk import write_vtk
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals
from probpde.numerics.solver_progress import forward_solver_progress
from probpde.parallel.progress import ProgressCallback, ignore_progress
from probpde.report import notebook, text
from probpde.solvers import driver

# `cov` and `sample` diagonalise a dense matrix with a row for each point.
_MAX_JOINT_POINTS = 10_000
_DEFAULT_TABLE_POINTS = 2000


class Solution(Result):
    """A Gaussian distribution over the solution, whose covariance describes the solver's error.

    `points` is an (n, d) array in the order of `[domain]`, or a DataFrame with the coordinates as columns.
    `field` may be omitted when there is only one. It may name a scalar, which is constant in space.
    """

    def __init__(
        self,
        source: ProblemSource,
        inputs: Inputs,
        problem: InverseProblem,
        values: Values,
        branch_solutions: Sequence[driver.BranchSolution],
        warnings: Sequence[ResultWarning],
        branch_index: int = 0,
    ) -> None:
        self._source = source
        self._inputs = inputs
        self._inverse_problem = problem
        self._branch_solutions = branch_solutions
        self._branch_solution = branch_solutions[branch_index]
        self.values = values
        self.warnings = warnings

    @property
    def branches(self) -> list[Solution]:
        """Every solution that was found. A linear problem has one, and `solve` returns the first."""
        return [
            Solution(
                self._source,
                self._inputs,
                self._inverse_problem,
                self.values,
                self._branch_solutions,
                self.warnings,
                index,
            )
            for index in range(len(self._branch_solutions))
        ]

    @property
    def points(self) -> Floats:
        """The interior collocation points, or the nodes of the finite elements."""
        return self._branch_solution.solver.points

    @property
    def engine(self) -> str:
        """The engine that computed the solution: "global", "local" or "galerkin"."""
        return self._branch_solution.solver.description["engine"]

    def mean(self, points: Any, field: str | None = None) -> Floats:
        return self._branch_solution.field.evaluate_mean(self._build_functionals(points, field))

    def sd(self, points: Any, field: str | None = None) -> Floats:
        return np.sqrt(self._branch_solution.field.evaluate_variance(self._build_functionals(points, field)))

    def cov(self, points: Any, field: str | None = None) -> Floats:
        factor = self._compute_covariance_factor(points, field)
        return factor @ factor.T

    def sample(self, points: Any, count: int = 1, field: str | None = None, *, seed: int | None = None) -> Floats:
        """Return draws as an array of shape (count, n). The default seed is the problem's."""
        factor = self._compute_covariance_factor(points, field)
        generator = np.random.default_rng(self._inverse_problem.sampler_settings.seed if seed is None else seed)
        return self.mean(points, field) + generator.standard_normal((count, factor.shape[1])) @ factor.T

    def plot(self) -> Any:
        """Draw the mean and the sd in a new Matplotlib figure, and return its axes."""
        from probpde.report import figures, solution_plots

        solution = self._branch_solution
        return solution_plots.plot_solution(
            figures.create_pyplot_figure, self._inverse_problem, solution.field, solution.solver, self.values
        ).axes

    def save(self, output_directory: PathLike, points: Any = None) -> None:
        """Write the files of `probpde solve`. `solution.csv` has every branch, at `points` or on a grid."""
        from probpde.report import page

        domain = self._inverse_problem.domain
        table_points = domain.build_grid(_DEFAULT_TABLE_POINTS) if points is None else read_points(points, domain)
        branch_fields = [solution.field for solution in self._branch_solutions]
        contents: dict[str, str | bytes] = {
            ARCHIVE: self._inputs.encode_archive(),
            SOLUTION_TABLE: format_solution_table(self._inverse_problem, branch_fields, table_points),
            REPORT: page.render_solution_page(self._inverse_problem, self._branch_solutions, self._summary),
        }
        origin = Origin("solve", self._source.with_input(points))
        write_result(Path(output_directory), origin, self._summary, contents)

    def save_vtk(self, path: PathLike) -> Path:
        """Write each field's mean and sd for ParaView, to a path that ends in `.vtu`. Return the file to open."""
        problem = self._inverse_problem
        solution = self._branch_solution

        def evaluate_arrays(points: Floats) -> dict[str, Floats]:
            arrays = {}
            for index, name in enumerate(problem.fields):
                functionals = Functionals.from_points(points, index)
                arrays[f"{name}_mean"] = solution.field.evaluate_mean(functionals)
                arrays[f"{name}_sd"] = np.sqrt(solution.field.evaluate_variance(functionals))
            return arrays

        mesh = solution.solver.export_mesh({**self.values, **problem.experiments[0].indicators})
        return write_vtk(Path(path), Origin("solve", self._source), problem.domain, evaluate_arrays, mesh)

    def __repr__(self) -> str:
        return text.format_solution(self._summary)

    def _repr_html_(self) -> str:
        return notebook.render_result(self._summary)

    @cached_property
    def _summary(self) -> Summary:
        return summarise_solution(self._inverse_problem, self.values, self._branch_solutions, self.warnings)

    def _build_functionals(self, points: Any, field: str | None) -> Functionals:
        names = self._inverse_problem.declared_variables
        if field not in names and (field is not None or len(self._inverse_problem.fields) > 1):
            raise InputError(f"field: say which field to evaluate; {suggest_name(field or '', names)}")
        domain = self._inverse_problem.domain
        wrapped_points = domain.wrap_points(read_points(points, domain))
        return Functionals.from_points(wrapped_points, names.index(field or names[0]))

    def _compute_covariance_factor(self, points: Any, field: str | None) -> Floats:
        """Return F, of shape (n, rank), such that F Fᵀ is the covariance and its diagonal agrees with `sd`.

        The small negative eigenvalues that rounding leaves are dropped.
        """
        functionals = self._build_functionals(points, field)
        point_count = len(functionals)
        if point_count > _MAX_JOINT_POINTS:
            raise InputError(f"a joint distribution is limited to {_MAX_JOINT_POINTS:,} points, not {point_count:,}")
        eigenvalues, eigenvectors = np.linalg.eigh(
            self._branch_solution.field.evaluate_covariance(functionals, functionals)
        )
        is_positive = eigenvalues > 0
        factor = eigenvectors[:, is_positive] * np.sqrt(eigenvalues[is_positive])
        row_norms = np.maximum(np.linalg.norm(factor, axis=1), 1e-300)
        return factor * (self.sd(points, field) / row_norms)[:, None]


def solve(
    problem: Problem,
    values: Values | None = None,
    *,
    experiment: str | None = None,
    strict: bool = True,
    progress: ProgressCallback | None = None,
) -> Solution:
    """Solve the equations for the given parameter values, refining until the tolerance is met.

    Args:
        problem: The problem.
        values: A number for each parameter of the equations. An unknown function takes its number everywhere.
        experiment: The name of the experiment to solve, if there are several.
        strict: Whether a result that fails its checks raises `UnresolvedError`. Otherwise its `verified` is false.
        progress: Called with a line of text at each stage.
    """
    experiment_problem = problem._inverse_problem.select_experiment(experiment)
    system = experiment_problem.systems[0]
    values = experiment_problem.validate_values(values or {}, required_names=[*system.priors, *system.functions])
    system_values = {**values, **experiment_problem.experiments[0].indicators}
    progress = progress or ignore_progress
    with configure_solvers(), forward_solver_progress(progress):
        branch_solutions, warnings = driver.solve_system(system, system_values, progress)
        solution = Solution(problem._source, problem._inputs, experiment_problem, values, branch_solutions, warnings)
        return finalise_result(solution, strict=strict)
