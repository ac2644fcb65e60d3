"""Repeats the selection where its errors move the mode, if the model is not linear over that distance."""

from dataclasses import dataclass, replace

import numpy as np

from probpde.inference.density.likelihood import create_likelihood
from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.diagnostics.linearised_fit import LinearisedFit
from probpde.inference.error_model.displacements import compute_location_gradients
from probpde.inference.error_model.selection import Selection, select_errors
from probpde.inference.forward.differences import Linearisation
from probpde.inference.forward.forward_model import Fields
from probpde.inference.forward.parameter_space import transform_state
from probpde.inference.optimisation.modes import AbstractMode
from probpde.inference.optimisation.parameter_modes import ParameterMode
from probpde.model.problem import InverseProblem

_MAX_RESELECTION_COUNT = 3
_MAX_GAUSS_NEWTON_STEPS = 30
# As a chi-squared, in total and for each measurement: an error of the linearisation that cannot change the selection.
_MAX_LINEARISATION_MISFIT = 2.0
_MAX_LINEARISATION_MISFIT_PER_ROW = 0.05


@dataclass(frozen=True)
class LocalSelection:
    selection: Selection
    linearisation: Linearisation
    """The one at which `selection` was made."""

    def holds_at(self, problem: InverseProblem, target: PosteriorDensity, mode: AbstractMode) -> bool:
        """Return whether the linearisation predicts the outputs of `problem` at `mode`, which is one of `target`."""
        start = self.linearisation
        outputs = mode.linearisation.outputs
        if _has_damped_curvature(target):
            outputs = target.forward.with_problem(problem)(mode.state[None])[0]
        count = target.likelihood.measurement_count
        errors = outputs - start.outputs - (mode.state - start.state) @ start.jacobian
        covariance = target.likelihood.build_covariance_at(mode.state, mode.linearisation.outputs)
        misfit = covariance.compute_misfits(errors[None, :count])[0]
        return not misfit > _MAX_LINEARISATION_MISFIT + _MAX_LINEARISATION_MISFIT_PER_ROW * count


def select_errors_near(
    problem: InverseProblem, target: PosteriorDensity, mode: AbstractMode, fields: Fields
) -> LocalSelection | None:
    """Select the errors at `mode`, and again at the mode that they lead to, until the two are close.

    Gross outliers can pull a fit with independent noise so far that the residuals there show little else.

    Args:
        problem: With only the errors that the user stated.
        target: Its density, or that under errors that were selected earlier.
        mode: One of `target`.
        fields: The solutions at `mode`.
    """
    location_gradients = compute_location_gradients(problem, fields, transform_state(problem, mode.state))
    for remaining_count in range(_MAX_RESELECTION_COUNT, -1, -1):
        stated_target, mode = restore_stated_errors(problem, target, mode)
        selection = select_errors(problem, LinearisedFit.with_normal_noise(stated_target, mode), location_gradients)
        if selection is None:
            return None
        local = LocalSelection(selection, mode.linearisation)
        if not remaining_count:
            break
        target = _replace_problem(target, selection.problem, mode)
        new_mode = mode.reoptimise(target, _MAX_GAUSS_NEWTON_STEPS)
        if new_mode is None or local.holds_at(problem, target, new_mode):
            break
        mode = new_mode
    return local


def restore_stated_errors(
    problem: InverseProblem, target: PosteriorDensity, mode: AbstractMode
) -> tuple[PosteriorDensity, AbstractMode]:
    """Return the density of `problem` with the solvers of `target`, and `mode` with that density's linearisation."""
    if not target.likelihood.problem.error_structure:
        return target, mode
    stated_target = _replace_problem(target, problem, mode)
    if _has_damped_curvature(target) and isinstance(mode, ParameterMode):
        outputs = stated_target.forward(mode.state[None])[0]
        if np.isfinite(outputs).all():
            linearisation = stated_target.linearise(mode.state, outputs, mode.linearisation.steps)
            mode = replace(mode, linearisation=linearisation)
    return stated_target, mode


def _has_damped_curvature(target: PosteriorDensity) -> bool:
    structure = target.likelihood.problem.error_structure
    return bool(structure and structure.curvature_dampings)


def _replace_problem(target: PosteriorDensity, problem: InverseProblem, mode: AbstractMode) -> PosteriorDensity:
    new_target = replace(target, forward=target.forward.with_problem(problem))
    noise = new_target.compute_noise_sd(mode.state, mode.linearisation.outputs)
    return replace(new_target, likelihood=create_likelihood(problem, target.likelihood.error, noise))
