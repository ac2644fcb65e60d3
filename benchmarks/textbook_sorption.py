"""Transport with nonlinear sorption, for the `textbook` study."""

import numpy as np
from random_cases import draw_log_uniform, draw_uniform, round_significant
from textbook import Constants, TextbookProblem
from textbook_schemes import FiniteVolumes, compute_face_means, integrate_states


def invert_langmuir(total, capacity, affinity):
    """Return c such that c + capacity c/(1 + affinity c) = total."""
    linear_coefficient = 1 + capacity - affinity * total
    return 2 * total / (linear_coefficient + np.sqrt(linear_coefficient**2 + 4 * affinity * total))


def build_column_problem(p, equation, duration, to_concentration, cell_count, **formulas):
    """Return a pulse through a clean column. `to_concentration` inverts the total content per volume of liquid."""

    def compute_solution(x, t, refinement):
        grid = FiniteVolumes(np.linspace(0, p.L, cell_count * refinement + 1))

        def compute_rate(total, time):
            c = to_concentration(total)
            flux = p.v * compute_face_means(c) - p.D * grid.compute_gradient(c)
            return grid.compute_accumulation(flux, p.v * p.c_in * (time < p.pulse), p.v * c[-1])

        initial = np.zeros(len(grid.nodes))
        totals = integrate_states(
            compute_rate, initial, t, scale=10 * p.c_in, refinement=refinement, breakpoints=[p.pulse]
        )
        return grid.interpolate_values(to_concentration(totals), x)

    arguments = {
        "fields": ["c"],
        "equations": [equation],
        "domain": {"x": [0, p.L], "t": [0, round_significant(duration, 2)]},
        "define": p.to_definitions(**formulas),
        "conditions": {"t = 0": "c = 0", "x = 0": "v*c - D*c_x = where(t < pulse, v*c_in, 0)", "x = L": "c_x = 0"},
    }
    return TextbookProblem(arguments, compute_solution, order=2)


def draw_chromatography(rng):
    """An overloaded injection with a Langmuir isotherm, in cm, minutes and g/L."""
    p = Constants(
        L=5 * int(rng.integers(1, 6)),
        v=draw_log_uniform(rng, 2, 20),
        porosity=draw_uniform(rng, 0.4, 0.75),
        H=draw_log_uniform(rng, 1.5, 15),
        c_in=draw_log_uniform(rng, 1, 50),
    )
    peclet = draw_log_uniform(rng, 100, 1000)
    p.D = round_significant(p.v * p.L / peclet)
    p.b = round_significant(draw_log_uniform(rng, 0.2, 4) / p.c_in)
    capacity = p.H * (1 - p.porosity) / p.porosity
    retention_time = (1 + capacity) * p.L / p.v
    p.pulse = round_significant(retention_time * draw_log_uniform(rng, 0.03, 0.4), 2)
    return build_column_problem(
        p,
        "c_t + (1 - porosity)/porosity*diff(q, t) + v*c_x = D*c_xx",
        1.2 * retention_time + p.pulse,
        lambda total: invert_langmuir(total, capacity, p.b),
        round(100 + 0.6 * peclet),
        q="H*c/(1 + b*c)",
    )


def draw_leaching(rng):
    """A pesticide with a Freundlich isotherm, whose derivative is infinite in clean soil. In cm, days and mg/L."""
    p = Constants(
        L=10 * int(rng.integers(2, 11)),
        v=draw_log_uniform(rng, 1, 50),
        theta=draw_uniform(rng, 0.25, 0.45),
        rho=draw_uniform(rng, 1.2, 1.7),
        Kf=draw_log_uniform(rng, 0.3, 5),
        n=round(rng.uniform(0.55, 0.95), 2),
        c_in=draw_log_uniform(rng, 0.1, 20),
    )
    p.D = round_significant(p.v * p.L / draw_log_uniform(rng, 15, 150))
    capacity = p.rho * p.Kf / p.theta
    retention_time = (1 + capacity * p.c_in ** (p.n - 1)) * p.L / p.v
    p.pulse = round_significant(retention_time * draw_log_uniform(rng, 0.1, 1), 2)

    def to_concentration(total):
        # Newton's method in cⁿ, in which the total is convex, converges from this upper bound.
        total = np.maximum(total, 0)
        power = np.minimum(total / capacity, total**p.n)
        for _ in range(4):
            ratio = power ** (1 / p.n - 1)
            power -= (power * (ratio + capacity) - total) / (ratio / p.n + capacity)
        return power ** (1 / p.n)

    equation = "diff(theta*c + rho*s, t) = theta*(D*c_xx - v*c_x)"
    return build_column_problem(p, equation, 1.5 * retention_time, to_concentration, 100, s="Kf*max(c, 0)^n")


