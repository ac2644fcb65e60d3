"""Errors in formulas: where their messages point, and the limits that keep parsing finite."""

import random
import re

import fuzz_formulas
import pytest
from helpers import build_problem

from probpde import InputError


@pytest.mark.parametrize(
    ("equation", "define", "message"),
    [
        ("u_xx = 2*sidde + 1", {"side": 1}, "did you mean 'side'? (at character 10 of \"u_xx = 2*>>>sidde + 1\")"),
        ("u_xx = 1 + sin(x, 2)", {}, "1 + >>>sin(x, 2)"),
        ("u_xx = x + 1/(2 - 2)", {}, "x + >>>1/(2 - 2)"),
        ("u_xx = a", {"a": "1 + b", "b": "x + lg(x)"}, "x + >>>lg(x)"),
    ],
)
def test_error_message_marks_invalid_subexpression_once(equation, define, message):
    with pytest.raises(InputError, match=re.escape(message)) as raised:
        build_problem(equation, define=define)
    assert str(raised.value).count(">>>") == 1


@pytest.mark.parametrize("source", ["sinh(" * 40 + "u" + ")" * 40, "sin(tanh((x + u + 1)^1000))"], ids=["deep", "wide"])
def test_hyperbolic_functions_are_not_expanded(source):
    assert not build_problem(f"u_xx = {source}")._inverse_problem.systems[0].equations[0].is_linear


def test_integral_nesting_depth_is_limited():
    with pytest.raises(InputError, match="nested too deeply"):
        build_problem("u_xx = 1", predict={"p": "integral(" * 9 + "u" + ", x, 0, x)" * 8 + ", x, 0, 1)"})


def test_coordinate_range_that_would_overflow_is_rejected():
    with pytest.raises(InputError, match="limited to"):
        build_problem("u_xx = 1", domain={"x": [0, "1e308"]})


def test_integration_limit_cannot_use_normal_outside_boundary_integral():
    with pytest.raises(InputError, match="only inside an integral over the boundary"):
        build_problem("u_xx = 1", predict={"p": {"observe": "integral(u, x, 0, normal(x))", "at": {"x": 1}}})


def test_nested_derivatives_beyond_the_limit_are_rejected():
    with pytest.raises(InputError, match="derivatives are limited to order 8"):
        build_problem("u_xx = " + 3 * "diff(" + "erf(x)" + 3 * ", x, x, x)")


def test_fuzzed_formulas_are_accepted_or_rejected_without_crashing():
    generator = random.Random(7)
    statuses = {fuzz_formulas.load_problem(fuzz_formulas.generate_problem(generator)[1]) for _ in range(300)}
    assert statuses == {"accepted", "rejected"}
