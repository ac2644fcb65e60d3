import contextlib
import math

import numpy as np
import pytest
import scipy.special
import scipy.stats
import sympy
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from probpde import InputError
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.interval_arithmetic import compute_bounds
from probpde.model.formulas.namespace import Namespace
from probpde.model.priors.hierarchy import parse_prior

NAMESPACE = Namespace(["u"], ["x", "y"], [], {})


def evaluate_formula(text, namespace=NAMESPACE, **inputs):
    return float(Formula(namespace.parse_scalar(text))(inputs))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2 + 3*4^2/8 - 1", 7),
        ("-2^2", -4),
        ("2**3^2", 512),
        ("2^-1 − .5e1", -4.5),
        ("007 + 1.", 8),
        ("atan2(1, -1) + acos(0) + sqrt(16)", 1.25 * math.pi + 4),
        ("erf(x) + erfc(x) + cosh(x)^2 - sinh(x)^2", 2),
        ("max(x, 0.1, -3) + min(x, 2) + abs(-x)", 0.9),
        ("step(0) + step(-1e-300) + step(x - 0.3)", 2),
        ("where(0 < x <= 0.3 and not x > 1, 5, log(-x))", 5),
        ("where(x < 0.3 or x != 0.3, 1, 2)", 2),
        ("dot([1, 2*x], 3*[1, 1] - [0, 1]/2)", 4.5),
        ("exp(1e5*(x - 0.3))", 1),
        ("diff(abs(x - 1) + x^3, x)", -0.73),
        ("asin(sin(x)) + atan(tan(x)) + tanh(x)*cosh(x)/sinh(x) + log(exp(cos(0)))", 2.6),
        ("diff(x^4, x, x) + diff(erf(x - 0.3), x)*sqrt(pi)", 3.08),
        ("1 +\n x", 1.3),
        ("2 × 3 – 1·x\xa0+ where(x ≤ 1 and x ≠ 0, 4 ÷ 2, 0)", 7.7),
    ],
)
def test_formula_evaluates_operators_and_functions(text, expected):
    assert evaluate_formula(text, x=0.3) == pytest.approx(expected)


@pytest.mark.parametrize("name", [*"EISNQκµ", "beta", "gamma", "delta", "lambda", "T_air", "pi", "exp", "if", "_0"])
def test_declared_name_shadows_builtins_and_keywords(name):
    assert evaluate_formula(f"2*{name} + exp(0)", Namespace(["T"], ["x"], [], {name: 4})) == 9


def test_derivatives_follow_product_and_chain_rules():
    inputs = {"u": 2, "u_x": 3, "u_y": 5, "u_xx": 7, "u_yy": 11, "u_xy": 13, "x": 0.5, "y": 0.25}
    assert evaluate_formula("div(x*y*grad(u))", **inputs) == pytest.approx(0.125 * 18 + 0.25 * 3 + 0.5 * 5)
    assert evaluate_formula("diff(u^2, x, y) - u_yx + laplace(u)", **inputs) == pytest.approx(2 * 15 + 4 * 13 - 13 + 18)
    assert evaluate_formula("dn(u) + normal(y)", **inputs, **{"normal(x)": 0.6, "normal(y)": 0.8}) == pytest.approx(6.6)
    assert str(Namespace(["u"], ["r", "theta"], [], {}).parse_scalar("u_thetar")) == "u_rtheta"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').system('true')", "'.' has no meaning"),
        ("open('f')", "unknown function 'open'"),
        ("(lambda: 1)()", "':' has no meaning"),
        ("[x for x in y]", "operator is missing"),
        ("2x", r"operator is missing.*2>>>x"),
        ("2(x + 1)", "operator is missing"),
        ("x(1 + y)", "not a function"),
        ("1,5*x", "decimals take a point"),
        ("(x + 1", "brackets do not match"),
        ("x +* 1", "out of place"),
        ("x²", r"'²' has no meaning.*x\^2.*x>>>²"),
        ("∂u/∂x", "write a derivative as u_x"),
        ("x < 1 && y < 1", "join conditions with and"),
        ("\\frac{x}{2}", "not LaTeX"),
        ("sin(x*(y + 1) + 2", r"close this one.*sin>>>\(x"),
        ("sin(x)) + (2", r"remove this one.*sin\(x\)>>>\)"),
        ("[x + 1)", "brackets do not match"),
        ("", "empty"),
        ("9**9**9", "finite"),
        ("1e999", "finite"),
        ("x/(y - y)", "finite"),
        ("sqrt(-1)", "finite"),
        ("sinn(x)", "did you mean 'sin'"),
        ("sin(x, y)", "takes 1 argument"),
        ("grad(u)", "vector is used where"),
        ("div([x])", "length 2"),
        ("x*(y < 1)", "use where"),
        ("diff(u, z)", "coordinate is needed"),
        ("u_xxxxxxxxx", "order 8"),
        ("(" * 60 + "x" + ")" * 60, "nested"),
        ("-" * 9000 + "x", "nested"),
        ("x+" * 6000 + "x", "limit is 10,000"),
    ],
    ids=lambda argument: argument[:20],
)
def test_invalid_formula_raises_input_error(text, message):
    with pytest.raises(InputError, match=message):
        NAMESPACE.parse_scalar(text)


