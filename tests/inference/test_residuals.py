"""The findings of the warning `poor-fit`, its false positive rate, and the separate estimates of each sensor."""

import json
import re

import numpy as np
import pytest
from helpers import build_problem, compute_moments, get_warning_codes

import probpde
from probpde.inference.density.likelihood import GaussianLikelihood
from probpde.inference.diagnostics.linearised_fit import LinearisedFit
from probpde.inference.diagnostics.residual_tests import iterate_poor_fit_warnings
from probpde.inference.forward.solver_error import ErrorCovariance

X = np.linspace(0.02, 0.98, 90)
UNIT_SOLUTION = X * (1 - X) / 2


def draw_white_noise(count=90, seed=0):
    return np.random.default_rng(seed).normal(0, 0.002, count)


def get_poor_fit_message(*blocks):
    """The keys rule out every component of the error model, which would otherwise explain the residuals."""
    data = [{"correlation": "none", "distribution": "normal", **spec} for spec in blocks]
    parameters = {"s": "Normal(0, 10)"}
    if any(spec.get("noise") == "sd" for spec in blocks):
        parameters["sd"] = "LogUniform(1e-5, 1)"
    posterior = probpde.infer(build_problem("-u_xx = s", parameters=parameters, data=data))
    assert posterior.verified
    (warning,) = posterior.warnings
    assert warning.code == "poor-fit"
    return warning.message


def build_block(errors, **overrides):
    return {"file": {"x": X, "u": 2 * UNIT_SOLUTION + errors}, **overrides}


def test_poor_fit_reports_understated_noise():
    message = get_poor_fit_message(build_block(draw_white_noise(), noise=0.0005))
    assert float(re.search(r"by ([\d.]+) times the noise", message)[1]) == pytest.approx(4, rel=0.15)
    assert "leave `noise` out" in message


def test_poor_fit_reports_trend():
    assert "a trend along x" in get_poor_fit_message(build_block(draw_white_noise() + 0.006 * (X - 0.5)))


def test_poor_fit_reports_heteroscedasticity():
    message = get_poor_fit_message(build_block(draw_white_noise() * UNIT_SOLUTION / 0.1, noise="sd"))
    assert re.match(r"The residuals of u are heteroscedastic: their sd grows [\d.]+ times", message)


@pytest.mark.parametrize("noise", [None, 0.002])
def test_poor_fit_reports_outliers_by_row(noise, tmp_path):
    measurements = 2 * UNIT_SOLUTION + draw_white_noise() + 0.03 * np.isin(np.arange(90), [10, 50])
    np.savetxt(tmp_path / "sag.csv", np.c_[X, measurements], delimiter=",", header="x,u", comments="")
    message = get_poor_fit_message({"file": tmp_path / "sag.csv", "noise": noise})
    assert re.findall(r"sag.csv, row (\d+) \(\+1\d", message) == ["12", "52"]
    assert "trend" not in message


def test_poor_fit_reports_block_with_larger_variance():
    message = get_poor_fit_message(
        build_block(draw_white_noise(), noise="sd"),
        build_block(3 * draw_white_noise(seed=1), noise="sd"),
        build_block(draw_white_noise(seed=2), noise="sd"),
    )
    assert re.match(r"Block data\[2\] has [23](\.\d)? times the residual sd", message)


def test_poor_fit_reports_block_offset():
    message = get_poor_fit_message(
        build_block(draw_white_noise()),
        build_block(draw_white_noise(seed=1)),
        build_block(draw_white_noise(seed=2) - 0.003),
    )
    assert re.search(r"Block data\[3\] has a mean offset of 0.002\d? below", message)


def test_inconsistent_experiments_get_separate_estimates():
    blocks = [
        build_block(draw_white_noise(seed=1) + extra_load * UNIT_SOLUTION, experiment=name)
        for name, extra_load in (("one", 0), ("two", 2.1))
    ]
    content = build_problem(
        "-u_xx = s*load",
        parameters={"s": "Normal(0, 10)"},
        experiments={"one": {"define": {"load": 1}}, "two": {"define": {"load": 2}}},
        data=[spec | {"correlation": "none"} for spec in blocks],
    )
    disagreement = probpde.infer(content)._inference.disagreement
    assert disagreement.group_type == "experiment"
    assert [disagreement.estimates[name]["s"][0] for name in ("one", "two")] == pytest.approx([2, 2.05], abs=0.005)


