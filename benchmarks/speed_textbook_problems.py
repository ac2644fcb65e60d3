"""The nonlinear and stiff fits that `speed.py` times, with synthetic measurements from the alternatives' own models."""

from typing import NamedTuple

import harness
import numpy as np
from speed_problems import build_grid
from speed_textbook_emcee import FITS


class TextbookFit(NamedTuple):
    problem_text: str
    header: str
    points: np.ndarray
    true_theta: list  # on the scale that the alternative samples
    converged_cell_count: int


PROBLEMS = {
    # cm, minutes, g/L
    "langmuir": TextbookFit(
        """
fields = ["c"]
equations = ["c_t + 0.6*diff(q, t) + v*c_x = D*c_xx"]
domain = { x = [0, 15], t = [0, 10] }
define = { v = 7.5, q = "H*c/(1 + b*c)" }
parameters = { H = "LogUniform(1, 15)", b = "LogUniform(0.01, 1)", D = "LogUniform(0.1, 3)" }
conditions = { "t = 0" = "c = 0", "x = 0" = "v*c - D*c_x = where(t < 0.8, 8*v, 0)", "x = 15" = "c_x = 0" }
data = [{ file = "readings.csv", noise = 0.05 }]
""",
        "x,t,c",
        build_grid([15], np.linspace(2.1, 10, 80)),
        np.log([4.6, 0.13, 0.4]),
        1500,
    ),
    # cm, s, V, µmol/cm³, µA
    "voltammogram": TextbookFit(
        """
fields = ["O", "R"]
equations = ["O_t = D*O_xx", "R_t = D*R_xx"]
domain = { x = [0, 0.08], t = [0, 8] }
parameters = { D = "LogUniform(1e-6, 3e-5)", k0 = "LogUniform(1e-4, 1)", alpha = "Uniform(0.2, 0.8)" }
data = [{ file = "readings.csv", observe = "96485*0.0314*D*O_x", value = "current", noise = 0.2 }]
[define]
E = "where(t < 4, 0.4 - 0.2*t, 0.2*t - 1.2)"
reduction = "k0*(O*exp(-alpha*E/0.025693) - R*exp((1 - alpha)*E/0.025693))"
[conditions]
"t = 0" = ["O = 2", "R = 0"]
"x = 0" = ["D*O_x = reduction", "D*R_x = -reduction"]
"x = 0.08" = ["O = 2", "R = 0"]
""",
        "x,t,current",
        build_grid([0], np.linspace(0.05, 8, 160)),
        [np.log(7e-6), np.log(4e-3), 0.45],
        400,
    ),
    # SI units. x is scaled by the position s of the front.
    "melting": TextbookFit(
        """
fields = ["T"]
scalars = ["s"]
equations = ["rho*cp*(T_t - x*s_t/s*T_x) = k*T_xx/s^2", "rho*latent*s_t = -k*T_x(x=1)/s"]
domain = { x = [0, 1], t = [0, 10800] }
define = { rho = 770, cp = 2200, latent = 2.4e5 }
parameters = { k = "LogUniform(0.03, 1)", htc = "LogUniform(5, 1000)" }
conditions = { "t = 0" = ["T = 28", "s = 1e-4"], "x = 0" = "-k*T_x/s = htc*(63 - T)", "x = 1" = "T = 28" }
data = [{ file = "readings.csv", observe = "s", noise = 1e-4 }]
""",
        "x,t,s",
        build_grid([1], np.linspace(360, 10800, 30)),
        np.log([0.15, 60]),
        60,
    ),
    # SI units and °C: a refractory with knots at 20, 320, 620 and 920 °C.
    "knots": TextbookFit(
        """
fields = ["T"]
equations = ["1.6e6*T_t = diff(k*T_x, x)"]
domain = { x = [0, 0.04], t = [0, 3600] }
conditions = { "t = 0" = "T = 20", "x = 0" = "T = 920 - 900*exp(-t/600)", "x = 0.04" = "T_x = 0" }
data = [{ file = "readings.csv", noise = 2 }]
[define]
u = "(T - 20)/300"
k = "k0 + (k1 - k0)*min(max(u, 0), 1) + (k2 - k1)*min(max(u - 1, 0), 1) + (k3 - k2)*min(max(u - 2, 0), 1)"
[parameters]
k0 = "LogNormal(0, 0.7)"
k1 = "LogNormal(0, 0.7)"
k2 = "LogNormal(0, 0.7)"
k3 = "LogNormal(0, 0.7)"
""",
        "x,t,T",
        build_grid([0.008, 0.02, 0.04], np.linspace(90, 3600, 40)),
        np.log([1.3, 0.8, 0.95, 1.6]),
        400,
    ),
    # cm, hours
    "infiltration": TextbookFit(
        """
fields = ["h"]
equations = ["diff(theta, t) = diff(K*(h_z - 1), z)"]
domain = { z = [0, 50], t = [0, 16] }
parameters = { alpha = "LogUniform(0.01, 0.15)", n = "Uniform(1.3, 2.6)", Ks = "LogUniform(1, 30)" }
conditions = { "t = 0" = "h = -150", "z = 0" = "-K*(h_z - 1) = 0.6", "z = 50" = "h_z = 0" }
data = [{ file = "readings.csv", observe = "theta", noise = 0.004 }]
[define]
m = "1 - 1/n"
Se = "(1 + (alpha*max(-h, 0))^n)^(-m)"
theta = "0.06 + 0.35*Se"
K = "Ks*sqrt(Se)*(1 - (1 - Se^(1/m))^m)^2"
""",
        "z,t,theta",
        build_grid([8, 18, 30], np.linspace(0.5, 16, 32)),
        [np.log(0.055), 1.8, np.log(3.2)],
        1000,
    ),
}


def build_converged_fit(name):
    return FITS[name](PROBLEMS[name].points, {}, PROBLEMS[name].converged_cell_count, 1e-8)


def write_problem(name, directory):
    problem = PROBLEMS[name]
    fit = build_converged_fit(name)
    measurements = np.random.default_rng(0).normal(fit.predict(problem.true_theta), fit.noise)
    directory.mkdir(parents=True)
    (directory / "problem.toml").write_text(problem.problem_text)
    harness.write_csv(directory / "readings.csv", np.column_stack([problem.points, measurements]), problem.header)
