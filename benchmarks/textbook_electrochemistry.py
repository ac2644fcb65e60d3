"""Electrode kinetics and double layers, for the `textbook` study."""

import numpy as np
from random_cases import draw_log_uniform, draw_uniform, round_significant
from textbook import Constants, TextbookProblem
from textbook_schemes import FiniteVolumes, compute_face_means, integrate_states
from transient_laplace import invert_laplace

FARADAY = 96485.0  # C/mol
THERMAL_VOLTAGE = 0.025693  # V, at 25 °C
WATER_PERMITTIVITY = 6.95e-10  # F/m


def draw_voltammetry(rng):
    """A cyclic sweep with Butler-Volmer kinetics, whose product may decay. In cm, s, V and mol/cm³."""
    p = Constants(
        DO=draw_log_uniform(rng, 2e-6, 2e-5),
        c_bulk=draw_log_uniform(rng, 1e-7, 5e-6),
        scan_rate=draw_log_uniform(rng, 0.01, 10),
        k0=draw_log_uniform(rng, 1e-4, 1),
        alpha=draw_uniform(rng, 0.35, 0.65),
        E_start=round(rng.uniform(0.25, 0.5), 2),
        VT=THERMAL_VOLTAGE,
    )
    p.DR = round_significant(p.DO * rng.uniform(0.6, 1.4))
    p.reversal = round_significant((p.E_start + rng.uniform(0.25, 0.5)) / p.scan_rate)
    p.k_decay = round_significant(draw_log_uniform(rng, 0.3, 100) / p.reversal) * int(rng.integers(2))
    p.L = round_significant(6 * np.sqrt(2 * p.DO * p.reversal), 2)

    def compute_solution(x, t, refinement):
        grid = FiniteVolumes(p.L * np.sinh(np.linspace(0, 4, 40 * refinement + 1)) / np.sinh(4))
        diffusivities = np.array([[p.DO], [p.DR]])

        def compute_rate(state, time):
            potential = (p.E_start - p.scan_rate * (p.reversal - abs(time - p.reversal))) / p.VT
            reduction = p.k0 * np.exp(-p.alpha * potential) * (state[0, 0] - np.exp(potential) * state[1, 0])
            rate = grid.compute_accumulation(-diffusivities * grid.compute_gradient(state), [-reduction, reduction])
            rate[1] -= p.k_decay * state[1]
            rate[:, -1] = 0
            return rate

        initial = np.outer([p.c_bulk, 0], np.ones_like(grid.nodes))
        states = integrate_states(
            compute_rate, initial, t, scale=0.01 * p.c_bulk, refinement=refinement, breakpoints=[p.reversal]
        )
        return grid.interpolate_values(states, x)

    bulk_values = ["O = c_bulk", "R = 0"]
    arguments = {
        "fields": ["O", "R"],
        "equations": ["O_t = DO*O_xx", "R_t = DR*R_xx - k_decay*R"],
        "domain": {"x": [0, p.L], "t": [0, 2 * p.reversal]},
        "define": p.to_definitions(
            E="E_start - scan_rate*where(t < reversal, t, 2*reversal - t)",
            reduction="k0*(O*exp(-alpha*E/VT) - R*exp((1 - alpha)*E/VT))",
        ),
        "conditions": {
            "t = 0": bulk_values,
            "x = 0": ["DO*O_x = reduction", "DR*R_x = -reduction"],
            "x = L": bulk_values,
        },
    }
    return TextbookProblem(arguments, compute_solution, order=2)


def draw_microelectrode(rng):
    """A potential step at a hemispherical microelectrode, in cm, s and mol/cm³."""
    p = Constants(
        D=draw_log_uniform(rng, 2e-6, 2e-5),
        c_bulk=draw_log_uniform(rng, 1e-7, 5e-6),
        r0=draw_log_uniform(rng, 2e-4, 5e-3),
        k=draw_log_uniform(rng, 1e-2, 100),
    )
    duration = draw_log_uniform(rng, 0.05, 20)
    p.r1 = round_significant(p.r0 + 6 * np.sqrt(p.D * duration))

    def compute_solution(r, t):
        def compute_transform(s):
            root = np.sqrt(s / p.D)
            reflection = np.exp(-2 * root * (p.r1 - p.r0))
            profile = np.exp(-root * (r[:, None] - p.r0)) - np.exp(-root * (2 * p.r1 - p.r0 - r[:, None]))
            return profile / (s * ((p.k + p.D / p.r0) * (1 - reflection) + p.D * root * (1 + reflection)))

        return p.c_bulk * (1 - p.k * p.r0 / r * invert_laplace(compute_transform, t))

    arguments = {
        "fields": ["c"],
        "equations": ["c_t = D*(c_rr + 2*c_r/r)"],
        "domain": {"r": [p.r0, p.r1], "t": [0, duration]},
        "define": p.to_definitions(),
        "conditions": {"t = 0": "c = c_bulk", "r = r0": "D*c_r = k*c", "r = r1": "c = c_bulk"},
    }
    return TextbookProblem(arguments, compute_solution)


