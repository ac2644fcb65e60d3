"""The benchmarks' references, each checked against an independent method."""

from types import SimpleNamespace

import allen_cahn
import calibration
import numpy as np
import pytest
import transient_laplace
from scipy.integrate import solve_ivp
from scipy.linalg import eigh
from scipy.special import erfc


def draw_first_case(study, family):
    return calibration.draw_case(calibration.FAMILY_CYCLES[study].index(family), study)


def test_laplace_inversion_resolves_sharp_front():
    x = 0.5
    t = np.linspace(0.05, 2, 40)
    dispersion = 1e-3
    width = np.sqrt(4 * dispersion * t)
    ogata_banks = (erfc((x - t) / width) + np.exp(x / dispersion) * erfc((x + t) / width)) / 2

    def compute_transform(s):
        return np.exp(x * (1 - np.sqrt(1 + 4 * s * dispersion)) / (2 * dispersion)) / s

    assert transient_laplace.invert_laplace(compute_transform, t, term_count=100) == pytest.approx(
        ogata_banks, abs=1e-8
    )


def test_pumping_schedule_reference_matches_finite_volumes():
    case = draw_first_case("time", "pumping-schedule")
    arguments = case.problem_arguments
    schedule = arguments["tables"]["rate"]["file"]
    r = np.geomspace(*arguments["domain"]["r"]["range"], 300)
    storage = arguments["define"]["S"] * np.pi * np.diff([r[0] ** 2, *(r[1:] * r[:-1])])
    difference_matrix = np.diff(np.eye(len(r)), axis=0)[:, :-1]
    conduction = 2 * np.pi * arguments["define"]["T"] / np.log(r[1] / r[0]) * difference_matrix.T @ difference_matrix
    time_constants, modes = eigh(np.diag(storage), conduction)

    def compute_head(radius, time):
        lags = np.maximum(time - schedule["time"][:, None], 0)
        mode_responses = np.diff(schedule["level"], prepend=0) @ np.expm1(-lags / np.abs(time_constants))
        return np.interp(np.log(radius), np.log(r), [*modes @ (modes[0] * mode_responses), 0])

    initial_head = float(arguments["conditions"]["t = 0"].removeprefix("h = "))
    expected = [initial_head + compute_head(*point) for point in case.points]
    assert case.exact["h"] == pytest.approx(expected, abs=2e-3 * case.exact["h"].std())


def test_bratu_references_match_shooting_method():
    case = draw_first_case("nonlinear", "bratu-fold")
    definitions = case.problem_arguments["define"]
    low, high = case.problem_arguments["domain"]["x"]
    strength = definitions["heat"] * (high - low) ** 2 / (definitions["k"] * definitions["rise"])
    centre_distances = np.abs((case.points[:, 0] - low) / (high - low) - 0.5)
    solutions = (case.exact["T"] - definitions["wall"]) / definitions["rise"]
    nearest = np.argsort(centre_distances)[:10]
    for u in solutions:
        centre_value = np.polyfit(centre_distances[nearest] ** 2, u[nearest], 2)[-1]
        trajectory = solve_ivp(
            lambda _, y: [y[1], -strength * np.exp(y[0])],
            (0, 0.5),
            [centre_value, 0],
            rtol=1e-9,
            atol=1e-9,
            dense_output=True,
        )
        assert trajectory.sol([*centre_distances, 0.5])[0] == pytest.approx([*u, 0], abs=1e-6)
    assert np.ptp(solutions.max(axis=1)) > 0.01


@pytest.mark.parametrize("branch", allen_cahn.BRANCHES)
def test_allen_cahn_reference_satisfies_equation_by_finite_differences(branch):
    delta = 0.1
    step = 0.025
    points = allen_cahn.SENSORS
    u = allen_cahn.solve_reference(delta, branch, cells=40)
    laplacian = sum(u(points + shift) + u(points - shift) - 2 * u(points) for shift in step * np.eye(2)) / step**2
    assert delta**2 * laplacian == pytest.approx(u(points) ** 3 - u(points), abs=1e-2)
    centre = {"saddle": 0, "positive": 1, "negative": -1}[branch]
    assert u([[0, 0.5], [0.5, 1], [0.5, 0.5]]) == pytest.approx([1, -1, centre], abs=0.05)


@pytest.mark.parametrize(("family", "field"), [("bratu-fold", "T"), ("buckling", "angle")])
def test_calibration_score_is_infinite_for_missing_branch(family, field):
    case = draw_first_case("nonlinear", family)
    branches = [SimpleNamespace(mean=lambda *_, u=u: u, sd=lambda *_, u=u: np.ones_like(u)) for u in case.exact[field]]
    assert calibration.score_branches(branches[::-1], case)[0] == 0
    assert calibration.score_branches(branches[1:], case)[0] == np.inf
