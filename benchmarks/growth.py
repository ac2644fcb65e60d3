"""How time and memory scale with each dimension of a job: whole processes at one size and at ten times that.

    python benchmarks/growth.py [--only WORD]

All measurements are synthetic, from closed forms.
"""

import argparse
import tempfile
from pathlib import Path

import harness
import numpy as np

SQUARE = 'fields = ["u"]\ndomain = { x = [0, 1], y = [0, 1] }\nconditions = { boundary = "u = 0" }\n'
LINE = 'fields = ["u"]\ndomain = { x = [0, 1], t = [0, 1] }\n'
SOURCE = "2*pi^2*sin(pi*x)*sin(pi*y)"
DATA = 'data = [{ file = "table.csv" }]\n'


def compute_sine_product(points):
    return np.sin(np.pi * points).prod(axis=1)


def compute_heat_mode(points):
    return np.sin(np.pi * points[:, 0]) * np.exp(-0.2 * np.pi**2 * points[:, 1])


def compute_fisher_front(points):
    """Return a travelling wave of Fisher's equation."""
    return (1 + np.exp((20 * points[:, 0] - 5) / np.sqrt(6) - 5 * points[:, 1])) ** -2


def format_steady_problem(engine):
    return (
        f'{SQUARE}equations = ["-div(exp(a + b*x)*grad(u)) = {SOURCE}"]\nsolver.engine = "{engine}"\n'
        'parameters = { a = "Normal(0, 1)", b = "Normal(0, 1)" }\n'
    )


HEAT = f"""{LINE}equations = ["u_t = D*u_xx"]
conditions = {{ "t = 0" = "u = sin(pi*x)", boundary = "u = 0" }}
parameters = {{ D = "LogUniform(0.01, 10)" }}
"""
FISHER = f"""{LINE}equations = ["u_t = D*u_xx + r*u*(1 - u)"]
define.wave = "(1 + exp((20*x - 5)/sqrt(6) - 5*t))^-2"
conditions = {{ "t = 0" = "u = wave", boundary = "u = wave" }}
parameters = {{ D = "LogUniform(0.002, 0.2)", r = "LogUniform(1, 30)" }}
"""
FUNCTION = f"""{SQUARE}equations = ["-div(exp(f)*grad(u)) = {SOURCE}"]
parameters.f = "GaussianField(x, y, mean=0, sd=0.3, length=0.5, smoothness=2.5)"
"""


def format_expansion_problem(parameter_count, location):
    """Return a problem whose parameters weight a cosine series, in the "coefficient" or in the "source"."""
    terms = []
    priors = ""
    for index in range(parameter_count):
        x_order, y_order = divmod(index, 6)
        terms.append(f"a{index}*cos({x_order}*pi*x)*cos({y_order}*pi*y)")
        priors += f'parameters.a{index} = "Normal(0, {0.3 / (1 + x_order + y_order) ** 2:.3g})"\n'
    series = " + ".join(terms)
    if location == "coefficient":
        equation = f"-div(exp({series})*grad(u)) = {SOURCE}"
    else:
        equation = f"-laplace(u) = {SOURCE} + {series}"
    return f'{SQUARE}equations = ["{equation}"]\n{priors}'


def build_infer_job(problem, compute_exact, count, *, sensor_count=None):
    """Return the problem file, table and arguments of `infer`. With `sensors`, the measurements are time series."""
    rng = np.random.default_rng(0)
    points = rng.uniform(0.02, 0.98, (count, 2))
    if sensor_count:
        times = np.linspace(0.01, 1, count // sensor_count)
        points = np.array([(x, t) for x in points[:sensor_count, 0] for t in times])
    table = np.column_stack([points, rng.normal(compute_exact(points), 0.02)])
    return problem + DATA, table, ["infer"]


def build_solve_job(problem, count, *assignments):
    """Return the problem file, table and arguments of `solve` at `count` output points."""
    arguments = ["solve", "--at", "table.csv"]
    for assignment in assignments:
        arguments += ["--set", assignment]
    return problem, np.random.default_rng(0).random((count, 2)), arguments


JOBS = {
    "readings, steady, global engine": (
        2000,
        lambda n: build_infer_job(format_steady_problem("global"), compute_sine_product, n),
    ),
    "readings, steady, local engine": (
        2000,
        lambda n: build_infer_job(format_steady_problem("local"), compute_sine_product, n),
    ),
    "readings, linear in time": (5000, lambda n: build_infer_job(HEAT, compute_heat_mode, n, sensor_count=5)),
    "readings, nonlinear in time": (1000, lambda n: build_infer_job(FISHER, compute_fisher_front, n, sensor_count=5)),
    "readings, unknown function": (200, lambda n: build_infer_job(FUNCTION, compute_sine_product, n)),
    "output points, global engine": (
        30_000,
        lambda n: build_solve_job(format_steady_problem("global"), n, "a=0", "b=1"),
    ),
    "output points, local engine": (30_000, lambda n: build_solve_job(format_steady_problem("local"), n, "a=0", "b=1")),
    "output points, in time": (30_000, lambda n: build_solve_job(HEAT, n, "D=0.2")),
    "parameters in a source": (
        3,
        lambda n: build_infer_job(format_expansion_problem(n, "source"), compute_sine_product, 200),
    ),
    "parameters in a coefficient": (
        3,
        lambda n: build_infer_job(format_expansion_problem(n, "coefficient"), compute_sine_product, 200),
    ),
}


def write_inputs(directory, problem, table):
    (directory / "problem.toml").write_text(problem)
    header = ["x", "t" if LINE in problem else "y", "u"][: table.shape[1]]
    harness.write_csv(directory / "table.csv", table, ",".join(header))


def measure_job(problem, table, arguments):
    """Return the elapsed seconds and the peak memory in MiB."""
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory), problem, table)
        process = harness.measure_probpde([*arguments, "problem.toml"], directory=directory)
    if process.exit_status:
        raise SystemExit(f"probpde failed on\n{problem}")
    return process.elapsed_seconds, process.peak_kibibytes / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", metavar="WORD", help="run only the rows whose name contains this")
    name_filter = parser.parse_args().only
    print("| What grows | From | Seconds | At ten times | Ratio | Peak MiB | At ten times |\n|---|" + "---:|" * 6)
    for name, (size, build_job) in JOBS.items():
        if name_filter not in name:
            continue
        small_seconds, small_memory = measure_job(*build_job(size))
        large_seconds, large_memory = measure_job(*build_job(10 * size))
        print(
            f"| {name} | {size:,} | {small_seconds:.1f} | {large_seconds:.1f} | {large_seconds / small_seconds:.1f} "
            f"| {small_memory:.0f} | {large_memory:.0f} |"
        )


if __name__ == "__main__":
    main()
