"""Groups of rows: data columns and `per` parameters in the equations, and independent fits with `by`."""

import csv
import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_moments_match, build_problem
from typer.testing import CliRunner

import probpde
from probpde import InputError
from probpde.cli import app

NOISE = 0.01
X = np.array([0.25, 0.5, 0.75])
TABLE = {
    "sample": np.repeat(["A", "B"], 3),
    "batch": np.repeat(["p", "q"], 3),
    "load": np.repeat([1.0, 3.0], 3),
    "x": np.tile(X, 2),
    "u": np.r_[2.0 * X, 6.1 * X],
}
BLOCK = {"file": TABLE, "noise": NOISE, "correlation": "none", "distribution": "normal"}
PER_SAMPLE = {"prior": "Normal(0, 100)", "per": "sample"}
SLOPE_SD = NOISE / np.linalg.norm(X)


def build_line_problem(slope, **overrides):
    """The solution is u = slope·x."""
    return build_problem("u_xx = 0", {"x = 0": "u = 0", "x = 1": f"u = {slope}"}, **{"data": BLOCK} | overrides)


def test_data_column_in_a_condition_makes_an_experiment_of_each_value(tmp_path):
    problem = build_line_problem("k*load", parameters={"k": "Normal(0, 100)"}, predict={"end": "k*load"})
    posterior = probpde.infer(problem, workers=1)
    assert_moments_match(posterior.draws["k"], (2.0 + 3 * 6.1) / 10, SLOPE_SD / 10**0.5)
    assert posterior.draws["end[load=3]"] == pytest.approx(3 * posterior.draws["k"])
    assert probpde.solve(problem, {"k": 2, "load": 4}).mean([0.5]) == pytest.approx(4, rel=1e-3)
    (tmp_path / "inputs.zip").write_bytes(problem._inputs.encode_archive())
    assert "load: a data column, from 1 to 3" in repr(probpde.load(tmp_path / "inputs.zip"))


def test_per_parameter_in_a_condition_is_estimated_for_each_group():
    problem = build_line_problem("k*load", parameters={"k": PER_SAMPLE})
    assert problem.parameters == ("k[A]", "k[B]")
    assert_moments_match(probpde.infer(problem, workers=1).draws["k[B]"], 6.1 / 3, SLOPE_SD / 3)


def test_by_fits_each_group_with_its_own_covariate():
    posterior = probpde.infer(build_line_problem("k*load", parameters={"k": "Normal(0, 100)"}), by="sample", workers=1)
    assert_moments_match(posterior.draws["k[A]"], 2.0, SLOPE_SD)
    assert_moments_match(posterior.draws["k[B]"], 6.1 / 3, SLOPE_SD / 3)
    assert posterior.table()["status"].tolist() == ["verified", "verified"]


def test_by_marks_a_failed_group_and_keeps_the_others(tmp_path):
    # The noise of a group with one measurement cannot be estimated.
    x = np.linspace(0.1, 0.9, 9)
    errors = np.random.default_rng(0).normal(0, NOISE, len(x))
    rows = [("@SUM(1)", *row) for row in zip(x, 2 * x + errors, strict=True)]
    rows += [("lone", 0.5, 1.0), *(("C", *row) for row in zip(x, 5 * x - errors, strict=True))]
    (tmp_path / "data.csv").write_text("sample,x,u\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    (tmp_path / "line.toml").write_text(
        'fields = ["u"]\nequations = ["u_xx = 0"]\ndomain = { x = [0, 1] }\nparameters = { k = "Normal(0, 10)" }\n'
        'conditions = { "x = 0" = "u = 0", "x = 1" = "u = k" }\ndata = [{ file = "data.csv" }]\n'
    )
    output_directory = tmp_path / "out"
    arguments = [
        "infer",
        str(tmp_path / "line.toml"),
        "--by",
        "sample",
        "--workers",
        "1",
        "--out",
        str(output_directory),
    ]
    run = CliRunner().invoke(app, arguments)
    assert run.exit_code == 3, run.output
    assert "For sample lone: The fit failed" in run.output
    with (output_directory / "estimates.csv").open() as file:
        table = list(csv.DictReader(file))
    assert [(row["sample"], row["status"]) for row in table] == [
        ("'@SUM(1)", "verified"),
        ("lone", "failed"),
        ("C", "verified"),
    ]
    assert float(table[2]["k_mean"]) == pytest.approx(5 - x @ errors / (x @ x), abs=0.002)
    assert json.loads((output_directory / "summary.json").read_text())["verified"] is False
    assert probpde.load_result(output_directory).draws["k[C]"].mean() == pytest.approx(float(table[2]["k_mean"]))


@pytest.mark.parametrize(
    ("slope", "overrides", "message"),
    [
        ("k*u0", {"data": BLOCK | {"file": TABLE | {"u0": np.arange(6.0)}}}, "row 2: .* constant for each sample"),
        ("k*lod", {}, "unknown name 'lod'"),
        ("k*b", {"parameters": {"k": PER_SAMPLE, "b": PER_SAMPLE | {"per": "batch"}}}, "different columns"),
        ("k*b", {"parameters": {"k": PER_SAMPLE, "b": "Normal(k, 1)"}}, 'parameters.b: .* per = "sample" too'),
        ("k", {"parameters": {"k": PER_SAMPLE | {"per": "specimen"}}}, "specimen"),
        ("k", {"by": "site"}, "site"),
    ],
)
def test_invalid_groups_are_rejected(slope, overrides, message):
    with pytest.raises(InputError, match=message):
        build_line_problem(slope, **{"parameters": {"k": PER_SAMPLE}} | overrides)


def test_documented_population_has_a_parameter_for_each_sample():
    page = (Path(__file__).parents[2] / "docs/how-to/specimens.md").read_text(encoding="utf-8")
    content = tomllib.loads(page.partition("```toml")[2].partition("```")[0])
    content["data"][0]["file"] = {"sample": TABLE["sample"], "T_base": TABLE["load"], "x": TABLE["x"], "T": TABLE["u"]}
    assert probpde.Problem(**content).parameters == ("mu", "tau", "h[A]", "h[B]", "noise")


def test_design_refuses_more_specimens_than_it_can_take():
    table = {"sample": np.arange(120), "x": np.full(120, 0.5), "u": np.linspace(1, 2, 120)}
    problem = build_line_problem("k", parameters={"k": PER_SAMPLE}, data=BLOCK | {"file": table})
    with pytest.raises(InputError, match="`design` with more than 100 parameters; there are 120"):
        probpde.design(problem, 1)
