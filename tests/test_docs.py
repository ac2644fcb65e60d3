"""The manual's samples run, its links resolve, and its troubleshooting page matches the code."""

import ast
import re
import tomllib
from pathlib import Path

import calibration
import numpy as np
import pytest
from typer.testing import CliRunner

import probpde
from probpde.cli import app
from probpde.errors import FailureCode, WarningCode
from probpde.io.inputs import examples
from probpde.planning.design import scenarios

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]
BOUNDARY_CONDITIONS_PAGE = "docs/how-to/boundary-conditions.md"
TROUBLESHOOTING_PAGE = "docs/troubleshooting.md"


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def read_code_blocks(page, language):
    """Return the contents of the fenced code blocks in `language`. `page` is relative to the repository root."""
    return re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL)


def read_prose(page):
    return re.sub(r"```.*?```", "", read_page(page), flags=re.DOTALL)


def list_relative_links(page):
    """Return the target path and the anchor, which may be empty, of each relative link or image."""
    links = []
    for destination in re.findall(r"\]\(([^)]*)\)", read_prose(page)):
        if "://" not in destination:
            relative_path, _, anchor = destination.partition("#")
            target = (ROOT / page).parent / (relative_path or Path(page).name)
            links.append((target.resolve(), anchor))
    return links


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def read_table_column(page, header):
    """Return the cells under `header`, from every table that has that column."""
    cells = []
    for table in re.findall(r"(?:^\|.*\n)+", read_prose(page), re.MULTILINE):
        headers, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
        if header in headers:
            cells += [row[headers.index(header)] for row in rows]
    assert cells
    return cells


def run_shell_commands(page):
    for arguments in re.findall(r"^probpde ([^#\n]*)", "".join(read_code_blocks(page, "sh")), re.MULTILINE):
        result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output


def test_python_samples_give_exact_results():
    namespace = {}
    for block in read_code_blocks("docs/reference/python.md", "python")[:2]:
        exec(block, namespace)
    assert namespace["table"].loc["k", "mean"] == pytest.approx(2.5, abs=0.01)
    assert namespace["mean"] == pytest.approx(namespace["measurements"]["u"], abs=1e-6)
    assert namespace["middle"] == pytest.approx(1 / 16, rel=1e-3)


def test_tutorial_reproduces_quoted_estimates(tmp_path, monkeypatch):
    page = "docs/first-steps/tutorial.md"
    monkeypatch.chdir(tmp_path)
    Path("drawdown.csv").write_text(read_code_blocks(page, "csv")[0], encoding="utf-8")
    Path("well.toml").write_text("".join(read_code_blocks(page, "toml")), encoding="utf-8")
    run_shell_commands(page)
    summary = probpde.load_result("well-posterior").summary()
    quoted_rows = re.findall(r"^(\w+) +([\d.e-]+) +([\d.e-]+) ", read_code_blocks(page, "text")[0], re.MULTILINE)
    assert len(quoted_rows) == len(summary)
    for name, mean, sd in quoted_rows:
        assert summary.loc[name, "mean"] == pytest.approx(float(mean), abs=0.2 * float(sd))
    assert summary.loc["T", "q2.5"] < 400 < summary.loc["T", "q97.5"]


def test_sensor_design_commands_run_with_supplied_files(tmp_path, monkeypatch):
    page = "docs/how-to/sensor-design.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scenarios, "_WIDE_DRAW_COUNTS", (2, 2))
    Path("slab.toml").write_text(read_code_blocks(page, "toml")[0], encoding="utf-8")
    run_shell_commands(page)
    assert len(probpde.load_result("fin-design").table()) == 4
    assert probpde.load_result("slab-design").table()["sensor"].nunique() == 3


@pytest.mark.parametrize("page", ["README.md", "docs/reference/problem-file.md"])
def test_sample_problem_file_fits_fin_example(page, tmp_path, monkeypatch):
    monkeypatch.chdir(examples.copy_example("fin", tmp_path).parent)
    posterior = probpde.infer(probpde.Problem(**tomllib.loads(read_code_blocks(page, "toml")[0])))
    assert posterior.draws["h"].mean() == pytest.approx(25, abs=0.5)


def test_boundary_condition_sample_matches_closed_form():
    problem = probpde.Problem(**tomllib.loads(read_code_blocks(BOUNDARY_CONDITIONS_PAGE, "toml")[0]))
    points = np.array([[0.5, 0.2], [2, 0.9]])
    assert probpde.solve(problem).mean(points) == pytest.approx(100 - 20 * points[:, 0], abs=0.05)


@pytest.mark.parametrize("cell", read_table_column(BOUNDARY_CONDITIONS_PAGE, "Equation"))
def test_listed_boundary_condition_is_valid(cell):
    probpde.Problem(
        fields=["u"],
        equations=["u_t = k*u_xx"],
        domain={"x": [0, 1], "t": [0, 10]},
        define=dict.fromkeys(["k", "q", "h", "e", "C", "u_out"], 1),
        conditions={"t = 0": "u = 0", "x = 0": "u = 0", "x = 1": cell.strip("`")},
    )


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in list_relative_links(page):
        assert target.is_file()
        if anchor:
            assert anchor in list_anchors(target)


def test_index_links_to_every_page():
    targets = {target for target, _ in list_relative_links("docs/index.md")}
    assert targets == {(ROOT / page).resolve() for page in PAGES if page != "docs/index.md"}


def test_gallery_shows_every_example():
    figure_names = re.findall(r"figures/(\w+)\.png", read_page("docs/first-steps/gallery.md"))
    assert set(figure_names) == set(examples.read_titles())


def test_troubleshooting_lists_every_warning_code():
    assert {cell.strip("`") for cell in read_table_column(TROUBLESHOOTING_PAGE, "Code")} == set(WarningCode)


def test_troubleshooting_lists_every_failure_code():
    causes = read_table_column(TROUBLESHOOTING_PAGE, "Cause")
    assert {cause.lower().replace(" ", "_") for cause in causes} == set(FailureCode)


def test_troubleshooting_quotes_messages_that_exist():
    string_literals = "\n".join(
        node.value
        for path in Path(probpde.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    fragments = re.findall(r'"(.*?)"', " ".join(read_table_column(TROUBLESHOOTING_PAGE, "Message contains")))
    missing_fragments = [fragment for fragment in fragments if fragment not in string_literals]
    assert not missing_fragments


@pytest.mark.parametrize("seed", [seed for seed in range(1008, 1034) if seed % 28 not in (2, 4, 15, 23)])
def test_linear_calibration_case_is_verified_and_calibrated(seed):
    """One problem of each family, except the slowest families."""
    result = calibration.run_case(seed)
    assert result.verified, result.note
    assert result.z < 3


@pytest.mark.parametrize(
    ("study", "seed"),
    [
        *(("nonlinear", seed) for seed in (0, 3, 4, 6, 9, 11, 13, 14, 16, 17, 20)),
        *(("time", seed) for seed in (0, 2, 6, 9, 10, 12, 13, 18, 22, 27, 29)),
    ],
)
def test_nonlinear_or_transient_calibration_case_is_verified_and_calibrated(study, seed):
    result = calibration.run_case(seed, study=study)
    assert result.verified, result.note
    assert result.z < 3
