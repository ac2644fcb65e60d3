"""The affine decomposition of an operator into factors of the parameters and spatial terms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.namespace import Namespace
from probpde.solvers.galerkin.integrals import CellRegion, Integral, PointRegion, Slot
from probpde.solvers.galerkin.separation import separate_operator

NAMESPACE = Namespace(["u"], ["x", "y"], ["a", "b"], {})
PARAMETERS = {"a", "b"}
KEY = Slot(0), None
TEMPLATES = [
    "({} + {})",
    "({} - {})",
    "({}*{})",
    "({}/(1 + ({})^2))",
    "({}/(a*(1 + x)) + {})",
    "(({} + {})^2)",
    "(sin({})*{})",
    "where(x < 0.5, {}, {})",
    "where(a < b, {}, {})",
    "where(y < a, {}, {})",
]
FORMULAS = st.recursive(
    st.sampled_from(["a", "b", "x", "y", "2", "0.3", "exp(-a)", "a*x", "b^-2*y"]),
    lambda operands: st.builds(str.format, st.sampled_from(TEMPLATES), operands, operands),
    max_leaves=8,
)


def separate_formula(text, region=None):
    return separate_operator([Integral(region or CellRegion(), {KEY: NAMESPACE.parse_scalar(text)})], PARAMETERS)


def assert_terms_sum_to_formula(affine, text):
    inputs = dict(zip("abxy", np.random.default_rng(0).uniform(0.2, 1, (4, 30)), strict=True))
    factors = affine.factors.evaluate_columns(inputs, (30,))
    total = np.zeros(30)
    for factor, (integral,), is_fixed in zip(factors.T, affine.operators, affine.is_fixed, strict=True):
        assert is_fixed == PARAMETERS.isdisjoint(integral.names)
        total += factor * integral.formula.evaluate_columns(inputs, (30,))[:, 0]
    assert affine.factors.names <= PARAMETERS
    np.testing.assert_allclose(total, Formula(NAMESPACE.parse_scalar(text))(inputs), rtol=1e-9, atol=1e-9)


@settings(max_examples=100)
@given(FORMULAS)
def test_separated_terms_sum_to_the_formula(text):
    assert_terms_sum_to_formula(separate_formula(f"x + {text}"), f"x + {text}")


@pytest.mark.parametrize(
    ("text", "expected_is_fixed"),
    [
        ("sin(x)*y", [True]),
        ("a*b*x + a*b*y", [True]),
        ("exp(a + b)*x/(a*(1 + y))", [True]),
        ("where(x < 0.5, a, b*y)", [True, True]),
        ("where(a < b, x, y)", [True, True]),
        ("(a + x)^2", [True, True, True]),
        ("b*y + a*exp(-a*x)", [False, True]),
        ("where(x < a, 1, 2)", [False]),
        ("(1 + a*x + b*y + a*b*sin(x))^4", [False]),
    ],
)
def test_separation_finds_the_terms_that_need_one_assembly(text, expected_is_fixed):
    affine = separate_formula(text)
    assert sorted(affine.is_fixed) == expected_is_fixed
    assert_terms_sum_to_formula(affine, text)


@pytest.mark.parametrize(("names", "is_fixed"), [(frozenset(), True), (frozenset("a"), False)])
def test_term_at_a_point_is_fixed_unless_a_parameter_moves_the_point(names, is_fixed):
    assert separate_formula("b", PointRegion(build_rule=None, names=names)).is_fixed == [is_fixed]
