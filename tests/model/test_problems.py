"""Validation of a problem's keys, equations, boundary conditions and data."""

import numpy as np
import pandas as pd
import pytest
from helpers import SQUARE, build_fin_problem, build_problem, simulate_fin_measurements

import probpde
from probpde import InputError

VALID_PROBLEM = {
    "fields": ["u"],
    "equations": ["u_xx = 1"],
    "domain": {"x": [0, 1]},
    "conditions": {"boundary": "u = 0"},
}
TABLE = {"x": [0.2, 0.5, 0.8], "u": [1, 2, 3]}

INVALID_OVERRIDES = [
    ({"paramters": {}}, "unknown key 'paramters'; did you mean 'parameters'"),
    ({"solver": {"tolerence": 1}}, "solver: unknown key 'tolerence'; did you mean 'tolerance'"),
    ({"format": 2}, "format"),
    ({"equations": ["u_xx = 1", "u = 0"]}, "one is needed for each field"),
    ({"equations": ["u_xx + 1"]}, "exactly one '='"),
    ({"equations": ["x = 1"]}, "has no field"),
    ({"equations": ["u_xx = dn(u)"]}, "only on the boundary"),
    (
        {"equations": ["u_xx = sidde"], "define": {"side": 1}},
        r"equations\[1\]: unknown name 'sidde'; did you mean 'side'",
    ),
    ({"define": {"k": True}}, "define.k: a finite number"),
    ({"define": {"k": float("nan")}}, "define.k: a finite number"),
    ({"domain": {"x": [1, 0]}}, "domain.x: the range must run"),
    ({"domain": {"x": 1}}, "a range is needed"),
    ({"domain": {"x": [0, "k"]}, "parameters": {"k": "Normal(0, 1)"}}, "a constant is needed"),
    ({"domain": {"x": {"range": [0, 1], "scale": "log"}}}, "above zero"),
    ({"parameters": {"k": 3}}, r"known values go in \[define\]"),
    ({"conditions": {"x = 0": "u = 0"}}, "x = 1 has no condition"),
    ({"conditions": {}}, "has no condition"),
    ({"conditions": {"boundary": "u = 0", "x = 0.6": "u = 1"}}, "x = 0.6.*no part of the boundary"),
    ({"conditions": {"x < 2": "u = 0", "x = 1": "u = 1"}}, "overlap at x = 1"),
    ({"conditions": {"boundary": ["u = 0", "u_x = 0"]}}, "need 2 conditions between them, but they have 4"),
    ({"equations": ["u_xxxx = 1"]}, "need 4 conditions"),
    ({"conditions": {"boundary": "dn(u) = 0"}}, "not unique"),
    ({"conditions": {"u = 0": "u = 0"}}, "only coordinates and constants"),
    (
        {"domain": SQUARE, "equations": ["laplace(u) = 0"], "conditions": {"x < 0.4 or x > 0.4001": "u = 0"}},
        "x = 0.400.* no condition",
    ),
    ({"solver": {"points": 10**11}}, "solver.points"),
    ({"solver": {"points": True}}, "not true or false"),
    (
        {
            "solver": {"kernel": "matern52"},
            "equations": ["u_xxxx = 1"],
            "conditions": {"boundary": ["u = 0", "u_x = 0"]},
        },
        "too rough",
    ),
    ({"solver": {"layout": [0.5, 1.5]}}, "x = 1.5 is outside"),
    ({"data": {"file": {"x": [0.2, 1.4], "u": [1, 2]}}}, "row 2: x = 1.4 is outside"),
    ({"data": {"file": {"x": [0.2, None], "u": [1, 2]}}}, "row 2: there is a measurement but no x"),
    ({"data": {"file": {"x": [0.2], "v": [1]}}}, "no column 'u'; its columns are x, v"),
    ({"data": {"file": TABLE, "noise": 0}}, "noise: a standard deviation above zero"),
    ({"data": {"file": TABLE, "observe": "2*u"}}, "value: say which column"),
    ({"data": {"file": TABLE, "value": "log(u - 1)"}}, "row 1: `value` is not a finite"),
    ({"data": {"file": TABLE, "where": "x > 3"}}, "no measurements in the rows that `where` keeps"),
    ({"data": {"file": TABLE, "at": {"y": 1}}}, "'y' is not a coordinate"),
    ({"data": {"file": TABLE, "observe": "dn(u)", "value": "u"}}, "no normal at x = 0.2"),
    ({"data": {"file": {**TABLE, "k": [1, 1, 1]}, "value": "k*u"}, "define": {"k": 2}}, "both a column"),
    ({"data": {"file": TABLE}, "parameters": dict.fromkeys("abc", "Normal(0, 1)")}, "outnumber"),
    ({"predict": {"p": "u"}}, "predict.p: at.x: .*say where"),
    ({"predict": {"p": {"observe": "u", "at": {"x": 2}}}}, "x = 2 is outside"),
]


@pytest.mark.parametrize(("overrides", "message"), INVALID_OVERRIDES, ids=[message for _, message in INVALID_OVERRIDES])
def test_problem_rejects_invalid_input(overrides, message):
    with pytest.raises(InputError, match=message):
        probpde.Problem(**VALID_PROBLEM | overrides)


def test_boundary_selectors_tolerate_rounding_and_may_share_a_face():
    domain = {"x": [0, "3*step"], "y": [0, 1]}
    conditions = {"x = 0.3": "u = y", "y = 0 and x < 0.1": "u = 0", "y = 0 and x >= 0.1": "u = y", "boundary": "u = y"}
    solution = probpde.solve(build_problem("laplace(u) = 0", conditions, domain, define={"step": 0.1}))
    assert solution.mean(pd.DataFrame({"y": [0.4], "x": [0.3]})) == pytest.approx(0.4, abs=1e-5)


def test_api_rejects_invalid_values_and_points():
    with pytest.raises(InputError, match="needed for base"):
        probpde.solve(build_fin_problem(), {"rate": 1})
    with pytest.raises(InputError, match="did you mean 'rate'"):
        probpde.solve(build_fin_problem(), {"rat": 1})
    with pytest.raises(InputError, match="no finite value at x"):
        probpde.solve(build_problem("u_xx = log(x - 0.5)"))
    with pytest.raises(InputError, match="nothing to estimate"):
        probpde.infer(build_problem("u_xx = 1"))
    solution = probpde.solve(build_fin_problem(), {"rate": 1, "base": 1})
    with pytest.raises(InputError, match="outside"):
        solution.mean([1.1])
    with pytest.raises(InputError, match=r"shape \(n, 1\)"):
        solution.sd(np.zeros((3, 2)))


def test_data_blocks_share_one_unknown_noise_per_quantity():
    table = pd.DataFrame(simulate_fin_measurements())
    assert build_fin_problem(data=[table, table]).parameters == ("rate", "base", "noise")
    gradient_block = {"file": table, "observe": "u_x", "value": "u"}
    assert build_fin_problem(data=[table, gradient_block]).parameters == ("rate", "base", "noise[u]", "noise[u_x]")
