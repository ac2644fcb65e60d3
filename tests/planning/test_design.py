"""Sensor design: the selection algorithm, closed-form problems, candidate points and the command."""

import itertools
import json
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from helpers import (
    FIN_X,
    SQUARE,
    build_fin_problem,
    build_problem,
    compute_fin_solution,
    get_warning_codes,
    simulate_fin_measurements,
)
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import probpde
from probpde.cli import app
from probpde.planning.design import scenarios, selection
from probpde.planning.design.linearisation import build_logger_factor


@pytest.fixture(autouse=True)
def _reduce_draw_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(scenarios, "_WIDE_DRAW_COUNTS", (2, 2))
    monkeypatch.chdir(tmp_path)


def run_design(content, sensor_count, **options):
    return probpde.design(content, sensor_count, workers=1, **options)


def compute_gaussian_sds(prior_sds, jacobian, noise_covariance):
    precision = np.diag(np.power(prior_sds, -2.0)) + jacobian.T @ np.linalg.solve(noise_covariance, jacobian)
    return np.sqrt(np.diagonal(np.linalg.inv(precision)))


def build_random_model(generator, candidate_count, measurement_count, unknown_count):
    jacobian = generator.normal(size=(candidate_count, measurement_count, unknown_count)) * 10 ** generator.uniform(
        -2, 2, unknown_count
    )
    nuisance_jacobian = generator.normal(size=(candidate_count, measurement_count, 2))
    precision_factor = np.triu(generator.normal(size=(unknown_count,) * 2)) + 4 * np.eye(unknown_count)
    gradients = generator.normal(size=(2, unknown_count))
    information_factors = selection.compute_information_factors(jacobian, nuisance_jacobian)
    return (
        jacobian,
        nuisance_jacobian,
        selection.LinearModel(precision_factor, information_factors, gradients, np.array([0.0, 1e-3])),
    )


@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 4), st.integers(0, 3))
def test_linear_model_variances_match_dense_gaussian(seed, measurement_count, unknown_count, sensor_count):
    jacobian, nuisance_jacobian, model = build_random_model(
        np.random.default_rng(seed), 5, measurement_count, unknown_count
    )
    precision = model.precision_factor.T @ model.precision_factor
    for index in [*range(sensor_count), 4]:
        covariance = np.eye(measurement_count) + nuisance_jacobian[index] @ nuisance_jacobian[index].T
        precision += jacobian[index].T @ np.linalg.solve(covariance, jacobian[index])
    expected = (
        np.diagonal(model.quantity_gradients @ np.linalg.solve(precision, model.quantity_gradients.T))
        + model.variance_floor
    )
    assert model.compute_variances(np.array([[*range(sensor_count), 4]]))[0] == pytest.approx(expected, rel=1e-6)
    assert model.compute_candidate_variances(np.arange(sensor_count))[4] == pytest.approx(expected, rel=1e-6)


def test_optimised_layout_is_near_exhaustive_optimum():
    losses = []
    for seed in range(20):
        generator = np.random.default_rng(seed)
        models = [build_random_model(generator, 14, 1, 3)[2] for _ in range(3)]
        layout = selection.optimise_layout(models, np.arange(14.0)[:, None], 3, generator)
        all_scores = selection.compute_log_variances(models, np.array(list(itertools.combinations(range(14), 3)))).mean(
            axis=1
        )
        losses.append(selection.compute_log_variances(models, layout[None]).mean() - all_scores.min())
    assert np.median(losses) < 1e-9
    assert max(losses) < 0.2


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_logger_factor_preserves_information(correlation):
    logger_times = np.arange(1, 301) / 300
    evaluation_times = np.r_[logger_times[::10], 1]
    covariance = correlation ** np.abs(np.subtract.outer(np.arange(300), np.arange(300)))
    expected = np.exp(-logger_times) @ np.linalg.solve(covariance, np.exp(-logger_times))
    assert np.sum(
        (build_logger_factor(evaluation_times, logger_times, correlation) @ np.exp(-evaluation_times)) ** 2
    ) == pytest.approx(expected, rel=2e-3)


