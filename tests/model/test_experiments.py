"""Experiments that share parameters, and parameters with a value for each sensor."""

import numpy as np
import pytest
from helpers import (
    FIN_X,
    LINE,
    SQUARE,
    assert_error_within_sd,
    assert_moments_match,
    build_problem,
    compute_fin_solution,
    compute_moments,
    draw_random_points,
    get_warning_codes,
)
from scipy.special import erfc

import probpde
from probpde import InputError
from probpde.solvers.local_engine import system as local_system

FIN_CONDITIONS = {"x = 0": "u = base", "x = 1": "u_x = 0"}
RATE_PRIOR = {"rate": "LogNormal(1, 1)"}
RATE_GRID = np.linspace(3, 10, 2001)
LOG_PRIOR = -np.log(RATE_GRID) - (np.log(RATE_GRID) - 1) ** 2 / 2


def build_data_block(experiment, exact_values, seed, x=FIN_X, **columns):
    measurements = exact_values + np.random.default_rng(seed).normal(0, 0.02, len(exact_values))
    return {"file": {"x": x, "u": measurements, **columns}, "experiment": experiment, "noise": 0.02}


def compute_log_likelihood(data_block, exact_values):
    return -0.5 * (((data_block["file"]["u"] - exact_values) / 0.02) ** 2).sum(axis=-1)


def test_infer_shares_a_parameter_across_different_conditions_and_operators():
    def compute_exact(rate):
        rate = np.reshape(rate, (-1, 1))
        dirichlet_solution = np.sinh(np.sqrt(rate) * (1 - FIN_X)) / np.sinh(np.sqrt(rate))
        return (
            compute_fin_solution(FIN_X, rate, 2),
            compute_fin_solution(FIN_X, rate, -1),
            compute_fin_solution(FIN_X, 3 * rate, 2),
            2 * dirichlet_solution,
        )

    experiments = {
        "plain": {},
        "cold": {"define": {"base": -1}},
        "windy": {"define": {"wind": 3}},
        "held": {"conditions": {"x=1": "u = 0"}},
    }
    blocks = [
        build_data_block(name, solution[0], seed)
        for seed, (name, solution) in enumerate(zip(experiments, compute_exact(6.0), strict=True))
    ]
    inverse_problem = build_problem(
        "u_xx = wind*rate*u",
        FIN_CONDITIONS,
        define={"base": 2, "wind": 1},
        parameters=RATE_PRIOR,
        experiments=experiments,
        data=blocks[::-1],
        predict={"tip": {"observe": "u", "at": {"x": 1}, "experiment": "cold"}, "root": "sqrt(rate)"},
    )
    assert [experiment.system_index for experiment in inverse_problem._inverse_problem.experiments] == [0, 0, 1, 2]
    posterior = probpde.infer(inverse_problem)
    log_density = LOG_PRIOR + sum(map(compute_log_likelihood, blocks, compute_exact(RATE_GRID), strict=False))
    assert_moments_match(posterior.draws["rate"], *compute_moments(RATE_GRID, log_density))
    assert_moments_match(posterior.draws["tip"], *compute_moments(compute_fin_solution(1, RATE_GRID, -1), log_density))
    assert_moments_match(posterior.draws["root"], *compute_moments(np.sqrt(RATE_GRID), log_density))


def test_experiment_parameters_and_sensor_offsets_match_linear_regression():
    sensors = np.array(list("ABC") * 3)
    profile = compute_fin_solution(FIN_X, 6.0, 1.0)
    sensor_indicators = sensors[:, None] == list("ABC")
    design_matrix = np.block(
        [
            [profile[:, None], np.zeros((9, 1)), sensor_indicators],
            [np.zeros((9, 1)), profile[:, None], sensor_indicators],
        ]
    )
    exact_values = np.split(design_matrix @ [2, 3, 0.1, -0.2, 0.05], 2)
    blocks = [
        build_data_block(name, exact_values[seed], seed, sensor=sensors) | {"observe": "u + offset", "value": "u"}
        for seed, name in enumerate("ab")
    ]
    inverse_problem = build_problem(
        "u_xx = 6*u",
        FIN_CONDITIONS,
        parameters={"base": "Normal(0, 5)", "offset": {"prior": "Normal(0, 0.3)", "per": "sensor"}},
        experiments={"a": {}, "b": {"parameters": {"base": "Normal(0, 4)"}}},
        data=blocks,
    )
    covariance = np.linalg.inv(
        design_matrix.T @ design_matrix / 0.02**2 + np.diag(np.array([5, 4, 0.3, 0.3, 0.3]) ** -2.0)
    )
    means = covariance @ design_matrix.T @ np.concatenate([block["file"]["u"] for block in blocks]) / 0.02**2
    draws = probpde.infer(inverse_problem).draws
    for name, mean, variance in zip(
        ["base", "base[b]", "offset[A]", "offset[B]", "offset[C]"], means, np.diagonal(covariance), strict=True
    ):
        assert_moments_match(draws[name], mean, np.sqrt(variance))


