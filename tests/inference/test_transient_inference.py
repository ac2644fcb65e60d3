import pickle

import numpy as np
import pytest
from helpers import assert_moments_match, build_problem, compute_moments, get_warning_codes
from matplotlib.figure import Figure
from numpy import cos, exp, pi, sin, sqrt
from scipy.special import erf, erfc, erfcx

import probpde
from probpde.report import plots

SPACE_TIME_DOMAIN = {"x": [0, 1], "t": [0, 1]}
SINE_CONDITIONS = {"t = 0": "u = sin(pi*x)", "boundary": "u = 0"}


def build_sensor_grid(locations, count=15):
    return (coordinate.ravel() for coordinate in np.meshgrid(locations, np.linspace(0, 1, count + 1)[1:]))


def add_noise(values, noise):
    return values + np.random.default_rng(0).normal(0, noise, len(values))


def compute_grid_moments(grid, predicted, measurements, noise, log_prior=0):
    return compute_moments(grid, log_prior - (((predicted - measurements) / noise) ** 2).sum(axis=1) / 2)


def compute_step_response(x, t):
    return (t > 0) * erfc(x / sqrt(0.04 * np.maximum(t, 1e-30)))


def compute_sine_decay(x, t, k):
    return sin(pi * x) * exp(-k * pi**2 * t)


OBSERVED = {
    "u_t": lambda x, t, k: -k * pi**2 * compute_sine_decay(x, t, k),
    "-k*u_x": lambda x, t, k: -k * pi * cos(pi * x) * exp(-k * pi**2 * t),
    "integral(u, over=domain)": lambda x, t, k: 2 / pi * exp(-k * pi**2 * t),
    "integral(u, t, 0, t)": lambda x, t, k: (sin(pi * x) - compute_sine_decay(x, t, k)) / (k * pi**2),
    "u - u(x=0.5, t=0.25)": lambda x, t, k: compute_sine_decay(x, t, k) - compute_sine_decay(0.5, 0.25, k),
}


@pytest.mark.parametrize("observe", OBSERVED)
def test_transient_observation_gives_exact_posterior(observe):
    x, t = build_sensor_grid([0.2], 8)
    exact = OBSERVED[observe]
    k = np.linspace(0.1, 0.5, 4001)
    measurements = add_noise(exact(x, t, 0.3), 0.005)
    data = {"file": {"x": x, "t": t, "y": measurements}, "observe": observe, "value": "y", "noise": 0.005}
    posterior = probpde.infer(
        build_problem(
            "u_t = k*u_xx", SINE_CONDITIONS, SPACE_TIME_DOMAIN, parameters={"k": "Uniform(0.1, 0.5)"}, data=data
        )
    )
    assert_moments_match(posterior.draws["k"], *compute_grid_moments(k, exact(x, t, k[:, None]), measurements, 0.005))


def compute_pulse_response(x, t, a):
    """The eigenfunction cos(πx), driven by a pulse at time a."""
    rate = 0.01 * pi**2
    width = 0.02
    return cos(pi * x) * exp((rate * width / 2) ** 2 - rate * (t - a)) * erfc(rate * width / 2 - (t - a) / width) / 2


EVENTS = {
    "a switch's time": (
        "0",
        {"t = 0": "u = 0", "x = 0": "u = step(t - a)", "x = 1": "u = 0"},
        [0.05, 0.12],
        lambda x, t, a: compute_step_response(x, t - a),
    ),
    "an impulse's time": (
        "10*cos(3*pi*x)*delta(t - a)",
        {"t = 0": "u = 0", "boundary": "u_x = 0"},
        [0.05, 0.3],
        lambda x, t, a: 10 * (t > a) * cos(3 * pi * x) * exp(-0.09 * pi**2 * (t - a)),
    ),
    "a pulse's time": (
        "cos(pi*x)*exp(-((t - a)/0.02)^2)/0.02/sqrt(pi)",
        {"t = 0": "u = 0", "boundary": "u_x = 0"},
        [0.05, 0.3],
        compute_pulse_response,
    ),
    "the location of an initial discontinuity": (
        "0",
        {"t = 0": "u = step(x - a)", "boundary": "u_x = 0"},
        [0.35, 0.5],
        lambda x, t, a: (erf((x - a) / sqrt(0.04 * t)) - erf((x + a) / sqrt(0.04 * t))) / 2 + 1,
    ),
}


@pytest.mark.parametrize("name", EVENTS)
def test_unknown_event_has_exact_posterior(name):
    source, conditions, locations, exact = EVENTS[name]
    x, t = build_sensor_grid(locations)
    a = np.linspace(0.2, 0.7, 20_001)
    measurements = add_noise(exact(x, t, 0.43), 0.01)
    data = {"file": {"x": x, "t": t, "u": measurements}, "noise": 0.01}
    content = build_problem(
        f"u_t = 0.01*u_xx + {source}", conditions, SPACE_TIME_DOMAIN, parameters={"a": "Uniform(0.2, 0.7)"}, data=data
    )
    assert_moments_match(
        probpde.infer(content).draws["a"], *compute_grid_moments(a, exact(x, t, a[:, None]), measurements, 0.01)
    )


