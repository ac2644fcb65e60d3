"""A measurement at the time of a jump is the left limit of its whole formula."""

import numpy as np
import pytest
from helpers import build_problem

import probpde
from probpde.inference.forward.forward_model import ForwardModel, SolveStatistics
from probpde.solvers.selection import EngineSelector

DOMAIN = {"x": [0, 1], "t": [0, 2]}


def evaluate_outputs(rate, observe, times, initial_condition="u = 0", **keys):
    """Return `observe` at x = 0 of a rod that is heated there at `rate`. The batched readout must agree."""
    inverse_problem = build_problem(
        "u_t = u_xx",
        {"t = 0": initial_condition, "x = 0": "-u_x = Q", "x = 1": "u = 0"},
        DOMAIN,
        define={"Q": rate},
        parameters={"gain": "Normal(1, 1)"},
        data=[
            {
                "file": {"t": times, "y": np.zeros(len(times))},
                "at": {"x": 0},
                "observe": f"gain*({observe})",
                "value": "y",
                "noise": 1,
            }
        ],
        **keys,
    )
    model = inverse_problem._inverse_problem
    solver = EngineSelector(model.systems[0], {"gain": 1.0}, lambda _: None, for_inference=True).create_initial_solver()
    forward = ForwardModel(model, [solver], SolveStatistics())
    outputs = forward.evaluate_outputs({"gain": 1.0})
    assert forward(np.zeros((1, 1)))[0] == pytest.approx(outputs)
    return outputs


@pytest.mark.parametrize(
    "rate",
    ["where(t < 0.7, 3, 1)", "where(t <= 0.7, 3, 1)", "3 - 2*step(t - 0.7)", "where(t*3 < 2.1, 3, 1)", "schedule(t)"],
)
def test_rate_and_flux_take_the_same_side_of_a_jump(rate):
    schedule = {"file": {"time": [0, 0.7], "rate": [3, 1]}, "argument": "time", "value": "rate", "between": "hold"}
    times = [0.5, np.nextafter(0.7, 0), 0.7, np.nextafter(0.7, 1), 0.9]
    keys = {"tables": {"schedule": schedule}} if "schedule" in rate else {}
    assert evaluate_outputs(rate, "Q", times, **keys) == pytest.approx([3, 3, 3, 3, 1])
    assert evaluate_outputs(rate, "Q + u_x", times, **keys) == pytest.approx(0, abs=1e-8)


def test_jump_at_the_stop_time_does_not_affect_measurements():
    assert evaluate_outputs("where(t < 2, 3, 0)", "Q + u_x", [1, 2]) == pytest.approx(0, abs=1e-8)


def test_steady_start_is_measured_before_its_jump():
    assert evaluate_outputs("1 + 4*step(t)", "Q", [0, 1], "steady") == pytest.approx([1, 5])
    assert evaluate_outputs("1 + 4*step(t)", "-u_x", [0, 1], "steady") == pytest.approx([1, 5])


def test_step_only_in_the_observed_formula_is_evaluated_as_written():
    assert evaluate_outputs("1", "0*u + step(t - 1) + sqrt(t)", [0, 1]) == pytest.approx([0, 2])


def test_skin_loss_is_estimated_with_a_measurement_at_shut_in():
    times = np.linspace(0.1, 2, 20)
    wave_numbers = np.pi * (np.arange(2000)[:, None] + 0.5)

    def compute_step_response(elapsed):
        return (2 / wave_numbers**2 * -np.expm1(-(wave_numbers**2) * np.maximum(elapsed, 0))).sum(axis=0)

    heads = compute_step_response(times) - compute_step_response(times - times[9]) + 0.4 * (times <= times[9])
    inverse_problem = build_problem(
        "u_t = u_xx",
        {"t = 0": "u = 0", "x = 0": "-u_x = Q", "x = 1": "u = 0"},
        DOMAIN,
        define={"Q": f"where(t < {float(times[9])!r}, 1, 0)"},
        parameters={"skin": "Uniform(0, 1)"},
        data=[
            {
                "file": {"t": times, "head": heads},
                "at": {"x": 0},
                "observe": "u + skin*Q",
                "value": "head",
                "noise": 0.01,
            }
        ],
    )
    draws = probpde.infer(inverse_problem).draws["skin"]
    assert draws.mean() == pytest.approx(0.4, abs=1e-3)
    assert draws.std() == pytest.approx(0.01 / np.sqrt(10), rel=0.1)
