"""Reaction fronts, for the `textbook` study."""

import numpy as np
from random_cases import draw_log_uniform, draw_uniform, round_significant
from scipy.special import expit
from textbook import TAIL_WIDTH_COUNT, Constants, TextbookProblem
from textbook_schemes import FiniteVolumes, integrate_states


def draw_colony(rng):
    """Fisher's equation for a circular colony of cells, in µm and hours."""
    p = Constants(
        D=draw_log_uniform(rng, 50, 2000), growth=draw_uniform(rng, 0.02, 0.08), K=draw_uniform(rng, 1e-3, 2.5e-3)
    )
    duration = round_significant(rng.uniform(5, 25) / p.growth, 2)
    radius = round_significant(np.sqrt(p.D / p.growth) * (2.5 * p.growth * duration + 10), 2)
    p.seeded_radius = round_significant(radius * rng.integers(5, 21) / 100, 6)
    p.seeded_density = round_significant(p.K * rng.uniform(0.1, 1))

    def compute_solution(r, t, refinement):
        grid = FiniteVolumes(np.linspace(0, radius, 200 * refinement + 1), 2)

        def compute_rate(u, _):
            return grid.compute_accumulation(-p.D * grid.compute_gradient(u)) + p.growth * u * (1 - u / p.K)

        initial = p.seeded_density * np.diff(np.minimum(grid.faces, p.seeded_radius) ** 2) / (2 * grid.volumes)
        # The leading edge sets the speed of this front, so small densities need relative accuracy.
        return grid.interpolate_values(
            integrate_states(compute_rate, initial, t, scale=1e-6 * p.K, refinement=refinement), r
        )

    arguments = {
        "fields": ["u"],
        "equations": ["u_t = D*(u_rr + u_r/r) + growth*u*(1 - u/K)"],
        "domain": {"r": [0, radius], "t": [0, duration]},
        "define": p.to_definitions(),
        "conditions": {"t = 0": "u = where(r < seeded_radius, seeded_density, 0)", "boundary": "u_r = 0"},
    }
    return TextbookProblem(arguments, compute_solution, order=2)


def draw_action_potential(rng):
    """The travelling wave of Nagumo's equation along a cardiac fibre, in cm, ms and mV."""
    p = Constants(
        D=draw_uniform(rng, 5e-4, 2e-3),
        rate=draw_log_uniform(rng, 1, 10),
        V_rest=draw_uniform(rng, -90, -70),
        V_threshold=draw_uniform(rng, -65, -50),
        V_max=draw_uniform(rng, 15, 40),
    )
    amplitude = p.V_max - p.V_rest
    width = np.sqrt(2 * p.D / p.rate)
    speed = width * p.rate * (0.5 - (p.V_threshold - p.V_rest) / amplitude)
    p.x0 = round_significant(TAIL_WIDTH_COUNT * width)
    duration = round_significant(draw_log_uniform(rng, 15, 150) * width / speed, 2)

    def compute_solution(x, t):
        return p.V_rest + amplitude * expit((p.x0 + speed * t - x) / width)

    arguments = {
        "fields": ["V"],
        "equations": ["V_t = D*V_xx - rate*(V - V_rest)*(V - V_threshold)*(V - V_max)/(V_max - V_rest)^2"],
        "domain": {"x": [0, round_significant(2 * p.x0 + speed * duration)], "t": [0, duration]},
        "define": p.to_definitions(width="sqrt(2*D/rate)"),
        "conditions": {"t = 0": "V = V_rest + (V_max - V_rest)/(1 + exp((x - x0)/width))", "boundary": "V_x = 0"},
    }
    return TextbookProblem(arguments, compute_solution)


def draw_autocatalysis(rng):
    """The front of A + 2B → 3B in a gel, in mm, s and mM."""
    p = Constants(Da=draw_uniform(rng, 1e-3, 2e-3), k=draw_log_uniform(rng, 1e-3, 0.1), a0=draw_uniform(rng, 1, 10))
    p.Db = round_significant(p.Da * draw_log_uniform(rng, 0.4, 2))
    width = np.sqrt(p.Db / p.k) / p.a0
    length = round_significant(width * draw_log_uniform(rng, 40, 150), 2)
    duration = round_significant(rng.uniform(0.7, 1.2) * length * width / p.Db, 2)
    p.seed_width = round_significant(width * rng.uniform(4, 8), 2)

    def compute_solution(x, t, refinement):
        grid = FiniteVolumes(np.linspace(0, length, round(3 * length / width) * refinement + 1))
        diffusivities = np.array([[p.Da], [p.Db]])
        stoichiometry = np.array([[-1], [1]])

        def compute_rate(state, _):
            a, b = state
            diffusion = grid.compute_accumulation(-diffusivities * grid.compute_gradient(state))
            return diffusion + stoichiometry * (p.k * a * b**2)

        initial = p.a0 * np.array([np.ones_like(grid.nodes), np.exp(-((grid.nodes / p.seed_width) ** 2))])
        return grid.interpolate_values(integrate_states(compute_rate, initial, t, scale=p.a0, refinement=refinement), x)

    arguments = {
        "fields": ["a", "b"],
        "equations": ["a_t = Da*a_xx - k*a*b^2", "b_t = Db*b_xx + k*a*b^2"],
        "domain": {"x": [0, length], "t": [0, duration]},
        "define": p.to_definitions(),
        "conditions": {"t = 0": ["a = a0", "b = a0*exp(-(x/seed_width)^2)"], "boundary": ["a_x = 0", "b_x = 0"]},
    }
    return TextbookProblem(arguments, compute_solution, order=2)


def draw_dead_core(rng):
    """A steady reaction of fractional order that exhausts its reactant inside a catalyst slab, in SI units."""
    p = Constants(
        D=draw_log_uniform(rng, 1e-9, 1e-6),
        n=round(rng.uniform(0.2, 0.75), 2),
        cs=draw_log_uniform(rng, 0.1, 100),
        L=draw_log_uniform(rng, 5e-4, 5e-3),
    )
    power = 2 / (1 - p.n)
    rate_times_squared_depth = p.D * p.cs ** (1 - p.n) * power * (power - 1)
    p.k = round_significant(rate_times_squared_depth / (p.L * rng.uniform(0.15, 0.9)) ** 2)
    depth = np.sqrt(rate_times_squared_depth / p.k)

    def compute_solution(x):
        return p.cs * np.maximum(1 - (p.L - x) / depth, 0) ** power

    arguments = {
        "fields": ["c"],
        "equations": ["D*c_xx = k*max(c, 0)^n"],
        "domain": {"x": [0, p.L]},
        "define": p.to_definitions(),
        "conditions": {"x = 0": "c_x = 0", "x = L": "c = cs"},
    }
    return TextbookProblem(arguments, compute_solution)


FAMILIES = {
    "colony": draw_colony,
    "action-potential": draw_action_potential,
    "autocatalysis": draw_autocatalysis,
    "dead-core": draw_dead_core,
}