def draw_electrolyte(rng):
    """Return the constants of a 1:1 electrolyte in SI units, and its Debye length."""
    p = Constants(c0=draw_log_uniform(rng, 0.1, 100), F=FARADAY, VT=THERMAL_VOLTAGE, eps=WATER_PERMITTIVITY)
    return p, np.sqrt(p.eps * p.VT / (2 * p.F * p.c0))


def draw_blocking_cell(rng):
    """The Poisson-Nernst-Planck equations for the charging of two blocking electrodes."""
    p, debye_length = draw_electrolyte(rng)
    p.Dp = draw_uniform(rng, 1e-9, 2e-9)
    p.Dn = draw_uniform(rng, 1e-9, 2e-9)
    p.L = round_significant(debye_length * draw_log_uniform(rng, 10, 200), 2)
    p.V = draw_uniform(rng, 0.02, 0.2)
    duration = round_significant(rng.uniform(1, 4) * debye_length * p.L / p.Dp, 2)

    def compute_solution(x, t, refinement):
        grid = FiniteVolumes(p.L * (1 + np.tanh(np.linspace(-2.5, 2.5, 40 * refinement + 1)) / np.tanh(2.5)) / 2)
        diffusivities = np.array([[p.Dp], [p.Dn]])
        mobilities = np.array([[p.Dp], [-p.Dn]]) / p.VT

        def compute_potential_gradient(state):
            gradient = np.cumsum(p.F / p.eps * (state[1] - state[0]) * grid.volumes, axis=-1)[..., :-1]
            return gradient + (p.V - gradient @ grid.spacings)[..., None] / p.L

        def compute_rate(state, _):
            migration = mobilities * compute_face_means(state) * compute_potential_gradient(state)
            return grid.compute_accumulation(-diffusivities * grid.compute_gradient(state) - migration)

        initial = np.full((2, len(grid.nodes)), p.c0)
        states = integrate_states(compute_rate, initial, t, scale=p.c0, refinement=refinement, is_banded=False)
        potential = np.cumulative_sum(compute_potential_gradient(states) * grid.spacings, axis=1, include_initial=True)
        return grid.interpolate_values(np.array([*states, potential]), x)

    arguments = {
        "fields": ["cp", "cn", "phi"],
        "equations": ["cp_t = -diff(Jp, x)", "cn_t = -diff(Jn, x)", "eps*phi_xx = -F*(cp - cn)"],
        "domain": {"x": [0, p.L], "t": [0, duration]},
        "define": p.to_definitions(Jp="-Dp*(cp_x + cp*phi_x/VT)", Jn="-Dn*(cn_x - cn*phi_x/VT)"),
        "conditions": {
            "t = 0": ["cp = c0", "cn = c0"],
            "x = 0": ["Jp = 0", "Jn = 0", "phi = 0"],
            "x = L": ["Jp = 0", "Jn = 0", "phi = V"],
        },
    }
    return TextbookProblem(arguments, compute_solution, order=2)


def draw_double_layer(rng):
    """Gouy and Chapman's solution of the Poisson-Boltzmann equation, at a given potential or surface charge."""
    p, debye_length = draw_electrolyte(rng)
    p.L = round_significant(debye_length * draw_log_uniform(rng, 20, 100), 2)
    charge_scale = 2 * p.eps * p.VT / debye_length
    potential = draw_uniform(rng, 0.03, 0.25) * int(rng.choice([-1, 1]))
    surface_condition = f"phi = {potential}"
    if rng.random() < 0.5:
        p.sigma = round_significant(charge_scale * np.sinh(potential / (2 * p.VT)))
        potential = 2 * p.VT * np.arcsinh(p.sigma / charge_scale)
        surface_condition = "-eps*phi_x = sigma"

    def compute_solution(x):
        return 4 * p.VT * np.arctanh(np.tanh(potential / (4 * p.VT)) * np.exp(-x / debye_length))

    arguments = {
        "fields": ["phi"],
        "equations": ["eps*phi_xx = 2*F*c0*sinh(phi/VT)"],
        "domain": {"x": [0, p.L]},
        "define": p.to_definitions(),
        "conditions": {"x = 0": surface_condition, "x = L": "phi = 0"},
    }
    return TextbookProblem(arguments, compute_solution)


FAMILIES = {
    "voltammetry": draw_voltammetry,
    "microelectrode": draw_microelectrode,
    "blocking-cell": draw_blocking_cell,
    "double-layer": draw_double_layer,
}