def test_mode_is_found_when_most_of_prior_predicts_constant_outputs():
    def compute_advected_pulse(x, t, v):
        def compute_advected_step(t):
            ahead, behind = ((x + sign * v * t) / sqrt(0.02 * np.maximum(t, 1e-12)) for sign in (-1, 1))
            return (t > 0) * (erfc(ahead) + exp(-(ahead**2)) * erfcx(np.abs(behind))) / 2

        return compute_advected_step(t) - compute_advected_step(t - 0.05)

    x, t = build_sensor_grid([0.5], 30)
    v = np.linspace(0.8, 1.2, 4001)
    measurements = add_noise(compute_advected_pulse(x, t, 1.0), 0.01)
    content = build_problem(
        "u_t + v*u_x = 0.005*u_xx",
        {"t = 0": "u = 0", "x = 0": "u = where(t < 0.05, 1, 0)", "x = 1": "u_x = 0"},
        SPACE_TIME_DOMAIN,
        parameters={"v": "LogUniform(1e-5, 1e4)"},
        data={"file": {"x": x, "t": t, "u": measurements}, "noise": 0.01},
    )
    expected = compute_grid_moments(v, compute_advected_pulse(x, t, v[:, None]), measurements, 0.01, -np.log(v))
    assert_moments_match(probpde.infer(content).draws["v"], *expected)


def build_heating_problem(x, t, measurements, noise, **overrides):
    """A lookup table steps the Dirichlet value at x = 0 from 0 to 1 at t = 0.2."""
    return build_problem(
        "u_t = k*u_xx",
        {"t = 0": "u = 0", "x = 0": "u = face(t)", "x = 1": "u = 0"},
        SPACE_TIME_DOMAIN,
        tables={"face": {"file": {"s": [0, 0.2], "y": [0, 1]}, "argument": "s", "value": "y", "between": "hold"}},
        parameters={"k": "LogUniform(0.003, 0.03)"},
        data={"file": {"x": x, "t": t, "u": measurements}, "noise": noise},
        **overrides,
    )


def test_coarse_grid_widens_interval_to_contain_true_value():
    x, t = build_sensor_grid([0.05, 0.12])
    measurements = add_noise(compute_step_response(x, t - 0.2), 3e-4)
    coarse, fine = (
        probpde.infer(build_heating_problem(x, t, measurements, 3e-4, solver=settings))
        for settings in ({"points": 12}, {})
    )
    assert get_warning_codes(coarse) == {"coarse-solver"}
    assert coarse.draws["k"].std() > 3 * fine.draws["k"].std()
    for posterior in (coarse, fine):
        assert abs(posterior.draws["k"].mean() - 0.01) < 3 * posterior.draws["k"].std()


def test_likelihood_pickles_with_lookup_tables():
    x, t = build_sensor_grid([0.05, 0.12])
    measurements = add_noise(compute_step_response(x, t - 0.2), 0.02)
    function = probpde.likelihood(build_heating_problem(x, t, measurements, 0.02))
    copy = pickle.loads(pickle.dumps(function))
    for k in (0.0097, 0.0104):
        misfit = (((measurements - compute_step_response(x, (t - 0.2) * k / 0.01)) / 0.02) ** 2).sum()
        assert copy([k]) == pytest.approx(function([k]), abs=1e-8)
        assert copy([k]) == pytest.approx(-misfit / 2 - len(x) * np.log(0.02 * sqrt(2 * pi)), abs=0.2)


@pytest.mark.parametrize(("sensor_count", "count"), [(2, 1600), (14, 20)])
def test_fit_plot_shows_each_sensor_band_below_legend(sensor_count, count):
    x, t = build_sensor_grid(np.linspace(0.2, 0.5, sensor_count), count)
    data = {"file": {"x": x, "t": t, "u": add_noise(compute_sine_decay(x, t, 0.1), 0.05)}, "noise": 0.05}
    posterior = probpde.infer(
        build_problem(
            "u_t = k*u_xx", SINE_CONDITIONS, SPACE_TIME_DOMAIN, parameters={"k": "Uniform(0.05, 0.2)"}, data=data
        )
    )
    axis = plots.plot_fit(lambda *size: Figure(size), posterior._inverse_problem, posterior._inference)[0, 0]
    assert (axis.get_xlabel(), len(axis.collections)) == ("t", sensor_count)
    axis.figure.draw_without_rendering()
    max_pixel_y = axis.transData.transform([0, max(line.get_ydata().max() for line in axis.lines)])[1]
    assert axis.get_legend().get_window_extent().y0 > max_pixel_y


def test_time_integrals_resolve_short_pulse_and_narrow_weight():
    conditions = {"t = 0": "u = 0", "x = 0": "u = a*where(abs(t - 0.41) < 1e-3, 1, 0)", "x = 1": "u = a*t"}
    predict = {
        "dose": {"observe": "integral(u, t, 0, 1)", "at": {"x": 0}},
        "weighted": {"observe": "integral(u*exp(-((t - 0.67)/1e-4)^2)/1e-4/sqrt(pi), t, 0, 1)", "at": {"x": 1}},
    }
    content = build_problem(
        "u_t = 0.1*u_xx",
        conditions,
        {"x": [0, 1], "t": [0, 1]},
        parameters={"a": "Normal(0, 3)"},
        data=[{"file": {"x": [1], "t": [0.5], "u": [1]}, "noise": 0.001}],
        predict=predict,
    )
    draws = probpde.infer(content).draws
    assert draws["dose"].mean() == pytest.approx(2 * 2e-3, rel=0.002)
    assert draws["weighted"].mean() == pytest.approx(2 * 0.67, rel=0.002)


def test_time_integral_of_impulsive_flux_is_rejected():
    conditions = {"t = 0": "u = 0", "x = 0": "dn(u) = delta(t - 0.2)", "x = 1": "u = 0"}
    total = {"observe": "integral(u_x, t, 0, 1)", "at": {"x": 0}}
    with pytest.raises(probpde.InputError, match="with an impulse"):
        build_problem("u_t = u_xx", conditions, {"x": [0, 1], "t": [0, 1]}, predict={"total": total})
