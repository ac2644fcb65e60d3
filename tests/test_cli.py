"""The `probpde` command, the bundled examples, and the files that a result is saved as."""

import json
import re
import subprocess
import sys
import warnings
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import build_fin_problem, build_problem
from scipy.integrate import solve_bvp
from typer.testing import CliRunner

import probpde
from probpde.cli import app

PROBLEM_TOML = """
title = "<script>alert(1)</script> $x^$ [bold]"
fields = ["u"]
equations = ["-k*u_xx = 2"]
[domain]
x = [0, 1]
[parameters]
k = "LogNormal(0, 1)"
[conditions]
boundary = "u = 0"
"""


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bar.toml").write_text(PROBLEM_TOML)


def run_command(command, expected_status=0):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result.output


def read_summary(directory):
    return json.loads(Path(directory, "summary.json").read_text())


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.mark.parametrize(
    ("name", "true_values"),
    [
        ("fin", {"h": 25, "T_base": 95}),
        ("aquifer", {"T0": 250, "trend": 0.8}),
        ("poisson", {"theta": 1}),
        ("wall", {"depth": 0.21, "k_insulation": 0.04}),
        ("ignition", {"lam": 3}),
        ("pumping", {"T": 310, "S": 3e-4}),
        ("column", {"v": 2.6, "D": 0.9}),
        ("bath", {"D": 0.004, "K": 2.5}),
        ("soil", {"kappa": 6e-7}),
        ("flash", {"alpha": 9.5, "Bi": 0.12, "rise": 2.4}),
    ],
)
def test_examples_recover_their_true_parameters(name, true_values):
    assert name in run_command("example")
    run_command(f"example {name}")
    output = run_command(f"infer {name}/problem.toml")
    summary = read_summary(f"{name}-posterior")
    assert (summary["format"], summary["verified"], summary["warnings"]) == (1, True, [])
    for parameter, value in true_values.items():
        estimate = summary["parameters"][parameter]
        assert estimate["q2.5"] < value < estimate["q97.5"]
        assert estimate["solver_share"] < 0.1
        assert parameter in output
    assert Path(f"{name}-posterior/report.html").read_text().count("data:image/png") == 3


@pytest.mark.parametrize(
    ("name", "true_values"),
    [("quench", {"peak": 1000, "removed": 10976.0}), ("tomography", {"high": 0.791, "low": -0.596})],
)
def test_examples_recover_their_true_functions(name, true_values):
    run_command(f"example {name}")
    with Path(f"{name}/problem.toml").open("a", encoding="utf-8") as file:
        file.write("[sampler]\ndraws = 400\n")
    run_command(f"infer {name}/problem.toml")
    summary = read_summary(f"{name}-posterior")
    assert (summary["verified"], summary["warnings"], "functions.csv" in summary["files"]) == (True, [], True)
    for prediction, value in true_values.items():
        estimate = summary["predictions"][prediction]
        assert abs(estimate["mean"] - value) < 2.5 * estimate["sd"] < 0.4 * abs(value)


def solve_example(name, true_values):
    """Return the solution of an example at its true parameters, and its measurements."""
    run_command(f"example {name}")
    solution = probpde.solve(probpde.load(f"{name}/problem.toml"), true_values)
    return solution, pd.read_csv(f"{name}/readings.csv", comment="#")


def test_rain_example_matches_its_measurements_within_noise():
    solution, table = solve_example("rain", {"alpha": 0.045, "n": 1.7, "Ks": 40})
    saturation = (1 + (-0.045 * solution.mean(table[["z", "t"]])) ** 1.7) ** (1 / 1.7 - 1)
    residuals = 0.06 + 0.36 * saturation - table["theta"]
    assert np.sqrt(np.mean(residuals**2)) == pytest.approx(0.003, rel=0.15)


