"""Time, memory and calibration of the sd on many points. Problems with closed forms, through `probpde solve --at`.

    python benchmarks/scale.py [NAME ...] [--points N ...] [--engine galerkin]

By default each problem runs at its full size (1,000,000 points in 2-D, 200,000 in 3-D, or 1,000,000 on the
Galerkin engine) and at a tenth of that. A point of the Galerkin engine is an unknown of each field.
z is the RMS of error over sd at 200 random points, for the worst field.
"""

import argparse
import json
import tempfile
import tomllib
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import sympy

import probpde

FULL_SIZE = {"local": {2: 1_000_000, 3: 200_000}, "galerkin": {2: 1_000_000, 3: 1_000_000}}
TEST_POINT_COUNT = 200

SQUARE = 'domain = { x = [0, 1], y = [0, 1] }\ndefine.exact_u = "sin(23*x + 5*y)*cos(17*y) + exp(x*y)"'
CUBE = 'domain = { x = [0, 1], y = [0, 1], z = [0, 1] }\ndefine.exact_u = "sin(3*x + y)*cos(2*z) + exp(x*y)"'
SECOND_FIELD = 'fields = ["u", "v"]\ndefine.exact_v = "cos(11*x*y) + sin(19*y - 7*x)"'
DIFFUSION = """
define.k = "exp(2*sin(5*x)*cos(3*y))"
equations = ["div(k*grad(u)) = div(k*grad(exact_u))"]
conditions = { "x = 0" = "u = exact_u", boundary = "dn(u) = dn(exact_u)" }
"""
CAVITY = """
equations = ["laplace(u) = laplace(exact_u)"]
conditions = { cavity = "dn(u) + u = dn(exact_u) + exact_u", boundary = "u = exact_u" }
"""
PROBLEMS = {
    "diffusion": SQUARE + DIFFUSION,
    "advection": f"""{SQUARE}
define.flow = "[200*(1 + y), 100*sin(6*x)]"
equations = ["dot(flow, grad(u)) - laplace(u) = dot(flow, grad(exact_u)) - laplace(exact_u)"]
conditions = {{ "x = 1" = "dn(u) = dn(exact_u)", boundary = "u = exact_u" }}
""",
    "hole": SQUARE + CAVITY + "holes.cavity.ball = { centre = [0.4, 0.55], radius = 0.2 }",
    "corner": """
domain = { x = [-1, 1], y = [-1, 1] }
outline.polygon = [[0, 0], [0, -1], [1, -1], [1, 1], [-1, 1], [-1, 0]]
define.exact_u = "(x**2 + y**2)**(1/3)*cos(2/3*atan2(y - x, x + y))"
equations = ["laplace(u) = 0"]
conditions.boundary = "u = exact_u"
""",
    "inclusion": """
domain = { x = [-1, 1], y = [-1, 1] }
define.k = "where(x**2 + y**2 < 0.16, 100, 1)"
define.exact_u = "x*(1 - 99/101*0.16/max(x**2 + y**2, 0.16))"
equations = ["div(k*grad(u)) = 0"]
conditions.boundary = "u = exact_u"
""",
    "system": f"""{SQUARE}
{SECOND_FIELD}
equations = [
    "laplace(u) - 30*(u - v) = laplace(exact_u) - 30*(exact_u - exact_v)",
    "laplace(v) + 10*u_x = laplace(exact_v) + 10*diff(exact_u, x)",
]
conditions.boundary = ["u = exact_u", "dn(v) + v = dn(exact_v) + exact_v"]
""",
    "diffusion-3d": CUBE + DIFFUSION,
    "advection-3d": f"""{CUBE}
define.flow = "[20*(1 + y), 10*sin(6*x), 5]"
equations = ["dot(flow, grad(u)) - laplace(u) = dot(flow, grad(exact_u)) - laplace(exact_u)"]
conditions = {{ "x = 1" = "dn(u) = dn(exact_u)", boundary = "u = exact_u" }}
""",
    "hole-3d": CUBE + CAVITY + "holes.cavity.ball = { centre = [0.4, 0.55, 0.5], radius = 0.25 }",
}


def format_problem_file(content, point_count, engine="local"):
    fields = "" if "fields" in content else 'fields = ["u"]\n'
    return f'{fields}{content}\nsolver = {{ engine = "{engine}", points = {point_count} }}\n'


def draw_test_points(spec):
    domain = probpde.Problem(**spec)._inverse_problem.domain
    points = np.random.default_rng(0).uniform(domain.lower, domain.upper, (10 * TEST_POINT_COUNT, domain.dimension))
    return pd.DataFrame(points[domain.contains_exactly(points)][:TEST_POINT_COUNT], columns=list(spec["domain"]))


def compute_exact_solution(spec, field, points):
    names = list(spec["domain"])
    formula = sympy.sympify(spec["define"][f"exact_{field}"], {"max": sympy.Max})
    return sympy.lambdify(names, formula)(*(points[name].to_numpy() for name in names))


def score_solution(spec, output_directory):
    """Return the point count, and the RMS error and z of the worst field."""
    table = pd.read_csv(output_directory / "solution.csv")
    summary = json.loads((output_directory / "summary.json").read_text())
    errors = np.array([table[f"{name}_mean"] - compute_exact_solution(spec, name, table) for name in spec["fields"]])
    z_scores = errors / np.array([table[f"{name}_sd"] for name in spec["fields"]])
    return {
        "used": summary["solver"]["points"],
        "error": float(f"{np.sqrt((errors**2).mean(axis=1)).max():.2g}"),
        "z": round(float(np.sqrt((z_scores**2).mean(axis=1)).max()), 2),
    }


def measure_solve(content, point_count, engine):
    text = format_problem_file(content, point_count, engine)
    spec = tomllib.loads(text)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "problem.toml").write_text(text)
        draw_test_points(spec).to_csv(Path(directory, "points.csv"), index=False)
        arguments = ["solve", "problem.toml", "--at", "points.csv", "--out", "out"]
        process = harness.measure_probpde(arguments, directory=directory)
        metrics = {
            "exit": process.exit_status,
            "seconds": round(process.elapsed_seconds, 1),
            "cpu seconds": round(process.cpu_seconds, 1),
            "GB": round(process.peak_kibibytes * 1024 / 1e9, 2),
        }
        output_directory = Path(directory, "out")
        if (output_directory / "solution.csv").exists():
            metrics |= score_solution(spec, output_directory)
    return metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(PROBLEMS)}")
    parser.add_argument("--points", type=int, nargs="+")
    parser.add_argument("--engine", choices=FULL_SIZE, default="local")
    options = parser.parse_args()
    for name in options.names or PROBLEMS:
        dimension = len(tomllib.loads(PROBLEMS[name])["domain"])
        full_size = FULL_SIZE[options.engine][dimension]
        baseline_seconds = None
        for point_count in options.points or (full_size // 10, full_size):
            metrics = measure_solve(PROBLEMS[name], point_count, options.engine)
            if baseline_seconds is None:
                baseline_seconds = metrics["cpu seconds"]
            else:
                metrics["growth"] = round(metrics["cpu seconds"] / baseline_seconds, 1)
            description = ", ".join(f"{key} {value}" for key, value in metrics.items())
            print(f"{name}, {point_count:,} points: {description}", flush=True)


if __name__ == "__main__":
    main()
