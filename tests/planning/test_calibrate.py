"""Simulation-based calibration: ranks, coverage, synthetic data and the command."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from helpers import (
    FIN_X,
    build_fin_problem,
    build_problem,
    compute_fin_solution,
    get_warning_codes,
    simulate_fin_measurements,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from typer.testing import CliRunner

import probpde
from probpde.cli import app
from probpde.errors import BranchEndError
from probpde.inference import driver
from probpde.inference.forward.parameter_space import transform_to_normal
from probpde.planning.calibration import trials
from probpde.planning.calibration.coverage import CalibrationResult, RankStatistic, Trial
from probpde.planning.calibration.prior_scan import PriorScan
from probpde.planning.calibration.synthetic_data import ReferenceSolution

X = np.array([0.15, 0.3, 0.7, 0.85])


def build_source_problem(noise=1e-3, **overrides):
    """u = a sin(2πx)/(2π)², so the posterior is Gaussian."""
    data = [{"file": {"x": X, "u": np.sin(2 * np.pi * X) / 40}, "noise": noise}]
    return build_problem("-u_xx = a*sin(2*pi*x)", parameters={"a": "Normal(1, 0.5)"}, data=data, **overrides)


def run_calibration(content, runs, **options):
    return probpde.calibrate(content, runs, workers=1, **options)


@pytest.fixture
def fits(monkeypatch):
    """Every posterior that is computed, in order."""
    results = []
    infer = driver.infer

    def record_inference(*arguments, **options):
        results.append(infer(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(driver, "infer", record_inference)
    return results


def simulate_calibration(factor, runs, seed):
    """Return a calibration whose posterior sds are `factor` times the calibrated ones."""
    generator = np.random.default_rng(seed)
    draws = factor * stats.norm.ppf((np.arange(500) + 0.5) / 500)
    results = []
    for true_value in generator.standard_normal(runs):
        rank_statistics = {"a": RankStatistic.from_draws(true_value, draws, None, generator)}
        results.append(
            Trial("judged", {"a": true_value}, "", {"marginal": rank_statistics, "plug-in": rank_statistics})
        )
    return CalibrationResult(build_source_problem()._inverse_problem, results, [])


@pytest.mark.parametrize(("factor", "expected"), [(1, []), (0.5, ["unresolved", "plug-in"]), (2.5, ["cautious"])])
def test_coverage_warnings_follow_posterior_width(factor, expected):
    for seed in range(5):
        assert [warning.code for warning in simulate_calibration(factor, 100, seed).warnings] == expected


@given(st.floats(-3, 3), st.floats(-1, 1))
def test_weighted_rank_equals_distribution_function(true_value, tilt):
    draws = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    statistic = RankStatistic.from_draws(true_value, draws, np.exp(tilt * draws), np.random.default_rng(0))
    assert statistic.rank == pytest.approx(stats.norm.cdf(true_value - tilt), abs=2e-3)
    assert statistic.z_score == pytest.approx(tilt - true_value, abs=0.02)


def test_ranks_match_closed_form_posterior(fits):
    calibration = run_calibration(build_source_problem(predict={"edge": {"observe": "u", "at": {"x": 0.25}}}), 6)
    sensitivities = np.sin(2 * np.pi * X) / (2 * np.pi) ** 2
    precision = 4 + sensitivities @ sensitivities / 1e-6
    assert len(fits) == 7
    for fit, trial in zip(fits[1:], calibration._calibration_result.trials, strict=True):
        measurements = fit.problem.data_blocks[0].values
        true_value = trial.true_values["a"]
        assert 0.1 < np.std(measurements - true_value * sensitivities) / 1e-3 < 3
        assert trial.true_values["edge"] == pytest.approx(true_value / (2 * np.pi) ** 2, rel=1e-3)
        expected = stats.norm.cdf(true_value, (4 + sensitivities @ measurements / 1e-6) / precision, precision**-0.5)
        for likelihood, name in [("marginal", "a"), ("plug-in", "a"), ("marginal", "edge")]:
            assert trial.rank_statistics[likelihood][name].rank == pytest.approx(expected, abs=0.06)
        assert trial.solvers["data"] != trial.solvers["fit"]


def test_coarse_solver_makes_plug_in_intervals_undercover():
    calibration = run_calibration(build_source_problem(noise=1e-5, solver={"points": 6, "engine": "local"}), 12)
    table = calibration.summary()
    assert table.loc[("a", "plug-in"), "95"] <= 0.3
    assert table.loc[("a", "marginal"), "95"] >= 0.9
    assert calibration.verified
    assert "plug-in" in get_warning_codes(calibration)


def test_prior_scan_cache_does_not_change_trial():
    inverse_problem = build_fin_problem()._inverse_problem
    scan = PriorScan.from_problem(inverse_problem)
    driver.infer(inverse_problem, print, coarse_forward=scan.create_forward_model(inverse_problem, updates_cache=True))
    assert len(scan.cache) > 100
    assert trials.run_trial(inverse_problem, scan, 0) == trials.run_trial(inverse_problem, None, 0)


def test_reference_solution_ignores_fixed_points():
    inverse_problem = build_fin_problem(solver={"points": 3, "engine": "global"})._inverse_problem
    reference = ReferenceSolution(
        inverse_problem, transform_to_normal(inverse_problem, {"rate": 40, "base": 9}), np.random.default_rng(0)
    )
    assert np.linalg.norm(reference.outputs - compute_fin_solution(FIN_X, 40, 9)) < 0.05 * 0.02


def test_reweighting_matches_plug_in_fit():
    def fit_posterior(likelihood):
        return probpde.infer(build_source_problem(noise=2e-3, solver={"points": 6}, sampler={"likelihood": likelihood}))

    fit, weights = trials._reweight_to_plug_in(fit_posterior("marginal")._inference)
    expected = fit_posterior("plug-in").draws["a"]
    statistic = RankStatistic.from_draws(0, fit.parameters["a"], weights, np.random.default_rng(0))
    assert statistic.sd == pytest.approx(expected.std(), rel=0.05)
    assert statistic.z_score * statistic.sd == pytest.approx(expected.mean(), abs=0.06 * expected.std())


def test_undercoverage_is_not_verified(monkeypatch):
    infer = driver.infer

    def infer_overconfidently(*arguments, **options):
        fit = infer(*arguments, **options)
        return replace(fit, z=fit.z.mean(axis=0) + 0.1 * (fit.z - fit.z.mean(axis=0)))

    monkeypatch.setattr(driver, "infer", infer_overconfidently)
    with pytest.raises(probpde.UnresolvedError, match="too rarely for a"):
        run_calibration(build_source_problem(), 8)


def test_unknown_noise_prior_is_centred_on_estimate(fits):
    calibration = run_calibration(build_fin_problem({"file": simulate_fin_measurements()}), 3)
    estimated_noise = np.median(fits[0].parameters["noise"])
    prior = fits[-1].problem.priors["noise"]
    assert (prior.a, prior.b) == pytest.approx((estimated_noise / 3, estimated_noise * 3))
    assert all(prior.a < trial.true_values["noise"] < prior.b for trial in calibration._calibration_result.trials)
    assert "noise is drawn from LogUniform" in repr(calibration)


def test_reference_solution_selects_random_branch_or_raises():
    data = [{"file": {"x": [0.5], "u": [0.6]}, "noise": 0.02}]
    inverse_problem = build_problem(
        "u_xx + lam*exp(u) = 0", parameters={"lam": "Uniform(1, 6)"}, data=data
    )._inverse_problem
    z = transform_to_normal(inverse_problem, {"lam": 3})
    roots = [optimize.brentq(lambda s: s - np.sqrt(6) * np.cosh(s / 4), *ends) for ends in ((0, 4.8), (4.8, 20))]
    centre_values = [ReferenceSolution(inverse_problem, z, np.random.default_rng(seed)).outputs[0] for seed in (0, 3)]
    assert sorted(centre_values) == pytest.approx(2 * np.log(np.cosh(np.array(roots) / 4)), abs=1e-3)
    with pytest.raises(BranchEndError):
        ReferenceSolution(inverse_problem, transform_to_normal(inverse_problem, {"lam": 4}), np.random.default_rng(0))


def test_failed_trials_are_counted_and_reported(tmp_path):
    data = [{"file": {"x": X, "u": X * (1 - X)}, "noise": 0.001}]
    content = build_problem("-u_xx = sqrt(a)", parameters={"a": "Uniform(-3, 5)"}, data=data)
    calibration = run_calibration(content, 8, strict=False)
    calibration.save(tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    is_negative = [trial["truth"]["a"] < 0 for trial in summary["trials"]]
    assert [trial["status"] == "no-data" for trial in summary["trials"]] == is_negative
    assert 0 < summary["runs"]["no_data"] == sum(is_negative) == calibration.ranks()["a"].isna().sum()
    assert "Runs that could not be scored" in (tmp_path / "report.html").read_text()
    assert get_warning_codes(calibration) & {"untested", "unresolved"}


def test_calibration_supports_transient_experiments():
    points = {"x": [0.3, 0.5, 0.5], "t": [0.05, 0.1, 0.2], "u": [0.5, 0.4, 0.1]}
    content = build_problem(
        "u_t = k*u_xx",
        {"t = 0": "u = start*sin(pi*x)", "boundary": "u = 0"},
        {"x": [0, 1], "t": [0, 0.2]},
        parameters={"k": "LogNormal(0, 0.3)"},
        experiments={"low": {"define": {"start": 1}}, "high": {"define": {"start": 2}}},
        data=[{"file": points, "noise": 0.01, "experiment": name} for name in ("low", "high")],
        predict={"late": {"observe": "u", "at": {"x": 0.5, "t": 0.2}, "experiment": "high"}},
    )
    for trial in run_calibration(content, 2)._calibration_result.trials:
        assert trial.true_values["late"] == pytest.approx(
            2 * np.exp(-0.2 * np.pi**2 * trial.true_values["k"]), abs=2e-4
        )
        assert abs(trial.rank_statistics["marginal"]["k"].z_score) < 3.5


def test_calibration_is_independent_of_workers_without_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n"
        "import helpers, probpde\n"
        "print(probpde.calibrate(helpers.build_fin_problem(), 2, workers=2).ranks().to_csv())\n"
    )
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert output.strip() == run_calibration(build_fin_problem(), 2).ranks().to_csv().strip()


def test_calibrate_command_writes_summary_and_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in ("example poisson", "calibrate poisson/problem.toml --runs 4 --workers 1"):
        result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    summary = json.loads(Path("poisson-calibration/summary.json").read_text())
    scores = summary["parameters"]["theta"]["marginal"]
    covered_count = sum(abs(trial["ranks"]["marginal"]["theta"] - 0.5) <= 0.4 for trial in summary["trials"])
    assert scores["coverage"]["80"] == covered_count / 4
    assert scores["coverage_interval"]["80"][0] == pytest.approx(
        stats.beta.ppf(0.025, covered_count, 5 - covered_count)
    )
    assert Path("poisson-calibration/report.html").read_text().count("<img") == 1


def test_calibration_plot_has_row_per_quantity():
    matplotlib.use("agg")
    axes = run_calibration(build_source_problem(predict={"twice": "2*a"}), 2).plot()
    assert [row[0].get_xlabel() for row in axes] == ["rank of a", "rank of twice"]
    matplotlib.pyplot.close(axes.flat[0].figure)


@pytest.mark.parametrize("options", [{"runs": 0}, {"runs": 2.5}, {"runs": True}, {"workers": 0}])
def test_calibrate_rejects_invalid_counts(options):
    with pytest.raises(probpde.InputError, match="a whole number"):
        probpde.calibrate(build_source_problem(), **options)


def test_calibrate_rejects_unknown_functions():
    data = [{"file": {"x": X, "u": X}, "noise": 0.1}]
    content = build_problem("-u_xx = f", parameters={"f": "GaussianField(x, mean=0, sd=1, length=0.3)"}, data=data)
    with pytest.raises(probpde.InputError, match="does not support"):
        run_calibration(content, 2)