def test_infer_estimates_a_noise_level_per_sensor():
    x = np.linspace(0.01, 0.99, 200)
    sensors = np.array([1, 2] * 100)
    noise = np.random.default_rng(0).normal(0, np.where(sensors == 1, 0.01, 0.1))
    data = {"file": {"x": x, "u": compute_fin_solution(x, 6.0, 2.0) + noise, "probe": sensors}, "noise": "s"}
    parameters = RATE_PRIOR | {"s": {"prior": "LogUniform(1e-3, 1)", "per": "probe"}}
    draws = probpde.infer(
        build_problem("u_xx = rate*u", FIN_CONDITIONS, define={"base": 2}, parameters=parameters, data=[data])
    ).draws
    for label in (1, 2):
        assert draws[f"s[{label}]"].mean() == pytest.approx(noise[sensors == label].std(), rel=0.04)


def test_experiments_with_one_operator_share_a_factorisation(monkeypatch):
    wave_numbers = {"a": 1, "b": 2, "c": 3}
    inverse_problem = build_problem(
        "-k*laplace(u) = (n^2 + 1)*pi^2*sin(n*pi*x)*sin(pi*y)",
        domain=SQUARE,
        parameters={"k": "LogNormal(0, 1)"},
        experiments={name: {"define": {"n": n}} for name, n in wave_numbers.items()},
        data=[
            {"file": {"x": [0.2], "y": [0.5], "u": [np.sin(0.2 * n * np.pi)]}, "noise": 0.03, "experiment": name}
            for name, n in wave_numbers.items()
        ],
        solver={"engine": "local"},
    )
    likelihood = probpde.likelihood(inverse_problem)
    factorisation_calls = []
    factorise = local_system.Factorisation.__init__
    monkeypatch.setattr(
        local_system.Factorisation, "__init__", lambda *args: factorisation_calls.append(1) or factorise(*args)
    )
    assert likelihood([1.001]) == pytest.approx(-3 * np.log(0.03 * np.sqrt(2 * np.pi)), abs=0.1)
    assert len(factorisation_calls) == 1
    points = draw_random_points(SQUARE)
    expected = np.sin(2 * np.pi * points[:, 0]) * np.sin(np.pi * points[:, 1])
    assert_error_within_sd(probpde.solve(inverse_problem, {"k": 1}, experiment="b"), points, expected)


def test_transient_experiments_have_separate_durations_and_tables():
    def compute_exact(rate, boundary_value, end):
        return boundary_value * erfc(FIN_X / 2 / np.sqrt(np.reshape(rate, (-1, 1)) * end))

    settings_by_name = {"short": (2, 0.01), "long": (1, 0.03)}
    blocks = [
        build_data_block(name, compute_exact(6.0, *settings)[0], 0, t=np.full(9, settings[1]))
        for name, settings in settings_by_name.items()
    ]
    experiments = {
        name: {
            "define": {"end": end},
            "tables": {"wall": {"file": {"s": [0, end], "T": [boundary_value] * 2}, "argument": "s", "value": "T"}},
        }
        for name, (boundary_value, end) in settings_by_name.items()
    }
    inverse_problem = build_problem(
        "u_t = rate*u_xx",
        {"t = 0": "u = 0", "x = 0": "u = wall(t)", "x = 5": "u = 0"},
        {"x": [0, 5], "t": [0, "end"]},
        parameters=RATE_PRIOR,
        experiments=experiments,
        data=blocks,
    )
    log_density = LOG_PRIOR + sum(
        compute_log_likelihood(data_block, compute_exact(RATE_GRID, *settings))
        for data_block, settings in zip(blocks, settings_by_name.values(), strict=True)
    )
    assert_moments_match(probpde.infer(inverse_problem).draws["rate"], *compute_moments(RATE_GRID, log_density))


