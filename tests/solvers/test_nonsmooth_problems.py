"""Shapes, jumps, sources, systems and periodic ranges, against closed forms, on each engine that applies."""

import json
import pickle

import numpy as np
import pytest
from helpers import (
    SQUARE,
    assert_error_within_sd,
    assert_moments_match,
    build_problem,
    compute_moments,
    compute_rms,
    draw_random_points,
    select_inside_points,
)

import probpde
from probpde import InputError
from probpde.numerics.functionals import Functionals
from probpde.solvers.selection import EngineSelector

ENGINES = pytest.mark.parametrize("engine", ["global", "local"])
WIDE = {"x": [-1, 1], "y": [-1, 1]}
RING = {
    "outline": {"ball": {"centre": [0, 0], "radius": 1}},
    "holes": {"pipe": {"ball": {"centre": [0, 0], "radius": 0.3}}},
}
X = np.linspace(0, 1, 41)


@ENGINES
def test_annulus_with_neumann_and_robin_conditions_matches_its_closed_form(engine):
    definition = build_problem(
        "laplace(u) = 0", {"pipe": "dn(u) = 5", "outline": "dn(u) = -3*u"}, WIDE, **RING, solver={"engine": engine}
    )
    points = select_inside_points(definition, draw_random_points(WIDE, 400))
    assert_error_within_sd(probpde.solve(definition), points, 1.5 * (1 / 3 - np.log(np.hypot(*points.T))))


def test_outline_is_clipped_by_the_bounding_box():
    conditions = {"outline": "u = 0", "boundary": "dn(u) = 0"}
    definition = build_problem("-laplace(u) = 4", conditions, SQUARE, outline=RING["outline"])
    points = select_inside_points(definition, draw_random_points(SQUARE))
    assert_error_within_sd(probpde.solve(definition), points, 1 - (points**2).sum(axis=1))


