"""Derivatives of steady Galerkin solutions in unknown functions, against differences and the local engine."""

import numpy as np
import pytest
from helpers import SQUARE, build_problem

from probpde.inference.forward.jacobians import Differentiator
from probpde.inference.forward.parameter_space import Truncation, get_state_size
from probpde.inference.refinement.coarse_solvers import create_coarse_forward

TERM_COUNT = 3
# The last two lie on the boundary, where a derivative is that of the numerical gradient.
SENSORS = {"x": [0.2, 0.6, 0, 1], "y": [0.3, 0.55, 0.4, 0.7], "z": [0.4, 0.6, 0.3, 0.55]}
CONDUCTION = "-div(exp(f)*grad(u)) = 10"
CONDITIONS = {"x = 0": "u = y", "boundary": "exp(f)*dn(u) = 1 - 2*u"}
CASES = {
    "conductivity": (CONDUCTION, CONDITIONS, {}),
    "conductivity in 3-D": (CONDUCTION, CONDITIONS, {"domain": SQUARE | {"z": [0, 1]}}),
    "nonlinear": (
        "-div(exp(f)*(1 + u^2)*grad(u)) = 10",
        {"x = 0": "u = y + f", "boundary": "exp(f)*dn(u) = 1 - u^3"},
        {"solver": {"branches": "first"}},
    ),
    "scalar and point source": (
        ["-laplace(u) + f*u_y = q + exp(f)*delta(x - 0.4)*delta(y - 0.7)", "integral(exp(f)*u) = 1"],
        "u = 0",
        {"scalars": ["q"]},
    ),
}


def compute_jacobian(equations, conditions, options, engine):
    """Return the adjoint Jacobian in the leading coefficients, with the forward model and the state."""
    domain = options.get("domain", SQUARE)
    table = {name: SENSORS[name] for name in domain} | {"u": [1, 2, 3, 4]}
    blocks = [{"file": table, "noise": 1, "observe": text, "value": "u"} for text in ("u", "exp(f)*u_x")]
    # In 3-D, a function of all coordinates would spend seconds on its eigendecomposition.
    parameters = {"f": f"GaussianField(x, {list(domain)[-1]}, sd=0.5, length=1.5)"}
    options = options | {"domain": domain, "solver": options.get("solver", {}) | {"engine": engine}}
    problem = build_problem(equations, conditions, parameters=parameters, data=blocks, **options)._inverse_problem
    state = np.pad(np.random.default_rng(0).standard_normal(TERM_COUNT), (0, get_state_size(problem) - TERM_COUNT))
    forward = create_coarse_forward(problem, str, state=state)[0]
    differentiator = Differentiator(forward)
    linearisation = differentiator.linearise(forward.evaluate_state(state), Truncation(problem, {"f": TERM_COUNT}))
    assert differentiator.has_adjoints
    return linearisation.jacobian[:TERM_COUNT], forward, state


@pytest.mark.parametrize("name", CASES)
def test_galerkin_adjoint_matches_finite_differences(name):
    jacobian, forward, state = compute_jacobian(*CASES[name], "galerkin")
    steps = 1e-3 * np.eye(TERM_COUNT, len(state))
    differences = (forward(state + steps) - forward(state - steps)) / 2e-3
    assert np.all(np.abs(jacobian - differences) < 1e-3 * np.abs(jacobian).max(axis=0) + 1e-7)


def test_galerkin_adjoint_matches_that_of_the_local_engine():
    galerkin, local = (compute_jacobian(*CASES["conductivity"], engine)[0] for engine in ("galerkin", "local"))
    np.testing.assert_allclose(galerkin, local, atol=0.02 * np.abs(local).max())
