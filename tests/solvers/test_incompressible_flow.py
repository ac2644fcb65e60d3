"""Time-dependent Stokes and Navier-Stokes flow, against closed forms."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_error_within_sd, assert_moments_match, build_problem, compute_moments, draw_random_points
from numpy import cos, exp, pi, sin

import probpde
from probpde import InputError, UnresolvedError

SQUARE = {"x": [0, 1], "y": [0, 1], "t": [0, 1]}
PERIODIC_CHANNEL = {**SQUARE, "x": {"range": [0, 1], "periodic": True}}
STOKES = ["u_t = -p_x + nu*laplace(u)", "v_t = -p_y + nu*laplace(v)", "u_x + v_y = 0"]
NAVIER_STOKES = [f"{STOKES[0]} - u*u_x - v*u_y", f"{STOKES[1]} - u*v_x - v*v_y", STOKES[2]]
AT_REST = ["u = 0", "v = 0"]
WALLS = {"t = 0": AT_REST, "boundary": AT_REST}
CORNER = "x = 0 and y = 0"
TOLERANCE = 0.01


def build_flow(equations, conditions, domain=SQUARE, **options):
    options.setdefault("solver", {"tolerance": TOLERANCE})
    options.setdefault("define", {"nu": 0.1})
    return build_problem(equations, conditions, domain, fields=["u", "v", "p"], **options)


def assert_flow_matches(solution, **exact_fields):
    # No mesh resolves the first instant after the start.
    points = draw_random_points({**SQUARE, "t": [0.01, 1]})
    for name, exact in exact_fields.items():
        assert_error_within_sd(solution, points, exact(*points.T), TOLERANCE, field=name, reference_error=1e-5)


def compute_starting_flow(y, t):
    """The velocity between two walls under a unit pressure gradient that starts at t = 0."""
    wavenumbers = pi * np.arange(1, 200, 2)[:, None]
    transient = 4 / wavenumbers**3 * sin(wavenumbers * y) * exp(-0.1 * wavenumbers**2 * t)
    return (y * (1 - y) / 2 - transient.sum(axis=0)) / 0.1


def test_taylor_green_vortex_follows_from_an_initial_velocity_with_divergence():
    vortex = ["u = sin(pi*x)*cos(pi*y)*decay", "v = -cos(pi*x)*sin(pi*y)*decay"]
    # The added term is a gradient, which the projection removes.
    conditions = {
        "t = 0": [f"{vortex[0]} + sin(pi*x)", vortex[1]],
        "boundary": vortex,
        "x = 0.25 and y = 0.25": "p = 0",
    }
    solution = probpde.solve(build_flow(NAVIER_STOKES, conditions, define={"nu": 0.1, "decay": "exp(-0.2*pi^2*t)"}))
    assert_flow_matches(
        solution,
        u=lambda x, y, t: sin(pi * x) * cos(pi * y) * exp(-0.2 * pi**2 * t),
        p=lambda x, y, t: (cos(2 * pi * x) + cos(2 * pi * y)) / 4 * exp(-0.4 * pi**2 * t),
    )


@pytest.mark.parametrize(
    "outflow",
    [["nu*dn(u) = p - 1e5", "dn(v) = 0"], ["dn(u) = 0", "dn(v) = 0", "p = 1e5"]],
    ids=["traction", "zero gradient and pressure"],
)
def test_starting_poiseuille_flow_matches_its_series(outflow):
    conditions = {**WALLS, "x = 0": ["p = 1e5 + 1", "v = 0"], "x = 1": outflow}
    solution = probpde.solve(build_flow(NAVIER_STOKES, conditions))
    assert_flow_matches(solution, u=lambda x, y, t: compute_starting_flow(y, t), p=lambda x, y, t: 1e5 + 1 - x)


def test_womersley_flow_with_a_zero_pressure_matches_its_closed_form():
    equations = [f"{NAVIER_STOKES[0]} + sin(6*t)", *NAVIER_STOKES[1:]]
    solution = probpde.solve(build_flow(equations, {**WALLS, CORNER: "p = 0"}, PERIODIC_CHANNEL))

    def compute_velocity(x, y, t):
        wavenumbers = pi * np.arange(1, 400, 2)[:, None]
        rates = 0.1 * wavenumbers**2
        amplitudes = (rates * sin(6 * t) - 6 * cos(6 * t) + 6 * exp(-rates * t)) / (rates**2 + 36)
        return (4 / wavenumbers * sin(wavenumbers * y) * amplitudes).sum(axis=0)

    assert_flow_matches(solution, u=compute_velocity)


def test_inflow_that_jumps_moves_the_whole_fluid_at_once():
    conditions = {
        "t = 0": "steady",
        "boundary": ["v = 0", "dn(u) = 0"],
        "x = 0": ["u = 1 + step(t - 0.3)*(1 + t^2)", "v = 0"],
        "x = 1": ["p = 0", "v = 0"],
    }
    assert_flow_matches(
        probpde.solve(build_flow(STOKES, conditions)),
        u=lambda x, y, t: 1 + (t > 0.3) * (1 + t**2),
        p=lambda x, y, t: (t > 0.3) * 2 * t * (1 - x),
    )


def test_pressure_follows_a_body_force_in_a_fluid_at_rest():
    equations = [STOKES[0], f"{STOKES[1]} - 5*sin(9*t)", STOKES[2]]
    solution = probpde.solve(build_flow(equations, {**WALLS, CORNER: "p = 0"}))
    assert_flow_matches(solution, p=lambda x, y, t: -5 * sin(9 * t) * y)


def test_fitted_viscosity_matches_the_posterior_of_the_closed_form():
    def compute_velocity(viscosity):
        return sin(pi * y) * exp(-viscosity * pi**2 * t)

    y = np.repeat([0.2, 0.5], 4)
    t = np.tile([0.4, 0.6, 0.8, 1], 2)
    measured = compute_velocity(0.1) + np.random.default_rng(0).normal(0, 0.03, len(y))
    data = [{"file": {"x": 0 * y + 0.5, "y": y, "t": t, "u": measured}, "observe": "u", "noise": 0.03}]
    conditions = {**WALLS, "t = 0": ["u = sin(pi*y)", "v = 0"], CORNER: "p = 0"}
    options = {"parameters": {"nu": "LogNormal(-2.3, 0.3)"}, "data": data, "define": {}, "solver": {}}
    result = probpde.infer(build_flow(STOKES, conditions, PERIODIC_CHANNEL, **options), workers=1)
    grid = np.linspace(0.05, 0.2, 301)
    log_likelihood = -np.sum((compute_velocity(grid[:, None]) - measured) ** 2, axis=1) / (2 * 0.03**2)
    log_prior = -((np.log(grid) + 2.3) ** 2) / (2 * 0.3**2) - np.log(grid)
    assert_moments_match(result.draws["nu"], *compute_moments(grid, log_likelihood + log_prior))


def test_manual_sample_is_a_starting_poiseuille_flow():
    page = (Path(__file__).parents[2] / "docs/how-to/flow.md").read_text(encoding="utf-8")
    sample = tomllib.loads(page.split("```toml")[1].split("```")[0])
    solution = probpde.solve(probpde.Problem(**sample, solver={"tolerance": TOLERANCE}))
    assert_flow_matches(solution, u=lambda x, y, t: compute_starting_flow(y, t))


def test_inflow_without_an_outflow_is_not_verified():
    conditions = {**WALLS, "x = 0": ["u = t*y*(1 - y)", "v = 0"], CORNER: "p = 0"}
    with pytest.raises(UnresolvedError, match="do not balance"):
        probpde.solve(build_flow(STOKES, conditions))


@pytest.mark.parametrize(
    ("conditions", "options", "message"),
    [
        ({CORNER: "p = 0"}, {"solver": {"engine": "local"}}, "incompressible flow needs the Galerkin engine"),
        ({CORNER: "p = 0", "x = 1": ["dn(u) = 0", "dn(v) = 0"]}, {}, 'for an outflow, add "p = 0"'),
        ({CORNER: "p = 0", "x = 1": ["dn(u) = 0", "v = 0"]}, {}, "neither the normal velocity nor the pressure"),
        ({CORNER: ["p = 0", "u = 0"]}, {}, "a field with a time derivative has none"),
        ({}, {}, "any constant can be added to p"),
    ],
    ids=["local engine", "zero gradient", "zero normal gradient", "velocity at a point", "free pressure"],
)
def test_invalid_flow_is_rejected_with_message(conditions, options, message):
    with pytest.raises(InputError, match=message):
        probpde.solve(build_flow(STOKES, {**WALLS, **conditions}, **options))
