"""What the Galerkin engine's results show and store: VTK meshes, figures, and the size of the solver."""

import json

import matplotlib.pyplot as plt
import meshio
import numpy as np
import pytest
from helpers import LINE, SQUARE, build_problem

import probpde
from probpde.io.outputs.lagrange_cells import _list_nodes

CUBE = {**SQUARE, "z": [0, 1]}
GALERKIN = {"engine": "galerkin"}
BORE = {"bore": {"ball": {"centre": [0.5, 0.5], "radius": 0.25}}}


@pytest.fixture(autouse=True)
def _use_headless_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def drilled_cube():
    solver = {**GALERKIN, "tolerance": 2e-4}
    return probpde.solve(build_problem("laplace(u) = 0", "u = x + 2*z", CUBE, holes=BORE, solver=solver))


def test_lagrange_nodes_are_in_the_order_of_vtk():
    """The expected coordinates are those at which the shape functions of `vtkLagrangeTetra` are 1."""
    nodes = ["".join(map(str, node[1:])) for node in _list_nodes(3, 4)]
    assert " ".join(nodes[:13]) == "000 400 040 004 100 200 300 310 220 130 030 020 010"
    assert " ".join(nodes[13:22]) == "001 002 003 301 202 103 031 022 013"
    assert " ".join(nodes[22:]) == "101 201 102 121 112 211 011 012 021 110 120 210 111"


@pytest.mark.parametrize("name", ["u.vtu", "u.vtk"])
def test_vtk_holds_the_curved_mesh(drilled_cube, name, tmp_path):
    mesh = meshio.read(drilled_cube.save_vtk(tmp_path / name))
    cells = mesh.cells_dict["VTK_LAGRANGE_TETRAHEDRON"]
    x, y, z = mesh.points.T
    assert len(cells) == drilled_cube._summary["solver"]["cells"]
    assert np.linalg.det(mesh.points[cells[:, 1:4]] - mesh.points[cells[:, :1]]).min() > 0
    assert np.hypot(x - 0.5, y - 0.5).min() == pytest.approx(0.25, abs=1e-4)
    assert len(np.unique(mesh.points.round(9), axis=0)) == len(mesh.points)
    assert mesh.point_data["u_mean"] == pytest.approx(x + 2 * z, abs=1e-3)


def test_vtk_has_the_materials_and_both_ends_of_a_periodic_axis(tmp_path):
    domain = {"x": [0, 1], "y": {"range": [0, 2], "periodic": True}}
    problem = build_problem("div(where(x < 0.25, 1, 3)*grad(u)) = 0", "u = x", domain, solver=GALERKIN)
    mesh = meshio.read(probpde.solve(problem).save_vtk(tmp_path / "u.vtu"))
    corners = mesh.points[mesh.cells_dict["VTK_LAGRANGE_TRIANGLE"][:, :3], :2]
    areas = np.linalg.det(corners[:, 1:] - corners[:, :1]) / 2
    assert sorted(np.bincount(mesh.cell_data["material"][0], areas)) == pytest.approx([0.5, 1.5])
    assert mesh.point_data["u_mean"] == pytest.approx(np.interp(mesh.points[:, 0], [0, 0.25, 1], [0, 0.5, 1]), abs=1e-6)


def test_vtk_series_holds_the_mesh_at_each_time(tmp_path):
    conditions = {"t = 0": "u = sin(pi*x)", "boundary": "u = 0"}
    solution = probpde.solve(build_problem("u_t = u_xx", conditions, {"t": [0, 0.1], **LINE}, solver=GALERKIN))
    last = json.loads(solution.save_vtk(tmp_path / "u.vtu").read_text())["files"][-1]
    mesh = meshio.read(tmp_path / last["name"])
    assert list(mesh.cells_dict) == ["VTK_LAGRANGE_CURVE"]
    exact = np.sin(np.pi * mesh.points[:, 0]) * np.exp(-(np.pi**2) * last["time"])
    assert mesh.point_data["u_mean"] == pytest.approx(exact, abs=1e-3)


def test_slices_of_a_part_leave_its_hole_empty(drilled_cube):
    axes = drilled_cube.plot()
    assert [panel.get_title() for panel in axes.flat] == ["u on the surface", "u", "sd of u"]
    is_drawn = np.asarray(axes[0, 1].images[0].get_array())[..., 3] > 0
    rows = np.flatnonzero(is_drawn.any(axis=1))
    top_view = is_drawn[rows[len(rows) // 2 + 1] :]
    box_area = top_view.any(axis=0).sum() * top_view.any(axis=1).sum()
    assert top_view.sum() / box_area == pytest.approx(1 - np.pi / 16, abs=0.015)


def test_map_covers_exactly_the_domain_and_marks_the_sensors():
    data = {"file": {"x": [0.1, 0.9], "y": [0.2, 0.7], "u": [0, 0]}, "noise": 1}
    problem = build_problem("laplace(u) = 0", "u = x", SQUARE, holes=BORE, data=data, solver=GALERKIN)
    panel = probpde.solve(problem).plot()[0, 0]
    corners = np.array([path.vertices for path in panel.collections[0].get_paths()])
    areas = np.abs(np.linalg.det(corners[:, 1:] - corners[:, :1])) / 2
    assert areas.sum() == pytest.approx(1 - np.pi / 16, abs=2e-3)
    assert panel.lines[-1].get_xydata().tolist() == [[0.1, 0.2], [0.9, 0.7]]


def test_map_fills_a_logarithmic_axis():
    domain = {"r": {"range": [0.1, 100], "scale": "log"}, "z": [0, 1]}
    problem = build_problem("u_rr + u_r/r + u_zz = 0", "u = log(r)", domain, solver=GALERKIN)
    panel = probpde.solve(problem).plot()[0, 0]
    canvas = panel.figure.canvas
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1]
    for r, fraction in [(1, 1 / 3), (10, 2 / 3)]:
        column, row = panel.transData.transform([r, 0.5]).astype(int)
        assert pixels[row, column] / 255 == pytest.approx(plt.get_cmap("viridis")(fraction), abs=0.02)


def test_transient_part_has_a_row_for_each_time_and_each_scalar():
    problem = build_problem(
        ["u_t = laplace(u) + 1", "m_t = 2"],
        {"t = 0": ["u = 0", "m = 0"], "boundary": "dn(u) = 0"},
        {"t": [0, 4], **CUBE},
        scalars=["m"],
        solver=GALERKIN,
    )
    axes = probpde.solve(problem).plot()
    assert [panel.get_title() for panel in axes[:, 1]] == ["u, t = 0.2", "u, t = 1", "u, t = 4", "sd of m"]
    times, values = axes[3, 0].lines[0].get_data()
    assert values == pytest.approx(2 * times, abs=1e-3)


def test_saved_result_states_the_size_of_the_mesh(drilled_cube, tmp_path):
    drilled_cube.save(tmp_path / "out")
    saved = probpde.load_result(tmp_path / "out")
    solver = saved.contents["solver"]
    assert f"order {solver['order']} on {solver['cells']:,} cells, {solver['unknowns']:,} unknowns" in repr(saved)
    assert repr(saved) == repr(drilled_cube)
    assert saved.table()["u_mean"].to_numpy() == pytest.approx(saved.table().eval("x + 2*z"), abs=1e-3)