def test_nonlinear_experiments_follow_separate_branches():
    def compute_exact(rate, base):
        """The solution of u'' = rate·u², with u_x + √(2·rate/3)·u^1.5 = 0 at the far end."""
        return (base**-0.5 + np.sqrt(np.reshape(rate, (-1, 1)) / 6) * FIN_X) ** -2

    bases = {"low": 1, "high": 4}
    blocks = [build_data_block(name, compute_exact(6.0, base)[0], base) for name, base in bases.items()]
    inverse_problem = build_problem(
        "u_xx = rate*u^2",
        {"x = 0": "u = base", "x = 1": "u = (base^-0.5 + sqrt(rate/6))^-2"},
        parameters=RATE_PRIOR,
        experiments={name: {"define": {"base": base}} for name, base in bases.items()},
        data=blocks,
    )
    log_density = LOG_PRIOR + sum(
        compute_log_likelihood(data_block, compute_exact(RATE_GRID, base))
        for data_block, base in zip(blocks, bases.values(), strict=True)
    )
    assert_moments_match(probpde.infer(inverse_problem).draws["rate"], *compute_moments(RATE_GRID, log_density))


def test_infer_is_unverified_if_the_branch_of_an_experiment_is_ambiguous():
    blocks = [build_data_block(name, np.array([0.3]), 0, x=[0.5]) | {"observe": "u^2", "value": "u"} for name in "ab"]
    inverse_problem = build_problem(
        "u_xx + rate*(u - u^3) = 0",
        parameters={"rate": "Uniform(11, 20)"},
        experiments={"a": {}, "b": {}},
        sampler={"draws": 200},
        data=blocks,
    )
    assert "unresolved" in get_warning_codes(probpde.infer(inverse_problem, strict=False))


TABLE = {"x": [0.2, 0.5], "u": [1, 2], "sensor": ["A", ""]}
TWO_EXPERIMENTS = {"experiments": {"low": {"define": {"k": 1}}, "high": {"define": {"k": 2}}}}
PER_SENSOR = {"parameters": {"b": {"prior": "Normal(0, 1)", "per": "sensor"}}, "define": {"k": 1}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (TWO_EXPERIMENTS | {"data": {"file": TABLE, "noise": 1}}, r"data\[1\].experiment: say which .* low, high"),
        (TWO_EXPERIMENTS | {"data": {"file": TABLE, "noise": 1, "experiment": "hihg"}}, "did you mean 'high'"),
        (TWO_EXPERIMENTS | {"predict": {"p": {"observe": "u", "at": {"x": 0}}}}, "predict.p: experiment: say which"),
        (TWO_EXPERIMENTS | {"predict": {"p": "2*k"}}, "predict.p: experiment: say which"),
        (TWO_EXPERIMENTS | {"parameters": {"b": "Normal(k, 1)"}}, "differs between the experiments"),
        ({"experiments": {"low": {"define": {"k": 1}}, "high": {}}}, "experiment high: .*unknown name 'k'"),
        ({"experiments": {"low": {"domain": LINE}}}, "experiments.low: unknown key 'domain'"),
        ({"define": {"k": 1}, "data": {"file": TABLE, "experiment": "low"}}, "no experiment 'low'"),
        (
            PER_SENSOR | {"predict": {"p": "b"}, "data": {"file": TABLE | {"sensor": ["A", "B"]}, "noise": "1 + b^2"}},
            "only in a",
        ),
        (PER_SENSOR | {"data": {"file": TABLE, "noise": 1}}, "block uses it"),
        (PER_SENSOR | {"data": {"file": TABLE, "noise": 1, "observe": "u + b", "value": "u"}}, "row 2: .* no sensor"),
    ],
)
def test_problem_rejects_invalid_experiments(overrides, message):
    with pytest.raises(InputError, match=message):
        build_problem("u_xx = k", **overrides)


def test_solve_requires_an_experiment_name():
    with pytest.raises(InputError, match="say which experiment"):
        probpde.solve(build_problem("u_xx = k", **TWO_EXPERIMENTS))
    assert probpde.solve(build_problem("u_xx = k", **TWO_EXPERIMENTS), experiment="high").mean([0.5]) == pytest.approx(
        -0.25
    )