def build_bar_problem(**overrides):
    """u = q x(1 − x)/2 + b x."""
    overrides.setdefault("parameters", {"q": "Normal(0, 10)", "b": "Normal(0, 1)"})
    return build_problem("-u_xx = q", {"x = 0": "u = 0", "x = 1": "u = b"}, **overrides)


def compute_bar_sds(x, noise):
    x = np.asarray(x)
    return compute_gaussian_sds(
        [10, 1], np.column_stack([x * (1 - x) / 2, x]), np.diag(np.broadcast_to(noise, x.shape) ** 2)
    )


def test_linear_problem_gets_optimal_layout_and_exact_sds():
    result = run_design(build_bar_problem(), 2, noise=0.01)
    table = result.summary()
    x = result.sensors["x"].to_numpy()
    assert table["sd_before"].to_numpy() == pytest.approx([10, 1], rel=1e-4)
    assert table["sd_after"].to_numpy() == pytest.approx(compute_bar_sds(x, 0.01), rel=1e-3)
    best_product = min(
        np.prod(compute_bar_sds(pair, 0.01)) for pair in itertools.combinations(np.linspace(0, 1, 101), 2)
    )
    assert np.prod(compute_bar_sds(x, 0.01)) <= 1.001 * best_product
    random_products = [np.prod(compute_bar_sds(layout, 0.01)) for layout in np.random.default_rng(0).random((2000, 2))]
    assert result.factor == pytest.approx(np.sqrt(np.median(random_products) / best_product), rel=0.2)


def test_sensors_are_separated_and_serve_requested_goal():
    x = run_design(build_bar_problem(), 5, noise=0.01, goals="b").sensors["x"].to_numpy()
    assert x[0] == 1
    assert np.diff(np.sort(x)).min() >= 0.02 - 1e-9
    content = build_bar_problem(predict={"slope": {"observe": "u_x", "at": {"x": 0}}, "twice": "2*b"})
    table = run_design(content, 1, noise=0.01, goals=["slope", "twice"]).summary()
    assert table["sd_before"].to_dict() == pytest.approx({"slope": np.sqrt(26), "twice": 2}, rel=1e-4)


def test_noise_may_depend_on_location_and_prediction():
    result = run_design(build_bar_problem(), 3, noise="0.01 + x")
    x = result.sensors["x"].to_numpy()
    assert result.summary()["sd_after"].to_numpy() == pytest.approx(compute_bar_sds(x, 0.01 + x), rel=1e-3)
    decay = build_problem(
        "u_xx = m^2*u", {"x = 0": "u = 1", "x = 1": "u_x = -m*u"}, parameters={"m": "Normal(4, 0.01)"}
    )
    # u = exp(−m x): its derivative in m is largest at x = 1/m, and its relative derivative at x = 1.
    assert run_design(decay, 1, noise=1e-4).sensors["x"][0] == pytest.approx(0.25, abs=0.006)
    assert run_design(decay, 1, noise="1e-3*predicted").sensors["x"][0] == 1


def test_design_is_unresolved_if_noise_is_nowhere_positive():
    with pytest.raises(probpde.UnresolvedError, match="noise is not positive"):
        run_design(build_bar_problem(), 1, noise="-1 - x")


def test_fits_confirm_expected_sds_and_factor_over_random():
    existing_table = {"x": FIN_X[4:7], "u": compute_fin_solution(FIN_X[4:7], 6.0, 2.0)}

    def compute_fitted_sds(x):
        blocks = [
            {"file": existing_table, "noise": 0.02},
            {"file": {"x": x, "u": compute_fin_solution(x, 6.0, 2.0)}, "noise": 0.02},
        ]
        return probpde.infer(build_fin_problem(data=blocks)).summary()["sd"].to_numpy()

    def compute_sd_product(new_x):
        x = np.r_[existing_table["x"], new_x]
        jacobian = np.column_stack(
            [(compute_fin_solution(x, 6.001, 2) - compute_fin_solution(x, 6, 2)) / 0.001, compute_fin_solution(x, 6, 1)]
        )
        return np.prod(compute_gaussian_sds([6, 5], jacobian, 0.02**2 * np.eye(len(x))))

    result = run_design(build_fin_problem({"file": existing_table, "noise": 0.02}), 3)
    design_sds = compute_fitted_sds(result.sensors["x"].to_numpy())
    assert result.summary()["sd_after"].to_numpy() == pytest.approx(design_sds, rel=0.12)
    median_layout = sorted(np.random.default_rng(0).random((401, 3)), key=compute_sd_product)[200]
    assert np.sqrt(np.prod(compute_fitted_sds(median_layout) / design_sds)) == pytest.approx(result.factor, rel=0.2)
    assert result.factor > 1.8


