"""Diffusion whose coefficient vanishes with the field, for the `textbook` study."""

import numpy as np
from random_cases import draw_log_uniform, draw_uniform, round_significant
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline
from textbook import LOOSE_TOLERANCES, TAIL_WIDTH_COUNT, Constants, TextbookProblem, draw_choice


def draw_mound(rng):
    """Barenblatt's solution for a groundwater mound on a dry base (m, days) or a viscous gravity current (SI)."""
    geometry = draw_choice(rng, ["x", "x", "r", "r", "xy"])
    if geometry == "xy" or rng.random() < 0.5:
        p = Constants(K=draw_log_uniform(rng, 0.5, 50), Sy=draw_uniform(rng, 0.1, 0.3))
        p.h0, p.R0 = draw_uniform(rng, 0.5, 5), draw_log_uniform(rng, 10, 100)
        power, coefficient, diffusivity, profile = 1, p.K / p.Sy, "K/Sy*h", "{}"
    else:
        p = Constants(rho=draw_uniform(rng, 900, 1400), g=9.81, mu=draw_log_uniform(rng, 1, 100))
        p.h0, p.R0 = draw_uniform(rng, 0.005, 0.02), draw_uniform(rng, 0.04, 0.15)
        power, coefficient, diffusivity, profile = 3, p.rho * p.g / (3 * p.mu), "rho*g/(3*mu)*h^3", "{}^(1/3)"
    dimension = 1 if geometry == "x" else 2
    exponent = 1 / (power * dimension + 2)
    time_scale = exponent * power * p.R0**2 / (2 * coefficient * p.h0**power)
    final_ratio = rng.uniform(1.5, 3)
    duration = round_significant(time_scale * (final_ratio ** (1 / exponent) - 1), 2)
    length = round_significant(p.R0 * final_ratio * rng.uniform(1.15, 1.5), 2)

    def compute_solution(*coordinates):
        *position, t = coordinates
        ratio = (1 + t / time_scale) ** exponent
        parabola = 1 - np.sum(np.square(position), axis=0) / (p.R0 * ratio) ** 2
        return p.h0 / ratio**dimension * np.maximum(parabola, 0) ** (1 / power)

    operator = {"x": "diff(D*h_x, x)", "r": "diff(r*D*h_r, r)/r", "xy": "div(D*grad(h))"}[geometry]
    squared_radius = " + ".join(f"{name}^2" for name in geometry)
    initial = profile.format(f"max(1 - ({squared_radius})/R0^2, 0)")
    arguments = {
        "fields": ["h"],
        "equations": [f"h_t = {operator}"],
        "domain": {name: [-length if geometry == "x" else 0, length] for name in geometry} | {"t": [0, duration]},
        "define": p.to_definitions(D=diffusivity),
        "conditions": {"t = 0": f"h = h0*{initial}", "boundary": "dn(h) = 0"},
    }
    problem = TextbookProblem(arguments, compute_solution)
    return problem._replace(tolerances=LOOSE_TOLERANCES) if geometry == "xy" else problem


def compute_similarity_profile(power):
    """Return the front's position η₀, and fⁿ as a function of η, for (fⁿ f')' + η f'/2 = 0 with f(0) = 1.

    The integration runs from a front at η = 1, where fⁿ = n (1 - η)/2, and the equation's scaling then gives f(0) = 1.
    """

    def compute_derivatives(position, state):
        pressure, gradient = state
        return [gradient, -gradient * (gradient / power + position / 2) / pressure]

    offset = 1e-7
    positions = np.linspace(1 - offset, 0, 400)
    start = [power * offset / 2, -power / 2 * (1 - offset / (power + 1))]
    trajectory = solve_ivp(compute_derivatives, positions[[0, -1]], start, "DOP853", positions, rtol=1e-11, atol=1e-16)
    pressures = trajectory.y[0, ::-1]
    front = 1 / np.sqrt(pressures[0])
    return front, CubicSpline(front * positions[::-1], pressures / pressures[0])


