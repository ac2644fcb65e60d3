"""Results that are loaded again, the names in their files, and how their warnings and text reach the user."""

import json
import pickle
import shutil
import sys
import warnings
import zipfile
from contextlib import redirect_stdout
from io import BytesIO, TextIOWrapper
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import build_problem
from matplotlib import pyplot
from typer.testing import CliRunner

import probpde
from probpde import InputError, ProbpdeWarning
from probpde.cli import app
from probpde.io.outputs import snapshot
from probpde.planning.design import scenarios

X = np.linspace(0.1, 0.9, 5)
POINTS = np.array([0.0, 0.0137, 0.333, 0.505, 1.0])


@pytest.fixture
def first_release(tmp_path):
    """Directories that release 0.1.0 wrote, through `tools/make_result_fixtures.py`. Never generate them again."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "data/format-1.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def posterior_and_directory(tmp_path_factory):
    """A posterior and its directory. Its names collide with the dimensions and columns that the files add."""
    rod = build_problem(
        "-laplace(u) = f + draw + chain*sd + draw_ + f_sd",
        domain={"sd": [0, 1]},
        parameters={"f": "GaussianField(sd, mean=300, length=0.2)", "draw": "Normal(-300, 1)"}
        | dict.fromkeys(["chain", "draw_", "f_sd"], "Normal(0, 1)"),
        data={"file": {"sd": X, "u": X * (1 - X)}, "noise": 0.01},
        sampler={"draws": 100},
    )
    posterior = probpde.infer(rod)
    directory = tmp_path_factory.mktemp("posterior")
    posterior.save(directory)
    return posterior, directory


def get_axis_labels(axes):
    labels = [(axis.get_xlabel(), axis.get_ylabel()) for axis in axes.flat]
    pyplot.close(axes.flat[0].figure)
    return labels


def test_saved_result_has_every_attribute_of_posterior(posterior_and_directory, tmp_path):
    matplotlib.use("agg")
    posterior, directory = posterior_and_directory
    saved = probpde.load_result(shutil.copytree(directory, tmp_path / "result"))
    shutil.rmtree(tmp_path / "result")
    assert {name for name in dir(posterior) if not name.startswith("_")} <= set(dir(saved))
    for name in ("log_evidence", "log_evidence_error", "branch_probabilities", "branch", "draws", "warnings"):
        np.testing.assert_equal(getattr(saved, name), getattr(posterior, name))
    for method in ("mean", "sd", "draws"):
        actual, expected = (getattr(result.functions["f"], method)(POINTS) for result in (saved, posterior))
        np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)
    # Functions are evaluated in single precision, whose rounding depends on the number of BLAS threads.
    saved_tree = saved.to_arviz()
    for name, group in posterior.to_arviz().children.items():
        xr.testing.assert_allclose(saved_tree[name].to_dataset(), group.to_dataset(), rtol=1e-6, atol=1e-5)
    assert get_axis_labels(saved.plot()) == get_axis_labels(posterior.plot())
    assert saved.problem.parameters == ("draw", "chain", "draw_", "f_sd")
    assert saved.functions["f"].save_vtk(tmp_path / "f.vtu").exists()
    saved.save(tmp_path / "copy")
    assert repr(probpde.load_result(tmp_path / "copy")) == repr(posterior)


def test_output_directory_is_accepted_by_keyword(posterior_and_directory, tmp_path):
    posterior, _ = posterior_and_directory
    posterior.save(output_directory=tmp_path / "first")
    saved = probpde.load_result(output_directory=tmp_path / "first")
    saved.save(output_directory=tmp_path / "second")
    assert saved.output_directory == tmp_path / "first"
    assert (tmp_path / "second/summary.json").exists()


def test_colliding_names_get_distinct_variables_and_columns(posterior_and_directory):
    posterior, directory = posterior_and_directory
    with xr.open_dataset(directory / "posterior.nc", group="posterior") as group:
        for name, variable in {"draw": "draw__", "chain": "chain_", "draw_": "draw_", "f_sd": "f_sd"}.items():
            np.testing.assert_array_equal(group[variable][0], posterior.draws[name])
        assert group["f"].dims == ("chain", "draw", "f_sd_")
    table = pd.read_csv(directory / "functions.csv")
    assert list(table) == ["function", "sd", "mean", "sd_"]
    np.testing.assert_allclose(table["sd_"], posterior.functions["f"].sd(table["sd"].to_numpy()), rtol=1e-5)


def test_coordinates_keep_their_column_names(tmp_path, monkeypatch):
    monkeypatch.setattr(scenarios, "_WIDE_DRAW_COUNTS", (2, 2))
    rod = build_problem("-laplace(u) = q", domain={"u_sd": [0, 1]}, parameters={"q": "Normal(0, 1)"})
    probpde.solve(rod, {"q": 8}).save(tmp_path, [0.5])
    row = probpde.load_result(tmp_path).table().iloc[0].to_dict()
    assert row == pytest.approx({"u_sd": 0.5, "u_mean": 1, "u_sd_": 0}, abs=1e-3)
    rod = build_problem("-laplace(u) = q", domain={"sensor": [0, 1]}, parameters={"q": "Normal(0, 1)"})
    assert list(probpde.design(rod, 1, noise=0.1).sensors) == ["sensor", "sensor_", "observe"]


def test_result_that_is_replaced_while_it_is_read_is_read_again(first_release, monkeypatch):
    read_file = snapshot._read_if_present

    def replace_once(path):
        if path.name == "inputs.zip" and (first_release / "infer-branches").exists():
            shutil.rmtree(first_release / "infer")
            (first_release / "infer-branches").rename(first_release / "infer")
        return read_file(path)

    monkeypatch.setattr(snapshot, "_read_if_present", replace_once)
    saved = probpde.load_result(first_release / "infer")
    assert tuple(saved.draws) == saved.problem.parameters == ("lam",)


def flip_middle_bit(content):
    index = len(content) // 2
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


DAMAGE = {"empty": lambda content: b"", "truncated": lambda content: content[:-7], "missing": None}


@pytest.mark.parametrize("damage_type", [*DAMAGE, "bit"])
@pytest.mark.parametrize("name", ["posterior.nc", "functions.csv", "inputs.zip"])
def test_damaged_file_is_named(name, damage_type, posterior_and_directory, tmp_path):
    path = shutil.copytree(posterior_and_directory[1], tmp_path / "result") / name
    damage_file(path, (DAMAGE | {"bit": flip_middle_bit})[damage_type])
    with pytest.raises(InputError, match=name):
        probpde.load_result(path.parent)


@pytest.mark.parametrize("damage_type", DAMAGE)
@pytest.mark.parametrize(
    "name",
    ["infer/summary.json", "infer/posterior.nc", "infer/inputs.zip", "solve/solution.csv", "design/sensors.csv"],
)
def test_damaged_file_without_a_checksum_is_named(name, damage_type, first_release):
    path = first_release / name
    damage_file(path, DAMAGE[damage_type])
    with pytest.raises(InputError, match=path.name):
        probpde.load_result(path.parent)


def damage_file(path, damage):
    if damage is None:
        path.unlink()
    else:
        path.write_bytes(damage(path.read_bytes()))


@pytest.mark.parametrize("key", ["parameters", "solver", "branches", "warnings", "verified", "files", "log_evidence"])
def test_summary_with_a_missing_or_wrong_value_is_rejected(key, first_release):
    path = first_release / "infer/summary.json"
    summary = json.loads(path.read_text())
    for damaged in ({name: value for name, value in summary.items() if name != key}, summary | {key: 7}):
        path.write_text(json.dumps(damaged))
        with pytest.raises(InputError, match=r"summary\.json"):
            probpde.load_result(path.parent)


def test_posterior_of_another_run_is_rejected_without_a_checksum(first_release):
    shutil.copy(first_release / "infer/posterior.nc", first_release / "infer-function")
    with pytest.raises(InputError, match="from another run"):
        probpde.load_result(first_release / "infer-function")


def test_first_release_posterior_loads_completely(first_release):
    matplotlib.use("agg")
    saved = probpde.load_result(first_release / "infer")
    assert (saved.verified, saved.command, saved.functions, saved.problem.parameters) == (True, "infer", {}, ("k",))
    assert saved.draws["k"].mean() == saved.summary().loc["k", "mean"] == pytest.approx(2, abs=0.2)
    assert saved.log_evidence == saved.contents["log_evidence"]
    np.testing.assert_array_equal(
        saved.to_arviz()["observed_data"]["readings"], pd.read_csv(first_release / "rod.csv")["u"]
    )
    np.testing.assert_array_equal(
        saved.problem._inverse_problem.data_blocks[0].values, pd.read_csv(first_release / "rod.csv")["u"]
    )
    assert get_axis_labels(saved.plot()) == [("k", ""), ("middle", "")]
    assert "Verified" in saved._repr_html_()


def test_first_release_branches_load_completely(first_release):
    saved = probpde.load_result(first_release / "infer-branches")
    assert np.bincount(saved.branch) / 100 == pytest.approx(saved.branch_probabilities, abs=0.1)
    assert len(saved.branch_probabilities) == 2
    assert "several-solutions" in {warning.code for warning in saved.warnings}


def test_first_release_function_loads_completely(first_release):
    expected = json.loads((first_release / "function-values.json").read_text())
    saved = probpde.load_result(first_release / "infer-function")
    function = saved.functions["f"]
    points = expected["points"]
    assert function.mean(points) == pytest.approx(expected["mean"], abs=1e-3)
    assert function.sd(points) == pytest.approx(expected["sd"], rel=1e-3)
    assert function.draws(points)[0] == pytest.approx(expected["first_draw"], abs=0.05)
    assert len(saved.table()) == 401


def test_first_release_solution_calibration_and_design_load_completely(first_release):
    solution, calibration, design = (
        probpde.load_result(first_release / name) for name in ("solve", "calibrate", "design")
    )
    assert solution.table()["u_mean"].to_numpy() == pytest.approx(X * (1 - X) / 2, abs=1e-5)
    assert (solution.contents["values"], solution.problem.parameters) == ({"k": 2}, ("k",))
    assert calibration.summary().loc[("k", "marginal"), "runs"] == 3
    assert "3 of 3 runs scored" in repr(calibration)
    assert design.table()["x"].tolist() == [sensor["at"]["x"] for sensor in design.contents["sensors"]]
    assert design.summary().loc["k", "sd_after"] < design.summary().loc["k", "sd_before"]
    with pytest.raises(InputError, match=r"has no posterior\.nc"):
        design.draws  # noqa: B018


UNIDENTIFIABLE = """
fields = ["u"]
equations = ["-κ*u_xx = 2"]
title = "Ålesund → 北"
domain = { x = [0, 1] }
conditions = { boundary = "u = 0" }
parameters = { "κ" = "LogNormal(0, 1)", unused = "Normal(0, 1)" }
data = [{ file = "rod.csv", noise = 0.01 }]
sampler = { draws = 100 }
"""


@pytest.fixture
def problem_path(first_release, monkeypatch):
    monkeypatch.chdir(first_release)
    Path("κ.toml").write_text(UNIDENTIFIABLE, encoding="utf-8")
    return Path("κ.toml")


def record_warnings(call):
    with warnings.catch_warnings(record=True, action="always") as records:
        result = call()
    assert {(record.category, record.filename) for record in records} <= {(ProbpdeWarning, __file__)}
    return result, [record.message for record in records]


def test_each_call_emits_the_warnings_of_its_result_once_at_the_callers_line(problem_path, monkeypatch):
    monkeypatch.setattr(scenarios, "_WIDE_DRAW_COUNTS", (2, 2))
    rod = probpde.load(problem_path)
    unresolved = build_problem("u_xx = sin(90*x)", solver={"max_points": 20})
    calls = [
        lambda: probpde.infer(rod),
        lambda: probpde.solve(unresolved, strict=False),
        lambda: probpde.design(rod, 1, where="x < 0.01"),
        lambda: probpde.load_result("infer-branches"),
    ]
    for call in calls:
        result, emitted = record_warnings(call)
        expected = [(warning.code, f"{warning.code}: {warning.message}") for warning in result.warnings]
        assert [(warning.code, str(warning)) for warning in emitted] == expected != []
    assert pickle.loads(pickle.dumps(emitted[0])).code == emitted[0].code
    assert [warning.code for warning in record_warnings(lambda: probpde.likelihood(rod))[1]] == ["unidentifiable"]
    # Each of its fits is unidentifiable.
    calibration, emitted = record_warnings(lambda: probpde.calibrate(rod, 1))
    assert [warning.code for warning in emitted] == [warning.code for warning in calibration.warnings]
    with warnings.catch_warnings(action="error"), pytest.raises(probpde.UnresolvedError):
        probpde.solve(unresolved)


@pytest.mark.filterwarnings("error::probpde.ProbpdeWarning")
def test_command_prints_warning_once_and_escapes_for_cp1252(problem_path):
    result = CliRunner(charset="cp1252").invoke(app, ["infer", str(problem_path)], catch_exceptions=False)
    assert (result.exit_code, result.output.count("unidentifiable")) == (0, 1)
    assert r"Ålesund \u2192 \u5317" in result.output
    assert r"Report: \u03ba-posterior" in result.output


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_output_escapes_characters_that_the_encoding_lacks(encoding, problem_path):
    for arguments, status in [(["check", "κ.toml"], 0), (["solve", "κ.toml"], 2), (["example"], 0)]:
        assert CliRunner(charset=encoding).invoke(app, arguments, catch_exceptions=False).exit_code == status
    with redirect_stdout(TextIOWrapper(BytesIO(), encoding)):
        print(probpde.load(problem_path), probpde.load_result("infer"), flush=True)
        printed = sys.stdout.buffer.getvalue().decode(encoding)
    assert r"\u03ba ~ LogNormal(0, 1)" in printed
    assert "Log evidence" in printed