def test_estimated_noise_is_used_but_not_a_quantity_of_interest():
    content = build_fin_problem({"file": simulate_fin_measurements()})
    table = run_design(content, 2).summary()
    posterior = probpde.infer(content).summary()
    assert list(table.index) == ["rate", "base"]
    assert table["sd_before"].to_numpy() == pytest.approx(posterior["sd"][:2].to_numpy(), rel=0.35)


def test_solver_error_is_included_with_fixed_points():
    def build_poisson_problem(**overrides):
        return build_problem("-u_xx = a*sin(5*x)", parameters={"a": "Normal(1, 0.01)"}, **overrides)

    settings = {"points": 6, "engine": "local"}
    fine = run_design(build_poisson_problem(solver={}), 4, noise=1e-5)
    coarse = run_design(build_poisson_problem(solver=settings), 4, noise=1e-5)
    assert fine.summary().loc["a", "solver_share"] < 0.1 < 0.9 < coarse.summary().loc["a", "solver_share"]
    assert "coarse-solver" in get_warning_codes(coarse)
    x = coarse.sensors["x"].to_numpy()
    data = [{"file": {"x": x, "u": (np.sin(5 * x) - x * np.sin(5)) / 25}, "noise": 1e-5}]
    fitted_sd = probpde.infer(build_poisson_problem(solver=settings, data=data)).draws["a"].std()
    assert coarse.summary().loc["a", "sd_after"] == pytest.approx(fitted_sd, rel=0.1)


def build_cooling_problem(**overrides):
    """u = sin(πx) exp(−π² k t)."""
    conditions = {"t = 0": "u = sin(pi*x)", "boundary": "u = 0"}
    domain = {"x": [0, 1], "t": [0, 0.5]}
    return build_problem("u_t = k*u_xx", conditions, domain, parameters={"k": "Normal(1, 0.01)"}, **overrides)


def compute_cooling_jacobian(rows):
    x = rows["x"].to_numpy()
    t = rows["t"].to_numpy()
    return (np.pi**2 * t * np.sin(np.pi * x) * np.exp(-(np.pi**2) * t))[:, None]


def test_transient_sensor_is_single_measurement_or_logger():
    point_sensors = run_design(build_cooling_problem(), 1, noise=1e-4).sensors
    assert point_sensors[["x", "t"]].iloc[0].to_numpy() == pytest.approx([0.5, 1 / np.pi**2], abs=0.01)
    result = run_design(build_cooling_problem(), 2, noise=1e-3, every=0.001, where="x < 0.3 and t > 0.1")
    rows = result.sensors
    assert rows.groupby("sensor")["t"].agg(["min", "max", "count"]).to_numpy().tolist() == [[0.101, 0.5, 400]] * 2
    assert rows["x"].between(0.27, 0.3).all()
    expected = compute_gaussian_sds([0.01], compute_cooling_jacobian(rows), 1e-6 * np.eye(len(rows)))
    assert result.summary()["sd_after"].to_numpy() == pytest.approx(expected, rel=0.02)


def test_candidates_may_be_given_with_or_without_times():
    locations = run_design(build_cooling_problem(), 1, noise=1e-4, at=pd.DataFrame({"x": [0.1, 0.37]})).sensors
    assert locations[["x", "t"]].iloc[0].to_numpy() == pytest.approx([0.37, 1 / np.pi**2], abs=0.005)
    points = run_design(build_cooling_problem(), 1, noise=1e-4, at=[[0.5, 0.45], [0.4, 0.15]]).sensors
    assert points[["x", "t"]].to_numpy().tolist() == [[0.4, 0.15]]
    with pytest.raises(probpde.InputError, match="outside the domain"):
        run_design(build_cooling_problem(), 1, noise=1e-4, at=pd.DataFrame({"x": [0.1], "t": [7]}))


