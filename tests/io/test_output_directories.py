"""What a run may replace in its output directory, and what it must not."""

import json
import os
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import meshio
import numpy as np
import pytest
from helpers import build_problem
from typer.testing import CliRunner

import probpde
from probpde import InputError
from probpde.cli import app
from probpde.inference import driver
from probpde.planning.calibration import driver as calibration_driver
from probpde.planning.design import driver as design_driver
from probpde.planning.design import scenarios
from probpde.report import page
from probpde.solvers import driver as solver_driver

PROBLEM_TOML = """
fields = ["u"]
equations = ["-k*u_xx = 2"]
domain = { x = [0, 1] }
conditions = { boundary = "u = 0" }
parameters = { k = "LogNormal(0, 1)" }
data = [{ file = "data.csv", noise = 0.01 }]
sampler = { draws = 100 }
"""
COMMANDS = {
    "infer": "infer siteA/well.toml",
    "solve": "solve siteA/well.toml --set k=1",
    "calibrate": "calibrate siteA/well.toml --runs 1",
    "design": "design siteA/well.toml --sensors 1",
}


@pytest.fixture(autouse=True)
def _create_project(tmp_path, monkeypatch):
    for site, value in {"siteA": 0.25, "siteB": 0.125}.items():
        (tmp_path / "project" / site).mkdir(parents=True)
        (tmp_path / "project" / site / "well.toml").write_text(PROBLEM_TOML)
        (tmp_path / "project" / site / "data.csv").write_text(f"x,u\n0.5,{value}\n")
    monkeypatch.chdir(tmp_path / "project")
    # Drawing the report takes most of the time of these runs.
    monkeypatch.setattr(page, "render_solution_page", lambda *_: "report")
    monkeypatch.setattr(page, "render_posterior_page", lambda *_: "report")


