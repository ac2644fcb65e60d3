"""Divergence forms of field equations: the identity equation = div(flux) + remainder, and where none exists."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import sympy
from helpers import LINE, SQUARE, build_problem

from probpde.model.formulas.evaluation import Formula

JUMP = "where(x < 0.5, 1, 4)"
PARAMETERS = {"k": "LogNormal(0, 1)"}
LINEAR_COEFFICIENTS = ["2.5", "k", "(1 + x^2)", "exp(k*x*y)", "(1 + x + 3*y)/k"]
SECOND_ORDER_TERMS = [
    "div({a}*grad(u))",
    "diff({a}*u_x, x)",
    "diff({a}*v_x, y)",
    "{a}*laplace(u)",
    "{a}*u_xx",
    "{a}*v_xy",
    "{a}*div({b}*grad(v))",
    "diff({a}*u, x, y)",
    "div({a}*grad(u) - [{b}, 1]*u)",
]
LOWER_ORDER_TERMS = [
    "{a}*u_x",
    "dot([{a}, {b}], grad(v))",
    "{a}*diff(u^2/2, y)",
    "{a}*u_x*v_y",
    "diff(u*v, x)^2",
    "{a}",
]


def build_system(equation, conditions="u = 0", domain=LINE, **keys):
    return build_problem(equation, conditions, domain, **keys)._inverse_problem.systems[0]


def draw_terms(generator, templates, coefficients):
    terms = []
    for template in generator.choice(templates, 2, replace=False):
        first, second = generator.choice(coefficients, 2)
        terms.append(template.format(a=first, b=second))
    return " + ".join(terms)


def assert_divergence_identity(system):
    """Compare both sides at random values of the coordinates, the parameters and every derivative of every field."""
    for equation, form in zip(system.equations, system.divergence_forms, strict=True):
        assert len(form.fluxes) == system.domain.dimension
        assert max(part.order for part in (*form.fluxes, form.remainder)) <= 1
        derivative_symbols = system.unexpanded_equations[equation].derivative_symbols
        derivatives = [
            derivative_symbols.compute_total_derivative(flux.expression, axis) for axis, flux in enumerate(form.fluxes)
        ]
        formula = Formula(equation.expression, form.remainder.expression, *derivatives)
        generator = np.random.default_rng(0)
        inputs = {name: generator.uniform(0.1, 0.9, 20) for name in sorted(formula.names)}
        columns = formula.evaluate_columns(inputs, (20,))
        assert columns[:, 1:].sum(axis=1) == pytest.approx(columns[:, 0], rel=1e-10, abs=1e-10)


@pytest.mark.parametrize("seed", range(12))
def test_divergence_forms_equal_random_systems(seed):
    generator = np.random.default_rng(seed)
    # A jump together with a nonlinear coefficient is refused in 2-D, so the seeds alternate between them.
    if seed % 2:
        coefficients = [*LINEAR_COEFFICIENTS, "max(x, y)"]
        diffusion = f"div({JUMP}*grad({{field}}))"
    else:
        coefficients = [*LINEAR_COEFFICIENTS, "(2 + sin(u))", "(1 + v^2)*y"]
        diffusion = "div(grad({field})/sqrt(1 + dot(grad(u), grad(u))))"
    equations = []
    for field in "uv":
        second_order = draw_terms(generator, SECOND_ORDER_TERMS, coefficients)
        lower_order = draw_terms(generator, LOWER_ORDER_TERMS, coefficients)
        equations.append(f"{diffusion.format(field=field)} + {second_order} = {lower_order}")
    system = build_system(equations, ["u = 0", "v = 0"], SQUARE, fields=["u", "v"], parameters=PARAMETERS)
    assert_divergence_identity(system)


@pytest.mark.parametrize(
    ("equation", "fluxes", "remainder"),
    [
        ("-div(k*grad(u)) = x", ["-k*u_x", "-k*u_y"], "-x"),
        ("k*laplace(u) = 0", ["k*u_x", "k*u_y"], "0"),
        ("x^2*u_xx + u_yy = 0", ["x**2*u_x", "u_y"], "-2*x*u_x"),
        ("u*laplace(u) = 1", ["u*u_x", "u*u_y"], "-u_x**2 - u_y**2 - 1"),
        ("laplace(u) + dot([y, k], grad(u)) + x*u_x = 0", ["u_x", "u_y"], "y*u_x + k*u_y + x*u_x"),
        ("laplace(u) + diff(u^2, x) = 0", ["u_x + u**2", "u_y"], "0"),
    ],
)
def test_divergence_form_has_expected_fluxes_and_remainder(equation, fluxes, remainder):
    (form,) = build_system(equation, domain=SQUARE, parameters=PARAMETERS).divergence_forms
    for part, expected in zip([*form.fluxes, form.remainder], [*fluxes, remainder], strict=True):
        assert sympy.expand(part.expression - sympy.sympify(expected)) == 0


def test_flux_keeps_a_discontinuous_coefficient():
    (form,) = build_system(f"diff({JUMP}*u_x, x) = 0").divergence_forms
    assert form.fluxes[0].formula({"x": [0.2, 0.8], "u_x": 1.0}) == pytest.approx([1, 4])
    assert form.remainder.expression == 0


def test_outer_coefficient_may_jump_along_another_axis():
    assert_divergence_identity(build_system(f"u_xx + {JUMP}*u_yy = 1", domain=SQUARE))


def test_unknown_function_is_differentiated_only_outside_the_flux():
    parameters = {"f": "GaussianField(x, length=0.3, sd=1)"}
    (conservative,) = build_system("diff(exp(f)*u_x, x) = 1", parameters=parameters).divergence_forms
    assert conservative.remainder.expression == -1
    (nonconservative,) = build_system("exp(f)*u_xx = 1", parameters=parameters).divergence_forms
    assert "diff(f, x)" in str(nonconservative.remainder.expression)


@pytest.mark.parametrize(
    ("equation", "keys"),
    [
        ("u_xxxx = 1", {"conditions": ["u = 0", "u_x = 0"]}),
        ("u_xx + u_xx^3 = 1", {}),
        ("u_xx + step(u_xx) = 1", {}),
        ("(1 + u_x^2)*u_xx = 1", {}),
        (f"{JUMP}*u_xx = 1", {}),
        (f"diff({JUMP}*u, x, x) = 1", {}),
        (f"u_xx + diff({JUMP}, x)*u = 1", {}),
        (f"u_xx + diff({JUMP}*u, x)^2 = 1", {}),
        ("(1 + x)*u_xx = u", {"conditions": {}, "domain": {"x": {"range": [0, 1], "periodic": True}}}),
    ],
)
def test_divergence_form_is_none_without_an_equivalent_first_order_flux(equation, keys):
    assert build_system(equation, **keys).divergence_forms == (None,)


@pytest.mark.parametrize(
    ("equation", "initial_conditions"),
    [
        ("u_t = div((1 + u^2)*grad(u))", "u = x"),
        (f"{JUMP}*u_t = div({JUMP}*grad(u))", "u = x"),
        ("u_t = where(t < 0.5, 1, 2)*(1 + x)*laplace(u) + delta(t - 0.3)", "u = 0"),
        ("u_t = laplace(u) + (1 + x)*u_xxt + laplace(u_t)", "u = 0"),
        ("u_tt = div(k*grad(u))", ["u = x", "u_t = 0"]),
    ],
)
def test_transient_system_has_divergence_forms_in_its_spatial_system(equation, initial_conditions):
    conditions = {"t = 0": initial_conditions, "boundary": "u = 0"}
    system = build_system(equation, conditions, {"x": [0, 1], "t": [0, 1], "y": [0, 1]}, parameters=PARAMETERS)
    assert system.divergence_forms == (None,)
    assert_divergence_identity(system.spatial_system)
    form = system.spatial_system.divergence_forms[0]
    for part in (*form.fluxes, form.remainder):
        assert all(sum(term.orders) <= 1 for term in system.time.derivative_symbols.rates.find_terms(part.expression))


def test_divergence_forms_cover_scalars_and_merged_experiments():
    assert_divergence_identity(build_system(["(1 + B^2)*u_xx = B", "integral(u, over=domain) = 1"], scalars=["B"]))
    experiments = {"low": {"define": {"q": 1}}, "high": {"define": {"q": "2*x"}}}
    assert_divergence_identity(build_system("diff((1 + x)*u_x, x) = q", experiments=experiments))


def test_divergence_form_lists_surface_sources():
    (form,) = build_system("-u_xx = 3*delta(x - 0.25)").divergence_forms
    ((equation_index, strength, level_set),) = form.surface_sources
    assert (equation_index, strength, level_set) == (0, -3, sympy.Symbol("x") - 0.25)
    assert form.remainder.expression == 0


def test_divergence_forms_are_lazy_and_survive_pickling():
    system = build_system("diff((1 + x)*u_x, x) = 1")
    assert "divergence_forms" not in vars(system)
    assert_divergence_identity(pickle.loads(pickle.dumps(system)))


def test_system_with_replaced_equations_does_not_inherit_divergence_forms():
    system = build_system("u_xx = u^3", sampler={"method": "pseudo-marginal"})
    assert_divergence_identity(system)
    assert replace(system, equations=(system.monotone_split.linear,)).divergence_forms == (None,)
