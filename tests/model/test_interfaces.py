"""Interface conditions where the coefficient both jumps and depends on the solution."""

import numpy as np
import pytest
from helpers import SQUARE, build_problem

import probpde


@pytest.mark.parametrize(
    "equation", ["div(k*(1 + u^2)*grad(u)) = 0", "diff(k*(1 + u^2)*u_x, x) + diff(k*(1 + u^2)*u_y, y) = 0"]
)
def test_nonlinear_conductivity_with_a_jump_matches_the_kirchhoff_transform(equation):
    conditions = {"x = 0": "u = 0", "x = 1": "u = 1", "boundary": "dn(u) = 0"}
    content = build_problem(
        equation, conditions, SQUARE, define={"k": "where(x < 0.5, 1, 4)"}, solver={"branches": "first"}
    )
    x = np.array([0.2, 0.45, 0.55, 0.9])
    u = probpde.solve(content).mean(np.column_stack([x, np.full(4, 0.3)]))
    # u + u³/3 is linear in the resistance from x = 0.
    resistance = np.minimum(x, 0.5) + np.maximum(x - 0.5, 0) / 4
    assert u + u**3 / 3 == pytest.approx(4 / 3 * resistance / 0.625, abs=2e-3)
