"""Melting, freezing and phase separation, for the `textbook` study. Units are SI, with temperatures in °C."""

import numpy as np
from random_cases import draw_log_uniform, draw_uniform, round_significant
from scipy.optimize import brentq
from scipy.special import erf
from textbook import Constants, TextbookProblem, draw_choice
from textbook_schemes import FiniteVolumes, FourierSeries, compute_face_means, integrate_states

# Typical conductivity, density, specific heat, latent heat, melting point, and largest driving temperature difference.
MATERIALS = (
    (0.2, 800, 2100, 1.9e5, 45, 40),  # paraffin
    (0.55, 1500, 2000, 1.8e5, 29, 30),  # a salt hydrate
    (150, 2600, 1000, 3.9e5, 600, 500),  # an aluminium alloy
    (30, 7400, 700, 2.7e5, 1480, 1200),  # steel
)
SECONDS_PER_YEAR = 365 * 86400


def draw_material(rng):
    """Return a material's constants, and a driving temperature difference."""
    *properties, melting_point, max_difference = draw_choice(rng, MATERIALS)
    k, rho, cp, latent = (round_significant(value * rng.uniform(0.85, 1.15)) for value in properties)
    difference = round(max_difference * rng.uniform(0.3, 1))
    return Constants(k=k, rho=rho, cp=cp, latent=latent, T_melt=melting_point), difference


def compute_neumann_constant(stefan_number):
    """Return λ, for which the front of the one-phase Stefan problem is at 2 λ sqrt(diffusivity t)."""
    return brentq(lambda x: np.sqrt(np.pi) * x * np.exp(x**2) * erf(x) - stefan_number, 1e-6, 5, xtol=1e-14)


def draw_stefan(rng):
    """Neumann's solution for a thin initial melt layer, in a coordinate that is scaled by the front's position s."""
    p, difference = draw_material(rng)
    p.T_hot = p.T_melt + difference
    p.lam = compute_neumann_constant(p.cp * difference / p.latent)
    final_position = draw_log_uniform(rng, 0.005, 0.1)
    p.s0 = round_significant(final_position * draw_log_uniform(rng, 1e-3, 0.1), 2)
    squared_position_rate = 4 * p.lam**2 * p.k / (p.rho * p.cp)

    def compute_solution(x, t):
        return [p.T_hot - difference * erf(p.lam * x) / erf(p.lam), np.sqrt(p.s0**2 + squared_position_rate * t)]

    arguments = {
        "fields": ["T"],
        "scalars": ["s"],
        "equations": ["rho*cp*(T_t - x*s_t/s*T_x) = k*T_xx/s^2", "rho*latent*s_t = -k*T_x(x=1)/s"],
        "domain": {"x": [0, 1], "t": [0, round_significant(final_position**2 / squared_position_rate, 2)]},
        "define": p.to_definitions(),
        "conditions": {
            "t = 0": ["T = T_hot - (T_hot - T_melt)*erf(lam*x)/erf(lam)", "s = s0"],
            "x = 0": "T = T_hot",
            "x = 1": "T = T_melt",
        },
    }
    return TextbookProblem(arguments, compute_solution)


def draw_casting(rng):
    """A slab, cylinder or sphere that solidifies over an interval, in the enthalpy or the apparent-capacity form."""
    p, difference = draw_material(rng)
    p.R = draw_log_uniform(rng, 0.01, 0.1)
    p.T_out = p.T_melt - difference
    p.interval = round_significant(difference * draw_log_uniform(rng, 0.02, 0.2), 2)
    p.T0 = round_significant(p.T_melt + p.interval + difference * rng.uniform(0.03, 0.3), 4)
    p.k_liquid = round_significant(p.k * rng.uniform(0.5, 1))
    biot = draw_log_uniform(rng, 0.5, 20)
    p.htc = round_significant(biot * p.k / p.R)
    dimension = int(rng.integers(1, 4))
    freezing_time = p.rho * (p.latent / difference + p.cp / 2) * p.R**2 / (dimension * p.k) * (0.5 + 1 / biot)
    temperatures = np.array([p.T_out - 1, p.T_melt, p.T_melt + p.interval, p.T0 + 1])
    enthalpies = p.rho * (p.cp * (temperatures - p.T_melt) + p.latent * np.array([0, 0, 1, 1]))

    def compute_solution(r, t, refinement):
        grid = FiniteVolumes(np.linspace(0, p.R, 50 * refinement + 1), dimension)

        def compute_rate(enthalpy, _):
            temperature = np.interp(enthalpy, enthalpies, temperatures)
            # Kirchhoff's potential is smooth across the front, where the conductivity is not.
            excess = temperature - p.T_melt
            mushy_excess = np.clip(excess, 0, p.interval)
            potential = p.k * excess + (p.k_liquid - p.k) * mushy_excess * (excess - mushy_excess / 2) / p.interval
            return grid.compute_accumulation(-grid.compute_gradient(potential), 0, p.htc * (temperature[-1] - p.T_out))

        initial = np.full(len(grid.nodes), np.interp(p.T0, temperatures, enthalpies))
        states = integrate_states(compute_rate, initial, t, scale=100 * p.rho * p.latent, refinement=refinement)
        return grid.interpolate_values(np.interp(states, enthalpies, temperatures), r)

    storage = draw_choice(
        rng,
        [
            "rho*diff(cp*T + latent*liquid, t)",
            "rho*(cp + where(T > T_melt and T < T_melt + interval, latent/interval, 0))*T_t",
        ],
    )
    curvature_term = f" + {dimension - 1}*conductivity*T_r/r" if dimension > 1 else ""
    arguments = {
        "fields": ["T"],
        "equations": [f"{storage} = diff(conductivity*T_r, r){curvature_term}"],
        "domain": {"r": [0, p.R], "t": [0, round_significant(freezing_time * rng.uniform(0.7, 1.5), 2)]},
        "define": p.to_definitions(
            liquid="min(max((T - T_melt)/interval, 0), 1)", conductivity="k + (k_liquid - k)*liquid"
        ),
        "conditions": {"t = 0": "T = T0", "r = 0": "T_r = 0", "r = R": "-conductivity*T_r = htc*(T - T_out)"},
    }
    return TextbookProblem(arguments, compute_solution, order=2)