def test_sensors_avoid_holes_and_flux_sensors_are_on_boundary(monkeypatch):
    monkeypatch.setattr(scenarios, "_WIDE_DRAW_COUNTS", (1, 1))
    conditions = {"bore": "u = a", "boundary": "u = 0"}
    holes = {"bore": {"ball": {"centre": [0.5, 0.5], "radius": 0.2}}}
    content = build_problem("laplace(u) = 0", conditions, SQUARE, holes=holes, parameters={"a": "Normal(0, 1)"})
    for observe in ("u", "dn(u)"):
        result = run_design(content, 4, noise=0.1, observe=observe)
        assert np.hypot(*(content.read_points(result.sensors) - 0.5).T) == pytest.approx(0.2, abs=1e-5)


def test_sensors_avoid_point_sources(monkeypatch):
    monkeypatch.setattr(scenarios, "_WIDE_DRAW_COUNTS", (1, 1))
    content = build_problem("-laplace(u) = q*delta(x - 0.5, y - 0.5)", domain=SQUARE, parameters={"q": "Normal(0, 1)"})
    points = run_design(content, 3, noise=0.01).sensors[["x", "y"]].to_numpy()
    assert 0.02 <= np.hypot(*(points - 0.5).T).min() <= 0.06


def test_nonlocal_quantity_stays_in_domain():
    content = build_problem("u_xx = 6*a*x", {"x = 0": "u = 0", "x = 1": "u = a"}, parameters={"a": "Normal(0, 1)"})
    assert run_design(content, 1, noise=0.01, observe="u(x=x + 0.25) - u").sensors["x"][0] == 0.75
    with pytest.raises(probpde.InputError, match="room for only 1"):
        run_design(content, 2, noise=0.01, observe="integral(u, x, 0, 1)")


def test_next_sensor_distinguishes_two_modes(monkeypatch):
    monkeypatch.setattr(scenarios, "_WIDE_DRAW_COUNTS", (6, 6))
    # u = 9a²(1 − x) + a x/5. A linearisation would select x = 0, which determines |a| but not its sign.
    data = [{"file": {"x": [0.0], "u": [9.0]}, "noise": 0.02}]
    conditions = {"x = 0": "u = 9*a^2", "x = 1": "u = a/5"}
    result = run_design(build_problem("u_xx = 0", conditions, parameters={"a": "Normal(0, 1)"}, data=data), 1)
    assert result.sensors["x"][0] > 0.5
    assert result.summary().loc["a", "sd_before"] == pytest.approx(1, rel=0.2)
    assert result.summary().loc["a", "sd_after"] < 0.002


def test_sensors_do_not_separate_factors_of_product():
    parameters = {"a": "LogNormal(0, 0.1)", "b": "LogNormal(1, 0.3)"}
    content = build_problem("u_xx = a*b*u", {"x = 0": "u = 1", "x = 1": "u_x = 0"}, parameters=parameters)
    table = run_design(content, 3, noise=1e-9).summary()
    assert (table["sd_after"] / table["sd_before"]).to_numpy() == pytest.approx([0.9**0.5, 0.1**0.5], rel=0.01)


def test_draws_without_solution_are_replaced_and_counted(monkeypatch):
    monkeypatch.setattr(scenarios, "_WIDE_DRAW_COUNTS", (1, 1))
    result = run_design(build_problem("u_xx + lam*exp(u) = 0", parameters={"lam": "Uniform(1, 6)"}), 1, noise=0.01)
    assert result.sensors["x"][0] == pytest.approx(0.5, abs=0.03)
    assert "no solution at" in repr(result)


