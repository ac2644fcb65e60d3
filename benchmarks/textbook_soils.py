"""Unsaturated flow by Richards' equation, for the `textbook` study. Lengths are in cm, and times in days."""

import numpy as np
from random_cases import draw_log_uniform, draw_uniform, round_significant
from scipy.interpolate import CubicSpline
from scipy.optimize import brentq
from textbook import LOOSE_TOLERANCES, Constants, TextbookProblem
from textbook_schemes import FiniteVolumes, compute_face_means, integrate_states
from transient_laplace import invert_laplace

VAN_GENUCHTEN_FORMULAS = {
    "m": "1 - 1/n",
    "Se": "(1 + (alpha*max(-h, 0))^n)^(-m)",
    "theta": "theta_res + (theta_sat - theta_res)*Se",
    "K": "Ks*sqrt(Se)*(1 - (1 - Se^(1/m))^m)^2",
}


def draw_soil(rng, max_coarseness=1):
    """Return the constants of a soil between a silt loam (coarseness 0) and a sand (1)."""
    coarseness = rng.uniform(0, max_coarseness)
    return Constants(
        theta_res=draw_uniform(rng, 0.04, 0.1),
        theta_sat=draw_uniform(rng, 0.37, 0.46),
        alpha=round_significant(0.017 * 8**coarseness * rng.uniform(0.8, 1.25)),
        n=round_significant(1.35 + 1.2 * coarseness**2 + rng.uniform(0, 0.15)),
        Ks=round_significant(10 * 50**coarseness * rng.uniform(0.7, 1.4)),
    )


def compute_hydraulics(soil, log_suction):
    """Return θ, dθ/d(`log_suction`) and K of van Genuchten and Mualem's model. `log_suction` is log(-h)."""
    m = 1 - 1 / soil.n
    power = np.exp(soil.n * (log_suction + np.log(soil.alpha)))
    saturation = (1 + power) ** -m
    drained_fraction = power / (1 + power)
    mobile_content = (soil.theta_sat - soil.theta_res) * saturation
    conductivity = soil.Ks * np.sqrt(saturation) * (1 - drained_fraction**m) ** 2
    return soil.theta_res + mobile_content, (1 - soil.n) * mobile_content * drained_fraction, conductivity


def find_head(soil, conductivity):
    return -np.exp(brentq(lambda log_suction: compute_hydraulics(soil, log_suction)[2] - conductivity, -15, 15))


class SoilColumn(FiniteVolumes):
    """A freely draining column whose coordinate points down. Its state is log(-h)."""

    def __init__(self, soil, nodes):
        super().__init__(nodes)
        self.soil = soil
        # Kirchhoff's potential, the integral of K dh, is smooth in the thin dry layer where h is not. Its argument is
        # -log(-h), so that the integral starts in dry soil and keeps its relative accuracy there.
        log_suctions = np.linspace(12, -8, 2000)
        integrand = compute_hydraulics(soil, log_suctions)[2] * np.exp(log_suctions)
        self.potential = CubicSpline(-log_suctions, integrand).antiderivative()

    def compute_rate(self, log_suction, surface_flux, min_head=None):
        """Return the state's rate. With `min_head`, evaporation is limited so that the surface stays above it."""
        _, capacity, conductivity = compute_hydraulics(self.soil, log_suction)
        potential = self.potential(-log_suction)
        if min_head:
            # The flux to `min_head` across one more cell, whose width must be of second order.
            surface_flux = max(surface_flux, (self.potential(-np.log(-min_head)) - potential[0]) / self.spacings[0])
        flux = compute_face_means(conductivity) - self.compute_gradient(potential)
        return self.compute_accumulation(flux, surface_flux, conductivity[-1]) / capacity


def build_column_arguments(soil, depth, duration, surface_condition):
    return {
        "fields": ["h"],
        "equations": ["diff(theta, t) = diff(K*(h_z - 1), z)"],
        "domain": {"z": [0, depth], "t": [0, duration]},
        "define": soil.to_definitions(**VAN_GENUCHTEN_FORMULAS),
        "conditions": {"t = 0": "h = h0", "z = 0": surface_condition, f"z = {depth}": "h_z = 0"},
    }


def draw_infiltration(rng):
    """A wetting front under a sprinkler or a tension infiltrometer."""
    p = draw_soil(rng)
    p.q = round_significant(p.Ks * draw_log_uniform(rng, 0.02, 0.4))
    p.h_top = round_significant(find_head(p, p.q))
    p.h0 = round_significant(find_head(p, p.q / draw_log_uniform(rng, 100, 5000)), 2)
    has_fixed_head = rng.random() < 0.5
    depth = round_significant(np.clip(rng.uniform(2, 6) / p.alpha, 30, 150), 2)
    (wet_content, dry_content), _, _ = compute_hydraulics(p, np.log([-p.h_top, -p.h0]))
    duration = round_significant(rng.uniform(0.4, 0.8) * depth * (wet_content - dry_content) / p.q, 2)

    def compute_solution(z, t, refinement):
        grid = SoilColumn(p, depth * np.linspace(0, 1, 150 * refinement + 1) ** 1.3)

        def compute_rate(log_suction, _):
            rate = grid.compute_rate(log_suction, p.q)
            if has_fixed_head:
                rate[0] = 0
            return rate

        initial = np.full(len(grid.nodes), np.log(-p.h0))
        if has_fixed_head:
            initial[0] = np.log(-p.h_top)
        return -np.exp(
            grid.interpolate_values(integrate_states(compute_rate, initial, t, scale=1, refinement=refinement), z)
        )

    arguments = build_column_arguments(p, depth, duration, "h = h_top" if has_fixed_head else "-K*(h_z - 1) = q")
    return TextbookProblem(arguments, compute_solution, order=2, tolerances=LOOSE_TOLERANCES)