def test_namespace_rejects_invalid_declarations():
    with pytest.raises(InputError, match="derivative"):
        Namespace(["u"], ["x"], ["u_x"], {})
    with pytest.raises(InputError, match="already declared"):
        Namespace(["u"], ["x"], ["k"], {"k": 1})
    with pytest.raises(InputError, match="a -> b -> a"):
        Namespace(["u"], ["x"], [], {"a": "b", "b": "a"})
    with pytest.raises(InputError, match="u_rr"):
        Namespace(["u"], ["r"], [], {}).parse_scalar("laplace(u)")
    exponential_definitions = {"a0": "x"} | {f"a{n + 1}": f"sin(a{n}) + cos(a{n})" for n in range(60)}
    with pytest.raises(InputError, match="20,000 terms"):
        Namespace(["u"], ["x"], [], exponential_definitions)


def build_formulas(functions):
    return st.recursive(
        st.sampled_from(["x", "y", "0.7", "2", "3.5"]),
        lambda inner: (
            st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner)
            | st.builds("{}({})".format, st.sampled_from(functions), inner)
            | st.builds("({0}/(1 + {1}**2))".format, inner, inner)
            | st.builds("max({}, {})".format, inner, inner)
        ),
        max_leaves=8,
    )


@given(build_formulas(["sin", "cos", "tanh", "atan", "erf", "abs"]))
def test_formula_matches_python_evaluation(text):
    assert evaluate_formula(text, x=0.3, y=-1.2) == pytest.approx(
        eval(text, {**vars(math), "x": 0.3, "y": -1.2}), abs=1e-10
    )


@pytest.mark.parametrize(
    ("text", "x", "expected"),
    [
        ("erfc(20 - x)", 10, scipy.special.erfc(10)),
        ("erfc(-x)", -10, scipy.special.erfc(10)),
        ("(x/1e10)^35", 1.02e10, 1.02**35),
        ("(3e-20*x)^-20.5", 1e20, 3**-20.5),
        ("(((x + x)^1000)^1000)^1000", 0.5, 1),
        ("(x*y)^40", 1e10, 1),
        ("(1 - step(x)) + 1e-20*step(x)", 1, 1e-20),
        ("5e7*(1 - step(x)) + 1e-14*step(x)", 1, 1e-14),
        ("1 - erf(x) + 1e-20", 9, 1e-20),
        ("(1 - tanh(x))/2 + 1e-30", 50, 1e-30),
        ("1e7*(x - 1700000000.1)", 1700000000.1, 0),
        ("where(x/100 <= 0.35, 1, 2)", 35, 1),
        ("sqrt(x/49 - 1)", 49, 0),
        ("sin(atan2(x, x)) + atan2(0, x)", 0, 0),
        ("diff(tanh(x), x)", 30, 4 * math.exp(-60)),
        ("diff(tanh(x), x, x, x)", 1000, 0),
        ("diff(erfc(30 - x), x)", 29, 2 / math.sqrt(math.pi) / math.e),
        ("diff((x/1e10)^35, x, x)", 1e10, 35 * 34e-20),
    ],
)
def test_formula_is_rounded_as_written(text, x, expected):
    assert evaluate_formula(text, x=x, y=1e-10) == pytest.approx(expected, rel=1e-13, abs=0)


def build_extreme_formulas():
    """Sums, saturating functions and high powers of scaled names. Only factors that are powers of 2 are reordered."""
    leaves = st.sampled_from(
        ["x", "y", "1", "0.3", "1e-20", "1e17", "(x/1e10)^35", "(1e-9*x*z)^-40", "y/49", "(z - 0.3)"]
    )
    functions = st.sampled_from(["erf", "erfc", "tanh", "atan", "step", "exp", "sin", "abs"])
    return st.recursive(
        leaves,
        lambda inner: (
            st.builds("({} {} {})".format, inner, st.sampled_from("+-"), inner)
            | st.builds("({} - {} + {})".format, inner, inner, inner)
            | st.builds("{}({}{})".format, functions, st.sampled_from(["", "-"]), inner)
            | st.builds("({}*{})".format, st.sampled_from(["2", "0.125", "1.8446744073709551616e19"]), inner)
        ),
        max_leaves=7,
    )


