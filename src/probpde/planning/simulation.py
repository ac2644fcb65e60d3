"""The outputs at one parameter vector, from a verified solve that is refined for that vector alone."""

from collections.abc import Sequence

import numpy as np

from probpde.errors import BranchEndError, CheckFailure, SpuriousSolutionError
from probpde.inference.density.noise_covariance import compute_noise_sd
from probpde.inference.forward.forward_model import ForwardModel, SolveStatistics, get_solved_predictions
from probpde.inference.forward.parameter_space import compute_parameter_values, transform_to_parameters
from probpde.inference.refinement.error_budget import MAX_QUADRATURE_LEVEL
from probpde.inference.refinement.solver_hierarchy import SolverHierarchy, select_level
from probpde.model.problem import InverseProblem
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Mean
from probpde.parallel.progress import ignore_progress
from probpde.solvers.solution_search import SolutionSearch
from probpde.solvers.verification import VerifiedLevel

type BranchGuess = Mean | None
"""For equations with several solutions, an approximation of the intended one."""


class Simulation:
    """A forward solve that its caller can refine.

    Args:
        problem: Defines the outputs: the measurements, then the predictions that need the solution.
        z: Shape (parameters,), in standard normal coordinates.
        tolerance: The initial limit on the solver's relative sd.
        generator: Selects among multiple solutions.
        branch_guesses: One for each PDE system. By default each system takes one of its solutions at random.

    Raises:
        BranchEndError: If a system has no solution.
    """

    def __init__(
        self,
        problem: InverseProblem,
        z: Floats,
        tolerance: float,
        generator: np.random.Generator,
        branch_guesses: Sequence[BranchGuess] | None = None,
    ) -> None:
        self.problem = problem
        self.z = z
        self.values = compute_parameter_values(problem, z)
        self._convergence_floor = tolerance
        self._branch_guesses: list[BranchGuess] = []
        levels = []
        for index, system in enumerate(problem.systems):
            guesses = [branch_guesses[index]] if branch_guesses else _shuffle_solutions(system, self.values, generator)
            guess, level = self._select_first_solvable(system, guesses, tolerance)
            self._branch_guesses.append(guess)
            levels.append(level)
        self._set_hierarchy(SolverHierarchy.from_levels(problem, levels, SolveStatistics(), tolerance))

    @property
    def forward(self) -> ForwardModel:
        return self._hierarchy.forward

    @property
    def failure(self) -> CheckFailure | None:
        return self.check.failure or self._hierarchy.failure

    @property
    def noise(self) -> Floats:
        """The noise sd of each measurement. It is NaN where its formula is not positive."""
        batch_values = transform_to_parameters(self.problem, self.z[None])
        return compute_noise_sd(self.problem, batch_values, self.outputs[None])[0]

    def reselect_engines(self, tolerance: float) -> None:
        """Select the solvers again, since another engine may suit a tighter `tolerance`."""
        levels = [
            self._select_level(system, guess, tolerance)
            for system, guess in zip(self.problem.systems, self._branch_guesses, strict=True)
        ]
        self._set_hierarchy(
            SolverHierarchy.from_levels(
                self.problem, levels, SolveStatistics(), self._convergence_floor, self.forward.quadrature_level
            )
        )

    def refine_once(self) -> bool:
        """Return False at the resolution limit."""
        # The limit is one level above that of a fit, since synthetic data must be more accurate than their fit.
        finer_hierarchy = self._hierarchy.refine_worst_error(self.check, max_quadrature_level=MAX_QUADRATURE_LEVEL + 1)
        if finer_hierarchy is None:
            return False
        self._set_hierarchy(finer_hierarchy)
        return True

    def _select_first_solvable(
        self, system: PdeSystem, guesses: Sequence[BranchGuess], tolerance: float
    ) -> tuple[BranchGuess, VerifiedLevel]:
        """Return the first of `guesses` that is not a spurious solution, with its verified solver."""
        for guess in guesses:
            try:
                return guess, self._select_level(system, guess, tolerance)
            except SpuriousSolutionError:
                continue
        raise BranchEndError

    def _select_level(self, system: PdeSystem, guess: BranchGuess, tolerance: float) -> VerifiedLevel:
        values = {**self.values, **system.mixed_indicators}
        return select_level(system, values, guess, tolerance, self._convergence_floor, ignore_progress)

    def _set_hierarchy(self, hierarchy: SolverHierarchy) -> None:
        self._hierarchy = hierarchy
        self.outputs = self.forward.evaluate_outputs(self.values)
        self.check = hierarchy.check_state(self.z)


def _shuffle_solutions(system: PdeSystem, values: Values, generator: np.random.Generator) -> list[BranchGuess]:
    """Return all solutions of `system` at `values`, in random order."""
    if not system.has_branches:
        return [None]
    branches = SolutionSearch(system).find_new_branches(values)
    return [branches[index].solve(values).detached_mean for index in generator.permutation(len(branches))]


def extract_predictions(problem: InverseProblem, outputs: Floats) -> dict[str, Floats]:
    """Return, by name, the entries of the last axis of `outputs` that are predictions."""
    names = get_solved_predictions(problem)
    return {name: outputs[..., index - len(names)] for index, name in enumerate(names)}
