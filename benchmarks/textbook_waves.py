"""Nonlinear dispersive waves, for the `textbook` study."""

import numpy as np
from random_cases import draw_log_uniform, draw_uniform, round_significant
from textbook import TAIL_WIDTH_COUNT, Constants, TextbookProblem
from textbook_schemes import FourierSeries


def draw_long_wave(rng, is_regularised=False):
    """A hump on shallow water that splits into solitons, in SI units.

    The equation is Korteweg and de Vries's in the frame of the linear wave or, if `is_regularised`, that of Benjamin,
    Bona and Mahony in the frame of the bed.
    """
    p = Constants(g=9.81, depth=draw_log_uniform(rng, 0.1, 20))
    p.a = round_significant(p.depth * rng.uniform(0.05, 0.3))
    p.width = round_significant(np.sqrt(4 * p.depth**3 / (3 * p.a)) * rng.uniform(1, 2.2))
    speed = np.sqrt(p.g * p.depth)
    half_length = round_significant(p.width * rng.uniform(10, 15), 2)
    distance = rng.uniform(10, 30) * p.width if is_regularised else rng.uniform(3, 10) * p.width * p.depth / p.a
    bounds = [-half_length, round_significant(half_length + distance * is_regularised, 2)]

    def compute_solution(x, t, refinement):
        series = FourierSeries(bounds, 8 * round(np.ptp(bounds) / p.width) * refinement)
        dispersion = (p.depth * series.wavenumbers) ** 2 / 6
        advection = -1j * speed * series.wavenumbers / (1 + dispersion * is_regularised)
        symbol = advection if is_regularised else -advection * dispersion
        initial = p.a / np.cosh(series.nodes / p.width) ** 2
        coefficients = series.integrate_coefficients(
            symbol, 0.75 / p.depth * advection, np.square, initial, t, 400 * refinement
        )
        return series.evaluate_at(coefficients, x).real

    linear_terms = "c*eta_x - depth^2/6*eta_xxt" if is_regularised else "c*depth^2/6*eta_xxx"
    arguments = {
        "fields": ["eta"],
        "equations": [f"eta_t + 3*c/(2*depth)*eta*eta_x + {linear_terms} = 0"],
        "domain": {"x": {"range": bounds, "periodic": True}, "t": [0, round_significant(distance / speed, 2)]},
        "define": p.to_definitions(c="sqrt(g*depth)"),
        "conditions": {"t = 0": "eta = a/cosh(x/width)^2"},
    }
    return TextbookProblem(arguments, compute_solution, order=4)


def draw_regularised_long_wave(rng):
    return draw_long_wave(rng, is_regularised=True)


def draw_fibre_pulse(rng):
    """The nonlinear Schrödinger equation for u + iv in √W. x is the retarded time in ps, and t the distance in km."""
    p = Constants(beta2=-draw_uniform(rng, 2, 22), gamma=draw_uniform(rng, 1, 3), T0=draw_log_uniform(rng, 1, 20))
    dispersion_length = p.T0**2 / -p.beta2
    p.P0 = round_significant(rng.uniform(0.8, 2) ** 2 / (p.gamma * dispersion_length))
    half_length = round_significant(TAIL_WIDTH_COUNT * p.T0, 2)
    distance = round_significant(rng.uniform(1, 4) * dispersion_length, 2)

    def compute_kerr_term(envelope):
        return np.abs(envelope) ** 2 * envelope

    def compute_solution(x, t, refinement):
        series = FourierSeries([-half_length, half_length], 256 * refinement)
        symbol = 0.5j * p.beta2 * series.wavenumbers**2
        initial = np.sqrt(p.P0) / np.cosh(series.nodes / p.T0)
        coefficients = series.integrate_coefficients(
            symbol, 1j * p.gamma, compute_kerr_term, initial, t, 300 * refinement
        )
        envelope = series.evaluate_at(coefficients, x)
        return [envelope.real, envelope.imag]

    arguments = {
        "fields": ["u", "v"],
        "equations": ["u_t = beta2/2*v_xx - gamma*power*v", "v_t = -beta2/2*u_xx + gamma*power*u"],
        "domain": {"x": {"range": [-half_length, half_length], "periodic": True}, "t": [0, distance]},
        "define": p.to_definitions(power="u^2 + v^2"),
        "conditions": {"t = 0": ["u = sqrt(P0)/cosh(x/T0)", "v = 0"]},
    }
    return TextbookProblem(arguments, compute_solution, order=4)


def draw_josephson_junction(rng):
    """The sine-Gordon equation in µm and ps: a breather if k < 1, and otherwise a fluxon and an antifluxon."""
    p = Constants(lambda_J=draw_log_uniform(rng, 5, 50), omega_p=draw_log_uniform(rng, 0.1, 1))
    p.k = draw_uniform(rng, 0.4, 0.95) if rng.random() < 0.5 else draw_uniform(rng, 1.05, 2)
    frequency = np.emath.sqrt(1 - p.k**2)
    duration = round_significant(rng.uniform(10, 30) / p.omega_p, 2)
    half_length = round_significant(p.lambda_J * (TAIL_WIDTH_COUNT + frequency.imag * p.omega_p * duration) / p.k)

    def compute_solution(x, t):
        oscillation = np.real(np.sin(frequency * p.omega_p * t) / frequency)
        return 4 * np.arctan(p.k * oscillation / np.cosh(p.k * x / p.lambda_J))

    arguments = {
        "fields": ["phi"],
        "equations": ["phi_tt/omega_p^2 = lambda_J^2*phi_xx - sin(phi)"],
        "domain": {"x": [-half_length, half_length], "t": [0, duration]},
        "define": p.to_definitions(),
        "conditions": {"t = 0": ["phi = 0", "phi_t = 4*k*omega_p/cosh(k*x/lambda_J)"], "boundary": "phi_x = 0"},
    }
    return TextbookProblem(arguments, compute_solution)


FAMILIES = {
    "kdv": draw_long_wave,
    "bbm": draw_regularised_long_wave,
    "fibre-pulse": draw_fibre_pulse,
    "josephson": draw_josephson_junction,
}
