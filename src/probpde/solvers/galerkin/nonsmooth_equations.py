"""Steady equations with a root, a jump or a pole that the solution reaches, as in a catalyst with a dead core.

Newton's method cycles there, so each *linearisation* runs it on ever narrower smoothings of those terms, and has the
limit as its target. Continuation, deflation and the finer solve then see an equation that one step solves.
"""

from dataclasses import dataclass
from functools import partial

from probpde.errors import CheckFailure, DegenerateError, FailureCode
from probpde.numerics.arrays import Floats
from probpde.solvers.discrete_equations import AbstractDiscreteEquations, NewtonSolution
from probpde.solvers.galerkin.nonlinear import GalerkinEquations, GalerkinLinearisation, create_jacobian
from probpde.solvers.galerkin.posterior import GalerkinField, GalerkinMean
from probpde.solvers.galerkin.probes import Probes
from probpde.solvers.galerkin.reduced_basis import Resolvent
from probpde.solvers.galerkin.smoothed_newton import SmoothedNewton, get_final_width
from probpde.solvers.galerkin.smoothing import ArgumentRanges, SmoothedForm, get_smoothed_form, has_dead_core_term
from probpde.solvers.galerkin.weak_form import WeakForm

# By the maximum principle the error is below the width, which is relative to a range and not to an sd.
_ERROR_TO_WIDTH_RATIO = 4.0
# As fractions of an argument's range. Coarse cells undershoot zero by up to the first at a front that they do not
# resolve. A verified solution may do so by the second, since the argument may otherwise be negative in the limit too.
_MAX_UNDERSHOOT = 0.3
_MAX_VERIFIED_UNDERSHOOT = 2e-3

UNDERSHOOT = CheckFailure(
    FailureCode.UNRESOLVED_NONLINEARITY,
    "the argument of a root or a denominator passes zero; if that is intended, write it as max(..., 0)",
)


@dataclass(frozen=True, eq=False)
class NonsmoothEquations(GalerkinEquations):
    """Where no nonsmooth term is active, these are the ordinary equations."""

    def linearise(self, state: Floats) -> GalerkinLinearisation:
        key = "nonsmooth", state.tobytes(), *self.values.items()
        limit = self.reference.linearisations.get_or_compute(key, partial(self._find_limit, state))
        return super().linearise(state) if limit is None else _ConvergedLinearisation(self, state, *limit)

    def validate_state(self, state: Floats) -> None:
        ranges = self._measure_arguments(state)
        if not self._form.is_active(ranges) or self._form.compute_undershoot(ranges) > _MAX_UNDERSHOOT:
            super().validate_state(state)

    @property
    def _form(self) -> SmoothedForm:
        return get_smoothed_form(self.reference.weak_form)

    def _measure_arguments(self, *states: Floats) -> ArgumentRanges:
        return self._form.measure_arguments(self.discretisation, self.values, states)

    def _find_limit(self, state: Floats) -> tuple[Resolvent, Floats] | None:
        """Return the last Jacobian and the step to the solution, or None if a Newton step meets no nonsmooth term."""
        if not self._form.is_active(self._measure_arguments(state)):
            target = super().linearise(state).target.state
            if not self._form.is_active(self._measure_arguments(state, target)):
                return None
        solution, matrix = SmoothedNewton(self.discretisation, self.values).find_solution(state)
        if self._form.compute_undershoot(self._measure_arguments(solution)) > _MAX_UNDERSHOOT:
            raise DegenerateError("the solution passes a value at which a root or a denominator is zero")
        return create_jacobian(self.discretisation, matrix), solution - state


class _ConvergedLinearisation(GalerkinLinearisation):
    """Its target is the solution, so every further step leads there too."""

    is_converged = True

    def take_chord_step(self, state: Floats) -> NewtonSolution:
        return self.target

    def reuse_for(self, equations: AbstractDiscreteEquations, state: Floats) -> GalerkinLinearisation:
        assert isinstance(equations, GalerkinEquations)
        return equations.linearise(state)


def estimate_smoothing_error(field: GalerkinField, probes: Probes) -> float:
    """Return the relative error that active nonsmooth terms add everywhere.

    The error in the cell of a front is erratic, and it shifts the whole of a dead core.
    """
    if _measure_active_arguments(field.mean) is None:
        return 0.0
    mean = field.mean
    width_error = _ERROR_TO_WIDTH_RATIO * get_final_width(mean.discretisation.pde_system)
    restoring_effect = SmoothedNewton(mean.discretisation, mean.values).estimate_restoring_effect(mean.state)
    return probes.estimate_relative_error(field) + width_error + restoring_effect


def check_undershoot(mean: GalerkinMean) -> CheckFailure | None:
    ranges = _measure_active_arguments(mean)
    if (
        ranges
        and get_smoothed_form(mean.discretisation.weak_form).compute_undershoot(ranges) > _MAX_VERIFIED_UNDERSHOOT
    ):
        return UNDERSHOOT
    return None


def _measure_active_arguments(mean: GalerkinMean) -> ArgumentRanges | None:
    discretisation = mean.discretisation
    if not (
        discretisation.pde_system.has_branches and select_equations_type(discretisation.weak_form) is NonsmoothEquations
    ):
        return None
    form = get_smoothed_form(discretisation.weak_form)
    ranges = form.measure_arguments(discretisation, mean.values, [mean.state])
    return ranges if form.is_active(ranges) else None


def select_equations_type(weak_form: WeakForm) -> type[GalerkinEquations]:
    """Each smoothed solve takes many factorisations, which beyond one dimension only a dead core justifies."""
    pde_system = weak_form.pde_system
    is_worthwhile = pde_system.domain.dimension == 1 or has_dead_core_term(pde_system)
    return NonsmoothEquations if is_worthwhile and get_smoothed_form(weak_form).terms else GalerkinEquations
