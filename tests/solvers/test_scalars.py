"""Scalars and integral constraints, against closed forms."""

import json
import pickle

import numpy as np
import pytest
from helpers import (
    LINE,
    SQUARE,
    assert_error_within_sd,
    assert_moments_match,
    build_problem,
    compute_moments,
    draw_random_points,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special

import probpde
from probpde.errors import InputError
from probpde.numerics.functionals import Functionals
from probpde.solvers.local_engine.solver import LocalSolver

DISC = {"domain": {"x": [-1, 1], "y": [-1, 1]}, "outline": {"ball": {"centre": [0, 0], "radius": 1}}}
X = np.linspace(0, 1, 41)[:, None]


def assert_scalar(solution, name, exact, points=None, size=None, tolerance=1e-3):
    """The error is small, the sd covers it, and the sd is within the tolerance."""
    points = solution.points[:1] if points is None else points
    error = np.abs(solution.mean(points, name) - exact)
    sd = solution.sd(points, name)
    size = size or np.abs(exact).max()
    assert solution.verified
    assert error.max() <= 3 * tolerance * size
    assert sd.max() <= 3 * tolerance * size
    assert np.mean(error <= 3 * sd + 1e-9 * size) >= 0.9


def build_points_at_times(location, times):
    return np.column_stack([np.tile(location, (len(times), 1)), times])


def invert_laplace(evaluate_transform, times):
    """Talbot's inversion of a Laplace transform."""
    angles = (np.arange(24) + 0.5) * np.pi / 24
    contour = angles * (1 / np.tan(angles) + 1j)
    contour_derivative = 1 + 1j * (angles / np.sin(angles) ** 2 - 1 / np.tan(angles))
    rates = 9.6 / np.asarray(times)[:, None]
    return (rates / 24 * np.exp(9.6 * contour) * evaluate_transform(rates * contour) * contour_derivative).real.sum(
        axis=1
    )


def test_multiplier_fixes_the_mean_of_a_pure_neumann_problem():
    equations = ["laplace(u) + m = 3 - 2*pi^2*cos(pi*x)*cos(pi*y)", "integral(u, over=domain) = 0"]
    solution = probpde.solve(build_problem(equations, "dn(u) = 0", SQUARE, scalars=["m"]))
    points = draw_random_points(SQUARE)
    assert_error_within_sd(solution, points, np.cos(np.pi * points).prod(axis=1))
    assert_scalar(solution, "m", 3, size=10)


def test_flow_rate_gives_the_pressure_gradient_in_a_pipe():
    pipe = build_problem(
        ["1e-3*laplace(w) = -G", "integral(w, over=domain) = 2"], "w = 0", fields=["w"], scalars=["G"], **DISC
    )
    assert_scalar(probpde.solve(pipe), "G", 8e-3 * 2 / np.pi, tolerance=1e-4)


def test_flow_rate_gives_the_pressure_gradient_in_a_square_duct():
    odd = np.arange(1, 200, 2)
    rate = (1 - 192 / np.pi**5 * np.sum(np.tanh(odd * np.pi / 2) / odd**5)) / 12
    for total in ("integral(u, over=domain)", "integral(integral(u, x, 0, 1), y, 0, 1)"):
        duct = build_problem(["laplace(u) = -G", f"{total} = 1"], domain=SQUARE, scalars=["G"])
        assert_scalar(probpde.solve(duct), "G", 1 / rate)


def test_floating_conductor_voltage_matches_capacitance():
    # Two circles that are not concentric have a known capacitance.
    holes = {"wire": {"ball": {"centre": [0.3, 0], "radius": 0.25}}}
    equations = ["laplace(u) = 0", "integral(dn(u), over=wire) = 2"]
    conditions = {"wire": "u = V", "outline": "u = 0"}
    solution = probpde.solve(build_problem(equations, conditions, scalars=["V"], holes=holes, **DISC))
    assert_scalar(solution, "V", np.arccosh((1 + 0.25**2 - 0.3**2) / 0.5) / np.pi)


def test_volume_constraint_and_boundary_flux_match_closed_form_in_ball():
    box = {name: [-1, 1] for name in "xyz"}
    equations = ["laplace(u) = -G", "integral(u, over=domain) = 1", "Q = integral(dn(u), over=boundary)"]
    outline = {"ball": {"centre": [0, 0, 0], "radius": 1}}
    ball = build_problem(equations, domain=box, outline=outline, scalars=["G", "Q"])
    solution = probpde.solve(ball)
    assert repr(pickle.loads(pickle.dumps(ball))) == repr(ball)
    assert_scalar(solution, "G", 45 / (4 * np.pi))
    assert_scalar(solution, "Q", -15)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(*[st.integers(-9, 9).map(lambda power: 10.0**power)] * 4)
def test_scalar_is_invariant_to_units(length, field, scalar, row):
    equations = [
        f"u_xx = -G*exp(x/{length})*{field / scalar / length**2}",
        f"{row}*Q = {row * field}",
        f"Q = integral(u, over=domain)/{length}",
    ]
    solution = probpde.solve(build_problem(equations, domain={"x": [0, length]}, scalars=["G", "Q"]))
    assert_scalar(solution, "G", scalar * 2 / (3 - np.e))


def test_normalisation_constraint_gives_eigenvalue():
    equations = ["u_xx + lambda*u = 0", "integral(u^2, x, 0, 1) = 1"]
    guess = {"u": "sin(2*pi*x) + 0.2*x", "lambda": 35}
    solution = probpde.solve(build_problem(equations, scalars=["lambda"], guess=guess, solver={"branches": "first"}))
    assert_error_within_sd(solution, X, np.sqrt(2) * np.sin(2 * np.pi * X[:, 0]))
    assert_scalar(solution, "lambda", 4 * np.pi**2)


def test_point_constraint_gives_drum_eigenvalue():
    equations = ["laplace(u) + k^2*u = 0", "u(x=0, y=0) = 1"]
    drum = build_problem(
        equations, scalars=["k"], guess={"u": "1 - x^2 - y^2", "k": 2}, solver={"branches": "first"}, **DISC
    )
    assert_scalar(probpde.solve(drum), "k", special.jn_zeros(0, 1)[0])


def test_scalars_may_be_coefficients_and_nonlinear_in_conditions():
    equations = ["diff(K*u_x, x) = -2", "u(x=0.5) = 1.5", "T^3 + T = 2*u(x=1)^2"]
    solution = probpde.solve(build_problem(equations, {"x = 0": "u = T^3", "x = 1": "u = 1"}, scalars=["K", "T"]))
    assert len(solution.branches) == 1
    assert_scalar(solution, "K", 0.5)
    assert_scalar(solution, "T", 1)


def test_solutions_that_differ_only_in_a_scalar_are_both_found():
    solution = probpde.solve(build_problem(["u_xx = -12", "B^2 = 4*integral(u, x, 0, 1)"], scalars=["B"]))
    assert sorted(branch.mean([0.5], "B")[0] for branch in solution.branches) == pytest.approx([-2, 2], abs=1e-4)


@pytest.mark.parametrize(
    ("equation", "right_condition", "exact"),
    [
        ("u_xx = -1 - 6*integral(u, x, 0, 1)", "u = 0", lambda x: x * (1 - x)),
        ("diff((1 + integral(u_x^2, x, 0, 1))*u_x, x) = -8/3", "u = 0", lambda x: x * (1 - x)),
        ("u_xx = 2", "u = 2*u(x=0.5) + 3*integral(x*u, x, 0, 1)", lambda x: x**2 - x / 4),
        ("u_xx = x*u_x(x=1) - 1", "u = 0", lambda x: (x - x**3) / 8 + x * (1 - x) / 2),
    ],
)
def test_nonlocal_terms_match_closed_form(equation, right_condition, exact):
    solution = probpde.solve(build_problem(equation, {"x = 0": "u = 0", "x = 1": right_condition}))
    assert_error_within_sd(solution, X, exact(X[:, 0]), reference_error=1e-8)


def test_integrals_resolve_narrow_windows_and_parameter_dependent_limits():
    equations = [
        "u_xx = -pi^2*sin(pi*x)",
        "A = integral(where(abs(x - 0.37) < 1e-3, 500*u, 0), x, 0, 1)",
        "B = integral(exp(-((x - 0.61)/1e-3)^2)*u, over=domain)/(1e-3*sqrt(pi))",
        "C = integral(u, x, 0, a) + u(x=a)",
    ]
    solution = probpde.solve(
        build_problem(equations, scalars=["A", "B", "C"], parameters={"a": "Uniform(0, 1)"}), {"a": 0.3}
    )
    assert_scalar(solution, "A", np.sin(0.37 * np.pi) * np.sinc(1e-3))
    assert_scalar(solution, "B", np.sin(0.61 * np.pi) * np.exp(-((np.pi * 1e-3) ** 2) / 4))
    assert_scalar(solution, "C", (1 - np.cos(0.3 * np.pi)) / np.pi + np.sin(0.3 * np.pi))


@pytest.mark.parametrize("location", [0.2, 0.33, 0.47])
@pytest.mark.parametrize("other", ["integral(peak*u, over=domain)", "1000 + 1e-30*u(x=0.5)"])
def test_weakly_coupled_scalar_does_not_change_field_tolerance(location, other):
    peak = f"exp(-((x - {location})/1e-3)^2)/(1e-3*sqrt(pi))"
    solution = probpde.solve(
        build_problem(["u_xx = -pi^2*sin(pi*x)", f"B = {other}"], scalars=["B"], define={"peak": peak})
    )
    assert_error_within_sd(solution, X, np.sin(np.pi * X[:, 0]))
    assert_scalar(
        solution, "B", np.sin(location * np.pi) * np.exp(-((np.pi * 1e-3) ** 2) / 4) if "peak" in other else 1e3
    )


@pytest.mark.parametrize("location", [0.2, 0.33])
def test_point_constraint_gives_narrow_source_strength(location):
    equations = [f"-u_xx = Q*exp(-((x - {location})/1e-3)^2)/(1e-3*sqrt(pi))", "u(x=0.5) = 1"]
    assert_scalar(probpde.solve(build_problem(equations, scalars=["Q"])), "Q", 2 / location)


@pytest.mark.parametrize("location", [0.13, 0.44, 0.58])
def test_integral_resolves_sharp_function_of_exact_field(location):
    sharp = build_problem(
        ["u_xx = 0", f"B = integral(tanh((u - {location})/0.002), over=domain)"], "u = x", scalars=["B"]
    )
    assert_scalar(probpde.solve(sharp), "B", 1 - 2 * location, size=1)


def test_redundant_constraint_is_not_verified():
    free = build_problem(["u_xx = -G", "u(x=0.25) = u(x=0.75)"], scalars=["G"], solver={"max_points": 400})
    assert not probpde.solve(free, strict=False).verified


def test_inference_handles_parameter_dependent_interface_and_limit():
    def compute_voltage(a):
        return (a + (1 - a) / 5) / (a * a / 2 + a * (1 - a) + (1 - a) ** 2 / 10 + a * a / 2)

    equations = ["diff(where(x < a, 1, 5)*u_x, x) = 0", "integral(u, over=domain) + integral(u, x, 0, a) = 1"]
    data = [{"file": {"V": [1.19]}, "observe": "V", "noise": 0.005}]
    layers = build_problem(
        equations, {"x = 0": "u = 0", "x = 1": "u = V"}, scalars=["V"], parameters={"a": "Uniform(0.2, 0.8)"}, data=data
    )
    grid = np.linspace(0.2, 0.8, 2001)
    assert_moments_match(
        probpde.infer(layers).draws["a"], *compute_moments(grid, -(((compute_voltage(grid) - 1.19) / 0.005) ** 2) / 2)
    )


def test_mean_constraint_handles_point_source():
    waves = np.arange(400)
    rates = np.pi**2 * (waves[:, None] ** 2 + waves**2)
    rates[0, 0] = np.inf
    mode_products = [
        np.where(waves, 2, 1) * np.cos(np.pi * waves * a) * np.cos(np.pi * waves * b)
        for a, b in [(0.3, 0.8), (0.4, 0.9)]
    ]
    equations = ["laplace(u) + delta(x - 0.3, y - 0.4) = m", "integral(u, over=domain) = 0"]
    solution = probpde.solve(build_problem(equations, "dn(u) = 0", SQUARE, scalars=["m"]))
    assert_scalar(solution, "u", np.sum(np.outer(*mode_products) / rates), [[0.8, 0.9]], size=0.15)


def compute_exact_bath(times, diffusion=0.03, load=9.0):
    """Crank's series for a sheet in a stirred bath of twice its volume."""
    roots = np.array(
        [optimize.brentq(lambda q: np.sin(q) + 2 * q * np.cos(q), (n - 0.5) * np.pi, n * np.pi) for n in range(1, 200)]
    )
    decays = np.exp(-np.multiply.outer(np.multiply.outer(diffusion, times), roots**2))
    return load / 3 * (1 - decays @ (12 / (3 + 4 * roots**2)))


def create_bath_problem(equation="2*B_t = -D*c_x(x=1)", initial_conditions=("c = 9", "B = 0"), **options):
    conditions = {"t = 0": list(initial_conditions), "x = 0": "c_x = 0", "x = 1": "c = B"}
    options.setdefault("define", {"D": 0.03})
    return build_problem(
        ["c_t = D*c_xx", equation], conditions, LINE | {"t": [0, 40]}, fields=["c"], scalars=["B"], **options
    )


@pytest.mark.parametrize(
    ("equation", "initial_conditions"),
    [
        ("2*B_t = -D*c_x(x=1)", ["c = 9 + B", "B = 0"]),
        ("2*B_t + integral(c_t, over=domain) = 0", ["c = 9", "B = 0"]),
        ("2*B + integral(c, x, 0, 1) = 9", ["c = 9"]),
        ("exp(B)*(2*B_t + integral(D*dn(c), over=boundary)) = 0", ["c = 9", "B = 0"]),
    ],
)
def test_finite_bath_matches_series_solution(equation, initial_conditions):
    times = np.linspace(0.5, 40, 30)
    assert_scalar(
        probpde.solve(create_bath_problem(equation, initial_conditions)),
        "B",
        compute_exact_bath(times),
        build_points_at_times([0.5], times),
    )


def test_inference_uses_measurements_of_scalar():
    times = np.linspace(1, 40, 15)
    measurements = compute_exact_bath(times) + np.random.default_rng(0).normal(0, 0.02, len(times))
    data = [{"file": {"t": times, "B": measurements}, "observe": "B", "noise": 0.02, "correlation": "none"}]
    predict = {"late": {"observe": "B", "at": {"t": 20}}}
    posterior = probpde.infer(
        create_bath_problem(define={}, parameters={"D": "Uniform(0.005, 0.2)"}, data=data, predict=predict)
    )
    grid = np.linspace(0.025, 0.035, 101)
    log_density = -(((compute_exact_bath(times, grid) - measurements) / 0.02) ** 2).sum(axis=1) / 2
    assert_moments_match(posterior.draws["D"], *compute_moments(grid, log_density))
    assert_moments_match(posterior.draws["late"], *compute_moments(compute_exact_bath(20.0, grid), log_density))


@pytest.mark.parametrize(("rate", "slug"), [(0.01, 0), (0, 0.5)])
def test_well_with_storage_matches_laplace_inversion(rate, slug):
    """Papadopulos and Cooper's pumping test, and Cooper, Bredehoeft and Papadopulos's slug test."""
    equations = ["S*s_t = T*(s_rr + s_r/r)", f"pi*0.2^2*H_t = {rate} + 2*pi*0.1*T*s_r(r=0.1)"]
    conditions = {"t = 0": ["s = 0", f"H = {slug}"], "r = 0.1": "s = H", "r = 2000": "s = 0"}
    domain = {"r": {"range": [0.1, 2000], "scale": "log"}, "t": [0, 3000]}
    well = build_problem(equations, conditions, domain, fields=["s"], scalars=["H"], define={"S": 1e-3, "T": 1e-3})

    def evaluate_transform(p):
        q = 0.1 * np.sqrt(p)
        return (rate / p + np.pi * 0.04 * slug) / (
            np.pi * 0.04 * p + 2e-3 * np.pi * q * special.kve(1, q) / special.kve(0, q)
        )

    times = np.geomspace(15, 3000, 30)
    assert_scalar(
        probpde.solve(well), "H", invert_laplace(evaluate_transform, times), build_points_at_times([1.0], times)
    )


def test_rod_with_end_mass_matches_normal_mode():
    k = optimize.brentq(lambda k: k * np.tan(k) - 2, 0.1, 1.5)
    initial_conditions = [f"u = sin({k}*x)", "u_t = 0", f"Y = sin({k})", "Y_t = 0"]
    conditions = {"t = 0": initial_conditions, "x = 0": "u = 0", "x = 1": "u = Y"}
    rod = build_problem(["u_tt = u_xx", "0.5*Y_tt = -u_x(x=1)"], conditions, LINE | {"t": [0, 12]}, scalars=["Y"])
    times = np.linspace(0, 12, 30)
    assert_scalar(probpde.solve(rod), "Y", np.sin(k) * np.cos(k * times), build_points_at_times([0.0], times))


@pytest.mark.parametrize("initial_conditions", ["u = 6*x*(1 - x)", "steady"])
def test_flow_rate_constraint_gives_time_dependent_gradient(initial_conditions):
    equations = ["u_t = u_xx + G", "integral(u, x, 0, 1) = 1 + t^2"]
    channel = build_problem(
        equations, {"t = 0": initial_conditions, "boundary": "u = 0"}, LINE | {"t": [0, 1]}, scalars=["G"]
    )
    times = np.linspace(0.05, 1, 20)
    exact = 12 + invert_laplace(lambda p: 2 / p**2 / (1 - 2 * np.tanh(np.sqrt(p) / 2) / np.sqrt(p)), times)
    assert_scalar(probpde.solve(channel), "G", exact, build_points_at_times([0.0], times))


def test_scalar_may_be_defined_by_time_derivative():
    equations = ["u_t = u_xx", "Q = integral(u_t, x, 0, 1)", "R = 2*Q"]
    conditions = {"t = 0": "u = sin(pi*x)", "boundary": "u = 0"}
    solution = probpde.solve(build_problem(equations, conditions, LINE | {"t": [0, 1]}, scalars=["Q", "R"]))
    times = np.linspace(0.02, 1, 20)
    assert_scalar(solution, "R", -4 * np.pi * np.exp(-(np.pi**2) * times), build_points_at_times([0.5], times))
    with pytest.raises(InputError, match="only through rates of change"):
        build_problem(["u_t = u_xx + G^3", "integral(u, x, 0, 1) = 1"], conditions, LINE | {"t": [0, 1]}, scalars=["G"])


def test_norm_constraint_gives_time_dependent_multiplier():
    conditions = {"t = 0": "u = sin(pi*x) + sin(2*pi*x)", "boundary": "u = 0"}
    flow = build_problem(
        ["u_t = u_xx + L*u", "integral(u^2, x, 0, 1) = 1"], conditions, LINE | {"t": [0, 1]}, scalars=["L"]
    )
    times = np.linspace(0.02, 1, 20)
    second = np.exp(-6 * np.pi**2 * times)
    assert_scalar(
        probpde.solve(flow), "L", np.pi**2 * (1 + 4 * second) / (1 + second), build_points_at_times([0.5], times)
    )


@pytest.mark.parametrize(("guess", "sign"), [({}, 1), ({"B": -1}, -1)])
def test_guess_selects_root_of_transient_constraint(guess, sign):
    conditions = {"t = 0": ["u = sin(pi*x)", "u_t = 0"], "boundary": "u = 0"}
    string = build_problem(
        ["u_tt = u_xx", "B^2 = 2 + u(x=0.5)"], conditions, LINE | {"t": [0, 1]}, scalars=["B"], guess=guess
    )
    times = np.linspace(0, 1, 12)
    assert_scalar(
        probpde.solve(string), "B", sign * np.sqrt(2 + np.cos(np.pi * times)), build_points_at_times([0.5], times)
    )


def test_stefan_problem_in_moving_coordinates_matches_similarity_solution():
    growth = optimize.brentq(lambda a: a * np.exp(a * a) * special.erf(a) - 1 / np.sqrt(np.pi), 0.1, 2)
    initial_conditions = [f"u = 1 - erf({growth}*x)/erf({growth})", f"s = 2*{growth}"]
    equations = ["u_t = u_xx/s^2 + x*s_t/s*u_x", "s*s_t = -u_x(x=1)"]
    conditions = {"t = 1": initial_conditions, "x = 0": "u = 1", "x = 1": "u = 0"}
    solution = probpde.solve(build_problem(equations, conditions, LINE | {"t": [1, 9]}, scalars=["s"]))
    times = np.linspace(1, 9, 20)
    assert_scalar(solution, "s", 2 * growth * np.sqrt(times), build_points_at_times([0.0], times))


def test_cylinder_in_bath_with_impulse_matches_laplace_inversion():
    equations = ["u_t = laplace(u)", "3*B_t = 2*delta(t - 0.1) - integral(dn(u), over=outline)"]
    conditions = {"t = 0": ["u = 0", "B = 0"], "outline": "dn(u) = 4*(B - u)"}
    domain = DISC["domain"] | {"t": [0, 1]}
    solution = probpde.solve(
        build_problem(equations, conditions, domain, scalars=["B"], outline=DISC["outline"], solver={"tolerance": 1e-2})
    )

    def evaluate_transform(p):
        inner = np.sqrt(p) * special.ive(1, np.sqrt(p)) / special.ive(0, np.sqrt(p))
        return 2 / (3 * p + 2 * np.pi / (1 / 4 + 1 / inner))

    times = np.linspace(0.15, 1, 20)
    assert_scalar(
        solution,
        "B",
        invert_laplace(evaluate_transform, times - 0.1),
        build_points_at_times([0.0, 0.0], times),
        tolerance=3e-3,
    )


ELECTRODE_ANGLES = np.arange(8) * np.pi / 4
HALF_ANGLE = np.pi / 16
CONTACT_IMPEDANCE = 0.2


def create_tomography_problem(
    current="integral(sigma*dn(u), over=e{k})", ground="V1 + V2 + V3 + V4 + V5 + V6 + V7 + V8 = 0", **options
):
    numbers = range(1, 9)
    define = {
        f"e{k}": f"x*cos({angle}) + y*sin({angle}) > cos({HALF_ANGLE})" for k, angle in enumerate(ELECTRODE_ANGLES, 1)
    }
    define |= (
        {"z": CONTACT_IMPEDANCE, "sigma": 1}
        | {f"I{k}": (k == 1) - (k == 4) for k in numbers}
        | options.pop("define", {})
    )
    equations = ["div(sigma*grad(u)) = 0", *(f"{current.format(k=k)} = I{k}" for k in numbers[:-1]), ground]
    conditions = {f"e{k}": f"u + z*sigma*dn(u) = V{k}" for k in numbers} | {"boundary": "dn(u) = 0"}
    return build_problem(equations, conditions, scalars=[f"V{k}" for k in numbers], define=define, **DISC, **options)


def compute_fem_voltages(conductivity):
    """The electrodes end at vertices of the mesh."""
    import scipy.sparse
    import skfem
    from skfem.helpers import dot, grad

    mesh = skfem.MeshTri.init_circle(5)
    basis = skfem.Basis(mesh, skfem.ElementTriP2())
    boundary_basis = skfem.FacetBasis(mesh, skfem.ElementTriP2())
    matrix = skfem.BilinearForm(lambda u, v, w: conductivity(*w.x) * dot(grad(u), grad(v))).assemble(basis)
    x, y = np.array(boundary_basis.global_coordinates())
    loads = []
    for angle in ELECTRODE_ANGLES:
        on = (np.abs(np.angle((x + 1j * y) * np.exp(-1j * angle))) < HALF_ANGLE) / CONTACT_IMPEDANCE
        matrix += skfem.BilinearForm(lambda u, v, w: w.on * u * v).assemble(boundary_basis, on=on)
        loads.append(skfem.LinearForm(lambda v, w: w.on * v).assemble(boundary_basis, on=on))
    loads = np.array(loads)
    ones = np.ones((8, 1))
    blocks = [[matrix, -loads.T, None], [-loads, np.diag(loads.sum(axis=1)), ones], [None, ones.T, None]]
    rhs = np.r_[np.zeros(basis.N), 1, 0, 0, -1, np.zeros(5)]
    return skfem.solve(scipy.sparse.block_array(blocks, format="csr"), rhs)[-9:-1]


def test_complete_electrode_model_matches_finite_elements():
    disc = create_tomography_problem(
        define={"sigma": "exp(a*x)"}, parameters={"a": "Normal(0, 1)"}, solver={"tolerance": 0.03}
    )
    solution = probpde.solve(disc, {"a": 0.5})
    exact = compute_fem_voltages(lambda x, y: np.exp(0.5 * x))
    for k, voltage in enumerate(exact, 1):
        assert_scalar(solution, f"V{k}", voltage, size=np.ptp(exact), tolerance=2e-3)


@pytest.mark.parametrize("current", ["integral(sigma*dn(u), over=e{k})", "integral((V{k} - u)/z, over=e{k})"])
def test_current_is_conserved_on_few_points(current):
    """A Gauss rule on each electrode would have an error tens of times larger."""
    solver = LocalSolver.create_coarsest_solver(
        create_tomography_problem(current)._inverse_problem.systems[0], {}, for_inference=False
    )
    voltages = [solver.solve({}).evaluate_mean(Functionals.from_points(solver.points[:1], k))[0] for k in range(1, 9)]
    assert len(solver.points) < 150
    assert voltages == pytest.approx(compute_fem_voltages(lambda x, y: 1), abs=0.015)


def test_injections_share_one_factorisation():
    experiments = {"first": {}, "second": {"define": {"I1": 0, "I2": 1}}}
    inverse_problem = create_tomography_problem(experiments=experiments)._inverse_problem
    assert len(inverse_problem.systems) == 1
    assert len(inverse_problem.systems[0].boundary_fluxes) == 7


def test_electrodes_without_ground_are_rejected():
    with pytest.raises(InputError, match=r"additive constant of u, V1, .*V8 is free"):
        probpde.solve(create_tomography_problem(ground="integral(dn(u), over=e8) = 0"))


@pytest.mark.parametrize(
    ("equations", "options", "message"),
    [
        (["u_xx = B"], {}, "each field and then each scalar, so 2"),
        (["u_xx = B", "B = u"], {}, r"equations\[2\].*has no spatial coordinates"),
        (["B = 1", "u_xx = B"], {}, "has no spatial coordinates"),
        (["u_xx = B", "B = u(x=2)"], {}, r"equations\[2\]: x = 2 is outside"),
        (["u_xx = B", "B = u_x"], {}, "has no spatial coordinates"),
        (["u_xx = B_x", "B = 1"], {}, "unknown name 'B_x'"),
        (["u_xx = 1", "u(x=0.5) = 1"], {}, "B appears in no equation"),
        (["u_xx = B", "integral(x, x, 0, 1) = 1"], {}, "no field and no scalar"),
        (["u_xx = B", "B = integral(dn(u), over=domain)"], {}, "only on the boundary"),
        (["u_xx = B", "B = integral(u, over=(x > 3))"], {}, "no boundary in the part"),
        (["u_xx = B*integral(u, x, 0, x)", "B = 1"], {}, "varies with x"),
        (["u_xx = where(x < B, 1, 0)", "u(x=0.5) = 1"], {}, "interface that a scalar moves"),
        (["u_xx = 1", "B = integral(step(u), x, 0, 1)"], {}, "smooth the jump"),
        (["u_xx = 1", "B = integral(u, x, 0, normal(x))"], {}, "has no spatial coordinates"),
        (["u_xx = B^2", "B = 1"], {"guess": {"B": "x"}}, "cannot vary in space"),
        (["u_xx = B", "B = 1"], {"solver": {"engine": "global"}}, "global engine"),
        (["u_xx = B", "B = 1"], {"define": {"B": 1}}, "already declared in scalars"),
    ],
)
def test_invalid_steady_scalar_input_is_rejected(equations, options, message):
    with pytest.raises(InputError, match=message):
        build_problem(equations, scalars=["B"], **options)


@pytest.mark.parametrize(
    ("equation", "initial_conditions", "message"),
    [
        ("B_t = -c_x(x=1)", ["c = 1"], "initial condition is needed for B"),
        ("B_t = -c_x(x=1)", ["c = 1", "B = x"], "cannot vary in space"),
        ("B_t = -c_x(x=1)", ["c = 1", "B = c(x=1)"], "write out its formula"),
        ("B_t = -c(x=1, t=0)", ["c = 1", "B = 0"], "another time"),
        ("B = integral(c(x=0), t, 0, t)", ["c = 1"], "another time"),
        ("B_t = -c(x=t/40)", ["c = 1", "B = 0"], "moves in time"),
    ],
)
def test_invalid_transient_scalar_input_is_rejected(equation, initial_conditions, message):
    with pytest.raises(InputError, match=message):
        create_bath_problem(equation, initial_conditions)


def test_experiments_with_nonlinear_integral_are_solved_separately():
    experiments = {"small": {"define": {"size": 1}}, "large": {"define": {"size": 4}}}
    equations = ["u_xx = -G", "integral(u^2, x, 0, 1) = size/120"]
    sag = build_problem(equations, scalars=["G"], experiments=experiments, guess={"G": 1}, solver={"branches": "first"})
    assert len(sag._inverse_problem.systems) == 2
    assert_scalar(probpde.solve(sag, experiment="large"), "G", 2)


def test_scalars_are_reported(tmp_path):
    solution = pickle.loads(pickle.dumps(probpde.solve(create_bath_problem())))
    solution.save(tmp_path, [[0.5, 10.0]])
    header, row = (line.split(",") for line in (tmp_path / "solution.csv").read_text().split())
    assert header == ["x", "t", "c_mean", "c_sd", "B_mean", "B_sd"]
    assert float(row[4]) == pytest.approx(compute_exact_bath(10.0), rel=1e-3)
    reported = json.loads((tmp_path / "summary.json").read_text())["scalars"]["B"]
    assert reported["t"] == 40
    assert abs(reported["mean"] - compute_exact_bath(40.0)) < 3 * reported["sd"]
    assert "B at t = 40" in repr(solution)
    assert "2*B_t = -D*c_x(x=1)" in (tmp_path / "report.html").read_text()