def test_small_hole_in_a_geojson_outline_is_resolved_in_map_coordinates(tmp_path):
    corners = np.array([[0, 0], [3000, -400], [3400, 2500], [1500, 1800], [-200, 2400], [0, 0]]) + np.array([5e5, 6e6])
    (tmp_path / "site.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [corners.tolist()]}))
    domain = {"x": [499_800, 503_400], "y": [5_999_600, 6_002_500]}
    definition = build_problem(
        "laplace(u) = 0",
        {"well": "dn(u) = -1/0.5", "outline": "u = log((x - 501000)^2 + (y - 6001000)^2)/2"},
        domain,
        outline={"file": tmp_path / "site.geojson"},
        holes={"well": {"ball": {"centre": [501_000, 6_001_000], "radius": 0.5}}},
    )
    points = select_inside_points(definition, draw_random_points(domain))
    assert_error_within_sd(probpde.solve(definition), points, np.log(np.hypot(*(points - [501_000, 6_001_000]).T)))


def test_mesh_and_cylinder_outlines_match_a_closed_form_in_3d(tmp_path):
    import meshio

    meshio.write_points_cells(tmp_path / "part.vtu", np.vstack([np.zeros(3), np.eye(3)]), [("tetra", [[0, 1, 2, 3]])])
    cube = dict.fromkeys("xyz", (0, 1))
    for outline in ({"file": tmp_path / "part.vtu"}, {"ball": {"centre": [0.5, 0.5], "radius": 0.5}}):
        conditions = {"z = 0": "dn(u) = -exp(x)*cos(y)", "boundary": "u = (1 + z)*exp(x)*cos(y)"}
        definition = build_problem("laplace(u) = 0", conditions, cube, outline=outline)
        points = select_inside_points(definition, draw_random_points(cube, 600))
        x, y, z = points.T
        assert_error_within_sd(probpde.solve(definition), points, (1 + z) * np.exp(x) * np.cos(y))


@ENGINES
def test_periodic_range_matches_its_closed_form(engine):
    domain = {"x": {"range": [0, 1], "periodic": True}, "y": [0, 1]}
    conditions = {"y = 0": "u = sin(2*pi*x + 1)", "y = 1": "dn(u) = -2*pi*u"}
    solution = probpde.solve(build_problem("laplace(u) = 0", conditions, domain, solver={"engine": engine}))
    points = draw_random_points({"x": [-1, 2], "y": [0, 1]})
    x, y = points.T
    assert_error_within_sd(solution, points, np.sin(2 * np.pi * x + 1) * np.exp(-2 * np.pi * y))


def test_flux_is_continuous_across_a_periodic_boundary_between_materials():
    ring = {"x": {"range": [0, 1], "periodic": True}}
    definition = build_problem("diff(where(x < 0.5, 1, 3)*(u_x + 1), x) = 0", {"x = 0.25": "u = 0"}, ring)
    assert_error_within_sd(probpde.solve(definition), X, np.where(X < 0.5, (X - 0.25) / 2, 0.125 - (X - 0.5) / 2))


@ENGINES
@pytest.mark.parametrize(
    ("equation", "exact"),
    [
        ("diff(where(x < 0.3, 50, 1)*u_x, x) = 0", np.interp(X, [0, 0.3, 1], [0, 0.006 / 0.706, 1])),
        ("where(x < 0.3, 50, 1)*u_xx = 0", X),
        ("-u_xx = 2*step(x - 0.5)", 1.25 * X - np.maximum(X - 0.5, 0) ** 2),
        ("-2*u_xx = 3*delta(2*x - 0.8)", X + 0.75 * np.minimum(0.6 * X, 0.4 * (1 - X))),
        ("u_xx = 4*u*delta(x - 0.5)", np.interp(X, [0, 0.5, 1], [0, 0.25, 1])),
    ],
    ids=["layers", "jump outside the derivative", "patch", "point source", "leak"],
)
def test_jumps_and_point_sources_in_1d_match_closed_forms(engine, equation, exact):
    assert_error_within_sd(probpde.solve(build_problem(equation, "u = x", solver={"engine": engine})), X, exact)


def test_thin_layer_keeps_its_resistance():
    solution = probpde.solve(build_problem("diff(where(abs(x - 0.4321) < 5e-5, 1e-4, 1)*u_x, x) = 0", "u = x"))
    assert_error_within_sd(solution, X, (X + 0.9999 * (X > 0.4321)) / 1.9999)


def test_point_source_on_the_boundary_keeps_its_full_strength():
    assert_error_within_sd(
        probpde.solve(build_problem("-2*u_xx = delta(x)", {"x = 0": "u_x = 0", "x = 1": "u = 0"})), X, (1 - X) / 2
    )


def test_stepped_beam_under_a_point_load_matches_its_closed_form():
    conditions = {"x = 0": ["u = 0", "u_x = 0"], "x = 1": ["u_xx = 0", "u_xxx = 0"]}
    solution = probpde.solve(build_problem("diff(where(x < 0.5, 2, 1)*u_xx, x, x) = delta(x - 1)", conditions))
    uniform = X**2 / 2 - X**3 / 6
    overhang = np.maximum(X - 0.5, 0)
    assert_error_within_sd(solution, X, (uniform + overhang**2 / 4 - overhang**3 / 6) / 2)


def test_circular_and_oblique_interfaces_match_closed_forms():
    define = {"r2": "x^2 + y^2"}
    definition = build_problem(
        "div(where(r2 < 0.16, 0.05, 1)*grad(u)) = 0", "u = x*(1 + 0.95/1.05*0.16/r2)", WIDE, define=define
    )
    points = draw_random_points(WIDE)
    x, y = points.T
    assert_error_within_sd(
        probpde.solve(definition), points, x * (1 + 0.95 / 1.05 * np.minimum(0.16 / (x**2 + y**2), 1))
    )
    define = {"s": "x + 2*y - 0.3", "k": "where(s > 0, 8, 1)", "e": "exp(2*x - y)*sin(s)/k + (2*x - y)"}
    definition = build_problem("div(k*grad(u)) = 0", "u = e", WIDE, define=define)
    exact = np.exp(2 * x - y) * np.sin(x + 2 * y - 0.3) / np.where(x + 2 * y > 0.3, 8, 1) + 2 * x - y
    assert_error_within_sd(probpde.solve(definition), points, exact)


@pytest.mark.parametrize(
    ("equation", "conditions", "scale"),
    [
        ("-3*laplace(u) = delta(x - 0.4, y - 0.5)", {}, 1 / 3),
        ("-laplace(u) = delta(x - 0.4)*delta(2*y - 1)", {}, 1 / 2),
        ("-div(where(x < 0.4, 1, 4)*grad(u)) = delta(x - 0.4, y - 0.5)", {}, 1 / 2.5),
        ("-laplace(u) = delta(x - 0.4, y - 0.5)", {"y = 0.5": "dn(u) = 0"}, 2),
    ],
    ids=["open", "product", "on an interface", "on the boundary"],
)
def test_point_sources_in_2d_match_closed_forms(equation, conditions, scale):
    domain = {"x": [0, 1], "y": [0.5 if conditions else 0, 1]}
    conditions = conditions | {"boundary": f"u = -{scale}*log((x - 0.4)^2 + (y - 0.5)^2)/(4*pi)"}
    points = np.vstack([draw_random_points(domain), [0.4, 0.500001]])
    exact = -scale * np.log(np.hypot(*(points - [0.4, 0.5]).T)) / (2 * np.pi)
    assert_error_within_sd(probpde.solve(build_problem(equation, conditions, domain)), points, exact)


def test_advected_point_source_in_3d_matches_its_closed_form():
    cube = dict.fromkeys("xyz", (-1, 1))
    define = {"d": "sqrt(x^2 + y^2 + z^2)", "e": "exp(x - 1.5*d)/(4*pi*d)"}
    definition = build_problem(
        "-laplace(u) + 2*u_x + 1.25*u = delta(x, y, z)", "u = e", cube, define=define, solver={"tolerance": 0.01}
    )
    points = draw_random_points(cube)
    distance = np.linalg.norm(points, axis=1)
    assert_error_within_sd(
        probpde.solve(definition), points, np.exp(points[:, 0] - 1.5 * distance) / (4 * np.pi * distance), 0.01
    )


def test_clamped_circular_plate_matches_its_closed_form():
    definition = build_problem(
        "laplace(laplace(u)) = delta(x, y)", ["u = 0", "dn(u) = 0"], WIDE, outline=RING["outline"]
    )
    points = select_inside_points(definition, draw_random_points(WIDE))
    squared = (points**2).sum(axis=1)
    assert_error_within_sd(probpde.solve(definition), points, (squared * np.log(squared) + 1 - squared) / (16 * np.pi))


@ENGINES
def test_pressurised_tube_matches_its_closed_form(engine):
    define = {"e": "1e11", "sxx": "e*(3*u_x + v_y)", "syy": "e*(u_x + 3*v_y)", "sxy": "e*(u_y + v_x)"}
    tractions = [
        "dot([sxx, sxy], [normal(x), normal(y)]) = -1e6*normal(x)",
        "dot([sxy, syy], [normal(x), normal(y)]) = -1e6*normal(y)",
    ]
    definition = build_problem(
        ["div([sxx, sxy]) = 0", "div([sxy, syy]) = 0"],
        {"pipe": tractions, "outline": ["u = 0", "v = 0"]},
        WIDE,
        fields=["u", "v"],
        define=define,
        solver={"engine": engine},
        **RING,
    )
    points = select_inside_points(definition, draw_random_points(WIDE))
    solution = probpde.solve(definition)
    exact = 1e-5 / (4 + 2 / 0.09) * points * (1 / (points**2).sum(axis=1, keepdims=True) - 1)
    assert_error_within_sd(solution, points, exact[:, 0], field="u")
    assert_error_within_sd(solution, points, exact[:, 1], field="v")


@ENGINES
def test_stokes_flow_in_si_units_matches_its_closed_form(engine):
    definition = build_problem(
        ["1e-3*laplace(u) = p_x", "1e-3*laplace(v) = p_y", "u_x + v_y = 0"],
        {"boundary": ["u = -exp(x)*(y*cos(y) + sin(y))", "v = exp(x)*y*sin(y)"], "x = 0 and y = 0": "p = 1e5"},
        SQUARE,
        fields=["u", "v", "p"],
        solver={"engine": engine},
    )
    solution = probpde.solve(definition)
    points = draw_random_points(SQUARE)
    x, y = points.T
    assert_error_within_sd(solution, points, np.exp(x) * y * np.sin(y), field="v")
    assert_error_within_sd(solution, points, 1e5 + 2e-3 * np.exp(x) * np.sin(y), field="p", reference_error=1e-7)


def test_channel_flow_with_zero_cross_flow_is_verified():
    conditions = {"x = 0": ["u = y*(1 - y)", "v = 0"], "x = 1": ["u_x = p", "v = 0"], "boundary": ["u = 0", "v = 0"]}
    definition = build_problem(
        ["laplace(u) = p_x", "laplace(v) = p_y", "u_x + v_y = 0"], conditions, SQUARE, fields=["u", "v", "p"]
    )
    points = draw_random_points(SQUARE)
    assert_error_within_sd(probpde.solve(definition), points, 2 * (1 - points[:, 0]), field="p")


def test_algebraic_field_needs_no_boundary_condition():
    solution = probpde.solve(build_problem(["u_xx = 2*(u - s)", "2*s = u"], "u = exp(x)", fields=["u", "s"]))
    assert_error_within_sd(solution, X, np.exp(X) / 2, field="s")


def test_interface_position_matches_the_exact_posterior():
    depth, k = np.meshgrid(np.linspace(0.3, 0.5, 301), np.linspace(1.5, 2.5, 301))

    def evaluate_exact(x, depth, k):
        return np.maximum(depth - x, 0) / 20 + (1 - np.maximum(x, depth)) / k

    measurements = evaluate_exact(X, 0.41, 2) + np.random.default_rng(0).normal(0, 0.004, len(X))
    log_density = -(((measurements - evaluate_exact(X, depth[..., None], k[..., None])) / 0.004) ** 2).sum(axis=-1) / 2
    definition = build_problem(
        "diff(c*u_x, x) = 0",
        {"x = 0": "-c*u_x = 1", "x = 1": "u = 0"},
        define={"c": "where(x < depth, 20, k)"},
        parameters={"depth": "Uniform(0.1, 0.9)", "k": "Uniform(0.5, 5)"},
        data={"file": {"x": X, "u": measurements}, "noise": 0.004},
    )
    draws = probpde.infer(definition).draws
    assert_moments_match(draws["depth"], *compute_moments(depth, log_density))
    assert_moments_match(draws["k"], *compute_moments(k, log_density))


@pytest.mark.parametrize(
    "equation",
    [
        "-div(where((x - a)^2 + (y - 0.5)^2 < 0.04, 10, 1)*grad(u)) = 1",
        "-div(where(x < a, 10, 1)*grad(u)) = 1",
        "-laplace(u) + 4*u_x + 9*u = delta(x - a, y - 0.5)",
    ],
    ids=["inclusion", "layer", "source"],
)
def test_solution_is_smooth_in_the_position_of_an_interface_or_source(equation):
    pde_system = build_problem(
        equation, domain=SQUARE, parameters={"a": "Uniform(0, 1)"}, solver={"engine": "local"}
    )._inverse_problem.systems[0]
    level = EngineSelector(pde_system, {"a": 0.45}, print).refine_to_tolerance(0.01)
    functionals = Functionals.from_points(np.array([[0.8, 0.3], [0.15, 0.6]]))
    positions = np.linspace(0.435, 0.465, 13)
    outputs = np.array([level.solver.solve({"a": a}).evaluate_mean(functionals) for a in positions])
    residuals = (
        outputs - np.polynomial.polynomial.polyval(positions, np.polynomial.polynomial.polyfit(positions, outputs, 3)).T
    )
    assert np.abs(residuals).max() < 0.03 * compute_rms(np.sqrt(level.field.evaluate_variance(functionals)))


def test_solution_follows_a_boundary_flux_jump_between_nodes():
    conditions = {"y = 0": "dn(u) = where(x < a, 1, 0)", "y = 1": "u = 0", "boundary": "dn(u) = 0"}
    pde_system = build_problem(
        "laplace(u) = 0", conditions, SQUARE, parameters={"a": "Uniform(0, 1)"}
    )._inverse_problem.systems[0]
    solver = EngineSelector(pde_system, {"a": 0.3}, print).create_coarse_solver()
    ends = np.linspace(0.6, 0.64, 9)
    outputs = [solver.solve({"a": a}).evaluate_mean(Functionals.from_points(np.array([[0.5, 0.8]])))[0] for a in ends]
    # So far from the heater, only its total matters.
    assert np.diff(outputs) / np.diff(ends) == pytest.approx(0.2, rel=0.15)


def test_local_engine_likelihood_is_picklable():
    definition = build_problem(
        "diff(where(x < a, 4, 1)*u_x, x) = 0",
        "u = x",
        parameters={"a": "Uniform(0.1, 0.9)"},
        data={"file": {"x": [0.7], "u": [0.52]}, "noise": 0.01},
    )
    log_likelihood = pickle.loads(pickle.dumps(probpde.likelihood(definition)))
    assert log_likelihood([0.5]) == pytest.approx(-np.log(0.01 * np.sqrt(2 * np.pi)), abs=1e-3)


def test_observed_derivatives_differences_and_integrals_match_closed_forms():
    """u = q·(1/3 − log r)·0.3 in the ring, so each quantity is a known multiple of q."""
    factors = {
        "u - u(x=0.9, y=0)": 0.3 * np.log(0.9 / 0.5),
        "u_x": -0.3 / 0.5,
        "integral(u, x, 0.3, 1)": 0.3 * (0.7 / 3 + 0.7 + 0.3 * np.log(0.3)),
        "integral(dn(u), over=outline)": -0.6 * np.pi,
        "integral(dn(u)*x^2, over=pipe)": np.pi * 0.3**3,
        "integral(u, over=top)": 0.1 * np.pi,
        "integral(u, over=domain)": 0.3 * np.pi * (0.91 / 3 + 0.455 + 0.09 * np.log(0.3)),
        "integral(u, over=boundary)/integral(1, over=boundary)": 0.3 * (1.3 / 3 - 0.3 * np.log(0.3)) / 1.3,
    }
    definition = build_problem(
        "laplace(u) = 0",
        {"pipe": "dn(u) = q", "outline": "dn(u) = -3*u"},
        WIDE,
        **RING,
        define={"top": "y > 0 and x^2 + y^2 > 0.9"},
        parameters={"q": "Normal(0, 100)"},
        data={
            "file": {"flow": [-3 * np.pi]},
            "observe": "integral(dn(u), over=outline)",
            "value": "flow",
            "noise": 0.06 * np.pi,
        },
        predict={f"p{index}": {"observe": text, "at": {"x": 0.5, "y": 0}} for index, text in enumerate(factors)},
    )
    draws = probpde.infer(definition).draws
    assert_moments_match(draws["q"], 5, 0.1)
    for index, factor in enumerate(factors.values()):
        assert_moments_match(draws[f"p{index}"], 5 * factor, 0.1 * abs(factor), shift=0.25)


def test_weak_functionals_resolve_a_source_that_point_functionals_miss():
    def compute_error(functionals):
        definition = build_problem(
            "-u_xx = exp(-((x - 0.37)/0.01)^2)/(0.01*sqrt(pi))",
            solver={"points": 20, "functionals": functionals, "engine": "global"},
        )
        return compute_rms(probpde.solve(definition, strict=False).mean(X) - np.minimum(0.63 * X, 0.37 * (1 - X)))

    assert max(compute_error("weak"), compute_error("auto")) < 0.2 * compute_error("points")


def test_optimal_layout_leaves_less_variance_at_sensors_than_halton_layout():
    sensors = draw_random_points({"x": [0.1, 0.4], "y": [0.1, 0.4]}, 6)
    data = {"file": {"x": sensors[:, 0], "y": sensors[:, 1], "u": np.zeros(6)}, "noise": 1}

    def compute_variance(layout):
        settings = {"points": 36, "layout": layout, "kernel": "matern72", "length": 0.6}
        pde_system = build_problem(
            "-laplace(u) = exp(x*y)", domain=SQUARE, data=data, solver=settings
        )._inverse_problem.systems[0]
        field = EngineSelector(pde_system, {}, print).create_coarse_solver().solve({})
        return field.evaluate_variance(Functionals.from_points(sensors)).mean() / field.amplitude

    assert compute_variance("optimal") < 0.7 * compute_variance("halton")


@pytest.mark.parametrize(
    ("equation", "extra_keys", "message"),
    [
        ("laplace(u) = 0", {**RING, "conditions": {"outline": "u = 0"}}, "has no condition"),
        ("laplace(u) = 0", {"holes": {"far": {"ball": {"centre": [5, 5], "radius": 1}}}}, "holes.far: .*does not meet"),
        ("laplace(u) = 0", {"outline": {"polygon": [[0, 0], [1, 1], [1, 0], [0, 1]]}}, "outline: "),
        ("laplace(u) = 0", {"outline": {}}, "exactly one"),
        (
            "laplace(u) = 0",
            {**RING, "data": {"file": {"x": [0.1], "y": [0], "u": [1]}, "noise": 1}},
            "in the hole 'pipe'",
        ),
        ("laplace(u) = 0", {"predict": {"p": "integral(u, over=pipe)"}}, "neither a region"),
        ("laplace(u) = 0", {"predict": {"p": "u(x=3, y=0)"}}, "x = 3, y = 0 is outside"),
        ("laplace(u) = 0", {"conditions": "u = delta(x)"}, "only in an equation"),
        ("laplace(u) = u*delta(x, y)", {}, "cannot depend on the field"),
        ("laplace(u) = delta(x)^2", {}, "cannot be squared"),
        ("laplace(u) = u(x=0)", {}, "does not support"),
        ("laplace(u) = 0", {"solver": {"engine": "local", "kernel": "matern72"}}, "setting of the global engine"),
    ],
)
def test_invalid_problem_raises_input_error(equation, extra_keys, message):
    with pytest.raises(InputError, match=message):
        build_problem(equation, domain=WIDE, **extra_keys)
