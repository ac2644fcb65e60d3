"""The fits that `speed.py` times. Their measurements are synthetic, from the alternatives' own models on fine grids."""

from typing import NamedTuple

import harness
import numpy as np
import speed_emcee
import speed_pcn
from long_record import compute_temperature

PROBLEMS = {
    "reaction": """
fields = ["u"]
equations = ["-div(exp(a + b*x)*grad(u)) + c*u = 10*exp(-8*((x - 0.4)^2 + (y - 0.6)^2))"]
domain = { x = [0, 1], y = [0, 1] }
conditions = { boundary = "u = 0" }
parameters = { a = "Normal(0, 1)", b = "Normal(0, 1)", c = "LogNormal(1, 1)" }
data = [{ file = "readings.csv", noise = 0.001 }]
""",
    "pumping": """
fields = ["h"]
equations = ["Ss*h_t = k*(h_rr + h_r/r)"]
domain = { r = { range = [0.2, 2e4], scale = "log" }, t = [0, 0.6] }
parameters = { k = "LogUniform(1, 1000)", Ss = "LogUniform(1e-7, 1e-2)" }
conditions = { "t = 0" = "h = 0", "r = 0.2" = "2*pi*r*k*7*h_r = 788", "r = 2e4" = "h = 0" }
data = [{ file = "readings.csv" }]
""",
    "tracer": """
fields = ["c"]
equations = ["c_t = D*c_xx - v*c_x"]
domain = { x = [0, 30], t = [0, 12] }
parameters = { v = "LogUniform(0.5, 10)", D = "LogUniform(0.01, 10)" }
conditions = { "t = 0" = "c = 0", "x = 0" = "v*c - D*c_x = v", "x = 30" = "c_x = 0" }
data = [{ file = "readings.csv" }]
""",
    "cells": """
fields = ["u"]
equations = ["u_t = D*u_xx + lambda*u*(1 - u/1.7e-3)"]
domain = { x = [25, 1875], t = [0, 48] }
parameters = { D = "LogUniform(10, 1e4)", lambda = "LogUniform(0.001, 1)" }
conditions = { "t = 0" = "u = first(x)", boundary = "u_x = 0" }
tables.first = { file = "first.csv", argument = "at", value = "value" }
data = [{ file = "readings.csv" }]
""",
    "streambed": """
fields = ["T"]
equations = ["T_t = kappa*T_zz - v*T_z"]
domain = { z = [0, 0.4], t = [0, 1177200] }
parameters = { kappa = "LogUniform(1e-7, 1e-5)", v = "Normal(0, 1e-5)" }
conditions = { "t = 0" = "T = first(z)", "z = 0" = "T = river(t)", "z = 0.4" = "T = bottom(t)" }
tables.first = { file = "first.csv", argument = "at", value = "value" }
tables.river = { file = "river.csv", argument = "at", value = "value" }
tables.bottom = { file = "bottom.csv", argument = "at", value = "value" }
data = [{ file = "readings.csv" }]
""",
    "darcy": """
fields = ["u"]
equations = ["-div(exp(logk)*grad(u)) = 10"]
domain = { x = [0, 1], y = [0, 1] }
conditions = { boundary = "u = 0" }
parameters = { logk = "GaussianField(x, y, mean=0, sd=0.5, length=0.4, smoothness=2.5)" }
data = [{ file = "readings.csv", noise = 0.005 }]
"""
    + "".join(
        f'predict.logk{index} = {{ observe = "logk", at = {{ x = {x}, y = {y} }} }}\n'
        for index, (x, y) in enumerate(speed_pcn.PREDICTION_POINTS)
    ),
}


class SyntheticData(NamedTuple):
    header: str
    points: np.ndarray
    tables: dict
    exact: np.ndarray
    noise: float


def build_grid(first_axis, second_axis):
    return np.array([(a, b) for a in first_axis for b in second_axis])


def simulate_data(name, rng):
    match name:
        case "reaction":
            points = build_grid(np.arange(1, 6) / 6, np.arange(1, 6) / 6)
            exact = speed_emcee.build_reaction_fit(points, {}, 48).predict([-0.5, 0.8, np.log(4)])
            return SyntheticData("x,y,u", points, {}, exact, 0.001)
        case "pumping":
            points = build_grid([30, 90], np.geomspace(1e-4, 0.58, 35))
            exact = speed_emcee.build_pumping_fit(points, {}, 800, 1e-8).predict(np.log([60, 3e-5]))
            return SyntheticData("r,t,h", points, {}, exact, 0.05)
        case "tracer":
            points = np.array([(x, x / 2.5 + lag) for x in (11, 17, 23) for lag in np.linspace(-1.7, 1.9, 35)])
            exact = speed_emcee.build_tracer_fit(points, {}, 4000, 1e-8).predict(np.log([2.5, 0.13]))
            return SyntheticData("x,t,c", points, {}, exact, 0.03)
        case "cells":
            x = np.arange(25, 1900, 50)
            tables = {"first": [x, 1.2e-3 * (np.abs(x - 950) > 250) * rng.normal(1, 0.06, len(x))]}
            points = build_grid(x, [12, 24, 36, 48])
            exact = speed_emcee.build_cells_fit(points, tables, 741, 1e-8).predict(np.log([1e3, 0.06]))
            return SyntheticData("x,t,u", points, tables, exact, 1e-4)
        case "streambed":
            t = np.arange(0, 1_177_201, 900)
            z = np.linspace(0, 0.4, 5)
            tables = {
                "first": [z, compute_temperature(z, 0)],
                "river": [t, compute_temperature(0, t)],
                "bottom": [t, compute_temperature(0.4, t)],
            }
            points = build_grid(z[1:-1], t[1:])
            exact = speed_emcee.build_streambed_fit(points, tables, 401).predict([np.log(8e-7), 1])
            return SyntheticData("z,t,T", points, tables, exact, 0.035)
        case "darcy":
            points = build_grid(np.arange(1, 8) / 8, np.arange(1, 8) / 8)
            exact = speed_pcn.build_forward_model(points, 32, 400)(rng.standard_normal(400))
            return SyntheticData("x,y,u", points, {}, exact, speed_pcn.NOISE)
    raise ValueError(f"the problem must be one of {', '.join(PROBLEMS)}, not {name!r}")


def write_problem(name, directory):
    rng = np.random.default_rng(0)
    data = simulate_data(name, rng)
    directory.mkdir(parents=True)
    (directory / "problem.toml").write_text(PROBLEMS[name])
    measurements = rng.normal(data.exact, data.noise)
    harness.write_csv(directory / "readings.csv", np.column_stack([data.points, measurements]), data.header)
    for table_name, columns in data.tables.items():
        harness.write_csv(directory / f"{table_name}.csv", np.transpose(columns), "at,value")