PLANNED = """
title = "<b>bar</b>"
fields = ["u"]
equations = ["-u_xx = q*load"]
[domain]
x = [0, 1]
[parameters]
q = "Normal(0, 10)"
offset = { prior = "Normal(0, 0.03)", per = "probe" }
[conditions]
boundary = "u = 0"
[experiments.weak]
define = { load = 1 }
[experiments.strong]
define = { load = 3 }
[[data]]
file = "later.csv"
observe = "-u + offset"
value = "reading"
noise = 0.04
"""


def run_command(command, status=0):
    result = CliRunner().invoke(app, [*command.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize(("option", "experiment", "load"), [("", "strong", 3), ("--experiment weak", "weak", 1)])
def test_design_command_plans_block_with_missing_file(option, experiment, load):
    Path("bar.toml").write_text(PLANNED)
    assert "later.csv" in run_command(f"design bar.toml --sensors 3 --workers 1 {option}")
    rows = pd.read_csv("bar-design/sensors.csv")
    summary = json.loads(Path("bar-design/summary.json").read_text())
    assert rows[["observe", "experiment"]].to_numpy().tolist() == [["(-u + offset)", experiment]] * 3
    x = rows[["x"]].to_numpy()
    expected = compute_gaussian_sds([10], load * x * (1 - x) / 2, 0.05**2 * np.eye(3))[0]
    assert list(summary["parameters"]) == ["q"]
    assert summary["parameters"]["q"]["sd_after"] == pytest.approx(expected, rel=1e-3)
    assert "<b>bar" not in Path("bar-design/report.html").read_text()


BAR = PLANNED[: PLANNED.index("offset")].replace("*load", "") + '[conditions]\nboundary = "u = 0"\n'


def test_sensors_file_is_valid_input_for_solve():
    Path("bar.toml").write_text(BAR)
    run_command("design bar.toml --sensors 2 --noise 0.1 --workers 1 --out out")
    x = pd.read_csv("out/sensors.csv")["x"].tolist()
    run_command("solve bar.toml --set q=1 --at out/sensors.csv")
    assert pd.read_csv("bar-solution/solution.csv")["x"].tolist() == x


def test_save_does_not_overwrite_measurements_in_sensors_file():
    result = run_design(build_bar_problem(), 2, noise=0.01)
    result.save("out")
    result.save("out")
    result.sensors.assign(u=[0.3, 0.4]).to_csv("out/sensors.csv", index=False)
    with pytest.raises(probpde.InputError, match="has columns that design did not write"):
        result.save("out")
    assert pd.read_csv("out/sensors.csv")["u"].tolist() == [0.3, 0.4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sensors 2", "noise: there are no measurements to estimate it from"),
        ("--sensors 0 --noise 1", "sensors: a whole number from 1"),
        ("--sensors 2 --noise -1", "above zero"),
        ("--sensors 2 --noise u", "may use coordinates, parameters"),
        ("--sensors 2 --noise 1 --observe w", "observe: "),
        ("--sensors 2 --noise 1 --every 3", "the problem has no time"),
        ("--sensors 2 --noise 1 --where x>2", "satisfies the predicate"),
        ("--sensors 2 --noise 1 --where q>2", "only coordinates and constants"),
        ("--sensors 2 --noise 1 --experiment hot", "no experiment 'hot'"),
        ("--sensors 2 --noise 1 --goal Q", "did you mean 'q'"),
        ("--sensors 2 --noise 1 --at none.csv", "cannot read none.csv"),
    ],
)
def test_design_command_rejects_invalid_input(options, message):
    Path("bar.toml").write_text(BAR)
    assert message in run_command(f"design bar.toml {options}", 2)
    assert not Path("bar-design").exists()


def test_design_rejects_unknown_functions():
    content = build_problem("-u_xx = f", parameters={"f": "GaussianField(x, mean=0, sd=1, length=0.3)"})
    with pytest.raises(probpde.InputError, match="does not support"):
        run_design(content, 2, noise=0.1)


def test_design_plot_marks_sensors():
    matplotlib.use("agg")
    result = run_design(build_bar_problem(), 2, noise=0.01)
    axis = result.plot().flat[0]
    assert axis.lines[-1].get_xdata().tolist() == result.sensors["x"].tolist()
    matplotlib.pyplot.close(axis.figure)
