"""Detection of a shock, at which the steepest gradient grows with every refinement level."""

from probpde.errors import CheckFailure, FailureCode
from probpde.model.system import PdeSystem

MAX_GRADIENT_RATIO = 1.4
"""A larger ratio between the steepest gradients of two levels is reported as a shock."""

SHOCK = CheckFailure(
    FailureCode.SHOCK, "the solution steepens into a shock, which the nodes cannot resolve; add a small diffusion term"
)


def can_form_shocks(pde_system: PdeSystem) -> bool:
    """Whether a first-order equation is nonlinear in a spatial derivative."""
    return any(
        not form.is_linear and form.order == 1 and any(any(term.orders) for term in form.nonlinear_terms)
        for form in pde_system.equations
    )