def compute_cooling_solution(x, t, k):
    return np.sin(np.pi * x) * np.exp(-k * np.pi**2 * t)


def build_cooling_problem(x, t, measurements, **overrides):
    return build_problem(
        "u_t = k*u_xx",
        {"t = 0": "u = sin(pi*x)", "boundary": "u = 0"},
        {"x": [0, 1], "t": [0, 1]},
        parameters={"k": "Uniform(0.05, 0.3)"},
        data={"file": {"x": x.ravel(), "t": t.ravel(), "u": measurements.ravel()}, **overrides},
    )


LOCATIONS, TIMES = np.meshgrid([0.2, 0.5, 0.7], np.linspace(0.03, 1, 30), indexing="ij")


def test_inconsistent_sensors_get_separate_estimates(tmp_path):
    measurements = compute_cooling_solution(LOCATIONS, TIMES, np.c_[[0.09, 0.1, 0.13]]) + draw_white_noise().reshape(
        3, -1
    )
    posterior = probpde.infer(build_cooling_problem(LOCATIONS, TIMES, measurements, correlation="none"))
    assert posterior.warnings[0].message.startswith("The sensors disagree")
    posterior.save(tmp_path)
    disagreement = json.loads((tmp_path / "summary.json").read_text())["disagreement"]
    k = np.linspace(0.08, 0.14, 6001)
    assert list(disagreement["estimates"]) == ["x = 0.2", "x = 0.5", "x = 0.7"]
    for sensor_estimates, x, t, u in zip(
        disagreement["estimates"].values(), LOCATIONS, TIMES, measurements, strict=True
    ):
        mean, sd = compute_moments(k, -15 * np.log(((u - compute_cooling_solution(x, t, k[:, None])) ** 2).sum(axis=1)))
        assert (sensor_estimates["k"]["value"], sensor_estimates["k"]["sd"]) == (
            pytest.approx(mean, abs=0.4 * sd),
            pytest.approx(sd, rel=0.15),
        )
    assert disagreement["spread"]["k"] == pytest.approx(np.std([0.09, 0.1, 0.13], ddof=1), rel=0.02)
    for output in (repr(posterior), (tmp_path / "report.html").read_text()):
        assert re.search(r"x = 0\.7\D+0\.1[23]\d+ ± .*sd between them.*joint fit", output, re.DOTALL)


def test_inconsistent_sensors_get_separate_estimates_beside_error_model():
    measurements = compute_cooling_solution(LOCATIONS, TIMES, np.c_[[0.09, 0.1, 0.13]]) + draw_white_noise().reshape(
        3, -1
    )
    posterior = probpde.infer(build_cooling_problem(LOCATIONS, TIMES, measurements))
    assert get_warning_codes(posterior) == {"correlated-noise"}
    estimates = [sensor_estimates["k"][0] for sensor_estimates in posterior._inference.disagreement.estimates.values()]
    assert estimates == pytest.approx([0.09, 0.1, 0.13], abs=0.001)


@pytest.mark.parametrize("noise", [None, 0.002])
@pytest.mark.parametrize("time_count", [4, 30])
def test_residual_tests_have_low_false_positive_rate(time_count, noise):
    x = LOCATIONS[:, :time_count]
    t = TIMES[:, :time_count]
    likelihood = GaussianLikelihood(
        build_cooling_problem(x, t, compute_cooling_solution(x, t, 0.1), noise=noise)._inverse_problem,
        ErrorCovariance.create_zero(x.size),
    )
    jacobian = np.array([compute_cooling_solution(x, t, 0.1).ravel(), t.ravel()])
    generator = np.random.default_rng(0)
    false_positive_count = 0
    for errors in generator.normal(0, 0.002, (150, x.size)):
        residuals = errors - np.linalg.lstsq(jacobian.T, errors)[0] @ jacobian
        fit = LinearisedFit(likelihood, {"noise": residuals.std()}, residuals, jacobian)
        false_positive_count += bool(list(iterate_poor_fit_warnings(fit)))
    assert false_positive_count <= 3