@settings(max_examples=300)
@given(build_extreme_formulas())
def test_extreme_formulas_match_direct_evaluation(text):
    inputs = {"x": np.float64(1.02e10), "y": np.float64(-7.0), "z": np.float64(0.125)}
    functions = {"erf": scipy.special.erf, "erfc": scipy.special.erfc, "step": lambda z: np.heaviside(z, 1.0)}
    with np.errstate(all="ignore"):
        expected = eval(text.replace("^", "**"), {**vars(np), **functions, **inputs})
    try:
        actual = evaluate_formula(text, Namespace(["u"], list(inputs), [], {}), **inputs)
    except InputError:
        assume("exp" not in text)  # A constant that overflows is rejected.
        raise
    assert actual == pytest.approx(expected, rel=1e-12, abs=0, nan_ok=True)


@given(build_formulas(["sin", "cos", "tan", "tanh", "sinh", "cosh", "atan", "erf", "erfc", "exp"]))
def test_derivatives_match_sympy(text):
    reference = sympy.sympify(text.replace("max(", "atan2(")).diff("x", "y")
    expected = float(reference.subs({"x": 0.3, "y": 0.2}))
    assert evaluate_formula(f"diff({text.replace('max(', 'atan2(')}, x, y)", x=0.3, y=0.2) == pytest.approx(
        expected, abs=1e-9
    )


@given(build_formulas(["sin", "cos", "tan", "cosh", "erfc", "abs", "step"]), st.floats(-2, 2), st.floats(1e-3, 2))
def test_interval_bounds_contain_every_value(text, start, width):
    formula = Formula(NAMESPACE.parse_scalar(text))
    x, y = np.random.default_rng(0).uniform(start, start + width, (2, 300))
    lower, upper = compute_bounds(formula, dict.fromkeys("xy", (start, start + width)), 1)
    values = formula({"x": x, "y": y})
    tolerance = 1e-9 * (1 + np.abs(values))
    assert np.all((lower - tolerance <= values) & (values <= upper + tolerance))


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from([*"xyu019()[],+-*/^<=.' ", "u_x", "diff(", "where(", "grad(", " and ", "log(", "1e308"]))
)
def test_parser_returns_formula_or_raises_input_error(fragments):
    with contextlib.suppress(InputError):
        assert Formula(NAMESPACE.parse_scalar("".join(fragments))).names <= {
            "x",
            "y",
            "u",
            "u_x",
            "u_xx",
            "u_xy",
            "u_y",
        }


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("Normal(1, 2*1.5)", scipy.stats.norm(1, 3)),
        ("LogNormal(1, 0.5)", scipy.stats.lognorm(0.5, scale=math.e)),
        ("Uniform(-1, 3)", scipy.stats.uniform(-1, 4)),
        ("LogUniform(1e-5, 0.1)", scipy.stats.loguniform(1e-5, 0.1)),
        ("TruncatedNormal(1, 2, 0, 4)", scipy.stats.truncnorm(-0.5, 1.5, 1, 2)),
        ("TruncatedNormal(0, 1, 40, 50)", scipy.stats.truncnorm(40, 50)),
        ("HalfNormal(2)", scipy.stats.halfnorm(scale=2)),
        ("HalfCauchy(2)", scipy.stats.halfcauchy(scale=2)),
        ("Gamma(3, 2)", scipy.stats.gamma(3, scale=0.5)),
        ("Beta(2, 3)", scipy.stats.beta(2, 3)),
    ],
    ids=lambda argument: argument if isinstance(argument, str) else "",
)
def test_prior_quantiles_match_scipy(text, reference):
    prior = parse_prior(text, NAMESPACE)
    z = np.linspace(-4, 4, 17)
    np.testing.assert_allclose(prior.from_normal(z), reference.ppf(scipy.stats.norm.cdf(z)), rtol=1e-8, atol=1e-12)
    extremes = prior.from_normal(np.array([-300.0, 300.0]))
    assert np.isfinite(extremes).all()
    assert prior.support[0] <= extremes[0] < extremes[1] <= prior.support[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("LogUniform(0, 1)", "0 < a < b"),
        ("Normal(0, -1)", "sd > 0"),
        ("Normal(0)", r"Normal\(mean, sd\)"),
        ("normal(0, 1)", "did you mean 'Normal'"),
        ("Normal(x, 1)", "constant"),
        ("3", r"\[define\]"),
    ],
)
def test_invalid_prior_raises_input_error(text, message):
    with pytest.raises(InputError, match=message):
        parse_prior(text, NAMESPACE)