def draw_dopant(rng):
    """In-diffusion from a constant surface concentration, with D proportional to c or c². In cm, s and cm⁻³."""
    p = Constants(
        Ds=draw_log_uniform(rng, 1e-14, 1e-10), cs=draw_log_uniform(rng, 1e19, 5e20), n=int(rng.integers(1, 3))
    )
    duration = 600 * int(rng.integers(1, 13))
    front, compute_pressure = compute_similarity_profile(p.n)
    p.L = round_significant(front * np.sqrt(p.Ds * duration) * rng.uniform(1.2, 2.5), 2)

    def compute_solution(x, t):
        position = x / np.sqrt(p.Ds * t)
        return p.cs * np.where(position < front, np.abs(compute_pressure(position)), 0) ** (1 / p.n)

    arguments = {
        "fields": ["c"],
        "equations": ["c_t = diff(Ds*(c/cs)^n*c_x, x)"],
        "domain": {"x": [0, p.L], "t": [0, duration]},
        "define": p.to_definitions(),
        "conditions": {"t = 0": "c = 0", "x = 0": "c = cs", "x = L": "c_x = 0"},
    }
    return TextbookProblem(arguments, compute_solution)


def draw_wound(rng):
    """The sharp-fronted travelling wave of the porous Fisher equation, for a sheet of cells. In µm and hours."""
    p = Constants(
        D=draw_log_uniform(rng, 200, 5000), growth=draw_uniform(rng, 0.02, 0.08), K=draw_uniform(rng, 1e-3, 2.5e-3)
    )
    width = np.sqrt(2 * p.D / p.growth)
    speed = np.sqrt(p.D * p.growth / 2)
    duration = round_significant(rng.uniform(4, 30) / p.growth, 2)
    bounds = [-TAIL_WIDTH_COUNT * width, speed * duration * rng.uniform(1.2, 2)]

    def compute_solution(x, t):
        return -p.K * np.expm1(np.minimum(x - speed * t, 0) / width)

    arguments = {
        "fields": ["u"],
        "equations": ["u_t = diff(D*u/K*u_x, x) + growth*u*(1 - u/K)"],
        "domain": {"x": [round_significant(bound, 2) for bound in bounds], "t": [0, duration]},
        "define": p.to_definitions(),
        "conditions": {"t = 0": "u = K*max(1 - exp(x/sqrt(2*D/growth)), 0)", "boundary": "u_x = 0"},
    }
    return TextbookProblem(arguments, compute_solution)


def draw_ice_sheet(rng):
    """Vialov's steady profile of the shallow-ice equation with Glen's exponent 3, in m, years and Pa."""
    p = Constants(
        A=draw_log_uniform(rng, 1e-17, 2e-16),
        rho=910,
        g=9.81,
        accumulation=draw_log_uniform(rng, 0.05, 1),
        L=round_significant(draw_log_uniform(rng, 2e4, 8e5), 2),
    )
    coefficient = 2 * p.A * (p.rho * p.g) ** 3 / 5

    def compute_solution(x):
        return (2 * np.cbrt(p.accumulation / coefficient) * (p.L ** (4 / 3) - x ** (4 / 3))) ** (3 / 8)

    arguments = {
        "fields": ["H"],
        "equations": ["diff(D*H_x, x) + accumulation = 0"],
        "domain": {"x": [0, p.L]},
        "define": p.to_definitions(D="2*A*(rho*g)^3/5*H^5*H_x^2"),
        "conditions": {"x = 0": "H_x = 0", "x = L": "H = 0"},
        "guess": {"H": "2000*(1 - (x/L)^2)"},
    }
    return TextbookProblem(arguments, compute_solution)


FAMILIES = {"mound": draw_mound, "dopant": draw_dopant, "wound": draw_wound, "ice-sheet": draw_ice_sheet}
