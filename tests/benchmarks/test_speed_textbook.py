"""The alternatives in the speed benchmark of textbook fits are accurate enough, and no finer than they need to be."""

import inspect

import numpy as np
import pytest
import speed_textbook_problems
from speed_textbook_emcee import FITS

import probpde

MAX_SHIFT = 0.5


@pytest.mark.parametrize("name", FITS)
def test_alternative_has_about_the_coarsest_adequate_grid(name):
    problem = speed_textbook_problems.PROBLEMS[name]
    theta = np.array(problem.true_theta)
    cell_count = inspect.signature(FITS[name]).parameters["cell_count"].default
    fine = FITS[name](problem.points, {}, 5 * cell_count, 1e-7)
    expected = fine.predict(theta)
    jacobian = np.transpose([fine.predict(theta + shift) - expected for shift in 1e-3 * np.eye(len(theta))]) / 1e-3
    inverse = np.linalg.pinv(jacobian)

    def compute_shift(cell_count):
        """Return the largest change in an estimate, in posterior sd."""
        errors = FITS[name](problem.points, {}, cell_count).predict(theta) - expected
        return np.max(np.abs(inverse @ errors) / (fine.noise * np.linalg.norm(inverse, axis=1)))

    assert compute_shift(cell_count) < MAX_SHIFT < compute_shift(cell_count // 3)


def test_written_problem_has_the_parameters_of_its_alternative(tmp_path):
    speed_textbook_problems.write_problem("melting", tmp_path / "melting")
    fit = speed_textbook_problems.build_converged_fit("melting")
    assert probpde.load(tmp_path / "melting" / "problem.toml").parameters == tuple(fit.initial_theta)