def draw_carbon_bed(rng):
    """Bohart and Adams's irreversible uptake in plug flow, in m, hours, g/m³ and g/kg."""
    p = Constants(
        v=draw_uniform(rng, 10, 40),
        porosity=draw_uniform(rng, 0.35, 0.45),
        rho=draw_uniform(rng, 400, 550),
        q_max=draw_log_uniform(rng, 10, 200),
        c_in=draw_log_uniform(rng, 10, 200),
    )
    length = round(rng.uniform(0.5, 3), 1)
    capacity = p.rho * p.q_max / p.porosity
    p.k = round_significant(draw_log_uniform(rng, 5, 50) * p.v / (capacity * length))
    duration = round_significant(rng.uniform(0.7, 1.5) * capacity / p.c_in * length / p.v, 2)

    def compute_solution(x, t):
        exposure = np.exp(p.k * p.c_in * np.maximum(t - x / p.v, 0))
        denominator = exposure + np.expm1(p.k * capacity * x / p.v)
        return np.array([p.c_in * exposure * (t > x / p.v), p.q_max * (exposure - 1)]) / denominator

    arguments = {
        "fields": ["c", "q"],
        "equations": ["c_t + v*c_x = -rho/porosity*uptake", "q_t = uptake"],
        "domain": {"x": [0, length], "t": [0, duration]},
        "define": p.to_definitions(uptake="k*c*(q_max - q)"),
        "conditions": {"t = 0": ["c = 0", "q = 0"], "x = 0": "c = c_in"},
    }
    return TextbookProblem(arguments, compute_solution)


def draw_resin_bead(rng):
    """Pore diffusion of a protein into a bead with a favourable isotherm, in cm, s and mg/mL."""
    p = Constants(
        R=draw_uniform(rng, 2e-3, 8e-3),
        porosity=draw_uniform(rng, 0.5, 0.9),
        De=draw_log_uniform(rng, 3e-8, 3e-7),
        q_max=draw_uniform(rng, 40, 200),
        c_bulk=draw_log_uniform(rng, 0.5, 5),
    )
    p.K = round_significant(draw_log_uniform(rng, 2, 50) / p.c_bulk)
    p.k_film = round_significant(draw_log_uniform(rng, 5, 200) * p.De / p.R)
    duration = round_significant(rng.uniform(0.08, 0.25) * p.q_max / p.c_bulk * p.R**2 / p.De, 2)

    def compute_solution(r, t, refinement):
        grid = FiniteVolumes(np.linspace(0, p.R, 80 * refinement + 1), 3)

        def to_concentration(total):
            return invert_langmuir(total, p.q_max * p.K / p.porosity, p.K)

        def compute_rate(total, _):
            c = to_concentration(total)
            surface_flux = p.k_film * (c[-1] - p.c_bulk)
            return grid.compute_accumulation(-p.De * grid.compute_gradient(c), 0, surface_flux) / p.porosity

        totals = integrate_states(compute_rate, np.zeros(len(grid.nodes)), t, scale=p.q_max, refinement=refinement)
        return grid.interpolate_values(to_concentration(totals), r)

    arguments = {
        "fields": ["c"],
        "equations": ["porosity*c_t + diff(q, t) = De*(c_rr + 2*c_r/r)"],
        "domain": {"r": [0, p.R], "t": [0, duration]},
        "define": p.to_definitions(q="q_max*K*c/(1 + K*c)"),
        "conditions": {"t = 0": "c = 0", "r = 0": "c_r = 0", "r = R": "De*c_r = k_film*(c_bulk - c)"},
    }
    return TextbookProblem(arguments, compute_solution, order=2)


FAMILIES = {
    "chromatography": draw_chromatography,
    "leaching": draw_leaching,
    "carbon-bed": draw_carbon_bed,
    "resin-bead": draw_resin_bead,
}
