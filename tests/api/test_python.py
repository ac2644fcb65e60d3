"""Features of the Python API: functions as formulas, notebook output, VTK files, and reloading results."""

import json
import pickle
import shutil
import zipfile
from xml.etree import ElementTree

import meshio
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from helpers import (
    FIN_X,
    LINE,
    SQUARE,
    assert_error_within_sd,
    build_fin_problem,
    build_problem,
    simulate_fin_measurements,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import probpde
from probpde import InputError
from probpde.api.tracing import trace_functions
from probpde.io.inputs import examples
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.namespace import Namespace
from probpde.report.mathml import typeset_formula

STEPS = [
    lambda a, b: a + b,
    lambda a, b: -2.5 - a * b,
    lambda a, b: a / (1 + b**2),
    lambda a, b: (-a) ** 2 - 2 ** -np.tanh(b),
    lambda a, b: np.where((a > 0.1) & ~(b >= 1), np.sin(a), abs(b)),
    lambda a, b: np.hypot(a, b) + np.clip(a, -1, 0.5) * special.erf(b),
    lambda a, b: np.float64(3) * np.maximum(a, b) - special.expit(a),
]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
def test_traced_formula_has_values_of_function(steps):
    def apply_steps(x, y, unused=1):
        for step in steps:
            x, y = step(x, y), x
        return x

    x, y = np.random.default_rng(0).uniform(-2, 2, (2, 20))
    formula = Formula(Namespace(["u"], ["x", "y"], [], {}).parse_scalar(trace_functions(apply_steps)))
    assert formula({"x": x, "y": y}) == pytest.approx(apply_steps(x, y), rel=1e-10, abs=1e-12)


def test_traced_functions_are_pickled_and_differentiated():
    define = {"k": lambda x, rate: np.exp(rate * x), "edge": lambda x: special.erf(3 * x)}
    original = build_problem(
        "diff(k*diff(u - edge, x), x) = 0", "u = edge + x", define=define, parameters={"rate": "Normal(0, 1)"}
    )
    solution = probpde.solve(pickle.loads(pickle.dumps(original)), {"rate": 2})
    assert_error_within_sd(solution, FIN_X, special.erf(3 * FIN_X) + np.expm1(-2 * FIN_X) / np.expm1(-2))


@pytest.mark.parametrize(
    "function",
    [lambda x: 1 if x > 0 else 2, lambda x: np.interp(x, [0, 1], [1, 2]), lambda x: float(x), lambda x: x * FIN_X],
)
def test_untraceable_function_is_rejected(function):
    with pytest.raises(InputError, match=r"define\.k: this function cannot be traced"):
        build_problem("u_xx = k", define={"k": function})


def test_saved_posterior_reloads_without_its_input_files(tmp_path):
    path = examples.copy_example("pumping", tmp_path / "pumping")
    posterior = probpde.infer(probpde.load(path))
    shutil.rmtree(path.parent)
    posterior.save(tmp_path / "result")
    saved = probpde.load_result(tmp_path / "result")
    assert (saved.verified, saved.contents["format"], repr(saved)) == (True, 1, repr(posterior))
    pd.testing.assert_frame_equal(saved.summary(), posterior.summary())
    assert saved.to_arviz()["posterior"]["T"].shape == (1, 4000)
    assert probpde.infer(saved.problem).draws["T"] == pytest.approx(saved.draws["T"], rel=1e-6)


def test_tables_and_arrays_from_python_are_saved_too(tmp_path):
    table = pd.DataFrame(simulate_fin_measurements()).assign(
        when=pd.date_range("2024-01-01", periods=9, freq="h"), sensor=list("ab,") * 3
    )
    columns = {"s": {"column": "when", "since": "2024-01-01"}}
    blocks = [
        {"file": table, "columns": columns, "where": "s > 4000 and sensor != 'a'", "noise": lambda x: 0.02 + x / 100},
        {"file": {"x": [0.125, 0.5], "u": [1.375, 0.625]}, "covariance": np.array([[1e-2, 5e-3], [5e-3, 2e-2]])},
    ]
    original = build_fin_problem(data=blocks, solver={"layout": np.linspace(0.02, 0.98, 15)})
    table["u"] = 0
    solution = probpde.solve(original, {"rate": 6, "base": 2})
    solution.save(tmp_path, FIN_X)
    saved = probpde.load_result(tmp_path)
    assert saved.table()["u_mean"].to_numpy() == pytest.approx(solution.mean(FIN_X), rel=1e-14)
    before_saving = original._inverse_problem
    after_loading = saved.problem._inverse_problem
    assert after_loading.layout_points.tolist() == before_saving.layout_points.tolist()
    for before, after in zip(before_saving.data_blocks, after_loading.data_blocks, strict=True):
        assert after.values.tolist() == before.values.tolist()
    assert after_loading.data_blocks[1].covariance.tolist() == before_saving.data_blocks[1].covariance.tolist()
    with pytest.raises(InputError, match=r"has no posterior\.nc"):
        saved.to_arviz()


def test_loading_rejects_files_that_are_not_results(tmp_path):
    for summary_text, message in [("[]", "not the summary"), ("{", "not the summary"), ('{"format": 2}', "upgrade")]:
        (tmp_path / "summary.json").write_text(summary_text)
        with pytest.raises(InputError, match=message):
            probpde.load_result(tmp_path)
    zipfile.ZipFile(tmp_path / "other.zip", "w").close()
    with pytest.raises(InputError, match=r"not the inputs\.zip of a result"):
        probpde.load(tmp_path / "other.zip")


def test_vtk_holds_field_on_cells_inside_outline(tmp_path):
    disc = {"ball": {"centre": [0.5, 0.5], "radius": 0.5}}
    solution = probpde.solve(build_problem("laplace(u) = 0", "u = x*y", SQUARE, outline=disc))
    mesh = meshio.read(solution.save_vtk(tmp_path / "u.vtu"))
    x, y = mesh.points[mesh.cells_dict["quad"], :2].T
    areas = ((x * np.roll(y, -1, axis=0)).sum(axis=0) - (y * np.roll(x, -1, axis=0)).sum(axis=0)) / 2
    assert areas.min() > 0
    assert areas.sum() == pytest.approx(np.pi / 4, rel=0.03)
    assert mesh.point_data["u_mean"] == pytest.approx(mesh.points[:, 0] * mesh.points[:, 1], abs=1e-3)


def test_vtk_has_a_file_for_each_time(tmp_path):
    conditions = {"t = 0": "u = sin(pi*x)", "boundary": "u = 0"}
    solution = probpde.solve(build_problem("u_t = u_xx", conditions, {"t": [0, 0.1], **LINE}))
    last = json.loads(solution.save_vtk(tmp_path / "u.vtu").read_text())["files"][-1]
    mesh = meshio.read(tmp_path / last["name"])
    exact = np.sin(np.pi * mesh.points[:, 0]) * np.exp(-(np.pi**2) * last["time"])
    assert mesh.point_data["u_mean"] == pytest.approx(exact, abs=1e-3)


def test_notebook_html_has_tables_and_escapes_user_text():
    original = build_fin_problem(title="<script>alert(1)</script>", predict={"tip": {"observe": "u", "at": {"x": 1}}})
    objects = [original, probpde.infer(original), probpde.solve(original, {"rate": 1, "base": 1})]
    problem_html, posterior_html, solution_html = (BeautifulSoup(item._repr_html_(), "html.parser") for item in objects)
    assert len(problem_html.find_all("math")) == 3
    assert [cell.text for cell in posterior_html.find_all(scope="row")] == ["rate", "base", "tip"]
    assert "Verified" in solution_html.text
    assert not any(html.find("script") for html in (problem_html, posterior_html, solution_html))


@pytest.mark.parametrize(
    ("formula", "expected_text"),
    [
        ("a - (b - c) = (a*b)^2", "a−(b−c)=(ab)2"),
        ("-div(kappa*grad(u)) = 2*3e-4", "−∇·(κ∇u)=2·3×10−4"),
        ("(-a)*b = a*(-b)", "−ab=a(−b)"),
        ("dn(T) = where(x < 1, lambda, Phi_0)", "∂T∂n=where(x<1,λ,Φ0)"),
        ("diff(k*u_x, x) = integral(u + 1, x, 0, L)", "∂∂x(kux)=∫0L(u+1)\u2009dx"),
    ],
)
def test_typesetting_preserves_precedence(formula, expected_text):
    assert "".join(ElementTree.fromstring(typeset_formula(formula)).itertext()) == expected_text