def run_command(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def read_tree(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_rejected(command, message):
    """The command exits with one message, before any computation, and changes no file."""
    before = read_tree()
    with pytest.MonkeyPatch.context() as patch:
        for module, name in [
            (driver, "infer"),
            (solver_driver, "solve_system"),
            (calibration_driver, "calibrate"),
            (design_driver, "design"),
        ]:
            patch.setattr(module, name, lambda *_: pytest.fail("the computation started"))
        result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert (result.exit_code, result.output.count("\n")) == (2, 1), result.output
    assert message in result.output
    assert read_tree() == before


def edit_file(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def extract_first_release():
    with zipfile.ZipFile(Path(__file__).parents[1] / "data/format-1.zip") as archive:
        archive.extractall()


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((command, name) for command in COMMANDS for name in ("summary.json", "report.html", "checkpoint.sqlite")),
        ("infer", "posterior.nc"),
        ("infer", "inputs.zip"),
        ("infer", "checkpoint.sqlite-journal"),
        ("solve", "solution.csv"),
        ("design", "sensors.csv"),
    ],
)
def test_users_file_is_never_overwritten(command, name):
    Path("out").mkdir()
    Path("out", name).write_text('{"files": ["report.html"], "format": 1}')
    assert_rejected(f"{COMMANDS[command]} --out out", name)


def test_users_database_is_not_taken_for_a_checkpoint():
    with closing(sqlite3.connect("checkpoint.sqlite")) as database:
        database.execute("CREATE TABLE samples (depth)")
    assert_rejected("infer siteA/well.toml --out .", "is not a probpde checkpoint")


def test_rerun_removes_its_obsolete_files_and_no_others():
    Path("out").mkdir()
    Path("out/solution.csv").write_text("mine")
    edit_file("siteA/well.toml", 'LogNormal(0, 1)"', 'GaussianField(x, length=1)"')
    edit_file("siteA/well.toml", "-k*u_xx = 2", "-u_xx = 2 + k")
    run_command("infer siteA/well.toml --out out")
    assert Path("out/functions.csv").exists()
    Path("siteA/well.toml").write_text(PROBLEM_TOML)
    run_command("infer siteA/well.toml --out out")
    expected = {"summary.json", "posterior.nc", "report.html", "inputs.zip", "solution.csv"}
    assert {path.name for path in Path("out").iterdir()} == expected
    assert Path("out/solution.csv").read_text() == "mine"


def test_result_of_another_command_or_problem_file_is_kept(monkeypatch):
    run_command("infer siteA/well.toml")
    message = "holds the result of `infer` on siteA/well.toml"
    assert_rejected("infer siteB/well.toml", message)
    for command in ("solve", "calibrate", "design"):
        assert_rejected(f"{COMMANDS[command]} --out well-posterior", message)
    shutil.copy("siteA/well.toml", "siteA/other.toml")
    assert_rejected("infer siteA/other.toml --out well-posterior", message)
    with pytest.raises(InputError, match=message):
        probpde.infer(probpde.load("siteB/well.toml"), checkpoint="well-posterior", progress=pytest.fail)
    with pytest.raises(InputError, match=message):
        probpde.solve(probpde.load("siteA/well.toml"), {"k": 1}).save("well-posterior")
    monkeypatch.chdir("siteB")
    assert_rejected("infer well.toml --out ../well-posterior", "siteA/well.toml")


def test_links_to_one_template_are_different_problem_files():
    Path("template.toml").write_text(PROBLEM_TOML)
    for site in ("siteA", "siteB"):
        Path(site, "well.toml").unlink()
        Path(site, "well.toml").symlink_to("../template.toml")
    run_command(COMMANDS["solve"])
    assert_rejected("solve siteB/well.toml --set k=1", "siteA/well.toml")


def test_input_of_the_run_is_never_overwritten():
    run_command(f"{COMMANDS['solve']} --out out")
    Path("link.csv").symlink_to("out/solution.csv")
    for points in ("out/solution.csv", "link.csv"):
        assert_rejected(f"{COMMANDS['solve']} --at {points} --out out", "solution.csv is an input of this run")
    assert_rejected("solve out/inputs.zip --set k=1 --out out", "inputs.zip is an input of this run")
    with pytest.raises(InputError, match="is an input of this run"):
        probpde.solve(probpde.load("siteA/well.toml"), {"k": 1}).save("out", "out/solution.csv")
    edit_file("siteA/well.toml", '"data.csv"', '"../out/solution.csv", value = "u_mean"')
    assert_rejected(f"{COMMANDS['solve']} --out out", "solution.csv is an input of this run")


def test_candidates_of_a_design_are_never_overwritten():
    extract_first_release()
    assert_rejected("design rod.toml --sensors 1 --at design/sensors.csv --out design", "is an input of this run")


def test_modified_result_file_is_kept_but_converted_line_ends_do_not_count():
    run_command(f"{COMMANDS['solve']} --out out")
    table = Path("out/solution.csv")
    table.write_bytes(table.read_bytes().replace(b"\n", b"\r\n"))
    run_command(f"{COMMANDS['solve']} --out out")
    edit_file(table, "u_sd", "u_sd,notes")
    assert_rejected(f"{COMMANDS['solve']} --out out", "solution.csv was modified")


def test_edited_problem_replaces_its_result_after_the_project_is_moved(tmp_path, monkeypatch):
    run_command(COMMANDS["solve"])
    run_command(f"{COMMANDS['solve']} --out {tmp_path / 'outside'}")
    monkeypatch.chdir(tmp_path)
    Path("project").rename("moved")
    monkeypatch.chdir("moved")
    edit_file("siteA/well.toml", "= 2", "= 4")
    run_command(COMMANDS["solve"])
    run_command(f"{COMMANDS['solve']} --out ../outside")
    for directory in ("well-solution", "../outside"):
        assert probpde.load_result(directory).table()["u_mean"].max() == pytest.approx(0.5)
    # Only the result that was not moved can no longer locate its problem file.
    assert [path.parent.name for path in tmp_path.rglob("previous-result.zip")] == ["outside"]


@pytest.mark.parametrize(
    ("name", "options", "old", "new"),
    [
        ("infer", "", "LogNormal(0, 1)", "LogNormal(0, 2)"),
        ("infer", "", "noise = 0.01", 'noise = 0.02, value = "2*u"'),
        ("solve", "--set k=1", "= 2", "= 3"),
    ],
)
def test_result_of_the_first_release_is_replaced_and_backed_up(name, options, old, new):
    extract_first_release()
    before = {path.name: content for path, content in read_tree(name).items()}
    edit_file("rod.toml", old, new)
    run_command(f"{name} rod.toml {options} --out {name}")
    assert probpde.load_result(name).contents["problem_file"]["name"] == "rod.toml"
    with zipfile.ZipFile(Path(name, "previous-result.zip")) as archive:
        assert {member: archive.read(member) for member in archive.namelist()} == before


def test_result_of_the_first_release_is_kept_from_other_commands_and_measurements():
    extract_first_release()
    assert_rejected("infer siteA/well.toml --out infer", "with other measurements")
    assert_rejected("solve rod.toml --set k=1 --out infer", "holds the result of `infer`")
    edit_file("design/sensors.csv", "observe", "observe,u")
    assert_rejected("design rod.toml --sensors 1 --out design", "has columns that design did not write")


def test_problem_defined_in_python_is_identified_by_its_title():
    probpde.solve(build_problem("u_xx = 1", title="A")).save("out")
    probpde.solve(build_problem("u_xx = -8", title="A")).save("out")
    with pytest.raises(InputError, match="on the problem 'A' defined in Python"):
        probpde.solve(build_problem("u_xx = 1", title="B")).save("out")
    assert_rejected(f"{COMMANDS['solve']} --out out", "defined in Python")
    assert probpde.load_result("out").table()["u_mean"].max() == pytest.approx(1)


def test_results_name_no_directory_of_the_user(tmp_path, monkeypatch):
    monkeypatch.setattr(scenarios, "_WIDE_DRAW_COUNTS", (2, 2))
    site = Path("siteA").absolute()
    edit_file("siteA/well.toml", '"data.csv"', json.dumps(str(site / "data.csv")))
    run_command(f"solve {site / 'well.toml'} --set k=1 --out {tmp_path / 'sent/solution'}")
    (site / "data.csv").unlink()
    run_command(f"design {site / 'well.toml'} --sensors 1 --out {tmp_path / 'sent/design'}")
    shutil.unpack_archive(tmp_path / "sent/solution/inputs.zip", tmp_path / "sent/inputs")
    for path, content in read_tree(tmp_path / "sent").items():
        assert b"siteA" not in content, path
        assert os.fsencode(tmp_path.name) not in content, path


@pytest.mark.parametrize("name", ["u.vtu", "u.vtk"])
def test_save_vtk_replaces_only_its_own_file(name):
    first, second = (probpde.load(f"{site}/well.toml") for site in ("siteA", "siteB"))
    probpde.solve(first, {"k": 1}).save_vtk(name)
    solution = probpde.solve(first, {"k": 2})
    solution.save_vtk(name)
    with pytest.raises(InputError, match="was not written by `solve` on this problem"):
        probpde.solve(second, {"k": 1}).save_vtk(name)
    mesh = meshio.read(name)
    assert np.max(mesh.point_data["u_mean"]) == pytest.approx(0.125)
    mesh.write(name)
    with pytest.raises(InputError, match="was not written by"):
        solution.save_vtk(name)


def test_save_vtk_checks_every_file_of_a_series_before_it_writes_any():
    conditions = {"t = 0": "u = sin(pi*x)", "boundary": "u = 0"}
    solution = probpde.solve(build_problem("u_t = u_xx", conditions, {"t": [0, 0.1], "x": [0, 1]}))
    Path("u-20.vtu").write_text("mine")
    before = read_tree()
    with pytest.raises(InputError, match=r"u-20\.vtu exists"):
        solution.save_vtk("u.vtu")
    assert read_tree() == before
    assert solution.save_vtk("new/u.vtu") == solution.save_vtk("new/u.vtu") == Path("new/u.vtu.series")