def test_voltammogram_example_matches_its_measurements_within_noise():
    solution, table = solve_example("voltammogram", {"D": 6.5e-6, "k0": 0.005, "alpha": 0.55, "E0": 0.21})
    surface, interior = (solution.mean([(x, t) for t in table["t"]], "R") for x in (0, 1e-6))
    residuals = 1e6 * 96485 * 0.0707 * 6.5e-6 * (interior - surface) / 1e-6 - table["microamps"]
    assert np.sqrt(np.mean(residuals**2)) == pytest.approx(0.15, rel=0.15)


def test_torsion_example_matches_fourier_series():
    run_command("example torsion here")
    run_command("solve here/problem.toml --out out")
    n = np.arange(1, 40, 2)
    expected_maximum = 0.25 - 8 / np.pi**3 * np.sum((-1) ** (n // 2) / n**3 / np.cosh(n * np.pi))
    assert pd.read_csv("out/solution.csv")["phi_mean"].max() == pytest.approx(expected_maximum, rel=1e-4)


def test_bracket_example_obeys_maximum_principle():
    run_command("example bracket")
    assert "local engine" in run_command("solve bracket/problem.toml --out out")
    assert pd.read_csv("out/solution.csv")["T_mean"].between(15, 80.01).all()


def test_pellet_example_keeps_relative_accuracy_over_five_decades():
    def compute_derivatives(s, y):
        return y[1], 30 * 0.003**2 / 1e-6 * y[0] / (1 + 0.1 * y[0])

    s = np.linspace(0, 1, 101)
    initial_guess = np.tile(20 * np.exp(12 * (s - 1)), (2, 1))
    reference = solve_bvp(
        compute_derivatives,
        lambda a, b: [a[1], b[0] - 20],
        s,
        initial_guess,
        S=np.diag([0, -2]),
        tol=1e-8,
        max_nodes=20_000,
    )
    exact = reference.sol(s)[0]
    run_command("example pellet")
    solution = probpde.solve(probpde.load("pellet/problem.toml"))
    assert not solution.warnings
    assert 0 < exact[0] < 1e-5 * exact[-1]
    for w in [solution.mean(0.003 * s), *solution.sample(0.003 * s, 20)]:
        np.testing.assert_allclose(np.exp(w), exact, rtol=1e-3)


def test_example_never_overwrites_modified_files():
    run_command("example fin")
    Path("fin/problem.toml").write_text("mine")
    assert "exists" in run_command("example fin", 2)
    assert Path("fin/problem.toml").read_text() == "mine"


def test_solve_keeps_order_of_given_points_and_escapes_title():
    Path("points.csv").write_text("x\n0.9\n0.1\n0.5\n")
    assert "[bold]" in run_command("solve bar.toml --set k=2 --at points.csv")
    table = pd.read_csv("bar-solution/solution.csv")
    assert list(table) == ["x", "u_mean", "u_sd"]
    np.testing.assert_allclose(table["u_mean"], [0.045, 0.045, 0.125], atol=1e-6)
    page = Path("bar-solution/report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page


def test_check_shows_the_problem_and_writes_nothing():
    output = run_command("check bar.toml")
    assert "-k*u_xx - 2 = 0" in output
    assert "k ~ LogNormal(0, 1)" in output
    assert list(read_files(".")) == ["bar.toml"]


def test_check_prints_maxima_and_lookup_tables_as_they_are_written():
    tables = {"f": {"file": {"s": [0, 1], "y": [0, 3]}, "argument": "s", "value": "y"}}
    expansion = repr(build_problem("u_xx = max(x, 0.5) + f(x)", tables=tables)).partition("that is,")[2]
    assert "max(x, 0.5)" in expansion
    assert "f(x)" in expansion


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("solve bar.toml --out out", "a value is needed for k"),
        ("solve bar.toml --out out --set k=two", "a name and a number"),
        ("solve bar.toml --out out --set k=1 --at none.csv", "cannot read none.csv"),
        ("solve bar.toml --out bar.toml --set k=1", "not a writable directory"),
        ("infer bar.toml", "bar.toml: data: there are no measurements"),
        ("infer none.toml --out out", "cannot read none.toml"),
        ("infer out/solution.csv --out out", "not valid TOML"),
        ("calibrate bar.toml", "there are no measurements"),
    ],
)
def test_invalid_input_prints_one_message_and_keeps_previous_result(command, message):
    run_command("solve bar.toml --set k=2 --out out")
    before = read_files("out")
    output = run_command(command, 2)
    assert message in output
    assert output.count("\n") == 1
    assert read_files("out") == before


@pytest.mark.parametrize("failing_move", range(6))
@pytest.mark.parametrize(
    "failure", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=["disk", "ctrl-c"]
)
def test_replace_result_restores_previous_result_after_failure_at_any_step(monkeypatch, failing_move, failure):
    from probpde.io.outputs.directory import replace_result

    replace_result(Path("out"), {"run": 1}, {"solution.csv": "old", "report.html": "old"})
    before = read_files("out")
    moves = iter(range(99))
    replace = Path.replace

    def fail_once(source, destination):
        if next(moves) == failing_move:
            raise failure
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", fail_once)
    with pytest.raises((probpde.InputError, KeyboardInterrupt)):
        replace_result(Path("out"), {"run": 2}, {"posterior.nc": b"new", "report.html": "new"}, ["solution.csv"])
    assert read_files("out") == before


def test_unverified_result_is_saved_and_marked_with_exit_status_3():
    Path("bar.toml").write_text(PROBLEM_TOML.replace("= 2", "= sin(90*x)") + "[solver]\nmax_points = 20\n")
    assert "NOT VERIFIED" in run_command("solve bar.toml --set k=1 --out out", 3)
    assert read_summary("out")["verified"] is False
    assert [warning["code"] for warning in read_summary("out")["warnings"]] == ["unresolved"]
    assert "NOT VERIFIED" in Path("out/report.html").read_text()


def test_arviz_reads_the_posterior():
    posterior = probpde.infer(build_fin_problem(predict={"depth": "1/sqrt(rate)"}))
    posterior.save("out")
    with xr.open_datatree("out/posterior.nc") as tree:
        np.testing.assert_array_equal(tree["posterior"]["rate"][0], posterior.draws["rate"])
    with warnings.catch_warnings(action="ignore"):
        import arviz

        for data in (arviz.from_netcdf("out/posterior.nc"), posterior.to_arviz()):
            means = arviz.summary(data, kind="stats", round_to=6)["mean"]
            assert float(means["depth"]) == pytest.approx(posterior.summary().loc["depth", "mean"], abs=1e-5)


def test_posterior_predictive_has_noise_covariance_and_plots_in_arviz():
    x = np.linspace(0.02, 0.98, 40)
    noise = 1e-4 * 0.8 ** np.abs(np.subtract.outer(np.arange(40), np.arange(40)))
    data = {"file": {"x": x, "u": x * (1 - x)}, "covariance": noise}
    posterior = probpde.infer(build_problem("-u_xx = s", parameters={"s": "Normal(0, 10)"}, data=data))
    posterior.save("out")
    matplotlib.use("agg")
    with warnings.catch_warnings(action="ignore"):
        import arviz

        tree = arviz.from_netcdf("out/posterior.nc")
        documentation = (Path(__file__).parents[1] / "docs/reference/results.md").read_text(encoding="utf-8")
        (function_name,) = re.findall(r"`arviz\.(\w+)`", documentation)
        figure = getattr(arviz, function_name)(tree, num_samples=5, backend="matplotlib").viz["figure"].item()
    assert len(figure.axes[0].lines) == 5 + 1
    matplotlib.pyplot.close(figure)
    predictive = tree.posterior_predictive["readings"]
    assert dict(predictive.sizes) == {"chain": 1, "draw": 4000, "reading": 40}
    np.testing.assert_array_equal(tree.observed_data["readings"], x * (1 - x))
    np.testing.assert_array_equal(tree.constant_data["x"], x)
    errors = predictive.values[0] - np.outer(posterior.draws["s"], x * (1 - x) / 2)
    np.testing.assert_allclose(errors.T @ errors / 4000, noise, atol=1e-5)
    assert tree.posterior.attrs["log_evidence"] == read_summary("out")["log_evidence"] == posterior.log_evidence
    assert f"Log evidence: {posterior.log_evidence:.2f} ± " in repr(posterior)
    assert f"Log evidence: {posterior.log_evidence:.2f} ± " in Path("out/report.html").read_text()


def test_posterior_predictive_is_thinned_for_many_measurements():
    x = np.linspace(0.02, 0.98, 5000)
    data = {"file": {"x": x, "u": x * (1 - x)}, "noise": 0.01}
    rod = build_problem("-u_xx = s", parameters={"s": "Normal(0, 10)"}, data=data, sampler={"draws": 400})
    draws = probpde.infer(rod).to_arviz().posterior_predictive["readings"]
    assert draws.shape == (1, 100, 5000)
    assert (draws["draw"][0], draws["draw"][-1]) == (0, 399)
    assert np.std(draws.values - x * (1 - x)) == pytest.approx(0.01, rel=0.01)


def test_report_shows_experiment_of_each_block_and_solution_of_each_experiment():
    loads = {"light": 1, "<heavy>": 3}
    posterior = probpde.infer(
        build_problem(
            "-u_xx = s*load",
            parameters={"s": "Normal(0, 10)"},
            experiments={name: {"define": {"load": load}} for name, load in loads.items()},
            data=[
                {"file": {"x": [0.5], "u": [load / 4]}, "noise": 0.01, "experiment": name}
                for name, load in loads.items()
            ],
        )
    )
    posterior.save("out")
    assert [block["experiment"] for block in read_summary("out")["data"]] == list(loads)
    assert re.search(r"data\[2\] +<heavy>", repr(posterior))
    headings = re.findall("<h2>Solution of experiment (.*)</h2>", Path("out/report.html").read_text())
    assert headings == ["light", "&lt;heavy&gt;"]


def test_plot_returns_axes():
    matplotlib.use("agg")
    assert probpde.infer(build_fin_problem()).plot()[0, 0].get_xlabel() == "rate"
    assert probpde.solve(build_fin_problem(), {"rate": 1, "base": 1}).plot()[0, 1].get_ylabel() == "sd of u"


def run_with_import_log(*arguments):
    """Return the output of the command in a new process, and the names of the modules that it imported."""
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); "
    script += "from probpde.__main__ import main; main()"
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    return process.stdout, set(process.stderr.split())


def test_help_does_not_import_the_numerical_stack():
    output, modules = run_with_import_log("--help")
    assert "infer" in output
    assert "probpde.cli" in modules
    assert "numpy" not in modules


def test_check_imports_neither_inference_nor_plotting():
    _, modules = run_with_import_log("check", "bar.toml")
    assert "probpde.api.problem" in modules
    assert not {"probpde.inference", "matplotlib", "jinja2"} & modules


def test_infer_imports_no_library_that_a_small_fit_does_not_use():
    run_command("example poisson")
    _, modules = run_with_import_log("infer", "poisson/problem.toml", "--workers", "1")
    assert "matplotlib" in modules
    assert not {"pandas", "xarray", "arviz_stats", "bs4", "rich", "scipy.stats", "matplotlib.pyplot"} & modules


def test_every_public_name_resolves_and_no_other_does():
    assert len(probpde.__all__) == 20
    assert dir(probpde) == probpde.__all__
    for name in probpde.__all__:
        assert getattr(probpde, name).__name__ == name
    assert not hasattr(probpde, "Result")