def draw_frozen_ground(rng):
    """A year of freezing and thawing, with a smooth freezing curve and a geothermal flux."""
    p = Constants(
        C=draw_uniform(rng, 1.8e6, 3e6),
        latent=round_significant(3.34e8 * rng.uniform(0.15, 0.4)),
        k_thawed=draw_uniform(rng, 0.9, 1.6),
        k_frozen=draw_uniform(rng, 1.7, 2.5),
        width=draw_log_uniform(rng, 0.15, 1),
        T_mean=draw_uniform(rng, 2, 6),
        amplitude=draw_uniform(rng, 10, 20),
        htc=draw_log_uniform(rng, 3, 25),
        geothermal=draw_uniform(rng, 0.04, 0.08),
        L=int(rng.integers(3, 11)),
        year=SECONDS_PER_YEAR,
    )

    def compute_solution(z, t, refinement):
        grid = FiniteVolumes(p.L * np.sinh(np.linspace(0, 2.5, 80 * refinement + 1)) / np.sinh(2.5))
        limit = np.arcsinh(40 / p.width)
        temperatures = p.width * np.sinh(np.linspace(-limit, limit, 20_000 * refinement))
        enthalpies = p.C * temperatures + p.latent * np.tanh(temperatures / p.width) / 2

        def compute_rate(enthalpy, time):
            temperature = np.interp(enthalpy, enthalpies, temperatures)
            liquid = (1 + np.tanh(temperature / p.width)) / 2
            conductivity = compute_face_means(p.k_frozen + (p.k_thawed - p.k_frozen) * liquid)
            surface_flux = p.htc * (p.T_mean - p.amplitude * np.sin(2 * np.pi * time / p.year) - temperature[0])
            flux = -conductivity * grid.compute_gradient(temperature)
            return grid.compute_accumulation(flux, surface_flux, -p.geothermal)

        initial = np.full(len(grid.nodes), np.interp(p.T_mean, temperatures, enthalpies))
        states = integrate_states(compute_rate, initial, t, scale=p.latent, refinement=refinement)
        return grid.interpolate_values(np.interp(states, enthalpies, temperatures), z)

    arguments = {
        "fields": ["T"],
        "equations": ["C*T_t + latent*diff(liquid, t) = diff(k*T_z, z)"],
        "domain": {"z": [0, p.L], "t": [0, p.year]},
        "define": p.to_definitions(
            liquid="(1 + tanh(T/width))/2",
            k="k_frozen + (k_thawed - k_frozen)*liquid",
            T_air="T_mean - amplitude*sin(2*pi*t/year)",
        ),
        "conditions": {"t = 0": "T = T_mean", "z = 0": "-k*T_z = htc*(T_air - T)", "z = L": "k*T_z = geothermal"},
    }
    return TextbookProblem(arguments, compute_solution, order=2)


def draw_spinodal(rng):
    """Spinodal decomposition by the Cahn-Hilliard equation, in the dimensionless units of phase-field models."""
    p = Constants(
        M=draw_log_uniform(rng, 0.5, 5),
        W=draw_log_uniform(rng, 0.5, 10),
        kappa=draw_log_uniform(rng, 0.01, 2),
        c0=draw_uniform(rng, 0.4, 0.6),
    )
    wave_count = int(rng.integers(3, 7))
    p.L = round_significant(wave_count * 2 * np.pi * np.sqrt(2 * p.kappa / p.W), 2)
    duration = round_significant(rng.uniform(6, 15) * 4 * p.kappa / (p.M * p.W**2), 2)
    waves = [(draw_uniform(rng, 0.005, 0.03), wave_count + shift, draw_uniform(rng, 0, 6.28)) for shift in (-2, 0, 1)]

    def compute_bulk_potential(c):
        return 2 * p.W * c * (1 - c) * (1 - 2 * c)

    def compute_solution(x, t, refinement):
        series = FourierSeries([0, p.L], 16 * wave_count * refinement)
        squares = series.wavenumbers**2
        initial = p.c0 + sum(a * np.cos(2 * np.pi * count * series.nodes / p.L + phase) for a, count, phase in waves)
        coefficients = series.integrate_coefficients(
            -p.M * p.kappa * squares**2, -p.M * squares, compute_bulk_potential, initial, t, 300 * refinement
        )
        c = series.evaluate_at(coefficients, x).real
        return [c, compute_bulk_potential(c) + p.kappa * series.evaluate_at(squares * coefficients, x).real]

    perturbation = " + ".join(f"{a}*cos(2*pi*{count}*x/L + {phase})" for a, count, phase in waves)
    arguments = {
        "fields": ["c", "mu"],
        "equations": ["c_t = M*mu_xx", "mu = 2*W*c*(1 - c)*(1 - 2*c) - kappa*c_xx"],
        "domain": {"x": {"range": [0, p.L], "periodic": True}, "t": [0, duration]},
        "define": p.to_definitions(),
        "conditions": {"t = 0": f"c = c0 + {perturbation}"},
    }
    return TextbookProblem(arguments, compute_solution, order=4)


FAMILIES = {
    "stefan": draw_stefan,
    "casting": draw_casting,
    "frozen-ground": draw_frozen_ground,
    "spinodal": draw_spinodal,
}