def draw_weather(rng):
    """Daily rain and evaporation on bare soil. Evaporation is limited once the surface head falls to `h_min`."""
    p = draw_soil(rng, max_coarseness=0.6)
    p.h0 = round_significant(find_head(p, draw_log_uniform(rng, 0.005, 0.1)), 2)
    p.h_min = -round_significant(draw_log_uniform(rng, 2e3, 1.5e4), 1)
    depth = 10 * int(rng.integers(5, 16))
    day_count = int(rng.integers(7, 21))
    # The limit keeps the surface from ponding.
    rain = np.minimum(rng.exponential(1.2, day_count), 0.4 * p.Ks) * (rng.random(day_count) < 0.35)
    net_fluxes = (rain - rng.uniform(0.05, 0.35, day_count)).round(2)
    days = np.arange(day_count)

    def compute_solution(z, t, refinement):
        grid = SoilColumn(p, depth * np.linspace(0, 1, 60 * refinement + 1) ** 2)

        def compute_rate(log_suction, time):
            return grid.compute_rate(log_suction, net_fluxes[int(time)], p.h_min)

        initial = np.full(len(grid.nodes), np.log(-p.h0))
        states = integrate_states(compute_rate, initial, t, scale=1, refinement=refinement, breakpoints=days)
        return -np.exp(grid.interpolate_values(states, z))

    table = {"file": {"day": days, "flux": net_fluxes}, "argument": "day", "value": "flux", "between": "hold"}
    arguments = build_column_arguments(p, depth, day_count, "min(h - h_min, -K*(h_z - 1) - net(t)) = 0")
    return TextbookProblem(
        arguments | {"tables": {"net": table}}, compute_solution, order=2, tolerances=LOOSE_TOLERANCES
    )


def draw_water_table(rng):
    """A step in the recharge of a Gardner soil above a water table. The equation is linear in K."""
    p = Constants(
        theta_res=draw_uniform(rng, 0.04, 0.15),
        theta_sat=draw_uniform(rng, 0.35, 0.48),
        alpha=draw_log_uniform(rng, 0.01, 0.1),
        Ks=draw_log_uniform(rng, 5, 200),
    )
    p.L = round_significant(rng.uniform(2, 10) / p.alpha, 2)
    fluxes = [round_significant(p.Ks * draw_log_uniform(rng, *bounds)) for bounds in [(0.003, 0.1), (0.2, 0.9)]]
    p.q0, p.q1 = fluxes if rng.random() < 0.7 else fluxes[::-1]
    time_scale = (p.theta_sat - p.theta_res) / (p.alpha * p.Ks)
    duration = round_significant(rng.uniform(0.5, 2) * p.alpha * p.L * time_scale, 2)

    def compute_solution(z, t):
        elevation = p.alpha * z
        top = p.alpha * p.L

        def compute_transform(s):
            root = np.sqrt(s + 0.25)
            numerator = np.exp((0.5 - root) * (top - elevation[:, None])) * (1 - np.exp(-2 * root * elevation[:, None]))
            return numerator / (s * (root + 0.5 + (root - 0.5) * np.exp(-2 * root * top)))

        initial = p.q0 + (p.Ks - p.q0) * np.exp(-elevation)
        return np.log((initial + (p.q1 - p.q0) * invert_laplace(compute_transform, t / time_scale)) / p.Ks) / p.alpha

    arguments = {
        "fields": ["h"],
        "equations": ["diff(theta, t) = diff(K*(h_z + 1), z)"],
        "domain": {"z": [0, p.L], "t": [0, duration]},
        "define": p.to_definitions(K="Ks*exp(alpha*h)", theta="theta_res + (theta_sat - theta_res)*exp(alpha*h)"),
        "conditions": {
            "t = 0": "h = log(q0/Ks + (1 - q0/Ks)*exp(-alpha*z))/alpha",
            "z = 0": "h = 0",
            "z = L": "K*(h_z + 1) = q1",
        },
    }
    return TextbookProblem(arguments, compute_solution)


def draw_wetted_section(rng):
    """Steady flow from a wetted surface into a vertical section of Gardner soil with dry sides."""
    p = Constants(alpha=draw_log_uniform(rng, 0.005, 0.05), Ks=draw_log_uniform(rng, 5, 200))
    p.L = round_significant(rng.uniform(1, 6) / p.alpha, 2)
    p.W = round_significant(p.L * draw_log_uniform(rng, 0.7, 2), 2)
    p.h_dry = -round_significant(rng.uniform(1.5, 5) / p.alpha, 2)

    def compute_solution(x, z):
        dry = np.exp(p.alpha * p.h_dry)
        root = np.hypot(p.alpha / 2, np.pi / p.W)
        profile = np.exp(p.alpha * (p.L - z) / 2) * np.sinh(root * z) / np.sinh(root * p.L)
        return np.log(dry + (1 - dry) * np.sin(np.pi * x / p.W) * profile) / p.alpha

    arguments = {
        "fields": ["h"],
        "equations": ["div(K*grad(h + z)) = 0"],
        "domain": {"x": [0, p.W], "z": [0, p.L]},
        "define": p.to_definitions(K="Ks*exp(alpha*h)", dry="exp(alpha*h_dry)"),
        "conditions": {"z = L": "h = log(dry + (1 - dry)*sin(pi*x/W))/alpha", "boundary": "h = h_dry"},
    }
    return TextbookProblem(arguments, compute_solution)


FAMILIES = {
    "infiltration": draw_infiltration,
    "weather": draw_weather,
    "water-table": draw_water_table,
    "wetted-section": draw_wetted_section,
}
