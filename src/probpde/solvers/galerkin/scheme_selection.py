"""Which scheme solves a discretisation, and how its tolerance falls from one level to the next."""

from probpde.solvers.discrete_equations import LinearisationPoint
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.fallback_scheme import FallbackScheme
from probpde.solvers.galerkin.linear_scheme import LinearScheme
from probpde.solvers.galerkin.nonlinear import NewtonStepScheme
from probpde.solvers.galerkin.nonsmooth_equations import select_equations_type
from probpde.solvers.galerkin.radau_scheme import RadauScheme, has_long_record, supports_radau_steps
from probpde.solvers.galerkin.schemes import AbstractScheme
from probpde.solvers.galerkin.stepping import SteppingScheme, needs_time_stepping
from probpde.solvers.galerkin.weak_form import WeakForm
from probpde.solvers.transient.output_times import OutputTimes

TOLERANCE_REDUCTION = 1.4
"""Each level divides the tolerance by this, so that the comparison of levels sees the error of the algebra too."""

# Time steps use up their tolerance, and their error falls more slowly than it does, so the finer solve needs more.
_STEPPING_TOLERANCE_REDUCTION = 3.0
_MIN_TOLERANCE = 1e-9


def get_tolerance_reduction(weak_form: WeakForm) -> float:
    takes_steps = needs_time_stepping(weak_form) or supports_radau_steps(weak_form)
    return _STEPPING_TOLERANCE_REDUCTION if takes_steps else TOLERANCE_REDUCTION


def create_scheme(
    discretisation: Discretisation,
    tolerance: float,
    output_times: OutputTimes | None,
    linearisation_point: LinearisationPoint | None,
    *,
    for_inference: bool,
) -> AbstractScheme:
    """`output_times` is None for a steady problem, which needs a `linearisation_point` if it is nonlinear."""
    tolerance = max(tolerance, _MIN_TOLERANCE)
    weak_form = discretisation.weak_form
    if weak_form.pde_system.has_branches:
        assert linearisation_point is not None
        return NewtonStepScheme(discretisation, tolerance, linearisation_point, select_equations_type(weak_form))
    if output_times is None:
        return LinearScheme(discretisation, tolerance, None, for_inference=for_inference)
    is_banded = supports_radau_steps(weak_form)
    stepping = (RadauScheme if is_banded else SteppingScheme)(discretisation, tolerance, output_times)
    if needs_time_stepping(weak_form):
        return stepping
    if is_banded and not has_long_record(weak_form.pde_system, discretisation.reference_values):
        return stepping
    return FallbackScheme(LinearScheme(discretisation, tolerance, output_times, for_inference=for_inference), stepping)
