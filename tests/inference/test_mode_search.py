"""With one or two parameters the search finds every mode that matters. The references are by quadrature."""

import numpy as np
import pytest
from helpers import build_problem, get_warning_codes
from scipy import special

import probpde
from probpde.inference.optimisation import mode_search


def assert_same_distribution(draws, grid, log_density, max_distance=0.06):
    """Compare the distribution functions, which a missing mode separates by its mass."""
    cumulative = np.cumsum(special.softmax(log_density))
    empirical = np.searchsorted(np.sort(draws), grid, side="right") / len(draws)
    assert np.abs(empirical - cumulative).max() < max_distance


def build_standing_wave(wavenumber, x, max_wavenumber):
    measured = np.sin(wavenumber * x) / np.sin(wavenumber)
    content = build_problem(
        "u_xx + k^2*u = 0",
        {"x = 0": "u = 0", "x = 1": "u = 1"},
        parameters={"k": f"LogUniform(1, {max_wavenumber})"},
        data=[{"file": {"x": x, "u": measured}, "noise": 0.1}],
    )
    grid = np.geomspace(1, max_wavenumber, 200_000)
    predicted = np.sin(grid[:, None] * x) / np.sin(grid[:, None])
    return content, grid, -0.5 * (((predicted - measured) / 0.1) ** 2).sum(axis=1)


def test_aliases_of_a_wavenumber_are_all_found():
    content, grid, log_density = build_standing_wave(5.0, np.arange(1, 4) / 4, 40)
    posterior = probpde.infer(content)
    assert "multimodal" in get_warning_codes(posterior)
    assert_same_distribution(posterior.draws["k"], grid, log_density)


def test_wavenumber_beyond_the_first_solver_is_found():
    content, grid, log_density = build_standing_wave(58.0, np.array([0.13, 0.29, 0.42, 0.61, 0.74, 0.93]), 70)
    assert_same_distribution(probpde.infer(content).draws["k"], grid, log_density)


def test_search_that_runs_out_of_budget_on_oscillating_outputs_is_unresolved(monkeypatch):
    monkeypatch.setattr(mode_search, "_ADDED_VERTEX_LIMITS", (5, 5))
    content, *_ = build_standing_wave(58.0, np.array([0.13, 0.29, 0.42, 0.61, 0.74, 0.93]), 70)
    with pytest.raises(probpde.UnresolvedError, match="narrow the prior"):
        probpde.infer(content)


def test_frequency_and_phase_are_found_in_a_wide_prior():
    x = np.array([0.07, 0.19, 0.36, 0.44, 0.63, 0.81, 0.9])
    content = build_problem(
        "-u_xx = w^2*sin(w*x + phase)",
        "u = sin(w*x + phase)",
        parameters={"w": "Uniform(1, 40)", "phase": "Uniform(0, 6)"},
        data=[{"file": {"x": x, "u": np.sin(37 * x + 2)}, "noise": 0.1}],
    )
    frequencies = np.linspace(1, 40, 3000)
    phases = np.linspace(0, 6, 200)
    predicted = np.sin(frequencies[:, None, None] * x + phases[:, None])
    log_density = special.logsumexp(-0.5 * (((predicted - np.sin(37 * x + 2)) / 0.1) ** 2).sum(axis=-1), axis=1)
    assert_same_distribution(probpde.infer(content).draws["w"], frequencies, log_density)


@pytest.mark.parametrize("conductivity", [0.3, 3.2])
def test_least_squares_mode_is_found_under_a_conflicting_prior(conductivity):
    x = np.linspace(0.1, 0.9, 20)
    measured = x * (1 - x) / 2 / conductivity + np.random.default_rng(0).normal(0, 3e-4, len(x))
    block = {"file": {"x": x, "u": measured}, "correlation": "none"}
    content = build_problem("-k*u_xx = 1", parameters={"k": "LogNormal(0, 0.1)"}, data=[block])
    z = np.linspace(-20, 20, 200_000)
    squares = ((x * (1 - x) / 2 / np.exp(0.1 * z[:, None]) - measured) ** 2).sum(axis=1)
    log_density = -len(x) / 2 * np.log(squares) - z**2 / 2
    assert_same_distribution(probpde.infer(content).draws["k"], np.exp(0.1 * z), log_density)
